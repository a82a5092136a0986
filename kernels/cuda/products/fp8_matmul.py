"""Products of FP8 weights with activations that are rounded to FP8 too, for which GPUs from sm_89 have matrix units.

Activations get a scale for each row. If the weights have one for each chunk, so do they. No scale spans two rows.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway_kernels.backend import Matrix
from headway_kernels.cuda import fp8
from headway_kernels.cuda.products import tiles
from headway_kernels.cuda.products.codes import multiply_out
from headway_kernels.cuda.products.tiles import CHUNK, CHUNK_TERMS, TileLauncher, Tiling
from headway_kernels.cuda.sizes import divide_up, power_of_two_from, warps_for
from headway_kernels.fp8 import DTYPE
from headway_kernels.quantized import Quantized

MIN_CAPABILITY = 89
TILINGS = (
    Tiling(outputs=64, rows=16, warps=4, stages=5, resident=4, max_splits=8),
    Tiling(outputs=64, rows=64, warps=4, stages=5, resident=2, max_splits=4),
    Tiling(outputs=128, rows=128, warps=8, stages=4, resident=1, max_splits=4),
    Tiling(outputs=128, rows=256, warps=8, stages=4, resident=1, max_splits=1),
)
CHUNKS_ROUNDED_TOGETHER = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Fp8Matrix(Matrix):
    """Its `data` is [chunks, outputs, a chunk's terms]."""

    scales: Tensor  # float32: [chunks, outputs] if `by_chunk`, and otherwise [1, outputs]
    by_chunk: bool

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes


class Fp8Matmul:
    """Packs an `Fp8Matrix`, multiplies by it, and reads its rows."""

    def __init__(self, launcher: TileLauncher) -> None:
        self._launcher = launcher
        self._tilings = [launcher.fit(each, (each.outputs + each.rows) * (CHUNK_TERMS + 4)) for each in TILINGS]

    @staticmethod
    def takes(weight: Quantized) -> bool:
        is_in_place = weight.order is None and weight.input_scales is None
        return weight.is_fp8 and is_in_place and weight.group_size % CHUNK_TERMS == 0

    def tilings(self, matrix: Fp8Matrix) -> list[Tiling]:
        """A chunk's own sums take as many registers again, which the largest tile doesn't leave."""
        return self._tilings[:-1] if matrix.by_chunk else self._tilings

    def pack(self, weight: Quantized, bias: Tensor | None) -> Fp8Matrix:
        """It also compiles every kernel for this kind of matrix, since the steps at start-up would meet only some."""
        (outputs, inputs), device, by_chunk = weight.shape, self._launcher.device, weight.group_size > 0
        scales = multiply_out(weight, weight.scales, CHUNK_TERMS if by_chunk else inputs).T
        if weight.output_scales is not None:
            scales = scales * weight.output_scales
        data = tiles.in_chunks(weight.codes.view(torch.uint8)).view(DTYPE).to(device)
        matrix = Fp8Matrix(data, inputs, outputs, bias, scales=scales.contiguous().to(device), by_chunk=by_chunk)
        for tiling in self.tilings(matrix):
            self.linear(data.new_empty(0, inputs, dtype=self._launcher.dtype), matrix, tiling)
        return matrix

    def linear(self, x: Tensor, matrix: Fp8Matrix, tiling: Tiling | None = None) -> Tensor:
        tiling = tiling or self._launcher.choose(self.tilings(matrix), len(x), matrix.data.shape[1])
        operands = matrix.scales, matrix.bias, *rounded(x.contiguous(), by_chunk=matrix.by_chunk), matrix.by_chunk
        return self._launcher.launch(multiply_fp8, tiling, len(x), matrix.data, *operands)

    def embed(self, token_ids: Tensor, table: Fp8Matrix) -> Tensor:
        chunks = table.data.view(torch.uint8)[:, token_ids].view(DTYPE).float() * table.scales[:, token_ids, None]
        return chunks.transpose(0, 1).flatten(1)[:, : table.in_features].to(self._launcher.dtype).contiguous()


def rounded(x: Tensor, *, by_chunk: bool) -> tuple[Tensor, Tensor]:
    """Its codes as [rows, whole chunks of terms], and their scales as [groups, rows]."""
    (rows, inputs), chunks = x.shape, divide_up(x.shape[1], CHUNK_TERMS)
    groups, terms = chunks if by_chunk else 1, chunks * CHUNK_TERMS
    together, size = (CHUNKS_ROUNDED_TOGETHER, CHUNK_TERMS) if by_chunk else (1, power_of_two_from(terms))
    codes, scales = x.new_empty(rows, terms, dtype=torch.uint8), x.new_empty(groups, rows, dtype=torch.float32)
    warps = warps_for(together * size)
    round_to_fp8[rows, divide_up(groups, together)](codes, scales, x, inputs, terms, together, size, num_warps=warps)
    return codes.view(DTYPE), scales


@triton.jit
def round_to_fp8(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    inputs: tl.tensor,
    terms: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Grid: (rows, runs of groups)."""
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(x + row * inputs + columns, columns < inputs, 0.0).to(tl.float32)
    own_scales = tl.maximum(tl.max(tl.abs(values), 1), fp8.MIN_PEAK) / fp8.LARGEST
    tl.store(scales + groups * tl.num_programs(0) + row, own_scales, groups * SIZE < terms)
    tl.store(codes + row * terms + columns, fp8.to_e4m3(values / own_scales[:, None]), columns < terms)


@triton.jit(do_not_specialize=["rows", "chunks", "span"])
def multiply_fp8(
    out: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    BY_CHUNK: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """x W' + bias, for `TileLauncher`."""
    own_rows, own_outputs, first, end = tiles.own_tile(chunks, span, TILING)
    own_outputs = tl.minimum(own_outputs, outputs - 1)  # what lies past the end is computed, but not stored
    x += (tl.program_id(0) * TILING.rows).to(tl.int64) * chunks * CHUNK
    right = x, tl.arange(0, TILING.rows) * chunks * CHUNK, x_scales + own_rows, own_rows < rows
    sums = sum_fp8(weights, scales, own_outputs, outputs, *right, rows, first, end, BY_CHUNK, TILING.stages)
    tiles.finish(sums, out, parts, arrivals, bias, rows, outputs, TILING)


@triton.jit
def sum_fp8(
    weights: tl.tensor,
    scales: tl.tensor,
    own_outputs: tl.tensor,
    outputs: tl.tensor,
    x: tl.tensor,
    row_starts: tl.tensor,
    row_scales: tl.tensor,
    is_row: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    BY_CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """A tile's scaled sums over the chunks from `first` up to `end`, as [outputs, rows]."""
    own_terms = tl.arange(0, CHUNK)
    x_offsets = row_starts[None, :] + own_terms[:, None]
    weight_offsets = own_outputs[:, None] * CHUNK + own_terms[None, :]
    sums = tl.full([own_outputs.shape[0], row_starts.shape[0]], 0, tl.float32)
    for chunk in tl.range(first, end, num_stages=STAGES):  # naming the stages prefetches the scales too
        left = tl.load(weights + tl.cast(chunk, tl.int64) * outputs * CHUNK + weight_offsets)
        right = tl.load(x + chunk * CHUNK + x_offsets, is_row[None, :], 0.0)
        if BY_CHUNK:
            both = _scales(scales + chunk * outputs + own_outputs, row_scales + chunk * rows, is_row)
            sums = tl.fma(tl.dot(left, right), both, sums)
        else:
            sums = tl.dot(left, right, sums)
    if not BY_CHUNK:
        sums *= _scales(scales + own_outputs, row_scales, is_row)
    return sums


@triton.jit
def _scales(of_outputs: tl.tensor, of_rows: tl.tensor, is_row: tl.tensor) -> tl.tensor:
    return tl.load(of_outputs)[:, None] * tl.load(of_rows, is_row, 0.0)[None, :]
