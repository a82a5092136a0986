"""The `Backend` for NVIDIA GPUs. No launch depends on a tensor's contents, so any step can be captured in a graph."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from headway_kernels.backend import Attention, AttentionMetadata, Heads, Matrix, Quantizer
from headway_kernels.cuda import attention, rows
from headway_kernels.gpu import Gpu

MAX_HEAD_BYTES = 256
MAX_SPLITS = 32
ACTIVATION_TILE = 1024
# A key's address is itself loaded, from the block table, so it takes five stages to fetch K and V a tile ahead.
PREFETCH_STAGES = 5
PREFETCH_SHARED_BYTES = 160 << 10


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


class CudaBackend:
    """Weights, activations and the cache all have one 16-bit type."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self.description = f"Triton kernels on {gpu.name}"
        self.device = gpu.device
        self._dtype = dtype
        self._programs_wanted = 4 * gpu.multiprocessors
        self._stages = PREFETCH_STAGES if gpu.shared_bytes >= PREFETCH_SHARED_BYTES else 3

    def pack(self, weight: Tensor, bias: Tensor | None = None, quantize: Quantizer | None = None) -> Matrix:
        assert quantize is None  # refused at start
        return Matrix(weight, weight.shape[1], weight.shape[0], None if bias is None else bias.to(self._dtype))

    def pack_gated(self, gate: Tensor, up: Tensor, quantize: Quantizer | None = None) -> Matrix:
        assert quantize is None
        return Matrix(torch.cat([gate, up]), gate.shape[1], gate.shape[0])

    def bytes_per_weight(self, dtype: torch.dtype) -> int:
        return dtype.itemsize

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        if heads.size > MAX_HEAD_BYTES:
            raise ValueError(f"the CUDA kernels take heads of up to {MAX_HEAD_BYTES} dimensions, not {heads.size}")
        return 2 * heads.kv * heads.size * self._dtype.itemsize

    def allocate_kv(self, heads: Heads, slots: int) -> Tensor:
        return torch.empty(slots, 2, heads.kv, heads.size, dtype=self._dtype, device=self.device)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return functional.embedding(token_ids, table.data)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.data, matrix.bias)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        count, size = x.shape[0], matrix.out_features
        out = x.new_empty(count, size)
        grid = count, _divide_up(size, ACTIVATION_TILE)
        rows.gated_activation[grid](out, functional.linear(x, matrix.data), size, ACTIVATION_TILE)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        count, size = x.shape
        warps = min(max(_padded(size) // 512, 1), 16)
        rows.add_rms_norm[count,](x, residual, weight, epsilon, size, _padded(size), num_warps=warps)

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        heads = layer.heads
        rows.rotate_and_cache[qkv.shape[0], heads.kv](
            *(qkv, cache, batch.positions, batch.slots, layer.angles, layer.query_norm, layer.key_norm, layer.epsilon),
            *(heads.kv, heads.group, _padded(heads.group), heads.size, _padded(heads.size // 2)),
            num_warps=1,
        )

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        heads, count = layer.heads, qkv.shape[0]
        sequences, table_size = batch.block_tables.shape
        chunks, singles = _attention_shapes(heads, layer.window or 0, layer.softcap or 0.0, batch.block_size)
        inputs = qkv, cache, batch.positions, batch.row_starts, batch.block_tables, table_size
        out = qkv.new_empty(count, heads.queries * heads.size)

        if count > sequences:
            tiles = count // (chunks.tile_rows // heads.group) + sequences
            attention.attend_chunks[tiles, heads.kv](
                out, *inputs, sequences, chunks, num_warps=8, num_stages=self._stages
            )

        splits = min(_divide_up(self._programs_wanted, sequences * heads.kv), MAX_SPLITS)
        sums = qkv.new_empty(sequences, heads.queries, splits, singles.padded_size, dtype=torch.float32)
        scales = sums.new_empty(sequences, heads.queries, splits, 2)
        attention.attend_singles[sequences, heads.kv, splits](sums, scales, *inputs, singles, num_stages=self._stages)
        attention.merge_splits[sequences, heads.queries](
            out, sums, scales, batch.row_starts, splits, MAX_SPLITS, singles
        )
        return out


@functools.cache
def _attention_shapes(
    heads: Heads, window: int, softcap: float, block_size: int
) -> tuple[AttentionShape, AttentionShape]:
    """The shapes for chunks and for single queries. Their tiles fit the smallest GPU, without prefetching."""
    padded_size = max(_padded(heads.size), 16)  # the least that the matrix units take
    chunk_rows, tile_keys = (128, 64) if padded_size <= 128 else (64, 32)
    common = heads.kv, heads.group, heads.size, padded_size, heads.size**-0.5, window, softcap, block_size
    return (
        AttentionShape(*common, max(_padded(heads.group), chunk_rows), tile_keys),
        AttentionShape(*common, max(_padded(heads.group), 16), tile_keys),
    )


def _padded(size: int) -> int:
    """Triton's tiles have sides that are powers of two."""
    return 1 << (size - 1).bit_length()


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
