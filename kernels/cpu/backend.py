"""The `Backend` whose answers are the same, bit for bit, in any batch."""

import importlib
import importlib.util
import math
import weakref
from types import ModuleType

import torch
from torch import Tensor

from headway_kernels.backend import Attention, Batch, Heads, Matrix
from headway_kernels.cpu.packing import PANEL_WIDTH, WEIGHT_TYPES, Packer, map_memory


def usable_instruction_sets() -> list[str]:
    """The builds that were compiled and that this processor runs, fastest first."""
    try:
        portable = _load("portable")
    except ImportError:
        return []
    if portable.runs_avx2() and importlib.util.find_spec(f"{__package__}._avx2"):
        return ["avx2", "portable"]
    return ["portable"]


class CpuBackend:
    """Weights keep their type, the cache is float16, and all arithmetic is float32."""

    device = torch.device("cpu")

    def __init__(self, instruction_set: str, threads: int) -> None:
        # torch's own threads would spin after each small copy, on the cores that ours need.
        torch.set_num_threads(1)
        self.description = f"CPU kernels ({instruction_set}), {threads} thread{'s' * (threads > 1)}"
        self._native = _load(instruction_set)
        self._pool = self._native.open_pool(threads)
        weakref.finalize(self, self._native.close_pool, self._pool).atexit = False
        self._packer = Packer()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack(weight, bias)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self._packer.pack_gated(gate, up)

    def bytes_per_weight(self, dtype: torch.dtype) -> int:
        return dtype.itemsize

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        padded_size = math.ceil(heads.size / PANEL_WIDTH) * PANEL_WIDTH
        return 2 * heads.kv * padded_size * torch.float16.itemsize

    def allocate_kv(self, heads: Heads, slots: int) -> Tensor:
        return map_memory(slots * self.kv_bytes_per_slot(heads)).view(torch.float16)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        rows = token_ids.shape[0]
        out = torch.empty(rows, table.in_features, dtype=torch.float32)
        self._native.embed(self._pool, out.data_ptr(), _address(token_ids, torch.int64), rows, *_weights(table))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        rows, columns = x.shape[0], matrix.out_features
        out = x.new_empty(rows, columns)
        self._native.linear(
            self._pool, out.data_ptr(), _address(x), rows, *_weights(matrix), columns, _address(matrix.bias)
        )
        return out

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        rows, columns = x.shape[0], matrix.out_features
        out = x.new_empty(rows, columns)
        self._native.gated_linear(self._pool, out.data_ptr(), _address(x), rows, *_weights(matrix), columns)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        self._native.add_rms_norm(self._pool, _address(x), _address(residual), *x.shape, _address(weight), epsilon)

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: Batch) -> None:
        self._native.rotate_and_cache(
            self._pool,
            _address(qkv),
            qkv.shape[0],
            _address(batch.positions, torch.int64),
            _address(batch.slots, torch.int64),
            *_cache(cache, layer.heads),
            _address(layer.angles),
            _address(layer.query_norm),
            _address(layer.key_norm),
            layer.epsilon,
        )

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: Batch) -> Tensor:
        out = qkv.new_empty(qkv.shape[0], layer.heads.queries * layer.heads.size)
        self._native.attend(
            self._pool,
            out.data_ptr(),
            _address(qkv),
            _address(batch.positions, torch.int64),
            _address(batch.row_starts, torch.int64),
            batch.block_tables.shape[0],
            _address(batch.block_tables, torch.int64),
            batch.block_tables.shape[1],
            batch.block_size,
            *_cache(cache, layer.heads),
            layer.window or 0,
            layer.softcap or 0.0,
        )
        return out


def _load(instruction_set: str) -> ModuleType:
    return importlib.import_module(f"{__package__}._{instruction_set}")


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"The CPU kernels need a contiguous {dtype} tensor, not this one of {tensor.dtype}.")
    return tensor.data_ptr()


def _weights(matrix: Matrix) -> tuple[int, int, int]:
    return matrix.data.data_ptr(), WEIGHT_TYPES[matrix.data.dtype], matrix.in_features


def _cache(cache: Tensor, heads: Heads) -> tuple[int, int, int, int]:
    return cache.data_ptr(), heads.queries, heads.kv, heads.size
