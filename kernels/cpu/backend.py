"""The `Backend` whose answers are the same, bit for bit, in any batch."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway_kernels.backend import LoraSlots, Matrix
from headway_kernels.cpu.builds import BUILDS, load_build
from headway_kernels.cpu.descriptors import (
    NativeAttention,
    NativeBatch,
    NativeLayer,
    NativeProjection,
    address,
    native_of,
)
from headway_kernels.cpu.lora import CpuLoraSlots
from headway_kernels.cpu.packing import PAIR_WIDTH, Packer, map_memory
from headway_kernels.layers import SILU, Activation, Attention, Heads
from headway_kernels.metadata import AttentionMetadata, LayerCache
from headway_kernels.quantized import Weight

LORA_REGION_BYTES = 16 << 20  # small, since adapters come and go
CHECK_EVERY_S = 0.001  # calling Python more often would cost a few percent


class CpuBackend:
    """Activations are float32 between kernels, and the cache has 16 bits. The `Build` says how products round."""

    device = torch.device("cpu")

    def __init__(self, build: str, threads: int) -> None:
        # torch's own threads would spin after each small copy, on the cores that ours need.
        torch.set_num_threads(1)
        self.description = f"CPU kernels ({build}), {threads} thread{'s' * (threads > 1)}"
        self._native = load_build(build)
        self._pool = self._native.open_pool(threads)
        weakref.finalize(self, self._native.close_pool, self._pool).atexit = False
        self._packer = Packer(threads, byte_dots=BUILDS[build].byte_dots)
        self._lora_packer = Packer(threads, byte_dots=False, region_bytes=LORA_REGION_BYTES)

    def pack(self, *weights: Weight, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack(weights, bias)

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = SILU) -> Matrix:
        return self._packer.pack_gated(gate, up)

    def allocate_lora(self, inputs: int, widths: Sequence[int], slots: int, max_rank: int) -> CpuLoraSlots:
        return CpuLoraSlots(self._native, self._pool, self._lora_packer, widths, slots)

    def fuse(self, layers: Sequence[NativeLayer]) -> "FusedLayers":
        return FusedLayers(self._native, self._pool, layers)

    def bytes_per_weight(self, bits: float) -> float:
        return bits / 8

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        padded_size = math.ceil(heads.size / PAIR_WIDTH) * PAIR_WIDTH
        return 2 * heads.kv * padded_size * torch.float16.itemsize

    def allocate_cache(self, size: int) -> Tensor:
        # A huge page's first use can take milliseconds, and a new block could begin one in every layer.
        return map_memory(size, huge_pages=False)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        rows = token_ids.shape[0]
        out = torch.empty(rows, table.in_features, dtype=torch.float32)
        self._native.embed(self._pool, out.data_ptr(), address(token_ids, torch.int64), rows, native_of(table))
        return out

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape[0], matrix.out_features)
        self._native.linear(self._pool, out.data_ptr(), address(x), len(x), native_of(matrix), address(addend))
        return out

    def gated_linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape[0], matrix.out_features)
        self._native.gated_linear(self._pool, out.data_ptr(), address(x), len(x), native_of(matrix), address(addend))
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        total = address(residual)
        self._native.add_rms_norm(self._pool, address(x), total, total, *x.shape, address(weight), epsilon)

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


def projection_of(matrix: Matrix, lora: LoraSlots | None) -> NativeProjection:
    adapters = ctypes.addressof(lora.addresses) if isinstance(lora, CpuLoraSlots) else None
    return NativeProjection(ctypes.addressof(native_of(matrix)), adapters)


class FusedLayers:
    """Runs a decoder's layers in one native call."""

    def __init__(self, native: ModuleType, pool: int, layers: Sequence[NativeLayer]) -> None:
        self._native = native
        self._pool = pool
        self._layers = (NativeLayer * len(layers))(*layers)
        self._caches: Sequence[LayerCache] = ()
        self._cache_addresses = (ctypes.c_void_p * len(layers))()

    def run(
        self,
        hidden: Tensor,
        passed: ctypes.c_int64,
        end: int,
        batch: AttentionMetadata,
        caches: Sequence[LayerCache],
        check: Callable[[], None],
    ) -> None:
        """Takes the residual stream from the layer `passed` up to the layer `end`. Both arguments change in place.

        It calls `check` about every millisecond, even within a product. If that raises, `hidden` and `passed` are left
        as they were after the last finished layer.
        """
        check()
        if caches is not self._caches:
            self._caches, self._cache_addresses[:] = caches, [cache.memory.data_ptr() for cache in caches]
        step = address(hidden), self._cache_addresses, self._layers, NativeBatch(batch), passed, end
        self._native.run_layers_watched(self._pool, *step, check, CHECK_EVERY_S)
