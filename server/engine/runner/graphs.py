"""Steps as CUDA graphs. Launching a short step's kernels one by one would take longer than running them.

A graph has a fixed number of rows, so a step is padded to the next of a few sizes. It also has fixed addresses, so
the graphs of all sizes use the first rows of the same buffers, for their inputs and for what they hand on.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import CausalLM
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.plan import Chunk, StepPlan, split_drafts
from headway_kernels.gpu import Gpu, Work
from headway_kernels.metadata import NO_ADAPTER, NO_STATE, AttentionMetadata, BlockTable, States

DECODE_SIZES = (1, 2, 4, *range(8, 128, 8), *range(128, 513, 16))
MIXED_SIZES = (16, 32, 48, *range(64, 513, 32))  # a longer step keeps the device busy while its kernels are launched
LAYERS_IN_A_PIECE = 4


class Buckets:
    """The graphs of each size of step."""

    def __init__(self, sizes: Iterable[int], most: int) -> None:
        self._sizes = sorted({min(size, most) for size in sizes})
        self.largest = self._sizes[-1]
        self.graphs: dict[int, list[Work]] = {}

    def size_for(self, rows: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, rows)]

    def record(self, gpu: Gpu, works_of: Callable[[int], list[Work]]) -> None:
        works = {size: works_of(size) for size in reversed(self._sizes)}  # the smaller reuse the largest one's memory
        graphs = iter(gpu.record([work for each in works.values() for work in each]))
        self.graphs = {size: list(itertools.islice(graphs, len(each))) for size, each in works.items()}


class InputBuffers:
    """A step's tokens and where they stand. At first, each row is a sequence of one token in the scratch block."""

    def __init__(self, cache: KVCache, gpu: Gpu, rows: int, table_size: int) -> None:
        def buffer(value: int, *shape: int) -> Tensor:
            return torch.full(shape, value, dtype=torch.int64, device=gpu.device)

        self._block_size = cache.block_size
        self._scratch_slot = cache.scratch_block * cache.block_size
        self.token_ids, self._positions = buffer(0, rows), buffer(0, rows)
        self._lora_slots = buffer(NO_ADAPTER, rows)
        self._rotary_shifts, self._has_shifts = buffer(0, rows, 3), False
        self._row_starts = torch.arange(rows + 1, device=gpu.device)
        self._tables = [
            BlockTable(buffer(self._scratch_slot, rows), buffer(cache.scratch_block, rows, table_size))
            for _ in range(cache.costs.tables)
        ]
        blocks = buffer(cache.scratch_block, 2 * rows, cache.costs.state_blocks)  # a decode reads one, and writes one
        self._states = States(blocks, buffer(NO_STATE, rows), buffer(NO_STATE, rows)) if blocks.numel() else None

    def batch(self, size: int) -> AttentionMetadata:
        (slots, first), *others = (BlockTable(slots[:size], blocks[:size]) for slots, blocks in self._tables)
        states = self._states and States(self._states.blocks, self._states.reads[:size], self._states.writes[:size])
        tensors = self._positions[:size], slots, self._row_starts[: size + 1], first
        batch = AttentionMetadata(*tensors, self._block_size, self._lora_slots[:size], tuple(others), states)
        return replace(batch, rotary_shifts=self._rotary_shifts[:size])

    def fill(self, token_ids: Tensor, batch: AttentionMetadata, size: int) -> None:
        """What a mixer's `project` reads. The rows from the last token up to `size` write to the scratch block."""
        rows = len(token_ids)
        self.token_ids[:rows], self._positions[:rows] = token_ids, batch.positions
        if batch.lora_slots is not None:
            self._lora_slots[:rows] = batch.lora_slots
        if self._has_shifts:  # so steps without images launch nothing for them
            self._rotary_shifts.zero_()
        self._has_shifts = batch.rotary_shifts is not None
        if batch.rotary_shifts is not None:
            self._rotary_shifts[:rows] = batch.rotary_shifts
        for number, table in enumerate(self._tables):
            table.slots[:rows] = batch.in_table(number).slots
            if rows < size:
                table.slots[rows:size] = self._scratch_slot

    def fill_tables(self, batch: AttentionMetadata) -> None:
        """And what its `mix` reads. Stale entries lie past every position, unread."""
        size, table_size = batch.block_tables.shape
        for number, table in enumerate(self._tables):
            table.block_tables[:size, :table_size] = batch.in_table(number).block_tables
        for buffer, tensor in zip(self._states or (), batch.states or (), strict=True):
            buffer[: len(tensor)] = tensor


class DecodeGraphs:
    """Steps of one token for each sequence: as one graph, or `in_pieces` as one for every few layers."""

    def __init__(self, model: CausalLM, cache: KVCache, gpu: Gpu, *, slots: int, context: int, in_pieces: bool) -> None:
        self._caches = cache.layers
        self._has_states = cache.costs.state_blocks > 0
        self._padding = cache.scratch_chunk(tokens=1)
        self._buckets = Buckets(DECODE_SIZES, slots)
        self._inputs = InputBuffers(cache, gpu, self._buckets.largest, math.ceil(context / cache.block_size))
        if in_pieces and isinstance(model, Decoder):
            self._x, self._residual = model.embed(self._inputs.token_ids)
            self._buckets.record(gpu, partial(self._pieces, model))
        else:
            self._buckets.record(gpu, partial(self._whole, model))
        self.parts = len(self._buckets.graphs[self._buckets.largest])

    def pad(self, plan: StepPlan) -> list[Chunk] | None:
        """A chunk for each token, filled up to a bucket's size. None if no graph fits them."""
        # A layer caches all its keys before it attends, so a drafted token can be a row of its own. A state can't wait.
        rows = list(plan.chunks) if plan.has_one_token_each or self._has_states else split_drafts(plan.chunks)
        if not plan.tokens == len(rows) <= self._buckets.largest:
            return None
        return rows + [self._padding] * (self._buckets.size_for(len(rows)) - len(rows))

    def replay(self, token_ids: Tensor, batch: AttentionMetadata, before_part: Callable[[], None]) -> Tensor:
        self._inputs.fill(token_ids, batch, size := len(token_ids))
        self._inputs.fill_tables(batch)
        for graph in self._buckets.graphs[size]:
            before_part()
            hidden = graph()
        return hidden

    def _whole(self, model: CausalLM, size: int) -> list[Work]:
        return [partial(model.forward, self._inputs.token_ids[:size], self._inputs.batch(size), self._caches)]

    def _pieces(self, model: Decoder, size: int) -> list[Work]:
        token_ids, batch = self._inputs.token_ids[:size], self._inputs.batch(size)
        handed_on, residual, layers = self._x[:size], self._residual[:size], len(model.blocks)

        def piece(first: int) -> Tensor:
            x, end = handed_on, min(first + LAYERS_IN_A_PIECE, layers)
            if first == 0:
                x = model.embeddings.forward(token_ids)
                residual.zero_()
            for layer in range(first, end):
                x = model.blocks[layer].forward(x, residual, self._caches[layer], batch)
            if end == layers:
                model.norm.forward(x, residual)
            return handed_on.copy_(x)

        return [partial(piece, first) for first in range(0, layers, LAYERS_IN_A_PIECE)]


class MixedGraphs:
    """Short steps with a prompt in them. Mixing depends on whose the rows are, so it runs between the graphs."""

    def __init__(self, model: Decoder, cache: KVCache, gpu: Gpu, *, step_tokens: int) -> None:
        self._model = model
        self._caches = cache.layers
        self._buckets = Buckets(MIXED_SIZES, step_tokens)
        self.most_tokens = self._buckets.largest
        self._inputs = InputBuffers(cache, gpu, self.most_tokens, table_size=1)
        self._hidden, self._residual = model.embed(self._inputs.token_ids)
        # The layers' own results are the buffers, since they have the back end's types. Alike layers share theirs.
        batch, by_widths = self._inputs.batch(self.most_tokens), dict[tuple[int, int], tuple[Tensor, Tensor]]()
        self._buffers = []
        for block, own in zip(model.blocks, self._caches, strict=True):
            projected = block.before_mixing(self._hidden, self._residual, own, batch)
            mixed = block.mix(projected, own, batch)
            self._buffers.append(by_widths.setdefault((projected.shape[1], mixed.shape[1]), (projected, mixed)))
        self._buckets.record(gpu, self._segments)

    def replay(self, token_ids: Tensor, batch: AttentionMetadata, before_layer: Callable[[], None]) -> Tensor:
        rows = len(token_ids)
        self._inputs.fill(token_ids, batch, size := self._buckets.size_for(rows))
        *graphs, last = self._buckets.graphs[size]
        layers = zip(graphs, self._model.blocks, self._caches, self._buffers, strict=True)
        for graph, block, cache, (projected, mixed) in layers:
            before_layer()
            graph()
            mixed[:rows] = block.mix(projected[:rows], cache, batch)
        return last()

    def _segments(self, size: int) -> list[Work]:
        model, token_ids, batch = self._model, self._inputs.token_ids[:size], self._inputs.batch(size)
        hidden, residual = self._hidden[:size], self._residual[:size]

        def after_mixing(layer: int) -> Tensor:
            return model.blocks[layer].after_mixing(self._buffers[layer][1][:size], residual, batch)

        def up_to_mixing(layer: int) -> Tensor:
            if layer == 0:
                residual.zero_()
            x = after_mixing(layer - 1) if layer else model.embeddings.forward(token_ids)
            projected = model.blocks[layer].before_mixing(x, residual, self._caches[layer], batch)
            return self._buffers[layer][0][:size].copy_(projected)

        def to_the_end() -> Tensor:
            model.norm.forward(x := after_mixing(-1), residual)
            return hidden.copy_(x)

        return [*(partial(up_to_mixing, layer) for layer in range(len(model.blocks))), to_the_end]
