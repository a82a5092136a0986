"""The memory that a tile holds while it goes through the blocks."""

import math
import mmap

import torch
from torch import Tensor

from headway.engine.models.vision.pace import Pace, Paced
from headway_kernels.encoder_layers import FullAttention

RELEASE_BYTES = 8 << 20  # giving so much back to the system takes about a millisecond


class Activations:
    """Each tensor has a row for each patch. Those of attention have them for each group of heads."""

    def __init__(
        self, places: Tensor, width: int, attention: FullAttention | None, dtype: torch.dtype, pace: Pace
    ) -> None:
        self._maps: list[mmap.mmap] = []
        self._dtype = dtype
        self.places = places  # a patch's row and column
        self.hidden = self._empty(len(places), width)
        if attention:
            groups = attention.heads if pace.head_by_head else 1
            self.qkv = self._empty(groups, len(places), 3 * attention.width // groups)
            self.mixed = self._empty(groups, len(places), attention.width // groups)  # what attention gives

    def put_qkv(self, rows: slice, qkv: Tensor) -> None:
        by_group = qkv.unflatten(1, (3, len(self.qkv), -1)).permute(2, 0, 1, 3)
        self.qkv[:, rows].unflatten(2, (3, -1)).copy_(by_group)

    def take_mixed(self, rows: slice) -> Tensor:
        return self.mixed[:, rows].transpose(0, 1).flatten(1)

    def release(self) -> Paced[None]:
        """Frees the memory bit by bit. All at once, a large image's would take tens of milliseconds."""
        for memory in self._maps:
            for start in range(0, len(memory), RELEASE_BYTES):
                memory.madvise(mmap.MADV_DONTNEED, start, RELEASE_BYTES)
                yield

    def _empty(self, *shape: int) -> Tensor:
        if not self.places.is_cpu:
            return torch.empty(shape, dtype=self._dtype, device=self.places.device)
        self._maps.append(memory := mmap.mmap(-1, math.prod(shape) * self._dtype.itemsize, mmap.MAP_PRIVATE))
        return torch.frombuffer(memory, dtype=self._dtype).view(shape)
