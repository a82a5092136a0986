"""Decode steps as recorded graphs. Launching their kernels one by one would take longer than running them."""

import bisect
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from headway.engine.models.registry import CausalLM
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.plan import Chunk, split_drafts
from headway_kernels.backend import AttentionMetadata
from headway_kernels.gpu import Gpu

BUCKETS = (1, 2, 4, *range(8, 128, 8), *range(128, 513, 16))


class DecodeGraphs:
    """One graph for each bucket of batch sizes. They all read their inputs from the start of the same buffers."""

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
