"""LoRA adapters in slots at fixed addresses, and the two kernels that give each row its own adapter's update.

A slot is one run of memory, so one copy fills it. It begins with two int32 for each part of the matrix: its rank, and
where its weights start. Those are [rank, inputs + the part's outputs], which is `a` beside the transpose of `b`.

A program takes a tile of rows, and goes through the slots that they name. The tiles and the splits of a sum never
depend on the batch, so neither do a row's bits.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway_kernels.backend import LowRank
from headway_kernels.cuda.sizes import divide_up, power_of_two_from
from headway_kernels.gpu import Gpu

TILE_ROWS = tl.constexpr(32)
TILE_INPUTS = tl.constexpr(128)
TILE_OUTPUTS = tl.constexpr(128)
NO_MORE = tl.constexpr(2**30)  # above any slot
MAX_SPLITS = 8
MAX_SPLIT_RANKS = 512  # splits times ranks: higher ranks have enough tiles without, and their sums take more memory
MAX_LANES = 8


@dataclass(frozen=True)
class LoraShape:
    """All that the kernels are compiled for."""

    parts: int
    tile_ranks: int
    rank_tiles: int
    splits: int
    alignment: int  # which divides the inputs, and each part's outputs


class CudaLoraSlots:
    """The `LoraSlots` of a GPU."""

    def __init__(
        self, gpu: Gpu, dtype: torch.dtype, inputs: int, widths: Sequence[int], slots: int, max_rank: int
    ) -> None:
        self._gpu = gpu
        self._inputs, self._widths, self._max_rank = inputs, list(widths), max_rank
        tile_ranks = min(max(power_of_two_from(max_rank), 16), 32)
        splits = max(min(MAX_SPLITS, MAX_SPLIT_RANKS // max_rank, inputs // (2 * TILE_INPUTS.value)), 1)
        alignment = math.gcd(16, inputs, *widths)
        self._shape = LoraShape(len(widths), tile_ranks, divide_up(max_rank, tile_ranks), splits, alignment)
        self._header_size = 16 * divide_up(4 * len(widths), 16)
        size = self._header_size + 16 * divide_up(max_rank * sum(inputs + width for width in widths), 16)
        self._slots = torch.zeros(slots, size, dtype=dtype, device=gpu.device)
        self._columns = gpu.upload(torch.tensor([0, *itertools.accumulate(widths)], dtype=torch.int32))
        self.apply(self._slots.new_empty(0, inputs), self._slots.new_empty(0, dtype=torch.int64))  # this compiles

    def pack(self, parts: Sequence[LowRank | None]) -> Tensor:
        header, blocks = torch.zeros(self._header_size // 2, dtype=torch.int32), list[Tensor]()
        for number, (part, width) in enumerate(zip(parts, self._widths, strict=True)):
            if part:
                self._check(part, width)
                header[2 * number], header[2 * number + 1] = len(part.a), self._header_size + sum(map(len, blocks))
                blocks.append(torch.cat([part.a, part.b.T], dim=1).to(self._slots.dtype).flatten())
        whole = torch.cat([header.view(torch.uint8), *(block.view(torch.uint8) for block in blocks)])
        return self._gpu.allocate_on_host(len(whole)).copy_(whole).view(self._slots.dtype)

    @torch.inference_mode()
    def put(self, slot: int, packed: Tensor | None) -> None:
        if packed is None:
            self._slots[slot, : self._header_size].zero_()
        else:
            self._slots[slot, : len(packed)].copy_(packed, non_blocking=True)

    def apply(self, x: Tensor, row_slots: Tensor) -> Tensor:
        shape, rows, tiles = self._shape, len(x), divide_up(len(x), TILE_ROWS.value)
        # A short step has few tiles, each with many adapters. So several programs, its lanes, share a tile's slots.
        lanes = max(min(len(self._slots), MAX_LANES // max(tiles, 1)), 1)
        out = x.new_empty(rows, sum(self._widths))
        low = x.new_empty(rows, shape.parts, shape.splits, shape.rank_tiles * shape.tile_ranks, dtype=torch.float32)
        common = low, self._slots, self._slots.shape[1], self._columns, row_slots, rows, lanes, self._inputs, shape
        lora_shrink[tiles * lanes, shape.rank_tiles * shape.splits, shape.parts](x.contiguous(), *common)
        grid = tiles * lanes, divide_up(max(self._widths), TILE_OUTPUTS.value), shape.parts
        lora_expand[grid](out, *common, num_stages=2)  # its loop is short
        return out

    def _check(self, part: LowRank, width: int) -> None:
        rank, shapes = len(part.a), (tuple(part.a.shape), tuple(part.b.shape))
        if rank > self._max_rank or shapes != ((rank, self._inputs), (width, rank)):
            raise ValueError(
                f"matrices of shapes {shapes} don't fit {self._inputs} inputs, {width} outputs "
                f"and a rank of at most {self._max_rank}"
            )


@triton.jit(do_not_specialize=["rows", "lanes"], do_not_specialize_on_alignment=["row_slots"])
def lora_shrink(
    x: tl.tensor,
    low: tl.tensor,
    slots: tl.tensor,
    slot_size: tl.tensor,
    columns: tl.tensor,
    row_slots: tl.tensor,
    rows: tl.tensor,
    lanes: tl.tensor,
    inputs: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """x A' into `low`, as far as each row's rank. Grid: (tiles of rows and lanes, tiles of ranks and splits, parts)."""
    own_rows, waiting = _own_rows(row_slots, rows, lanes)
    first_rank, split = tl.program_id(1) // SHAPE.splits * SHAPE.tile_ranks, tl.program_id(1) % SHAPE.splits
    ranks, own_inputs = first_rank + tl.arange(0, SHAPE.tile_ranks)[None, :], tl.arange(0, TILE_INPUTS)
    _, width = _own_columns(columns, SHAPE)
    slot = tl.min(waiting)
    while slot < NO_MORE:
        is_row = (waiting == slot)[:, None]
        rank, weights = _own_weights(slots, slot_size, slot, SHAPE)
        if first_rank < rank:
            sums = tl.full([TILE_ROWS, SHAPE.tile_ranks], 0, tl.float32)
            for tile in range(split, tl.cdiv(inputs, TILE_INPUTS), SHAPE.splits):
                at = tile * TILE_INPUTS + own_inputs
                left = tl.load(x + own_rows * inputs + at[None, :], is_row & (at[None, :] < inputs), 0.0)
                a = tl.load(
                    weights + ranks * (inputs + width) + at[:, None], (ranks < rank) & (at[:, None] < inputs), 0.0
                )
                sums = tl.dot(left, a, sums)
            tl.store(_low_at(low, own_rows, split, SHAPE) + ranks, sums, is_row)
        waiting = tl.where(waiting == slot, NO_MORE, waiting)
        slot = tl.min(waiting)


@triton.jit(do_not_specialize=["rows", "lanes"], do_not_specialize_on_alignment=["row_slots"])
def lora_expand(
    out: tl.tensor,
    low: tl.tensor,
    slots: tl.tensor,
    slot_size: tl.tensor,
    columns: tl.tensor,
    row_slots: tl.tensor,
    rows: tl.tensor,
    lanes: tl.tensor,
    inputs: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """`low` B', or zeros for a row without an update. Grid: (tiles of rows and lanes, tiles of outputs, parts)."""
    first_column, width = _own_columns(columns, SHAPE)
    if tl.program_id(1) * TILE_OUTPUTS >= width:
        return
    own_rows, waiting = _own_rows(row_slots, rows, lanes)
    own_outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    outputs = _aligned(tl.load(columns + SHAPE.parts), SHAPE)
    slot = tl.min(waiting)
    while slot < NO_MORE:
        is_row = (waiting == slot)[:, None]
        rank, weights = _own_weights(slots, slot_size, slot, SHAPE)
        sums = tl.full([TILE_ROWS, TILE_OUTPUTS], 0, tl.float32)
        for tile in range(tl.cdiv(rank, SHAPE.tile_ranks)):
            ranks = tile * SHAPE.tile_ranks + tl.arange(0, SHAPE.tile_ranks)
            left = tl.full([TILE_ROWS, SHAPE.tile_ranks], 0, tl.float32)
            for split in tl.static_range(tl.constexpr(SHAPE.splits)):
                left += tl.load(_low_at(low, own_rows, split, SHAPE) + ranks[None, :], is_row, 0.0)
            at = ranks[:, None] * (inputs + width) + inputs + own_outputs
            b = tl.load(weights + at, (ranks[:, None] < rank) & (own_outputs < width), 0.0)
            sums = tl.dot(left.to(b.dtype), b, sums)
        tl.store(out + own_rows * outputs + first_column + own_outputs, sums, is_row & (own_outputs < width))
        waiting = tl.where(waiting == slot, NO_MORE, waiting)
        slot = tl.min(waiting)


@triton.jit
def _own_rows(row_slots: tl.tensor, rows: tl.tensor, lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tile's rows as a column, and their slots. Those that aren't this lane's are `NO_MORE`."""
    own_rows = tl.program_id(0) // lanes * TILE_ROWS + tl.arange(0, TILE_ROWS)
    slots = tl.load(row_slots + own_rows, own_rows < rows, NO_MORE).to(tl.int32)
    return own_rows[:, None].to(tl.int64), tl.where((slots + lanes) % lanes == tl.program_id(0) % lanes, slots, NO_MORE)


@triton.jit
def _own_columns(columns: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The part's first output, and how many it has."""
    first = _aligned(tl.load(columns + tl.program_id(2)), SHAPE)
    return first, _aligned(tl.load(columns + tl.program_id(2) + 1), SHAPE) - first


@triton.jit
def _own_weights(
    slots: tl.tensor, slot_size: tl.tensor, slot: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The part's rank in this slot, which is 0 for `NO_ADAPTER`, and its weights."""
    own = slots + slot.to(tl.int64) * slot_size
    header = own.to(tl.pointer_type(tl.int32)) + 2 * tl.program_id(2)
    return tl.load(header, slot >= 0, 0), own + _aligned(tl.load(header + 1, slot >= 0, 0), SHAPE)


@triton.jit
def _low_at(low: tl.tensor, own_rows: tl.tensor, split: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """`low` is [rows, parts, splits, ranks]."""
    vectors = (own_rows * SHAPE.parts + tl.program_id(2)) * SHAPE.splits + split
    return low + vectors * (SHAPE.rank_tiles * SHAPE.tile_ranks)


@triton.jit
def _aligned(number: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The same number, in a form that shows the compiler its alignment, without which loads would be narrow."""
    return number // SHAPE.alignment * SHAPE.alignment
