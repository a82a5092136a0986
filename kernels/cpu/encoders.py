"""Encoders on the CPU kernels: the structs of native/encoders/, and the call that runs all layers."""

from collections.abc import Callable, Sequence
from ctypes import Structure, addressof, c_float, c_int64, c_void_p
from types import ModuleType

import torch
from torch import Tensor

from headway_kernels.backend import Backend, EncoderLayer
from headway_kernels.cpu.descriptors import address, packed
from headway_kernels.encoder_layers import FullAttention, LayerNorm


class NativeLayerNorm(Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("epsilon", c_float))

    def __init__(self, norm: LayerNorm, size: int) -> None:
        for vector in (norm.weight, norm.bias):
            require_shape("A norm's weight or bias", vector, size)
        super().__init__(address(norm.weight), address(norm.bias), norm.epsilon)


class NativeFullAttention(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("heads", "head_size", "reach")),
        ("distance_bias", c_void_p),
        ("scale", c_float),
    )

    def __init__(self, layer: FullAttention) -> None:
        require_shape("The bias by distance", layer.distance_bias, layer.heads, 2 * layer.reach + 1)
        super().__init__(layer.heads, layer.head_size, layer.reach, address(layer.distance_bias), layer.score_scale)


class NativeEncoderLayer(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("qkv", "output", "up", "down")),
        ("attention", NativeFullAttention),
        *((name, NativeLayerNorm) for name in ("attention_norm", "mlp_norm")),
        ("nonlinearity", c_int64),
    )

    def __init__(self, layer: EncoderLayer, size: int) -> None:
        matrices, width, inner = (
            (layer.qkv, layer.output, layer.up, layer.down),
            layer.attention.width,
            layer.up.out_features,
        )
        shapes = [(each.in_features, each.out_features) for each in matrices]
        if shapes != [(size, 3 * width), (width, size), (size, inner), (inner, size)]:
            raise ValueError(f"Matrices with the inputs and outputs {shapes} don't make an encoder's layer.")
        super().__init__(
            *(addressof(packed(each).native) for each in matrices),
            NativeFullAttention(layer.attention),
            *(NativeLayerNorm(norm, size) for norm in (layer.attention_norm, layer.mlp_norm)),
            layer.nonlinearity,
        )


class FusedEncoder:
    """The CPU kernels' `EncoderLayers`, which run in one native call."""

    def __init__(
        self, backend: Backend, native: ModuleType, pool: int, layers: Sequence[EncoderLayer], check_every_s: float
    ) -> None:
        self._backend = backend  # which closes the pool when it is freed
        self._native = native
        self._pool = pool
        self._check_every_s = check_every_s
        self._layers = list(layers)  # it keeps alive what the structs point at
        self._size = layers[0].qkv.in_features
        self._structs = (NativeEncoderLayer * len(layers))(*(NativeEncoderLayer(each, self._size) for each in layers))

    def run(self, hidden: Tensor, row_starts: Tensor, passed: c_int64, end: int, check: Callable[[], None]) -> None:
        require_shape("The hidden state", hidden, len(hidden), self._size)
        check()
        step = (
            address(hidden),
            self._structs,
            *packed_inputs(row_starts, len(hidden)),
            passed,
            min(end, len(self._layers)),
        )
        self._native.run_encoder_watched(self._pool, *step, check, self._check_every_s)


def packed_inputs(row_starts: Tensor, rows: int) -> tuple[int, int]:
    """The address of `row_starts`, and the number of inputs."""
    starts = row_starts.tolist()
    if starts[:1] + starts[-1:] != [0, rows] or starts != sorted(starts):
        raise ValueError(f"The inputs' first rows must rise from 0, and end with the number of rows, {rows}.")
    return address(row_starts, torch.int64), len(starts) - 1


def require_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    """The kernels get only addresses, and would read past the end of a smaller tensor."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}.")
