"""Runs steps on a GPU. `submit` only queues work, so the next step can be planned while this one runs."""

import bisect
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from headway.engine.models.registry import CausalLM
from headway.engine.runner.base import Draws, ModelRunner, Pending, Scorings, integers, read_scores, score_table
from headway.engine.runner.kv_cache import KVCache
from headway.sampling.batched import BatchSampler, read_samples
from headway.scheduling.plan import Chunk, StepPlan, split_drafts
from headway.scheduling.sequence import PLACEHOLDER
from headway_kernels.backend import AttentionMetadata
from headway_kernels.gpu import Gpu

BUCKETS = (1, 2, 4, *range(8, 128, 8), *range(128, 513, 16))


class DecodeGraphs:
    """Decode steps as CUDA graphs. Launching their kernels one by one would take longer than running them.

    There is one graph for each bucket of batch sizes. They all read their inputs from the start of the same buffers.
    """

    def __init__(self, model: CausalLM, cache: KVCache, gpu: Gpu, *, slots: int, context: int) -> None:
        self._sizes = sorted({min(size, slots) for size in BUCKETS})
        self._padding = cache.scratch_chunk(tokens=1)
        most, table_size = self._sizes[-1], math.ceil(context / cache.block_size)

        def buffer(value: int, *shape: int) -> Tensor:
            return torch.full(shape, value, dtype=torch.int64, device=gpu.device)

        self._token_ids, self._positions = buffer(0, most), buffer(0, most)
        self._slots = buffer(cache.scratch_block * cache.block_size, most)
        self._tables = buffer(cache.scratch_block, most, table_size)
        self._row_starts = torch.arange(most + 1, device=gpu.device)

        def step_of(size: int) -> partial[Tensor]:
            rows = self._positions[:size], self._slots[:size], self._row_starts[: size + 1], self._tables[:size]
            return partial(
                model.forward, self._token_ids[:size], AttentionMetadata(*rows, cache.block_size), cache.layers
            )

        largest_first = self._sizes[::-1]  # so that the smaller ones reuse its memory
        self._replays = dict(zip(largest_first, gpu.record([step_of(size) for size in largest_first]), strict=True))

    def pad(self, chunks: Sequence[Chunk]) -> list[Chunk] | None:
        """A chunk for each token, filled up to a bucket's size. None if no graph fits them."""
        if any(len(chunk.token_ids) - chunk.drafted > 1 for chunk in chunks):
            return None
        # A layer caches all its keys before it attends, so a drafted token can be a row of its own.
        rows = split_drafts(chunks)
        if len(rows) > self._sizes[-1]:
            return None
        size = self._sizes[bisect.bisect_left(self._sizes, len(rows))]
        return rows + [self._padding] * (size - len(rows))

    def replay(self, token_ids: Tensor, batch: AttentionMetadata) -> Tensor:
        size, table_size = batch.block_tables.shape
        self._token_ids[:size] = token_ids
        self._positions[:size] = batch.positions
        self._slots[:size] = batch.slots
        self._tables[:size, :table_size] = batch.block_tables  # stale entries lie past every position, unread
        return self._replays[size]()


class GpuRunner(ModelRunner):
    def __init__(
        self, model: CausalLM, cache: KVCache, gpu: Gpu, sampler: BatchSampler, graphs: DecodeGraphs | None
    ) -> None:
        super().__init__(model, cache, gpu.upload)
        self._gpu = gpu
        self._graphs = graphs
        self._sampler = sampler
        # The tokens that were sampled last, still on the device, and each sequence's index from their end.
        self._latest = gpu.upload(integers([0]))
        self._latest_index: dict[int, int] = {}

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        super().submit(plan, draws, scorings, lambda: None)  # queuing a layer says nothing of the device's progress

    def _forward(self, chunks: Sequence[Chunk], between_layers: Callable[[], None]) -> tuple[Tensor, Tensor]:
        if self._graphs and (padded := self._graphs.pad(chunks)):
            token_ids, batch = self._inputs(padded)
            return token_ids, self._graphs.replay(token_ids, batch)
        return super()._forward(chunks, between_layers)

    def _token_ids(self, chunks: Sequence[Chunk]) -> Tensor:
        """A placeholder travels as a negative index, and is looked up on the device."""
        entries: list[int] = []
        for chunk in chunks:
            entries += chunk.token_ids
            if entries[-1] == PLACEHOLDER:
                entries[-1] = self._latest_index[chunk.sequence_id]
        token_ids = self._upload(integers(entries))
        return torch.where(token_ids < 0, self._latest[token_ids.clamp(max=0)], token_ids)

    def _score(self, logits: Tensor, next_ids: Tensor, alternatives: int) -> Pending:
        download = self._gpu.download(score_table(logits, self._upload(next_ids), alternatives))
        return lambda: read_scores(download())

    def _sample(self, logits: Tensor | None, draws: Draws, token_ids: Tensor, rows: Tensor) -> Pending:
        in_order = [draw for own in draws.values() for draw in own]
        if logits is not None:
            self._latest, table = self._sampler.sample(logits, in_order, token_ids[rows])
            owners = (sequence_id for sequence_id, own in draws.items() for _ in own)
            self._latest_index = {sequence_id: row for row, sequence_id in enumerate(owners, -len(in_order))}
        else:
            table = rows  # empty, but waiting for it keeps the host from queuing many steps ahead of an urgent arrival
        download = self._gpu.download(table)
        return lambda: read_samples(download(), in_order)
