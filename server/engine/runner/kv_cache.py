"""The KV cache's memory, on the device and in swap."""

import functools
import math
from collections.abc import Callable

import torch

from headway.engine.models.spec import ModelSpec
from headway.engine.runner.copiers import Copier, HostBlocks, StreamCopier
from headway.scheduling.plan import Chunk, StepPlan
from headway_kernels.backend import Backend
from headway_kernels.gpu import Gpu


class KVCache:
    """The scheduler's blocks, and one more for scratch: padding and warm-up steps write there."""

    def __init__(self, backend: Backend, spec: ModelSpec, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.scratch_block = blocks
        stride = blocks + 1
        memory = backend.allocate_kv(spec.heads, spec.layers * stride * block_size)
        self.layers = list(memory.chunk(spec.layers))
        self._pages = memory.view(spec.layers * stride, -1)  # a block has a page in each layer
        self._pages[blocks::stride] = 0  # trial steps read more of the scratch block than they write
        self._gpu: Gpu | None = None
        self._copier: Copier | StreamCopier | None = None
        self._wait_for_copies: Callable[[], None] = lambda: None

    def add_swap(self, blocks: int, gpu: Gpu | None, *, staging_blocks: int = 0) -> None:
        """With `staging_blocks`, copies go through a buffer of that size on the device, on a stream of their own."""
        pages = self._pages.view(torch.int64).view(len(self.layers), -1, self._pages[0].nbytes // 8)
        host = HostBlocks(blocks, pages[:, 0].shape, gpu)
        self._gpu = gpu
        self._copier = StreamCopier(pages, host, gpu, staging_blocks) if gpu and staging_blocks else Copier(pages, host)

    def transfer(self, plan: StepPlan) -> None:
        if not (plan.transfers and self._copier):
            return
        self._copier.copy(plan.transfers)
        if self._gpu and not plan.chunks:  # else many such steps could be queued ahead of an urgent arrival
            wait_for_previous, self._wait_for_copies = self._wait_for_copies, self._gpu.mark()
            wait_for_previous()

    def scratch_chunk(self, tokens: int, sequence_id: int = 0, start: int = 0, *, samples: bool = False) -> Chunk:
        blocks = _repeated(self.scratch_block, math.ceil((start + tokens) / self.block_size))
        return Chunk(sequence_id, start, (0,) * tokens, blocks, samples)


@functools.cache
def _repeated(block: int, count: int) -> tuple[int, ...]:
    """The same tuple each time, so that any number of scratch chunks share a row of the `BlockTables`."""
    return (block,) * count
