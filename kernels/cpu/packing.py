"""Lays weights out as native/panel.h and native/groups.h read them."""

import contextlib
import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from headway_kernels.backend import GROUP_SIZE, Matrix, Quantized, Quantizer

PANEL_WIDTH = 16
PAIR_WIDTH = 2 * PANEL_WIDTH
REGION_BYTES = 64 << 20


class Packer:
    """Packs matrices side by side into large regions: most are too small to get huge pages by themselves."""

    def __init__(self, threads: int, *, byte_dots: bool) -> None:
        self._threads = threads
        self._byte_dots = byte_dots
        self._unused = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, bias: Tensor | None, quantize: Quantizer | None) -> Matrix:
        bias = None if bias is None else padded(bias.float(), PAIR_WIDTH)
        return replace(self._store(padded(weight, PAIR_WIDTH), quantize, len(weight)), bias=bias)

    def pack_gated(self, gate: Tensor, up: Tensor, quantize: Quantizer | None) -> Matrix:
        halves = [padded(half, PANEL_WIDTH).unflatten(0, (-1, PANEL_WIDTH)) for half in (gate, up)]
        return self._store(torch.stack(halves, dim=1).flatten(0, 2), quantize, len(gate))

    def _store(self, weight: Tensor, quantize: Quantizer | None, outputs: int) -> Matrix:
        if not quantize:
            blocks = _panels(weight, PANEL_WIDTH, together=2 if weight.dtype == torch.bfloat16 else 1)
            return Matrix(self._copy(blocks).view(weight.dtype), weight.shape[1], outputs)
        quantized = quantize(weight)
        if quantized.group_scales is not None:
            blocks = _nibble_groups(quantized, quantized.group_scales)
        elif self._byte_dots:
            blocks = _panels(quantized.codes, GROUP_SIZE, together=4)
        else:
            blocks = _panels(quantized.codes, PANEL_WIDTH, together=2)
        scales = padded(quantized.input_scales, GROUP_SIZE), quantized.output_scales
        return Matrix(self._copy(blocks), weight.shape[1], outputs, None, scales, quantized.bits)

    def _copy(self, blocks: Tensor) -> Tensor:
        if len(self._unused) < blocks.nbytes:
            self._unused = map_memory(max(blocks.nbytes, REGION_BYTES))
        taken, self._unused = self._unused[: blocks.nbytes], self._unused[blocks.nbytes :]
        packed = taken.view(blocks.dtype).view(blocks.shape)
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(Tensor.copy_, packed.chunk(self._threads), blocks.chunk(self._threads)))
        return packed


def _panels(weight: Tensor, terms: int, *, together: int) -> Tensor:
    """A view as [pair, block, panel, step, column]. `together` neighbouring terms form one element."""
    whole = padded(weight.T, terms).T.contiguous()
    if together > 1:  # they are moved as one number, which is several times quicker
        whole = whole.view(torch.int16 if together * whole.itemsize == 2 else torch.int32)
    blocks: Tensor = whole.unflatten(0, (-1, 2, PANEL_WIDTH)).unflatten(3, (-1, terms // together))
    return blocks.permute(0, 3, 1, 4, 2)


def _nibble_groups(quantized: Quantized, scales: Tensor) -> Tensor:
    """The words of `NibbleGroup`s, as [pair, group, word]."""
    steps = _panels(quantized.codes + 2 ** (quantized.bits - 1), GROUP_SIZE, together=4)
    low = steps & 0x0F0F0F0F
    lines = [low[:, :, :, 0::2] | low[:, :, :, 1::2] << 4]
    if quantized.bits == 6:
        high = (steps >> 4 & 0x03030303).unflatten(3, (2, 4)).unbind(4)
        lines.append(high[0] | high[1] << 2 | high[2] << 4 | high[3] << 6)
    scales = scales.unflatten(0, (-1, PAIR_WIDTH)).transpose(1, 2).flatten().view(torch.int32)
    return torch.cat([scales.view(*steps.shape[:2], -1), torch.cat(lines, dim=3).flatten(2)], dim=2)


def padded(tensor: Tensor, multiple: int) -> Tensor:
    """Add rows of zeros."""
    missing = -len(tensor) % multiple
    return functional.pad(tensor, [0, 0] * (tensor.ndim - 1) + [0, missing]) if missing else tensor


def map_memory(size: int, *, huge_pages: bool = True) -> Tensor:
    """Bytes that become resident only when written. Not every system has huge pages."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)
