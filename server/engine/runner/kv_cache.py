"""The KV cache's memory, on the device and in swap."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from headway.engine.models.spec import ModelSpec
from headway.scheduling.plan import Chunk, StepPlan
from headway_kernels.backend import Backend

SLAB_BYTES = 256 << 20  # torch rounds a pinned allocation up to a power of two, so swap is taken in such pieces
HUGE_PAGE_BYTES = 2 << 20
GOLDEN_RATIO = 0.618  # its multiples spread evenly over an interval


def staggered(blocks: int, block_bytes: int) -> int:
    """At least so many blocks for each layer, such that the layers reach a new huge page at different blocks.

    A huge page's first use can take milliseconds. If all layers met theirs in one step, every stream would stutter.
    """
    if blocks * block_bytes < 4 * HUGE_PAGE_BYTES:
        return blocks
    counts = range(blocks, blocks + math.ceil(HUGE_PAGE_BYTES / block_bytes))
    return min(counts, key=lambda count: abs(count * block_bytes / HUGE_PAGE_BYTES % 1 - GOLDEN_RATIO))


class KVCache:
    """The scheduler's blocks, and one more for scratch: padding and warm-up steps write there."""

    def __init__(self, backend: Backend, spec: ModelSpec, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.scratch_block = blocks
        stride = blocks + 1
        if backend.device.type == "cpu":
            stride = staggered(stride, block_size * backend.kv_bytes_per_slot(spec.heads))
        memory = backend.allocate_kv(spec.heads, spec.layers * stride * block_size)
        self.layers = list(memory.chunk(spec.layers))
        self._pages = memory.view(spec.layers * stride, -1)  # a block has a page in each layer
        self._pages[blocks::stride] = 0  # trial steps read more of the scratch block than they write
        self._host_blocks: list[Tensor] = []

    def add_swap(self, blocks: int, allocate: Callable[[int], Tensor]) -> None:
        layers = len(self.layers)
        self._pages_of = torch.arange(len(self._pages), device=self._pages.device).view(layers, -1).T.contiguous()
        like = self._pages[:layers]
        in_a_slab = max(1, SLAB_BYTES // like.nbytes)
        for first in range(0, blocks, in_a_slab):
            slab = allocate(min(in_a_slab, blocks - first) * like.nbytes)
            self._host_blocks += slab.view(like.dtype).view(-1, *like.shape)

    @torch.inference_mode()
    def transfer(self, plan: StepPlan) -> None:
        # By index: torch would split a strided copy into a launch for every 2 GiB of cache that it spans.
        for transfer in plan.transfers:
            pages, host_block = self._pages_of[transfer.block], self._host_blocks[transfer.host_block]
            if transfer.to_host:
                host_block.copy_(self._pages.index_select(0, pages), non_blocking=True)
            else:
                self._pages.index_copy_(0, pages, host_block.to(pages.device, non_blocking=True))

    def scratch_chunk(self, tokens: int, sequence_id: int = 0, start: int = 0, *, samples: bool = False) -> Chunk:
        blocks = _repeated(self.scratch_block, math.ceil((start + tokens) / self.block_size))
        return Chunk(sequence_id, start, (0,) * tokens, blocks, samples)


@functools.cache
def _repeated(block: int, count: int) -> tuple[int, ...]:
    """The same tuple each time, so that any number of scratch chunks share a row of the `BlockTables`."""
    return (block,) * count
