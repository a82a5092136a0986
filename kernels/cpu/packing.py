"""Lays weights out as panel.h, groups.h and scales.h in native/products/ read them."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from headway_kernels.cpu.descriptors import Layout, PackedFactor, PackedMatrix, Part, Role
from headway_kernels.layers import Activation
from headway_kernels.quantized import Factor, Quantized, Weight, join_alike, map_outputs, padded

PANEL_WIDTH = 16
PAIR_WIDTH = 2 * PANEL_WIDTH
LONG_GROUP, SHORT_GROUP = 32, 16  # terms
LINE_BYTES = 64
REGION_BYTES = 64 << 20
THREADED_BYTES = 1 << 20  # a smaller copy is over before another thread has woken
FP8_AS_HALF = 2.0**8  # an FP8 code's value over that of the same bits in a float16
INT16_MAX = 2**15 - 1
INT16_COLUMN_LENGTH = 2**16  # at most, so that no sum overflows: see native/products/int16.h

FLOAT_LAYOUTS = {torch.bfloat16: Layout.BFLOAT16, torch.float16: Layout.FLOAT16, torch.float32: Layout.FLOAT32}
INTEGER_LAYOUTS = {  # by bits, or "table", and the terms in a group
    (4, LONG_GROUP): Layout.BITS_4,
    (5, LONG_GROUP): Layout.BITS_5,
    (6, LONG_GROUP): Layout.BITS_6,
    (8, LONG_GROUP): Layout.BITS_8,
    ("table", LONG_GROUP): Layout.TABLE,
    (6, SHORT_GROUP): Layout.BITS_6_SHORT,
    ("table", SHORT_GROUP): Layout.TABLE_SHORT,
}


class Packer:
    """Packs matrices side by side into large regions: most are too small to get huge pages by themselves.

    A region is freed with the last of its matrices.
    """

    def __init__(self, threads: int, *, byte_dots: bool, region_bytes: int = REGION_BYTES) -> None:
        self._threads = threads
        self._byte_dots = byte_dots
        self._region_bytes = region_bytes
        self._unused = torch.empty(0, dtype=torch.uint8)

    def pack(self, weights: Sequence[Weight], bias: Tensor | None = None) -> PackedMatrix:
        parts = [self._pack_part(each) for each in join_alike(weights)]
        return PackedMatrix.of(parts, weights[0].shape[1], bias)

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None, activation: Activation) -> PackedMatrix:
        """Alike halves are interleaved panel by panel, so that the activation is applied in registers."""
        (outputs, inputs), halves = gate.shape, join_alike([gate, up])
        if len(halves) > 1:
            gates, ups = map(self._pack_part, halves)
            return PackedMatrix.of([gates, replace(ups, role=Role.UPS)], inputs, bias, activation)

        def interleave(both: Tensor) -> Tensor:
            panels = [padded(half, PANEL_WIDTH).unflatten(0, (-1, PANEL_WIDTH)) for half in both.chunk(2)]
            return torch.stack(panels, dim=1).flatten(0, 2)

        part = replace(self._pack_part(map_outputs(halves[0], interleave)), columns=outputs, role=Role.GATES_AND_UPS)
        return PackedMatrix.of([part], inputs, bias, activation)

    def pack_as_int16(self, weight: Tensor, bias: Tensor | None) -> PackedMatrix:
        """Rounds each output's weights to integers that are as fine as they can be."""
        (columns, depth), whole = weight.shape, padded(weight, PAIR_WIDTH).float()
        longest = 0.999 * INT16_COLUMN_LENGTH - math.sqrt(depth) / 2  # less what rounding may add
        units = torch.maximum(whole.norm(dim=1) / longest, whole.abs().amax(dim=1) / INT16_MAX).clamp(min=1e-18)
        blocks = _panels((whole / units[:, None]).round_().short(), PANEL_WIDTH, together=2)
        return PackedMatrix.of(
            [Part(self._copy(blocks), Layout.INT16, depth, columns, column_scales=units)], depth, bias
        )

    def pack_low_rank(self, weight: Tensor) -> Part:
        """For native/products/lora.h alone, where a last panel has no padding for a partner."""
        blocks, (columns, depth) = _float_panels(padded(weight, PAIR_WIDTH)), weight.shape
        last = blocks[-1, :, : math.ceil((columns % PAIR_WIDTH or PAIR_WIDTH) / PANEL_WIDTH)]
        packed = self._copy(torch.cat([blocks[:-1].flatten(), last.flatten()]))
        return Part(packed, FLOAT_LAYOUTS[weight.dtype], depth, columns)

    def _pack_part(self, weight: Weight) -> Part:
        columns, whole = weight.shape[0], map_outputs(weight, lambda tensor: padded(tensor, PAIR_WIDTH))
        if isinstance(whole, Quantized):
            return self._pack_codes(_in_a_layout(whole), columns)
        return Part(self._copy(_float_panels(whole)), FLOAT_LAYOUTS[whole.dtype], whole.shape[1], columns)

    def _pack_codes(self, weight: Quantized, columns: int) -> Part:
        outputs, depth = weight.codes.shape
        column_scales = torch.ones(outputs) if weight.output_scales is None else weight.output_scales.contiguous()
        terms = SHORT_GROUP if weight.group_size % LONG_GROUP else LONG_GROUP
        if weight.is_fp8:
            layout, blocks = Layout.FP8, _panels(weight.codes.view(torch.uint8), PANEL_WIDTH, together=2)
            terms, column_scales = weight.group_size or depth + -depth % PANEL_WIDTH, column_scales * FP8_AS_HALF
        elif weight.bits == 8 and not (weight.scales or weight.offsets):
            shape = (LONG_GROUP, 4) if self._byte_dots else (PANEL_WIDTH, 2)
            layout, blocks = Layout.INT8, _panels(weight.codes, *shape)
        else:
            layout, blocks = INTEGER_LAYOUTS["table" if weight.table else weight.bits, terms], _lines(weight, terms)
        return Part(
            *(self._copy(blocks), layout, depth, columns),
            order=None if weight.order is None else weight.order.int(),
            term_scales=None if weight.input_scales is None else padded(weight.input_scales, LONG_GROUP),
            column_scales=column_scales,
            group_terms=terms,
            zero_point=weight.zero_point,
            table=weight.table or (),
            scales=tuple(self._pack_factor(each, terms) for each in weight.scales),
            offsets=tuple(self._pack_factor(each, terms) for each in weight.offsets),
        )

    def _pack_factor(self, factor: Factor, terms: int) -> PackedFactor:
        values = factor.values.unflatten(0, (-1, 2, PANEL_WIDTH)).permute(0, 3, 1, 2)
        if values.dtype == torch.bfloat16:  # a word holds a column of each panel
            values = values.transpose(2, 3)
        return PackedFactor(self._copy(values), math.ceil(factor.group_size / terms))

    def _copy(self, blocks: Tensor) -> Tensor:
        size = blocks.nbytes
        if len(self._unused) < size:
            self._unused = map_memory(max(size, self._region_bytes))
        taken, self._unused = self._unused[:size], self._unused[size + -size % LINE_BYTES :]
        packed = taken.view(blocks.dtype).view(blocks.shape)
        if size < THREADED_BYTES:
            return packed.copy_(blocks)
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(Tensor.copy_, packed.chunk(self._threads), blocks.chunk(self._threads)))
        return packed


def _in_a_layout(weight: Quantized) -> Quantized:
    """The same weights, in one of the few forms that the kernels are compiled for."""
    if weight.group_size % LONG_GROUP == 0:
        return weight
    if weight.group_size % SHORT_GROUP or (weight.bits == 8 and not weight.is_fp8):
        return weight.regrouped(LONG_GROUP)
    if weight.bits == 4 and not weight.table:
        return replace(weight, table=tuple(code - weight.zero_point for code in range(16)), zero_point=0)
    return replace(weight, bits=6) if weight.bits == 5 else weight


def _panels(weight: Tensor, terms: int, together: int) -> Tensor:
    """A view as [pair, block, panel, step, column]. `together` neighbouring terms form one element."""
    whole = padded(weight.T, terms).T.contiguous()
    if together > 1:  # they are moved as one number, which is several times quicker
        whole = whole.view(torch.int16 if together * whole.itemsize == 2 else torch.int32)
    blocks: Tensor = whole.unflatten(0, (-1, 2, PANEL_WIDTH)).unflatten(3, (-1, terms // together))
    return blocks.permute(0, 3, 1, 4, 2)


def _float_panels(weight: Tensor) -> Tensor:
    return _panels(weight, PANEL_WIDTH, together=2 if weight.dtype == torch.bfloat16 else 1)


def _lines(weight: Quantized, terms: int) -> Tensor:
    """The words of groups.h's codes, as [pair, group, panel, line, column]."""
    steps = _panels(weight.codes, terms, together=4)
    if weight.bits == 8:
        return steps
    if weight.bits == 4:
        return _squeezed(steps, 4)
    return torch.cat([_squeezed(steps & 0x0F0F0F0F, 4), _squeezed(steps >> 4 & 0x03030303, weight.bits - 4)], dim=3)


def _squeezed(steps: Tensor, bits: int) -> Tensor:
    """Puts as many steps into a line as its bytes hold, with the first in the lowest bits."""
    lines: Tensor
    lines, *others = steps.unflatten(3, (-1, 8 // bits)).unbind(4)
    for number, step in enumerate(others, start=1):
        lines = lines | step << number * bits
    return lines


def map_memory(size: int, *, huge_pages: bool = True) -> Tensor:
    """Bytes that become resident only when written. Not every system has huge pages."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)
