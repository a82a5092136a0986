"""The `Backend` for NVIDIA GPUs. No launch depends on a tensor's contents, so any step can be captured in a graph."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from headway_kernels import fp8
from headway_kernels.backend import Matrix
from headway_kernels.cuda import attention, invariant_attention, key_splits, rows
from headway_kernels.cuda.codes import CodeMatrix
from headway_kernels.cuda.fp8_matmul import MIN_CAPABILITY, Fp8Matmul, Fp8Matrix
from headway_kernels.cuda.lora import CudaLoraSlots
from headway_kernels.cuda.matmul import InvariantMatmul
from headway_kernels.cuda.tiles import TileLauncher, divide_up, power_of_two_from
from headway_kernels.cuda.weight_only import WeightOnlyMatmul
from headway_kernels.gpu import Gpu
from headway_kernels.layers import Attention, Heads
from headway_kernels.metadata import AttentionMetadata
from headway_kernels.quantized import Weight, join_alike

MAX_HEAD_BYTES = 256
MAX_SPLITS = 32
ACTIVATION_TILE = 1024
# A key's address is itself loaded, from the block table, so it takes five stages to fetch K and V a tile ahead.
PREFETCH_STAGES = 5
PREFETCH_SHARED_BYTES = 160 << 10
SPAN_KEYS = 128  # a shorter split would save less time than its merge takes
INVARIANT_SPAN_KEYS = 512  # longer, because prefetching starts anew with each
INVARIANT_TILE_ROWS = 64  # the least that an H100's fast matrix instructions take
MAX_PART_BYTES = 64 << 20
# The compiler could otherwise fuse a multiplication with an addition in one kernel, and not in another.
UNFUSED = {"enable_fp_fusion": False}

Inputs = tuple[Tensor | int, ...]  # the arguments that all attention kernels take


@dataclass(frozen=True)
class AttentionShape:
    """All that the attention kernels are compiled for. None of it depends on the batch."""

    kv_heads: int
    group: int
    size: int
    padded_size: int
    scale: float
    window: int
    softcap: float
    block_size: int
    tile_rows: int
    tile_keys: int
    span: int  # keys, and a multiple of a tile's
    fp8_slot_bytes: int  # 0 for a 16-bit cache


@dataclass(frozen=True, slots=True, kw_only=True)
class MixedMatrix(Matrix):
    """One whose outputs come from several matrices of different types. Its own `data` is empty."""

    parts: tuple[Matrix, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class CudaBackend:
    """Activations and plain weights have one 16-bit type. So has the cache, unless it is an `fp8_cache`.

    If `deterministic`, a token's results have the same bits in any batch. With `splits_by_length`, the keys of single
    queries are split by their number, and otherwise by the batch's size.
    """

    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        *,
        deterministic: bool = False,
        splits_by_length: bool = False,
        fp8_cache: bool = False,
    ) -> None:
        self.description = f"{'batch-invariant ' * deterministic}Triton kernels on {gpu.name}"
        self.description += ", FP8 KV cache" * fp8_cache
        self.device = gpu.device
        self._gpu = gpu
        self._dtype = dtype
        self._deterministic = deterministic
        self._splits_by_length = splits_by_length
        self._span = INVARIANT_SPAN_KEYS if deterministic else SPAN_KEYS
        self._fp8_cache = fp8_cache
        self._matmul = InvariantMatmul(gpu) if deterministic else None
        launcher = TileLauncher(gpu, dtype, deterministic=deterministic)
        self._weight_only, self._fp8_matmul = WeightOnlyMatmul(launcher), Fp8Matmul(launcher)
        self._programs_wanted = 4 * gpu.multiprocessors
        self._programs_at_once = 2 * gpu.multiprocessors  # of attention, by their shared memory
        self._stages = PREFETCH_STAGES if gpu.shared_bytes >= PREFETCH_SHARED_BYTES else 3

    def pack(self, *weights: Weight, bias: Tensor | None = None) -> Matrix:
        runs = join_alike(weights)
        widths = [each.shape[0] for each in runs]
        # Each gets a copy, since kernels are compiled for their arguments' alignment.
        biases = [None] * len(runs) if bias is None else [own.to(self._dtype, copy=True) for own in bias.split(widths)]
        first, *others = map(self._pack_part, runs, biases)
        if not others:
            return first
        return MixedMatrix(first.data.new_empty(0), first.in_features, sum(widths), parts=(first, *others))

    def pack_gated(self, gate: Weight, up: Weight) -> Matrix:
        return replace(self.pack(gate, up), out_features=gate.shape[0])

    def allocate_lora(self, inputs: int, widths: Sequence[int], slots: int, max_rank: int) -> CudaLoraSlots:
        return CudaLoraSlots(self._gpu, self._dtype, inputs, widths, slots, max_rank)

    def bytes_per_weight(self, bits: float) -> float:
        return bits / 8

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        if heads.size > MAX_HEAD_BYTES:
            raise ValueError(f"the CUDA kernels take heads of up to {MAX_HEAD_BYTES} dimensions, not {heads.size}")
        return self._fp8_slot_bytes(heads) or 2 * heads.kv * heads.size * self._dtype.itemsize

    def allocate_kv(self, heads: Heads, slots: int) -> Tensor:
        if self._fp8_cache:
            return torch.empty(slots, fp8.slot_bytes(heads), dtype=torch.uint8, device=self.device)
        return torch.empty(slots, 2, heads.kv, heads.size, dtype=self._dtype, device=self.device)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        if isinstance(table, CodeMatrix):
            return self._weight_only.embed(token_ids, table)
        if isinstance(table, Fp8Matrix):
            return self._fp8_matmul.embed(token_ids, table)
        return functional.embedding(token_ids, table.data)

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        out = self._multiply(x, matrix)
        return out if addend is None else out.add_(addend)

    def gated_linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        count, size = x.shape[0], matrix.out_features
        out = x.new_empty(count, size)
        grid = count, divide_up(size, ACTIVATION_TILE)
        rows.gated_activation[grid](out, self.linear(x, matrix, addend), size, ACTIVATION_TILE)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        count, size = x.shape
        warps = min(max(power_of_two_from(size) // 512, 1), 16)
        rows.add_rms_norm[count,](x, residual, weight, epsilon, size, power_of_two_from(size), num_warps=warps)

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        heads = layer.heads
        rows.rotate_and_cache[qkv.shape[0], heads.kv](
            *(qkv, cache, batch.positions, batch.slots, layer.angles, layer.query_norm, layer.key_norm, layer.epsilon),
            *(heads.kv, heads.group, power_of_two_from(heads.group), heads.size, power_of_two_from(heads.size // 2)),
            self._fp8_slot_bytes(heads),
            num_warps=1,
        )

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        heads, count = layer.heads, qkv.shape[0]
        sequences, table_size = batch.block_tables.shape
        constants = heads, layer.window or 0, layer.softcap or 0.0, batch.block_size, self._fp8_slot_bytes(heads)
        chunks, singles, invariant = _attention_shapes(*constants, self._span)
        inputs = qkv, cache, batch.positions, batch.row_starts, batch.block_tables, table_size
        out = qkv.new_empty(count, heads.queries * heads.size)

        if self._deterministic:
            self._attend_invariantly(out, inputs, batch, invariant)
            return out
        if tiles := _count_tiles(batch, chunks):
            attention.attend_chunks[tiles, heads.kv](
                out, *inputs, sequences, chunks, num_warps=8, num_stages=self._stages
            )
        attend_singles = self._split_by_length if self._splits_by_length else self._split_by_batch
        attend_singles(out, inputs, batch, singles)
        return out

    def _split_by_batch(self, out: Tensor, inputs: Inputs, batch: AttentionMetadata, shape: AttentionShape) -> None:
        sequences, heads = len(batch.block_tables), shape.kv_heads * shape.group
        splits = min(divide_up(self._programs_wanted, sequences * shape.kv_heads), MAX_SPLITS)
        sums, scales = self._allocate_parts(sequences * splits, shape)
        grid = sequences, shape.kv_heads, splits
        attention.attend_singles[grid](sums, scales, *inputs, shape, num_stages=self._stages)
        attention.merge_splits[sequences, heads](out, sums, scales, batch.row_starts, splits, MAX_SPLITS, shape)

    def _split_by_length(self, out: Tensor, inputs: Inputs, batch: AttentionMetadata, shape: AttentionShape) -> None:
        sequences, shares = len(batch.block_tables), self._count_shares(shape)
        parts = *self._allocate_parts(shares + sequences, shape), out.new_empty(sequences, 2, dtype=torch.int32)
        key_splits.attend_splits[(shares + sequences) * shape.kv_heads,](
            out, *parts, *inputs, sequences, shares, shape, num_stages=self._stages
        )
        _merge_parts(out, parts, batch, shape)

    def _attend_invariantly(self, out: Tensor, inputs: Inputs, batch: AttentionMetadata, shape: AttentionShape) -> None:
        (sequences, table_size), shares = batch.block_tables.shape, self._count_shares(shape)
        part_bytes = shape.kv_heads * shape.group * shape.padded_size * torch.float32.itemsize
        max_parts = min(MAX_PART_BYTES // part_bytes, sequences * divide_up(table_size * shape.block_size, shape.span))
        parts = *self._allocate_parts(max_parts, shape), out.new_empty(sequences, 2, dtype=torch.int32)
        tiles = _count_tiles(batch, shape)
        invariant_attention.attend_spans[(tiles + shares + sequences) * shape.kv_heads,](
            out, *parts, *inputs, sequences, tiles, shares, max_parts, shape, num_stages=self._stages, **UNFUSED
        )
        _merge_parts(out, parts, batch, shape)

    def _count_shares(self, shape: AttentionShape) -> int:
        """Into how many shares the single queries' keys are cut, so that one wave of programs takes them all."""
        return max(self._programs_at_once // shape.kv_heads, 1)

    def _allocate_parts(self, count: int, shape: AttentionShape) -> tuple[Tensor, Tensor]:
        """Room for so many unfinished results of all query heads: their sums, and their peaks and totals."""
        heads = count * shape.kv_heads * shape.group
        sums = torch.empty(heads, shape.padded_size, dtype=torch.float32, device=self.device)
        return sums, sums.new_empty(heads, 2)

    def _fp8_slot_bytes(self, heads: Heads) -> int:
        return fp8.slot_bytes(heads) if self._fp8_cache else 0

    def _pack_part(self, weight: Weight, bias: Tensor | None) -> Matrix:
        if not isinstance(weight, Tensor):
            in_fp8 = self._gpu.capability >= MIN_CAPABILITY and Fp8Matmul.takes(weight)
            return (self._fp8_matmul if in_fp8 else self._weight_only).pack(weight, bias)
        matrix = Matrix(weight.to(self._dtype), weight.shape[1], weight.shape[0], bias)
        if self._matmul:
            self._matmul.prepare(matrix)
        return matrix

    def _multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, CodeMatrix):
            return self._weight_only.linear(x, matrix)
        if isinstance(matrix, Fp8Matrix):
            return self._fp8_matmul.linear(x, matrix)
        if isinstance(matrix, MixedMatrix):
            return torch.cat([self._multiply(x, part) for part in matrix.parts], dim=1)
        return self._matmul.linear(x, matrix) if self._matmul else functional.linear(x, matrix.data, matrix.bias)


def _merge_parts(out: Tensor, parts: tuple[Tensor, ...], batch: AttentionMetadata, shape: AttentionShape) -> None:
    grid = len(batch.block_tables), shape.kv_heads
    key_splits.merge_parts[grid](out, *parts, batch.row_starts, power_of_two_from(shape.group), shape, **UNFUSED)


def _count_tiles(batch: AttentionMetadata, shape: AttentionShape) -> int:
    """Enough tiles of queries for the sequences that have several, however the rows are shared out."""
    count, sequences = len(batch.positions), len(batch.block_tables)
    return count // (shape.tile_rows // shape.group) + sequences if count > sequences else 0


@functools.cache
def _attention_shapes(
    heads: Heads, window: int, softcap: float, block_size: int, fp8_slot_bytes: int, span: int
) -> tuple[AttentionShape, AttentionShape, AttentionShape]:
    """The shapes for chunks, single queries, and both. Their tiles fit the smallest GPU, without prefetching."""
    padded_size = max(power_of_two_from(heads.size), 16)  # the least that the matrix units take
    chunk_rows, tile_keys = (128, 64) if padded_size <= 128 else (64, 32)
    common = heads.kv, heads.group, heads.size, padded_size, heads.size**-0.5, window, softcap, block_size
    chunks = AttentionShape(*common, max(power_of_two_from(heads.group), chunk_rows), tile_keys, span, fp8_slot_bytes)
    return (
        chunks,
        replace(chunks, tile_rows=max(power_of_two_from(heads.group), 16)),
        replace(chunks, tile_rows=max(power_of_two_from(heads.group), INVARIANT_TILE_ROWS)),
    )
