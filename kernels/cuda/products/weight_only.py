"""Products of 16-bit activations with quantised weights of any kind, which the kernel decodes in its registers."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway_kernels.cuda.products import codes, tiles
from headway_kernels.cuda.products.codes import CodeMatrix, Encoding
from headway_kernels.cuda.products.tiles import CHUNK, CHUNK_TERMS, TileLauncher, Tiling
from headway_kernels.cuda.sizes import divide_up
from headway_kernels.quantized import Quantized

TILINGS = (
    Tiling(outputs=64, rows=16, warps=4, stages=5, resident=4, max_splits=8),
    Tiling(outputs=64, rows=64, warps=4, stages=4, resident=2, max_splits=4),
    Tiling(outputs=128, rows=128, warps=8, stages=4, resident=1, max_splits=4),
)
MAX_FUSED_ROWS = 512  # with more, cuBLAS's higher rate should repay a 16-bit copy of the weights
MAX_WIDENED_BYTES = 256 << 20
WIDENED_TILE = 32
ARRANGED_TILE = 1024


class WeightOnlyMatmul:
    """Packs a `CodeMatrix`, multiplies by it, and reads its rows."""

    def __init__(self, launcher: TileLauncher) -> None:
        self._launcher = launcher
        self.tilings = functools.cache(self._fit_tilings)

    def pack(self, weight: Quantized, bias: Tensor | None) -> CodeMatrix:
        """It also compiles every kernel for this kind of matrix, since the steps at start-up would meet only some."""
        matrix = codes.pack_codes(weight, bias, self._launcher.dtype, self._launcher.device)
        no_rows = matrix.data.new_empty(0, matrix.in_features, dtype=self._launcher.dtype)
        for tiling in self.tilings(matrix.encoding):
            self.linear(no_rows, matrix, tiling)
        self._widen(matrix.data.new_empty(0, dtype=torch.int64), matrix)
        return matrix

    def linear(self, x: Tensor, matrix: CodeMatrix, tiling: Tiling | None = None) -> Tensor:
        x, rows, launcher = _arranged(x.contiguous(), matrix), len(x), self._launcher
        if rows > MAX_FUSED_ROWS and not (tiling or launcher.deterministic):
            return self._multiply_widened(x, matrix)
        tiling = tiling or launcher.choose(self.tilings(matrix.encoding), rows, matrix.data.shape[1])
        operands = matrix.high_bits, matrix.factors, matrix.output_scales, matrix.bias, x, matrix.terms, matrix.encoding
        return launcher.launch(multiply_codes, tiling, rows, matrix.data, *operands)

    def embed(self, token_ids: Tensor, table: CodeMatrix) -> Tensor:
        rows = self._widen(token_ids.contiguous(), table)
        if table.input_scales is not None:
            rows *= table.input_scales
        return rows if table.places is None else rows.index_select(1, table.places)

    def _multiply_widened(self, x: Tensor, matrix: CodeMatrix) -> Tensor:
        out, at_once = x.new_empty(len(x), matrix.data.shape[1]), MAX_WIDENED_BYTES // x[0].nbytes // 16 * 16
        outputs = torch.arange(out.shape[1], device=x.device)
        for own, columns in zip(outputs.split(at_once), out.split(at_once, dim=1), strict=True):
            torch.mm(x, self._widen(own, matrix).T, out=columns)
        return out if matrix.bias is None else out.add_(matrix.bias)

    def _widen(self, wanted: Tensor, matrix: CodeMatrix) -> Tensor:
        """The terms' weights of these outputs, without input scales."""
        chunks, outputs, _ = matrix.data.shape
        out = wanted.new_empty(len(wanted), matrix.terms, dtype=self._launcher.dtype)
        widen_codes[divide_up(len(wanted), WIDENED_TILE), chunks](
            *(out, wanted, len(wanted), matrix.data, matrix.high_bits, matrix.factors, matrix.output_scales),
            *(outputs, matrix.terms, matrix.encoding, WIDENED_TILE),
        )
        return out

    def _fit_tilings(self, encoding: Encoding) -> list[Tiling]:
        output_bytes, row_bytes = encoding.chunk_bytes, 2 * CHUNK_TERMS
        return [self._launcher.fit(each, each.outputs * output_bytes + each.rows * row_bytes) for each in TILINGS]


def _arranged(x: Tensor, matrix: CodeMatrix) -> Tensor:
    if matrix.order is None and matrix.input_scales is None:
        return x
    out = x.new_empty(len(x), matrix.terms)
    arrange_inputs[len(x), divide_up(matrix.terms, ARRANGED_TILE)](
        out, x, matrix.order, matrix.input_scales, matrix.in_features, matrix.terms, ARRANGED_TILE
    )
    return out


@triton.jit(do_not_specialize=["rows", "chunks", "span"])
def multiply_codes(
    out: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    weights: tl.tensor,
    high_bits: tl.tensor,
    factors: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    terms: tl.tensor,
    ENCODING: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """x W' + bias, for `TileLauncher`. x has a column for each term."""
    own_rows, own_outputs, first, end = tiles.own_tile(chunks, span, TILING)
    own_outputs = tl.minimum(own_outputs, outputs - 1)  # what lies past the end is computed, but not stored
    x += (tl.program_id(0) * TILING.rows).to(tl.int64) * terms
    starts, is_row = tl.arange(0, TILING.rows) * terms, own_rows < rows
    sums = sum_codes(weights, high_bits, factors, own_outputs, outputs, x, starts, is_row, terms, first, end, ENCODING)
    sums *= tl.load(output_scales + own_outputs)[:, None]
    tiles.finish(sums, out, parts, arrivals, bias, rows, outputs, TILING)


@triton.jit
def sum_codes(
    weights: tl.tensor,
    high_bits: tl.tensor,
    factors: tl.tensor,
    own_outputs: tl.tensor,
    outputs: tl.tensor,
    x: tl.tensor,
    row_starts: tl.tensor,
    is_row: tl.tensor,
    terms: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    """A tile's sums over the chunks from `first` up to `end`, as [outputs, rows], and without output scales."""
    own_terms = tl.arange(0, CHUNK)[:, None]
    x_offsets = row_starts[None, :] + own_terms
    sums = tl.full([own_outputs.shape[0], row_starts.shape[0]], 0, tl.float32)
    for chunk in range(first, end):
        right = tl.load(x + chunk * CHUNK + x_offsets, is_row[None, :] & (own_terms < terms - chunk * CHUNK), 0.0)
        left = codes.decode(weights, high_bits, factors, chunk * outputs + own_outputs, right.dtype, ENCODING)
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["wanted"])
def widen_codes(
    out: tl.tensor,
    wanted: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    high_bits: tl.tensor,
    factors: tl.tensor,
    output_scales: tl.tensor,
    outputs: tl.tensor,
    terms: tl.tensor,
    ENCODING: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Grid: (tiles of the wanted outputs, chunks)."""
    rows, chunk = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1)
    own_outputs = tl.load(wanted + rows, rows < count, 0).to(tl.int32)
    values = codes.decode(weights, high_bits, factors, chunk * outputs + own_outputs, out.dtype.element_ty, ENCODING)
    values = values.to(tl.float32) * tl.load(output_scales + own_outputs)[:, None]
    own_terms = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    tl.store(
        out + rows[:, None].to(tl.int64) * terms + own_terms, values, (rows[:, None] < count) & (own_terms < terms)
    )


@triton.jit
def arrange_inputs(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    input_scales: tl.tensor,
    inputs: tl.tensor,
    terms: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Grid: (rows, tiles of terms)."""
    row = tl.program_id(0).to(tl.int64)
    arrange_row(out + row * terms, x + row * inputs, order, input_scales, terms, TILE)


@triton.jit
def arrange_row(
    out: tl.tensor, x: tl.tensor, order: tl.tensor, input_scales: tl.tensor, terms: tl.tensor, TILE: tl.constexpr
) -> None:
    """Gives each term of this program's tile its input, times its scale. The order or the scales may be None."""
    own_terms = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = own_terms < terms
    if order is not None:
        sources = tl.load(order + own_terms, inside, -1)
        values = tl.load(x + sources, sources >= 0, 0.0)
    else:
        values = tl.load(x + own_terms, inside, 0.0)
    if input_scales is not None:
        values = values.to(tl.float32) * tl.load(input_scales + own_terms, inside, 0.0)
    tl.store(out + own_terms, values, inside)
