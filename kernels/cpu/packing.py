"""Lays weights out as the panels that native/panel.h reads."""

import contextlib
import mmap

import torch
from torch import Tensor
from torch.nn import functional

from headway_kernels.backend import Matrix

PANEL_WIDTH = 16
WEIGHT_TYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
REGION_BYTES = 64 << 20


class Packer:
    """Packs matrices side by side into large regions: most are too small to get huge pages by themselves."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        if bias is not None:
            bias = pad_to_multiple(bias.float(), 2 * PANEL_WIDTH)
        panels = pad_to_multiple(weight, 2 * PANEL_WIDTH).unflatten(0, (-1, PANEL_WIDTH))
        return Matrix(self._store(panels), weight.shape[1], weight.shape[0], bias)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        halves = [pad_to_multiple(half, PANEL_WIDTH).unflatten(0, (-1, PANEL_WIDTH)) for half in (gate, up)]
        return Matrix(self._store(torch.stack(halves, dim=1).flatten(0, 1)), gate.shape[1], gate.shape[0])

    def _store(self, panels: Tensor) -> Tensor:
        stripes = panels.transpose(1, 2)
        if panels.dtype == torch.bfloat16:
            stripes = stripes.unflatten(2, (2, -1)).transpose(2, 3)  # columns j and j + 8 share a word
        return self._take(stripes.nbytes).view(stripes.dtype).view(stripes.shape).copy_(stripes)

    def _take(self, size: int) -> Tensor:
        if len(self._unused) < size:
            self._unused = map_memory(max(size, REGION_BYTES))
        taken, self._unused = self._unused[:size], self._unused[size:]
        return taken


def pad_to_multiple(tensor: Tensor, multiple: int) -> Tensor:
    """Add rows of zeros."""
    missing = -len(tensor) % multiple
    return functional.pad(tensor, [0, 0] * (tensor.ndim - 1) + [0, missing]) if missing else tensor


def map_memory(size: int) -> Tensor:
    """Bytes that become resident only when written, on huge pages where the system has them."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)
