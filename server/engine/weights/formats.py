"""The weight formats. Every layer gets its weights from a `WeightLoader`, and each format is one subclass of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from headway.engine.weights.quantize import quantize_groups, quantize_int8
from headway.engine.weights.tensors import CheckpointTensors, Index, RandomTensors
from headway.errors import StartupError
from headway_kernels.backend import Backend, Matrix


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
        self.threads = 1  # for rounding
        self.on_read: Callable[[int], None] = lambda count: None

    @property
    def name(self) -> str:
        return name_of(self.dtype)

    @property
    def bits(self) -> float:
        """About how many a weight takes."""
        return 8 * self.dtype.itemsize

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix: ...

    @abstractmethod
    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix: ...

    def pack_finely(self, weight: Tensor) -> Matrix:
        """For a matrix whose errors cost far more than others': embeddings, and a mixture's router."""
        return self.pack(weight)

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
    """Rounds matrices to 8 bits as they load."""

    name, bits = "int8", 8

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self.backend.pack(weight, bias, partial(quantize_int8, threads=self.threads))

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self.backend.pack_gated(gate, up, partial(quantize_int8, threads=self.threads))


class Int4Loader(WeightLoader):
    """Rounds matrices to 4 bits as they load, or to 6 where that is too coarse. Their scales add half a bit."""

    name, bits = "int4", 5

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self.backend.pack(weight, bias, partial(quantize_groups, bits=4, threads=self.threads))

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self.backend.pack_gated(gate, up, partial(quantize_groups, bits=4, threads=self.threads))

    def pack_finely(self, weight: Tensor) -> Matrix:
        return self.backend.pack(weight, None, partial(quantize_groups, bits=6, threads=self.threads))


# By --quantization.
LOADERS: dict[str | None, type[WeightLoader]] = {None: FloatLoader, "int8": Int8Loader, "int4": Int4Loader}
