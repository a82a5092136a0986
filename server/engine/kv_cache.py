"""The KV cache's memory, on the device and in swap."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from headway.engine.models.spec import ModelSpec
from headway.scheduling.plan import Chunk, Transfer
from headway_kernels.backend import Backend

SLAB_BYTES = 256 << 20  # torch rounds a pinned allocation up to a power of two, so swap is taken in such pieces


class KvCache:
    """The scheduler's blocks, and one more for scratch: padding and warm-up steps write there."""

    def __init__(self, backend: Backend, spec: ModelSpec, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.scratch_block = blocks
        memory = backend.allocate_kv(spec.heads, spec.layers * (blocks + 1) * block_size)
        self.layers = list(memory.chunk(spec.layers))
        self._blocks = memory.view(spec.layers, blocks + 1, -1)
        self._host_blocks: list[Tensor] = []

    def add_swap(self, blocks: int, allocate: Callable[[int], Tensor]) -> None:
        like = self._blocks[:, 0]
        in_a_slab = max(1, SLAB_BYTES // like.nbytes)
        for first in range(0, blocks, in_a_slab):
            slab = allocate(min(in_a_slab, blocks - first) * like.nbytes)
            self._host_blocks += slab.view(like.dtype).view(-1, *like.shape)

    @torch.inference_mode()
    def transfer(self, transfers: Iterable[Transfer]) -> None:
        for transfer in transfers:
            block, host_block = self._blocks[:, transfer.block], self._host_blocks[transfer.host_block]
            target, source = (host_block, block) if transfer.to_host else (block, host_block)
            target.copy_(source, non_blocking=True)

    def scratch_chunk(self, tokens: int, sequence_id: int = 0, *, samples: bool = False) -> Chunk:
        blocks = (self.scratch_block,) * math.ceil(tokens / self.block_size)
        return Chunk(sequence_id, 0, (0,) * tokens, blocks, samples)
