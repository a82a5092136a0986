"""The weight formats. Every layer gets its weights from a `WeightLoader`, and each format is one subclass of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from headway.engine.weights.tensors import CheckpointTensors, Index, RandomTensors
from headway.errors import StartupError
from headway_kernels.backend import Backend, Matrix, Quantized

PIECE = 1 << 18  # weights that are rounded at a time, so that the float32 copies stay in cache
TINY = 1e-20


@dataclass(frozen=True)
class MatrixRef:
    """A matrix in the checkpoint: its name, the shape that config.json implies, and the part that this rank holds."""

    name: str
    shape: tuple[int, ...]
    index: Index = ()


class WeightLoader(ABC):
    """Loads a model's weights onto the back end's device, in one format.

    Layers ask for their matrices by name, with `load` and `load_gated`, so that the format decides how they are read.
    Those that have to rearrange or compare the numbers first use `read`, and then `pack` or `pack_gated`.
    """

    def __init__(self, source: CheckpointTensors | RandomTensors, dtype: torch.dtype, backend: Backend) -> None:
        self.source = source
        self.dtype = dtype
        self.backend = backend
        self.on_read: Callable[[int], None] = lambda count: None

    @property
    def packed_dtype(self) -> torch.dtype:
        return self.dtype

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix: ...

    @abstractmethod
    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix: ...

    def load(self, *matrices: MatrixRef, bias: Tensor | None = None) -> Matrix:
        """One matrix with the outputs of all these, in their order."""
        weight = torch.cat([self.read(each) for each in matrices]) if len(matrices) > 1 else self.read(matrices[0])
        return self.pack(weight, bias)

    def load_gated(self, gate: MatrixRef, up: MatrixRef) -> Matrix:
        return self.pack_gated(self.read(gate), self.read(up))

    def read(self, matrix: MatrixRef) -> Tensor:
        """Reads a matrix as plain numbers, in `dtype`."""
        self.on_read(math.prod(matrix.shape))
        return self.source.read(matrix.name, matrix.shape, matrix.index, self.dtype, self.backend.device)

    def vector(self, name: str, size: int, index: Index = ()) -> Tensor:
        """A bias or a norm's weights, in float32."""
        self.on_read(size)
        return self.source.read(name, (size,), index, torch.float32, self.backend.device)

    def __contains__(self, name: str) -> bool:
        return name in self.source.unread

    def check_all_read(self) -> None:
        if unread := self.source.unread:
            raise StartupError(f"The checkpoint has tensors that its config doesn't explain: {min(unread)!r}.")


class FloatLoader(WeightLoader):
    """Keeps matrices in bfloat16, float16 or float32."""

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self.backend.pack(weight, bias)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self.backend.pack_gated(gate, up)


class Int8Loader(WeightLoader):
    """Rounds matrices to int8 as they load, with no calibration data."""

    packed_dtype = torch.int8

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self.backend.pack(weight, bias, quantize_int8)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self.backend.pack_gated(gate, up, quantize_int8)


LOADERS: dict[str | None, type[WeightLoader]] = {None: FloatLoader, "int8": Int8Loader}  # by --quantization


def quantize_int8(weight: Tensor) -> Quantized:
    """Rounds a matrix, with a scale for each input and one for each output.

    An input with large weights would coarsen every output's steps, so its scale takes up part of its size. Only the
    square root: such inputs tend to be large themselves, and then their rounding matters more.
    """
    rows = max(1, PIECE // weight.shape[1])
    power = torch.zeros(weight.shape[1])
    for piece in weight.split(rows):
        squares = piece.float().square()
        power += squares.mean(dim=1).clamp(min=TINY).reciprocal() @ squares
    inputs = (power / len(weight)).clamp(min=1e-4) ** 0.25

    integers, outputs = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    for piece, whole, scales in zip(weight.split(rows), integers.split(rows), outputs.split(rows), strict=True):
        evened = piece / inputs
        scales.copy_(evened.abs().amax(dim=1).clamp(min=TINY) / 127)
        whole.copy_(evened.div_(scales[:, None]).round_())
    return Quantized(integers, inputs, outputs)
