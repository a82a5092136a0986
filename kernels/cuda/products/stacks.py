"""Products with a stack of matrices, such as a mixture's experts, in one launch.

The loops are those of the single products, and no sum is split, so a row's bits don't depend on the batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway_kernels.backend import Matrix
from headway_kernels.cuda.products.codes import CodeMatrix, Encoding
from headway_kernels.cuda.products.fp8_matmul import Fp8Matrix, rounded, sum_fp8
from headway_kernels.cuda.products.groups import NOTHING, TILE_ROWS, Groups, no_groups, own_group
from headway_kernels.cuda.products.matmul import TERMS, sum_plain
from headway_kernels.cuda.products.tiles import CHUNK, CHUNK_TERMS, MixedMatrix, TileLauncher, Tiling
from headway_kernels.cuda.products.weight_only import ARRANGED_TILE, arrange_row, sum_codes
from headway_kernels.cuda.rows import activate
from headway_kernels.cuda.sizes import divide_up
from headway_kernels.layers import Activation

TILINGS = (
    Tiling(outputs=64, rows=TILE_ROWS[0], warps=4, stages=5, resident=2, max_splits=1),
    Tiling(outputs=64, rows=TILE_ROWS[1], warps=4, stages=4, resident=2, max_splits=1),
    Tiling(outputs=128, rows=TILE_ROWS[2], warps=8, stages=4, resident=1, max_splits=1),
)
RUN = tl.constexpr(8)  # a thread holds the sums of outputs that are so far apart, so it can have a gate and its value


@dataclass(frozen=True)
class Kind:
    """All that `multiply_stack` is compiled for, besides its tiling and which tensors there are."""

    outputs: int
    terms: int
    first_column: int  # of its outputs among all
    encoding: Encoding | None  # for codes
    is_fp8: bool
    by_chunk: bool  # FP8's scales
    activation: Activation | None = None  # if the kernel applies it

    @property
    def chunks(self) -> int:
        return divide_up(self.terms, CHUNK_TERMS)

    @property
    def columns(self) -> int:
        """How many it writes."""
        return self.outputs // 2 if self.activation else self.outputs


@dataclass(frozen=True)
class Bank:
    """Matrices of one kind, or the same outputs of each. Its tensors are theirs, with one more dimension in front."""

    kind: Kind
    places: Tensor | None  # [the stack's matrices]: each one's number here, or NOTHING. None if all are here
    data: Tensor
    bias: Tensor | None
    scales: Tensor | None
    high_bits: Tensor | None
    factors: Tensor | None
    order: Tensor | None
    input_scales: Tensor | None


@dataclass(frozen=True)
class Stack:
    """A `MatrixStack`. It takes a launch for each bank, and has only one unless the matrices' types differ."""

    banks: tuple[Bank, ...]
    numbers: Tensor  # 0, 1, 2 and so on, for each matrix
    columns: int  # that the banks write
    late_activation: Activation | None  # still to be applied, if some gates and their values are in different banks

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for bank in self.banks for each in vars(bank).values() if isinstance(each, Tensor))


class StackMatmul:
    """Packs a `Stack`, and multiplies by it."""

    def __init__(self, launcher: TileLauncher) -> None:
        self._launcher = launcher

    def pack(self, matrices: Sequence[Matrix]) -> Stack:
        """It also compiles every tiling, since the steps at start-up would meet only some."""
        members: defaultdict[tuple[Kind, tuple[bool, ...]], dict[int, list[Tensor | None]]] = defaultdict(dict)
        for number, matrix in enumerate(matrices):
            columns = 0
            for part in matrix.parts if isinstance(matrix, MixedMatrix) else (matrix,):
                kind, tensors = _take_apart(part, columns)
                members[kind, tuple(each is None for each in tensors)][number] = tensors
                columns += kind.outputs
        first, device = matrices[0], self._launcher.device
        banks = [_bank_of(kind, own, len(matrices), device) for (kind, _), own in members.items()]
        activation = first.activation if columns > first.out_features else None
        if activation and all(bank.kind.outputs == columns for bank in banks):
            banks = [replace(bank, kind=replace(bank.kind, activation=activation)) for bank in banks]
            columns, activation = first.out_features, None
        stack = Stack(tuple(banks), torch.arange(len(matrices), device=device), columns, activation)
        no_rows = torch.empty(0, first.in_features, dtype=self._launcher.dtype, device=device)
        for tiling in TILINGS:
            self.multiply(no_rows, stack, no_groups(tiling.rows, device))
        return stack

    def multiply(self, x: Tensor, stack: Stack, groups: Groups) -> Tensor:
        """A row for each pair. `x` has one for each pair too, or one for all the pairs of a row."""
        out = x.new_empty(groups.pairs, stack.columns)
        for bank in stack.banks:
            kind, (inputs, x_scales) = bank.kind, _inputs_for(bank, x, groups)
            tiling, dots = self._fit(kind, groups.tile_rows)
            multiply_stack[groups.tiles, divide_up(kind.outputs, tiling.outputs)](
                *(out, inputs, x_scales, len(inputs), groups.tile_matrices, groups.tile_pairs, groups.pairs),
                *(groups.period, bank.places, bank.data, bank.bias, bank.scales, bank.high_bits, bank.factors),
                *(stack.columns, kind, tiling, dots),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
                enable_fp_fusion=False,  # the compiler could otherwise round differently in each tiling
            )
        return out

    def _fit(self, kind: Kind, tile_rows: int) -> tuple[Tiling, int]:
        """The tiling, and for plain weights the dots in a turn of the loop."""
        tiling = TILINGS[TILE_ROWS.index(tile_rows)]
        dots = 2 if tiling is TILINGS[0] else 1
        if kind.encoding:
            output_bytes, row_bytes = kind.encoding.chunk_bytes, 2 * CHUNK_TERMS
        else:
            output_bytes = row_bytes = CHUNK_TERMS + 4 if kind.is_fp8 else 2 * dots * TERMS.value
        return self._launcher.fit(tiling, tiling.outputs * output_bytes + tiling.rows * row_bytes), dots


def _take_apart(matrix: Matrix, first_column: int) -> tuple[Kind, list[Tensor | None]]:
    """Its kind, and its tensors in the order of `Bank`'s."""
    own: list[Tensor | None] = [matrix.data, matrix.bias]
    if isinstance(matrix, CodeMatrix):
        kind = Kind(matrix.data.shape[1], matrix.terms, first_column, matrix.encoding, is_fp8=False, by_chunk=False)
        return kind, [*own, matrix.output_scales, matrix.high_bits, matrix.factors, matrix.order, matrix.input_scales]
    if isinstance(matrix, Fp8Matrix):
        kind = Kind(matrix.data.shape[1], matrix.in_features, first_column, None, is_fp8=True, by_chunk=matrix.by_chunk)
        return kind, [*own, matrix.scales, None, None, None, None]
    kind = Kind(len(matrix.data), matrix.in_features, first_column, None, is_fp8=False, by_chunk=False)
    return kind, [*own, None, None, None, None, None]


def _bank_of(kind: Kind, members: dict[int, list[Tensor | None]], count: int, device: torch.device) -> Bank:
    place_of = {number: place for place, number in enumerate(members)}
    places = torch.tensor([place_of.get(number, NOTHING.value) for number in range(count)])
    alike = ([each for each in same if each is not None] for same in zip(*members.values(), strict=True))
    data, *others = (torch.stack(same) if same else None for same in alike)
    assert data is not None
    return Bank(kind, places.to(device) if len(members) < count else None, data, *others)


def _inputs_for(bank: Bank, x: Tensor, groups: Groups) -> tuple[Tensor, Tensor | None]:
    """The activations as the bank's loop takes them, and their scales."""
    if bank.kind.is_fp8:
        return rounded(x, by_chunk=bank.kind.by_chunk)
    if bank.order is None and bank.input_scales is None:
        return x, None
    out = x.new_empty(groups.pairs, terms := bank.kind.terms)
    arrange_pairs[groups.pairs, divide_up(terms, ARRANGED_TILE)](
        *(out, x, len(x), groups.pair_matrices, len(groups.pair_matrices), bank.places, bank.order, bank.input_scales),
        *(x.shape[1], terms, ARRANGED_TILE),
    )
    return out, None


@triton.jit(do_not_specialize=["rows", "tile_matrices", "tile_pairs", "pairs", "period"])
def multiply_stack(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    rows: tl.tensor,
    tile_matrices: tl.tensor,
    tile_pairs: tl.tensor,
    pairs: tl.tensor,
    period: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    high_bits: tl.tensor,
    factors: tl.tensor,
    OUT_COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    TILING: tl.constexpr,
    DOTS: tl.constexpr,
) -> None:
    """Grid: (tiles of pairs, tiles of outputs), so that neighbours share weights."""
    ENCODING: tl.constexpr = KIND.encoding  # Triton 3.6 passes on only what is named a constant
    ACTIVATION: tl.constexpr = KIND.activation
    matrix, own_pairs = own_group(tile_matrices, tile_pairs, pairs, period, TILING.rows)
    if places is not None:
        matrix = tl.load(places + matrix, matrix != NOTHING, NOTHING)
    if matrix == NOTHING:
        return

    is_pair, sources = own_pairs != NOTHING, tl.maximum(own_pairs, 0) // (pairs // rows)
    first, outputs = matrix * KIND.outputs, _own_outputs(KIND, TILING)
    if ENCODING is not None:
        chunks_before = first * KIND.chunks
        weights += chunks_before * (CHUNK // (4 if ENCODING.bits == 8 else 8))
        if high_bits is not None:
            high_bits += chunks_before * (CHUNK * (ENCODING.bits - 4) // 32)
        if factors is not None:
            factors += chunks_before * ENCODING.factor_words
        right = x, sources.to(tl.int64) * KIND.terms, is_pair
        sums = sum_codes(
            weights, high_bits, factors, outputs, KIND.outputs, *right, KIND.terms, 0, KIND.chunks, ENCODING
        )
        sums *= tl.load(scales + first + outputs)[:, None]
    elif KIND.is_fp8:
        weights, scales = weights + first * KIND.chunks * CHUNK, scales + first * (KIND.chunks if KIND.by_chunk else 1)
        fp8_rows = x, sources.to(tl.int64) * (KIND.chunks * CHUNK), x_scales + sources, is_pair, rows
        sums = sum_fp8(weights, scales, outputs, KIND.outputs, *fp8_rows, 0, KIND.chunks, KIND.by_chunk, TILING.stages)
    else:
        weights, starts = weights + first * KIND.terms, sources.to(tl.int64)[None, :] * KIND.terms
        sums = sum_plain(weights, outputs[:, None] * KIND.terms, True, x, starts, is_pair[None, :], KIND.terms, DOTS)

    if bias is not None:
        sums += tl.load(bias + first + outputs).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        runs = tl.permute(tl.reshape(sums, [TILING.outputs // (2 * RUN), 2, RUN, TILING.rows]), [0, 2, 3, 1])
        gate, up = tl.split(runs)
        sums = tl.reshape(activate(gate, up, ACTIVATION), [TILING.outputs // 2, TILING.rows])
    columns = tl.program_id(1) * sums.shape[0] + tl.arange(0, sums.shape[0])[:, None]
    targets = out + own_pairs.to(tl.int64)[None, :] * OUT_COLUMNS + KIND.first_column + columns
    tl.store(targets, sums, is_pair[None, :] & (columns < KIND.columns))


@triton.jit(do_not_specialize=["rows", "matrices", "period"])
def arrange_pairs(
    out: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    matrices: tl.tensor,
    period: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    input_scales: tl.tensor,
    inputs: tl.tensor,
    terms: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """`arrange_inputs`, by each pair's own matrix. Grid: (pairs, tiles of terms)."""
    pair = tl.program_id(0).to(tl.int64)
    matrix = tl.load(matrices + pair % period)
    if places is not None:
        matrix = tl.load(places + matrix)
    if matrix == NOTHING:
        return
    if order is not None:
        order += matrix * terms
    if input_scales is not None:
        input_scales += matrix * terms
    arrange_row(out + pair * terms, x + pair // (tl.num_programs(0) // rows) * inputs, order, input_scales, terms, TILE)


@triton.jit
def _own_outputs(KIND: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """With an activation, runs of gates and of their values take turns. Past the end, the last output is repeated."""
    lanes = tl.arange(0, TILING.outputs)
    if KIND.activation is None:
        outputs = tl.minimum(tl.program_id(1) * TILING.outputs + lanes, KIND.outputs - 1)
    else:
        columns = tl.program_id(1) * (TILING.outputs // 2) + lanes // (2 * RUN) * RUN + lanes % RUN
        outputs = tl.minimum(columns, KIND.columns - 1) + lanes // RUN % 2 * KIND.columns
    return outputs
