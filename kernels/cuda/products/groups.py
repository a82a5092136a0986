"""Sorts a step's rows into tiles that each belong to one matrix of a stack.

A *pair* is a row and one of its matrices, numbered as the elements of [rows, matrices for each row]. The number of
tiles depends on the shapes alone, so some stay empty.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway_kernels.cuda.sizes import divide_up

TILE_ROWS = (16, 64, 128)
NOTHING = tl.constexpr(-1)  # in place of a pair, or of an empty tile's matrix
PAIRS_AT_ONCE = tl.constexpr(4096)
PADDING_AT_ONCE = tl.constexpr(256)


class Groups(NamedTuple):
    """If `period` isn't 0, all rows have the same so many matrices. Then nothing is sorted, and no table is read."""

    pairs: int
    tiles: int
    tile_rows: int
    period: int
    pair_matrices: Tensor  # [pairs], or [period]
    tile_matrices: Tensor  # [tiles], or [period]
    tile_pairs: Tensor  # [tiles, tile rows]


def group_alike(matrices: Tensor, rows: int) -> Groups:
    """For rows that each go to all these matrices."""
    tile_rows, period = _tile_rows_for(rows), len(matrices)
    return Groups(rows * period, divide_up(rows, tile_rows) * period, tile_rows, period, matrices, matrices, matrices)


def group_by_matrix(matrices: Tensor, count: int) -> Groups:
    """`matrices` has each row's own, among `count`."""
    rows, flat = len(matrices), matrices.flatten()
    if rows == 1:
        return group_alike(flat, rows)
    pairs = len(flat)
    tile_rows = _tile_rows_for(min(rows, 3 * pairs // (2 * count)))  # a matrix may well get half as many again
    tiles = min(pairs, pairs // tile_rows + count)
    groups = Groups(pairs, tiles, tile_rows, 0, flat, flat.new_empty(tiles), flat.new_empty(tiles, tile_rows))
    sort_pairs[count,](groups.tile_matrices, groups.tile_pairs, flat, pairs, tile_rows, num_warps=8)
    return groups


def no_groups(tile_rows: int, device: torch.device) -> Groups:
    """For compiling a product without running it."""
    nothing = torch.empty(0, dtype=torch.int64, device=device)
    return Groups(0, 0, tile_rows, 0, nothing, nothing, nothing)


def _tile_rows_for(rows: int) -> int:
    return next((each for each in TILE_ROWS if rows <= each), TILE_ROWS[-1])


@triton.jit(do_not_specialize=["pairs", "tile_rows"])
def sort_pairs(
    tile_matrices: tl.tensor, tile_pairs: tl.tensor, matrices: tl.tensor, pairs: tl.tensor, tile_rows: tl.tensor
) -> None:
    """Grid: (matrices,). Each program counts for itself, and fills the tiles up to the next one's first."""
    matrix, lanes = tl.program_id(0), tl.arange(0, PAIRS_AT_ONCE)
    earlier = tl.full([PAIRS_AT_ONCE], 0, tl.int32)
    for first in range(0, pairs, PAIRS_AT_ONCE):
        earlier += (tl.load(matrices + first + lanes, first + lanes < pairs, matrix) < matrix).to(tl.int32)
    before = tl.sum(earlier, 0)
    first_tile = _first_tile(matrix, before, tile_rows)
    own_pairs = tile_pairs + first_tile * tile_rows

    count = 0
    for first in range(0, pairs, PAIRS_AT_ONCE):
        is_own = tl.load(matrices + first + lanes, first + lanes < pairs, NOTHING) == matrix
        tl.store(own_pairs + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + lanes, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)

    tiles, few = _first_tile(matrix + 1, before + count, tile_rows) - first_tile, tl.arange(0, PADDING_AT_ONCE)
    for first in range(count, tiles * tile_rows, PADDING_AT_ONCE):
        tl.store(own_pairs + first + few, NOTHING, first + few < tiles * tile_rows)
    for first in range(0, tiles, PADDING_AT_ONCE):
        owners = tl.where((first + few) * tile_rows < count, matrix, NOTHING)
        tl.store(tile_matrices + first_tile + first + few, owners, first + few < tiles)


@triton.jit
def own_group(
    tile_matrices: tl.tensor, tile_pairs: tl.tensor, pairs: tl.tensor, period: tl.tensor, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The matrix and the pairs of this program's tile. Any of them may be NOTHING."""
    tile, lanes = tl.program_id(0), tl.arange(0, TILE_ROWS)
    is_sorted, step = period == 0, tl.maximum(period, 1)
    matrix = tl.load(tile_matrices + tl.where(is_sorted, tile, tile % step))
    in_turn = (tile // step * TILE_ROWS + lanes) * step + tile % step
    listed = tl.load(tile_pairs + tile * TILE_ROWS + lanes, is_sorted, NOTHING).to(tl.int32)
    return matrix, tl.where(is_sorted | (in_turn >= pairs), listed, in_turn)


@triton.jit
def _first_tile(matrix: tl.tensor, pairs_before: tl.tensor, tile_rows: tl.tensor) -> tl.tensor:
    """Either number leaves the earlier matrices enough tiles, however they share their pairs."""
    return tl.minimum(pairs_before, pairs_before // tile_rows + matrix)
