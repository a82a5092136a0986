"""A matrix product whose bits don't depend on the batch, in place of cuBLAS, which splits sums as the shape suggests.

Each output has one accumulator, to which the matrix units add 16 inputs at a time, in order. A tile's sides only decide
which outputs are computed together, so they may follow the batch. The weights are the left operand, with 64 rows or
more, so that a single token gets the same kind of instruction as a long prompt.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headway_kernels.backend import Matrix
from headway_kernels.gpu import Gpu

TERMS = tl.constexpr(64)  # inputs in one `tl.dot`


class Tiling(NamedTuple):
    outputs: int
    rows: int
    dots: int  # in a turn of the loop: small tiles take two, to keep enough bytes in flight
    warps: int
    stages: int  # at most: a small GPU has shared memory for fewer


TILINGS = (
    Tiling(outputs=64, rows=16, dots=2, warps=4, stages=5),
    Tiling(outputs=64, rows=64, dots=2, warps=4, stages=5),
    Tiling(outputs=128, rows=64, dots=1, warps=4, stages=4),
    Tiling(outputs=128, rows=128, dots=1, warps=8, stages=4),
    Tiling(outputs=128, rows=256, dots=1, warps=8, stages=4),
)


class InvariantMatmul:
    """Launches `multiply` with the tiling that suits the batch."""

    def __init__(self, gpu: Gpu) -> None:
        self._multiprocessors = gpu.multiprocessors
        self._shared_bytes = gpu.shared_bytes

    def prepare(self, matrix: Matrix) -> None:
        """Compiles every tiling for this kind of matrix, since the steps at start-up would meet only some."""
        no_rows = matrix.data.new_empty(0, matrix.in_features)
        for tiling in TILINGS:
            self.linear(no_rows, matrix, tiling)

    def linear(self, x: Tensor, matrix: Matrix, tiling: Tiling | None = None) -> Tensor:
        rows, (outputs, inputs) = x.shape[0], matrix.data.shape
        tiling = tiling or choose_tiling(rows, outputs, self._multiprocessors)
        stage_bytes = (tiling.outputs + tiling.rows) * tiling.dots * TERMS.value * x.itemsize
        out = x.new_empty(rows, outputs)
        multiply[-(-rows // tiling.rows), -(-outputs // tiling.outputs)](
            *(
                out,
                x.contiguous(),
                matrix.data,
                matrix.bias,
                rows,
                outputs,
                inputs,
                tiling.rows,
                tiling.outputs,
                tiling.dots,
            ),
            num_warps=tiling.warps,
            num_stages=min(tiling.stages, self._shared_bytes // stage_bytes),
        )
        return out


@functools.cache
def choose_tiling(rows: int, outputs: int, multiprocessors: int) -> Tiling:
    """The one with which the busiest multiprocessor loads the least. Even the largest tiles are bound by that."""

    def vectors_loaded(tiling: Tiling) -> int:
        programs = -(-rows // tiling.rows) * -(-outputs // tiling.outputs)
        return -(-programs // multiprocessors) * (tiling.rows + tiling.outputs)

    return min(TILINGS, key=vectors_loaded)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    DOTS: tl.constexpr,
) -> None:
    """x W' + bias, which may be None. Grid: (tiles of rows, tiles of outputs), so that neighbours share weights."""
    first_row, first_output = tl.program_id(0) * TILE_ROWS, tl.program_id(1) * TILE_OUTPUTS
    own_rows, own_outputs = tl.arange(0, TILE_ROWS)[None, :], tl.arange(0, TILE_OUTPUTS)[:, None]
    is_row, is_output = own_rows < rows - first_row, own_outputs < outputs - first_output
    x += first_row.to(tl.int64) * inputs
    weight += first_output.to(tl.int64) * inputs
    sums = sum_plain(weight, own_outputs * inputs, is_output, x, own_rows * inputs, is_row, inputs, DOTS)
    if bias is not None:
        sums += tl.load(bias + first_output + own_outputs, is_output, 0.0).to(tl.float32)
    out += first_row.to(tl.int64) * outputs + first_output
    tl.store(out + (own_rows * outputs + own_outputs), sums, is_row & is_output)


@triton.jit
def sum_plain(
    weight: tl.tensor,
    output_starts: tl.tensor,
    is_output: tl.tensor,
    x: tl.tensor,
    row_starts: tl.tensor,
    is_row: tl.tensor,
    inputs: tl.tensor,
    DOTS: tl.constexpr,
) -> tl.tensor:
    """A tile's sums, as [outputs, rows]. The starts are offsets, as [outputs, 1] and [1, rows]."""
    terms = tl.arange(0, TERMS)
    sums = tl.full([output_starts.shape[0], row_starts.shape[1]], 0, tl.float32)
    for first in range(0, inputs, DOTS * TERMS):
        for dot in tl.static_range(DOTS):
            start = first + dot * TERMS
            is_term = terms < inputs - start
            left = tl.load(weight + start + (output_starts + terms[None, :]), is_term[None, :] & is_output, 0.0)
            right = tl.load(x + start + (row_starts + terms[:, None]), is_row & is_term[:, None], 0.0)
            sums = tl.dot(left, right, sums)
    return sums
