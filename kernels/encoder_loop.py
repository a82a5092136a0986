"""An encoder's layers as a loop over a back end's operations."""

from collections.abc import Callable, Sequence
from ctypes import c_int64

from torch import Tensor

from headway_kernels.backend import Backend, EncoderLayer


class EncoderLoop:
    """The `EncoderLayers` of a back end that has no single call for them. It checks before each layer."""

    def __init__(self, backend: Backend, layers: Sequence[EncoderLayer]) -> None:
        self._backend = backend
        self._layers = layers

    def run(self, hidden: Tensor, row_starts: Tensor, passed: c_int64, end: int, check: Callable[[], None]) -> None:
        backend = self._backend
        for layer in self._layers[passed.value : end]:
            check()
            mixed = hidden.new_empty(len(hidden), layer.attention.width)
            backend.attend_fully(mixed, backend.linear(hidden, layer.qkv), layer.attention, row_starts)
            middle = backend.layer_norm(backend.linear(mixed, layer.output), layer.attention_norm, hidden)
            inner = backend.activated_linear(middle, layer.up, layer.nonlinearity)
            hidden.copy_(backend.layer_norm(backend.linear(inner, layer.down), layer.mlp_norm, middle))
            passed.value += 1
