"""The KV cache's memory, on the device and in swap."""

import functools
import math
from collections.abc import Callable

import torch

from headway.engine.runner.cache_layout import CacheLayout
from headway.engine.runner.copiers import Copier, HostBlocks, StreamCopier
from headway.scheduling.plan import Chunk, StepPlan
from headway_kernels.backend import Backend
from headway_kernels.gpu import Gpu
from headway_kernels.metadata import LayerCache

SCRATCH_VOCABULARY = 32  # no model has fewer tokens


class KVCache:
    """The scheduler's blocks, and one more for scratch: padding and warm-up steps write there."""

    def __init__(self, backend: Backend, layout: CacheLayout, blocks: int) -> None:
        self.block_size = layout.block_size
        self.block_bytes = layout.block_bytes
        self.costs = layout.costs
        self.scratch_block = blocks
        self.memory = backend.allocate_cache((blocks + 1) * layout.block_bytes).view(layout.planes, blocks + 1, -1)
        self.memory[:, blocks] = 0  # trial steps read more of the scratch block than they write
        self.layers = [LayerCache(self.memory[plane, :, own], table) for plane, own, table in layout.places]
        self.companion: KVCache | None = None  # its blocks go to swap and back with those of the same numbers
        self._gpu: Gpu | None = None
        self._copier: Copier | StreamCopier | None = None
        self._wait_for_copies: Callable[[], None] = lambda: None

    def add_swap(self, blocks: int, gpu: Gpu | None, *, staging_blocks: int = 0) -> None:
        """With `staging_blocks`, copies go through a buffer of that size on the device, on a stream of their own."""
        pages = self.memory.view(torch.int64)
        host = HostBlocks(blocks, pages[:, 0].shape, gpu)
        self._gpu = gpu
        self._copier = StreamCopier(pages, host, gpu, staging_blocks) if gpu and staging_blocks else Copier(pages, host)
        if self.companion:
            self.companion.add_swap(blocks, gpu)

    def transfer(self, plan: StepPlan) -> None:
        if not (plan.transfers and self._copier):
            return
        self._copier.copy(plan.transfers)
        if self.companion:
            self.companion.transfer(plan)
        if self._gpu and not plan.chunks:  # else many such steps could be queued ahead of an urgent arrival
            wait_for_previous, self._wait_for_copies = self._wait_for_copies, self._gpu.mark()
            wait_for_previous()

    def scratch_chunk(self, tokens: int, sequence_id: int = 0, start: int = 0, *, samples: bool = False) -> Chunk:
        """Its tokens differ, so that they reach as many experts as real ones. It has no state, and saves none."""
        blocks = _repeated(self.scratch_block, math.ceil((start + tokens) / self.block_size))
        token_ids = tuple((sequence_id + each) % SCRATCH_VOCABULARY for each in range(tokens))
        return Chunk(sequence_id, start, token_ids, blocks, samples, other_tables=(blocks,) * (self.costs.tables - 1))


@functools.cache
def _repeated(block: int, count: int) -> tuple[int, ...]:
    """The same tuple each time, so that any number of scratch chunks share a row of the `BlockTables`."""
    return (block,) * count
