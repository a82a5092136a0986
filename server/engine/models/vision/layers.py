"""The layers of a tower that treat each row by itself. They get a stripe of rows, and yield as they work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from headway.engine.models.vision.pace import Paced
from headway_kernels.backend import Backend, Matrix
from headway_kernels.encoder_layers import Nonlinearity


class Layer(Protocol):
    def forward(self, x: Tensor) -> Paced[Tensor]:
        """It leaves `x` as it is."""


@dataclass(frozen=True)
class Linear:
    """The nonlinearity of x W' + bias. A large matrix is kept in `parts`, each with some of the outputs."""

    backend: Backend
    dtype: torch.dtype  # of the back end's activations
    parts: Sequence[Matrix]
    nonlinearity: Nonlinearity

    def forward(self, x: Tensor) -> Paced[Tensor]:
        x = x.to(self.dtype).contiguous()
        outputs = []
        for part in self.parts:
            if self.nonlinearity is Nonlinearity.NONE:
                outputs.append(self.backend.linear(x, part))
            else:
                outputs.append(self.backend.activated_linear(x, part, self.nonlinearity))
            yield
        return side_by_side(*outputs)


@dataclass(frozen=True)
class Apply:
    """A function that takes little time, such as a norm."""

    function: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor) -> Paced[Tensor]:
        output = self.function(x)
        yield
        return output


class Chain:
    """Layers one after another."""

    def __init__(self, *layers: Layer) -> None:
        self._layers = layers

    def forward(self, x: Tensor) -> Paced[Tensor]:
        for layer in self._layers:
            x = yield from layer.forward(x)
        return x


class Branches:
    """Layers with the same input, and a function that joins their outputs."""

    def __init__(self, *layers: Layer, join: Callable[..., Tensor]) -> None:
        self._layers = layers
        self._join = join

    def forward(self, x: Tensor) -> Paced[Tensor]:
        outputs = []
        for layer in self._layers:
            output = yield from layer.forward(x)
            outputs.append(output)
        return self._join(*outputs)


def side_by_side(*outputs: Tensor) -> Tensor:
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


def join_rows(count: int) -> Layer:
    """Makes one long row of each run of so many."""
    return Apply(lambda x: x.reshape(len(x) // count, -1))


def average_rows(count: int) -> Layer:
    """The mean of each run of so many rows, in float32."""
    return Apply(lambda x: x.unflatten(0, (-1, count)).mean(dim=1, dtype=torch.float32))
