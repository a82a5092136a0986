"""Lays weights out as the panels that native/panel.h reads."""

import contextlib
import mmap

import torch
from torch import Tensor
from torch.nn import functional

from headway_kernels.backend import Matrix, Quantizer

PANEL_WIDTH = 16
PAIR_WIDTH = 2 * PANEL_WIDTH
REGION_BYTES = 64 << 20


class Packer:
    """Packs matrices side by side into large regions: most are too small to get huge pages by themselves."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, bias: Tensor | None, quantize: Quantizer | None) -> Matrix:
        data, scales = self._store(padded(weight, PAIR_WIDTH), quantize)
        bias = None if bias is None else padded(bias.float(), PAIR_WIDTH)
        return Matrix(data, weight.shape[1], weight.shape[0], bias, scales)

    def pack_gated(self, gate: Tensor, up: Tensor, quantize: Quantizer | None) -> Matrix:
        halves = [padded(half, PANEL_WIDTH).unflatten(0, (-1, PANEL_WIDTH)) for half in (gate, up)]
        data, scales = self._store(torch.stack(halves, dim=1).flatten(0, 2), quantize)
        return Matrix(data, gate.shape[1], gate.shape[0], None, scales)

    def _store(self, weight: Tensor, quantize: Quantizer | None) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        scales = None
        if quantize:
            weight, inputs, outputs = quantize(weight)
            scales = padded(inputs, PANEL_WIDTH), outputs
        together = 2 if weight.dtype in (torch.bfloat16, torch.int8) else 1  # terms that lie side by side
        pairs = padded(weight.T, PANEL_WIDTH).T.unflatten(0, (-1, 2, PANEL_WIDTH))
        # From [pair, panel, column, block, step, term] to [pair, block, panel, step, column, term].
        blocks = pairs.unflatten(3, (-1, PANEL_WIDTH // together, together)).permute(0, 3, 1, 4, 2, 5)
        return self._take(blocks.nbytes).view(blocks.dtype).view(blocks.shape).copy_(blocks), scales

    def _take(self, size: int) -> Tensor:
        if len(self._unused) < size:
            self._unused = map_memory(max(size, REGION_BYTES))
        taken, self._unused = self._unused[:size], self._unused[size:]
        return taken


def padded(tensor: Tensor, multiple: int) -> Tensor:
    """Add rows of zeros."""
    missing = -len(tensor) % multiple
    return functional.pad(tensor, [0, 0] * (tensor.ndim - 1) + [0, missing]) if missing else tensor


def map_memory(size: int) -> Tensor:
    """Bytes that become resident only when written, on huge pages where the system has them."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)
