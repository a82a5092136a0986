"""The `Backend` whose answers are the same, bit for bit, in any batch."""

import ctypes
import importlib
import importlib.util
import math
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway_kernels.backend import Attention, AttentionMetadata, Heads, Matrix, Quantizer
from headway_kernels.cpu.descriptors import NativeAttention, NativeBatch, NativeLayer, NativeMatrix, address
from headway_kernels.cpu.packing import PAIR_WIDTH, Packer, map_memory

FASTEST_FIRST = "avx512", "avx2", "neon"
LOOK_UP_EVERY_S = 0.001  # returning to Python after every stage would cost a small model a few percent

# Takes x, the residual, the step, each layer's cache and `between_layers`. It leaves the last layer's update in x.
FusedLayers = Callable[[Tensor, Tensor, AttentionMetadata, Sequence[Tensor], Callable[[], None]], None]


def usable_instruction_sets() -> list[str]:
    """The builds that were compiled and that this processor runs, fastest first."""
    try:
        portable = _load("portable")
    except ImportError:
        return []
    compiled = [name for name in FASTEST_FIRST if importlib.util.find_spec(f"{__package__}._{name}")]
    return [*(name for name in compiled if getattr(portable, f"runs_{name}")()), "portable"]


class CpuBackend:
    """Weights keep their type or become int8, the cache is float16, and activations are float32."""

    device = torch.device("cpu")

    def __init__(self, instruction_set: str, threads: int) -> None:
        # torch's own threads would spin after each small copy, on the cores that ours need.
        torch.set_num_threads(1)
        self.description = f"CPU kernels ({instruction_set}), {threads} thread{'s' * (threads > 1)}"
        self._native = _load(instruction_set)
        self._pool = self._native.open_pool(threads)
        weakref.finalize(self, self._native.close_pool, self._pool).atexit = False
        self._packer = Packer()

    def pack(self, weight: Tensor, bias: Tensor | None = None, quantize: Quantizer | None = None) -> Matrix:
        return self._packer.pack(weight, bias, quantize)

    def pack_gated(self, gate: Tensor, up: Tensor, quantize: Quantizer | None = None) -> Matrix:
        return self._packer.pack_gated(gate, up, quantize)

    def fuse(self, layers: Sequence[NativeLayer]) -> FusedLayers:
        """One operation that runs all these layers in native code. It calls `between_layers` by the clock."""
        described = (NativeLayer * len(layers))(*layers)

        def run(
            x: Tensor,
            residual: Tensor,
            batch: AttentionMetadata,
            caches: Sequence[Tensor],
            between_layers: Callable[[], None],
        ) -> None:
            cache_addresses = (ctypes.c_void_p * len(layers))(*[cache.data_ptr() for cache in caches])
            step = self._pool, address(x), address(residual), cache_addresses, described, NativeBatch(batch)
            between_layers()
            stage = 0
            while stage := self._native.run_layers(*step, stage, len(layers), LOOK_UP_EVERY_S):
                between_layers()

        return run

    def bytes_per_weight(self, dtype: torch.dtype) -> int:
        return dtype.itemsize

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        padded_size = math.ceil(heads.size / PAIR_WIDTH) * PAIR_WIDTH
        return 2 * heads.kv * padded_size * torch.float16.itemsize

    def allocate_kv(self, heads: Heads, slots: int) -> Tensor:
        return map_memory(slots * self.kv_bytes_per_slot(heads)).view(torch.float16)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        rows = token_ids.shape[0]
        out = torch.empty(rows, table.in_features, dtype=torch.float32)
        self._native.embed(self._pool, out.data_ptr(), address(token_ids, torch.int64), rows, NativeMatrix(table))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = x.new_empty(x.shape[0], matrix.out_features)
        self._native.linear(self._pool, out.data_ptr(), address(x), x.shape[0], NativeMatrix(matrix))
        return out

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = x.new_empty(x.shape[0], matrix.out_features)
        self._native.gated_linear(self._pool, out.data_ptr(), address(x), x.shape[0], NativeMatrix(matrix))
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        self._native.add_rms_norm(self._pool, address(x), address(residual), *x.shape, address(weight), epsilon)

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        inputs = address(qkv), cache.data_ptr(), NativeAttention(layer), NativeBatch(batch)
        self._native.rotate_and_cache(self._pool, *inputs)

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        out = qkv.new_empty(qkv.shape[0], layer.heads.queries * layer.heads.size)
        inputs = address(qkv), cache.data_ptr(), NativeAttention(layer), NativeBatch(batch)
        self._native.attend(self._pool, out.data_ptr(), *inputs)
        return out

    def choose(self, logits: NDArray[np.float32], choices: NDArray[np.float64]) -> list[int]:
        """A token for each row. A row of `choices` is a `Choice` of native/choose.h."""
        token_ids = (ctypes.c_int64 * len(logits))()
        self._native.choose(self._pool, token_ids, logits, *logits.shape, choices)
        return list(token_ids)


def _load(instruction_set: str) -> ModuleType:
    return importlib.import_module(f"{__package__}._{instruction_set}")
