"""What both products with quantised weights share: their tiles, and sums that are split among several programs.

As in `matmul.py`, the weights are the left operand, and an output's terms are added in order. So unless a sum is split,
its bits don't depend on the tiling.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from headway_kernels.backend import Matrix
from headway_kernels.cuda.sizes import divide_up
from headway_kernels.gpu import Gpu

CHUNK_TERMS = 128  # in one `tl.dot`. Weights are stored chunk by chunk, so that a tile's bytes are contiguous
CHUNK = tl.constexpr(CHUNK_TERMS)
MIN_SPLIT_CHUNKS = 4  # with fewer, a program would end before its loads overlap
MIN_STAGES = 2  # which take one stage's shared memory before sm_90, and later GPUs have plenty
MAX_RESIDENT = 4  # of any tiling


@dataclass(frozen=True, slots=True, kw_only=True)
class MixedMatrix(Matrix):
    """One whose outputs come from several matrices of different types. Its own `data` is empty."""

    parts: tuple[Matrix, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


@dataclass(frozen=True)
class Tiling:
    outputs: int
    rows: int
    warps: int
    stages: int  # at most: a small GPU has shared memory for fewer
    resident: int  # how many programs a multiprocessor should run at once
    max_splits: int


class TileLauncher:
    """Chooses a product's tiling and splits, and launches it. If `deterministic`, it splits nothing."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, *, deterministic: bool) -> None:
        self.device = gpu.device
        self.dtype = dtype
        self.deterministic = deterministic
        self._multiprocessors = gpu.multiprocessors
        self._shared_bytes = gpu.shared_bytes
        # For each tile, how many of its splits have ended. Every launch leaves them at zero.
        self._arrivals = torch.zeros(MAX_RESIDENT * gpu.multiprocessors, dtype=torch.int32, device=gpu.device)

    def fit(self, tiling: Tiling, stage_bytes: int) -> Tiling:
        """The tiling as this GPU can run it."""
        stages = max(min(tiling.stages, self._shared_bytes // stage_bytes), MIN_STAGES)
        return replace(tiling, stages=stages, max_splits=1 if self.deterministic else tiling.max_splits)

    def choose(self, tilings: Sequence[Tiling], rows: int, outputs: int) -> Tiling:
        """The first that holds all the rows, or else the last one that has work for most multiprocessors."""
        chosen = tilings[0]
        for tiling in tilings[1:]:
            programs = divide_up(rows, tiling.rows) * divide_up(outputs, tiling.outputs) * tiling.max_splits
            if rows > chosen.rows and (chosen is tilings[0] or 2 * programs > self._multiprocessors):
                chosen = tiling
        return chosen

    def launch(self, kernel: Any, tiling: Tiling, rows: int, weights: Tensor, *operands: object) -> Tensor:
        """The weights are [chunks, outputs, ...]. Grid: (tiles of rows, tiles of outputs, splits)."""
        chunks, outputs, _ = weights.shape
        grid = divide_up(rows, tiling.rows), divide_up(outputs, tiling.outputs)
        tiles = grid[0] * grid[1]
        wanted = min(tiling.resident * self._multiprocessors // max(tiles, 1), chunks // MIN_SPLIT_CHUNKS)
        span = divide_up(chunks, max(min(wanted, tiling.max_splits), 1))
        splits = divide_up(chunks, span)
        out = torch.empty(rows, outputs, dtype=self.dtype, device=self.device)
        parts = out.new_empty(tiles * splits * (splits > 1), tiling.outputs, tiling.rows, dtype=torch.float32)
        kernel[*grid, splits](
            *(out, parts, self._arrivals, rows, outputs, chunks, span, weights, *operands, tiling),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=False,  # the compiler could otherwise round differently in each tiling
        )
        return out


def in_chunks(matrix: Tensor, width: int = CHUNK_TERMS) -> Tensor:
    """[outputs, columns] as [chunks, outputs, width], padded with zeros."""
    whole = functional.pad(matrix, [0, -matrix.shape[1] % width])
    return whole.reshape(len(whole), -1, width).transpose(0, 1).contiguous()


@triton.jit
def own_tile(chunks: tl.tensor, span: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows and outputs, its first chunk, and the one after its last."""
    rows = tl.program_id(0) * TILING.rows + tl.arange(0, TILING.rows)
    outputs = tl.program_id(1) * TILING.outputs + tl.arange(0, TILING.outputs)
    first = tl.program_id(2) * span
    return rows, outputs, first, tl.minimum(first + span, chunks)


@triton.jit
def finish(
    sums: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Stores a tile's sums, which are [outputs, rows]. Of its splits, the last to end adds them all, in their order."""
    if TILING.max_splits == 1 or tl.num_programs(2) == 1:
        _store(sums, out, bias, rows, outputs, TILING)
    else:
        SIZE: tl.constexpr = TILING.outputs * TILING.rows
        tile, splits = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(2)
        own_rows = tl.arange(0, TILING.rows)[None, :]
        is_row = own_rows < rows - tl.program_id(0) * TILING.rows
        at = parts + tile * splits * SIZE + (own_rows * TILING.outputs + tl.arange(0, TILING.outputs)[:, None])
        tl.store(at + tl.program_id(2) * SIZE, sums, is_row)
        tl.debug_barrier()  # one thread announces the stores of all
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1:
            tl.store(arrivals + tile, 0)
            total = tl.load(at, is_row, 0.0, cache_modifier=".cg")  # not from L1, which others' stores don't reach
            for split in tl.static_range(1, tl.constexpr(TILING.max_splits)):
                total += tl.load(at + split * SIZE, is_row & (split < splits), 0.0, cache_modifier=".cg")
            _store(total, out, bias, rows, outputs, TILING)


@triton.jit
def _store(
    sums: tl.tensor, out: tl.tensor, bias: tl.tensor, rows: tl.tensor, outputs: tl.tensor, TILING: tl.constexpr
) -> None:
    first_row, own_rows = tl.program_id(0) * TILING.rows, tl.arange(0, TILING.rows)[None, :]
    own_outputs = tl.program_id(1) * TILING.outputs + tl.arange(0, TILING.outputs)[:, None]
    if bias is not None:
        sums += tl.load(bias + own_outputs, own_outputs < outputs, 0.0).to(tl.float32)
    out += first_row.to(tl.int64) * outputs
    tl.store(out + (own_rows * outputs + own_outputs), sums, (own_rows < rows - first_row) & (own_outputs < outputs))
