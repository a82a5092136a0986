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

from headway_kernels.backend import EncoderLayer, Experts, LoraSlots, Matrix, MatrixStack, Routes
from headway_kernels.cpu.builds import BUILDS, load_build
from headway_kernels.cpu.descriptors import (
    NativeActivation,
    NativeAttention,
    NativeBatch,
    NativeCache,
    NativeDelta,
    NativeLayer,
    NativeProjection,
    NativeRouting,
    PackedStack,
    address,
    packed,
    stacked,
)
from headway_kernels.cpu.encoders import (
    FusedEncoder,
    NativeFullAttention,
    NativeLayerNorm,
    packed_inputs,
    require_shape,
)
from headway_kernels.cpu.lora import CpuLoraSlots
from headway_kernels.cpu.packing import PAIR_WIDTH, Packer, map_memory
from headway_kernels.encoder_layers import AttentionSlice, FullAttention, LayerNorm, Nonlinearity, bounds_of
from headway_kernels.layers import SILU, Activation, Attention, GatedDelta, Heads, Routing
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
        self._int16_dots = BUILDS[build].int16_dots
        self._lora_packer = Packer(threads, byte_dots=False, region_bytes=LORA_REGION_BYTES)

    def pack(self, *weights: Weight, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack(weights, bias)

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = SILU) -> Matrix:
        return self._packer.pack_gated(gate, up, bias, activation)

    def pack_for_encoder(self, *weights: Weight, bias: Tensor | None = None, exact: bool = False) -> Matrix:
        plain = [each for each in weights if isinstance(each, Tensor)]
        if exact or not self._int16_dots or len(plain) < len(weights):
            return self.pack(*weights, bias=bias)
        return self._packer.pack_as_int16(torch.cat(plain), bias)

    def join_encoder_layers(self, layers: Sequence[EncoderLayer]) -> FusedEncoder:
        return FusedEncoder(self, self._native, self._pool, layers, CHECK_EVERY_S)

    def stack(self, matrices: Sequence[Matrix]) -> PackedStack:
        return PackedStack(matrices)

    def allocate_lora(self, inputs: int, widths: Sequence[int], slots: int, max_rank: int) -> CpuLoraSlots:
        return CpuLoraSlots(self._native, self._pool, self._lora_packer, widths, slots)

    def fuse(self, layers: Sequence[NativeLayer]) -> "FusedLayers":
        return FusedLayers(self._native, self._pool, layers)

    def bytes_per_weight(self, bits: float) -> float:
        return bits / 8

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        padded_size = math.ceil(heads.size / PAIR_WIDTH) * PAIR_WIDTH
        return heads.cached_vectors * padded_size * torch.float16.itemsize

    def allocate_cache(self, size: int) -> Tensor:
        # A huge page's first use can take milliseconds, and a new block could begin one in every layer.
        return map_memory(size, huge_pages=False)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        rows = token_ids.shape[0]
        out = torch.empty(rows, table.in_features, dtype=torch.float32)
        self._native.embed(self._pool, out.data_ptr(), address(token_ids, torch.int64), rows, packed(table).native)
        return out

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape[0], matrix.out_features)
        self._native.linear(self._pool, out.data_ptr(), address(x), len(x), packed(matrix).native, address(addend))
        return out

    def gated_linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        return self.linear(x, matrix, addend)  # a packed matrix knows whether it is gated

    def activated_linear(self, x: Tensor, matrix: Matrix, nonlinearity: Nonlinearity) -> Tensor:
        out = x.new_empty(x.shape[0], matrix.out_features)
        inputs = address(x), len(x), packed(matrix).native, address(None)
        self._native.activated_linear(self._pool, out.data_ptr(), *inputs, nonlinearity)
        return out

    def linear_by_head(self, x: Tensor, stack: MatrixStack) -> Tensor:
        heads = stacked(stack)
        out = x.new_empty(x.shape[0], len(heads.matrices) * heads.out_features)
        self._native.linear_by_head(self._pool, out.data_ptr(), address(x), len(x), heads.native)
        return out

    def apply_gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        gating = address(gates), gates.shape[1], NativeActivation(activation)
        self._native.apply_gate(self._pool, address(x), *x.shape, *gating)

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> Routes:
        shape, settings = (x.shape[0], routing.top_k), NativeRouting(routing, router.out_features)
        routes = Routes(torch.empty(shape, dtype=torch.int64), x.new_empty(shape))
        outputs = routes.experts.data_ptr(), routes.weights.data_ptr()
        self._native.route(self._pool, *outputs, address(x), len(x), packed(router).native, settings)
        return routes

    def mix_experts(self, x: Tensor, experts: Experts, routes: Routes) -> Tensor:
        gate_up, down = map(stacked, experts)
        out = x.new_empty(x.shape[0], down.out_features)
        choice = address(routes.experts, torch.int64), address(routes.weights), routes.experts.shape[1]
        self._native.mix_experts(self._pool, out.data_ptr(), address(x), len(x), gate_up.native, down.native, *choice)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> None:
        total = address(residual)
        self._native.add_rms_norm(self._pool, address(x), total, total, *x.shape, address(weight), epsilon)

    def layer_norm(self, x: Tensor, norm: LayerNorm, residual: Tensor | None = None) -> Tensor:
        require_shape("The residual", residual, *x.shape)
        out, settings = torch.empty_like(x), NativeLayerNorm(norm, x.shape[1])
        self._native.layer_norm(self._pool, out.data_ptr(), address(x), address(residual), *x.shape, settings)
        return out

    def attend_fully(
        self, out: Tensor, qkv: Tensor, layer: FullAttention, row_starts: Tensor, only: AttentionSlice | None = None
    ) -> None:
        require_shape("Attention's output", out, len(qkv), layer.width)
        require_shape("Attention's input", qkv, len(qkv), 3 * layer.width)
        inputs = address(qkv), NativeFullAttention(layer), *packed_inputs(row_starts, len(qkv))
        self._native.attend_fully(self._pool, address(out), *inputs, *bounds_of(only, len(qkv), layer))

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        inputs = address(qkv), NativeCache(cache), NativeAttention(layer), NativeBatch(batch)
        self._native.rotate_and_cache(self._pool, *inputs)

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        out = qkv.new_empty(qkv.shape[0], layer.heads.queries * layer.heads.value_size)
        inputs = address(qkv), NativeCache(cache), NativeAttention(layer), NativeBatch(batch)
        self._native.attend(self._pool, out.data_ptr(), *inputs)
        return out

    def gated_delta(self, projected: Tensor, cache: Tensor, layer: GatedDelta, batch: AttentionMetadata) -> Tensor:
        assert batch.states
        out = projected.new_empty(projected.shape[0], layer.heads.values * layer.heads.value_size)
        inputs = address(projected), NativeCache(cache), NativeDelta(layer), NativeBatch(batch)
        self._native.gated_delta(self._pool, out.data_ptr(), *inputs)
        return out

    def choose(self, logits: NDArray[np.float32], choices: NDArray[np.float64]) -> list[int]:
        """A token for each row. A row of `choices` is a `Choice` of native/rows/choose.h."""
        token_ids = (ctypes.c_int64 * len(logits))()
        self._native.choose(self._pool, token_ids, logits, *logits.shape, choices)
        return list(token_ids)


def projection_of(matrix: Matrix, lora: LoraSlots | None) -> NativeProjection:
    adapters = ctypes.addressof(lora.addresses) if isinstance(lora, CpuLoraSlots) else None
    return NativeProjection(ctypes.addressof(packed(matrix).native), adapters)


class FusedLayers:
    """Runs a decoder's layers in one native call."""

    def __init__(self, native: ModuleType, pool: int, layers: Sequence[NativeLayer]) -> None:
        self._native = native
        self._pool = pool
        self._layers = (NativeLayer * len(layers))(*layers)
        self._caches: Sequence[LayerCache] = ()
        self._native_caches = (NativeCache * len(layers))()
        self._has_states = any(layer.mixer.delta.value_heads for layer in layers)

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
        assert batch.states or not self._has_states
        check()
        if caches is not self._caches:
            self._caches, self._native_caches[:] = caches, [NativeCache(*cache) for cache in caches]
        tables = 1 + len(batch.other_tables)
        batches = (NativeBatch * tables)(*[NativeBatch(batch.in_table(number)) for number in range(tables)])
        step = address(hidden), self._native_caches, self._layers, batches, passed, end
        self._native.run_layers_watched(self._pool, *step, check, CHECK_EVERY_S)
