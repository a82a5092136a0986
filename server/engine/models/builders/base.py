"""What all builders share: a place among the checkpoint's names, this rank's share, and the plainest layers."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from headway.engine.models.layers.linear import Linear
from headway.engine.models.layers.lora import LoraBank
from headway.engine.models.layers.norm import RMSNorm
from headway.engine.models.layers.parallel import WHOLE, Communicator, Partition
from headway.engine.models.spec import ModelSpec
from headway.engine.weights.loader import MatrixRef, WeightLoader
from headway_kernels.backend import Backend, LoraSlots

ALL = slice(None)
OUTER_NAMES = r"(?:(?:model|language_model|text_model)\.)*"  # multimodal checkpoints nest their text model


@dataclass(frozen=True)
class BaseBuilder:
    """Loads the layers whose names start with `prefix`.

    With `peers`, layers are split as in Megatron-LM: a rank has some outputs of the first matrix, and the same inputs
    of the second.
    """

    spec: ModelSpec
    weights: WeightLoader
    max_length: int
    peers: Communicator | None = None
    loras: LoraBank | None = None
    predicts: bool = False  # the head for multi-token prediction is loaded too
    prefix: str = ""
    index: int = 0  # of the decoder's layer that it builds
    # These two are shared by all builders of a model.
    skipped: list[str] = field(default_factory=list)
    _tables: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def backend(self) -> Backend:
        return self.weights.backend

    @property
    def _partition(self) -> Partition:
        return self.peers.partition if self.peers else WHOLE

    def at(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def text_model(self) -> Self:
        """The builder for what transformers calls `model`, wherever this checkpoint has that."""
        return replace(self, prefix=self._outer_prefix("norm.weight", default="model."))

    def layers(self, name: str) -> list[Self]:
        """A builder for each of the decoder's layers, which are numbered under `name`."""
        return [replace(self.at(f"{name}.{index}"), index=index) for index in range(self.spec.layers)]

    def has(self, name: str) -> bool:
        """Whether the checkpoint has weights under this name that are still to be read."""
        return f"{self.prefix}{name}.weight" in self.weights

    def skip(self, *names: str) -> None:
        """Lets the checkpoint have these modules, which the model doesn't use. Any other leftover is an error."""
        self.skipped.extend(f"{self.prefix}{name}." for name in names)

    def vector(self, name: str, size: int, own: slice = ALL) -> Tensor:
        return self.weights.vector(self.prefix + name, size, (own,))

    def constant(self, value: float, size: int) -> Tensor:
        return torch.full((size,), float(value), device=self.backend.device)

    def by_position(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """A table of the function's values for all positions."""
        return function(torch.arange(self.max_length)).float().to(self.backend.device)

    def norm(self, name: str, size: int | None = None, epsilon: float | None = None) -> RMSNorm:
        """By default it has the model's width and epsilon."""
        weight = self._norm_weight(name, size or self.spec.hidden_size)
        return RMSNorm(self.backend, weight, epsilon or self.spec.config.rms_norm_eps)

    def matrix(self, name: str, outputs: int, inputs: int, *own: slice, rows: Tensor | None = None) -> MatrixRef:
        return MatrixRef(f"{self.prefix}{name}.weight", (outputs, inputs), own, rows=rows)

    def linear(self, *matrices: MatrixRef, bias: bool = False) -> Linear:
        """One layer with the outputs of all these matrices."""
        packed = self.weights.load(*matrices, bias=self._bias_of(*matrices) if bias else None)
        return Linear(self.backend, packed, loras=self._lora_slots(*matrices))

    def _row_parallel(self, name: str, inputs: int, *, bias: bool = False) -> Linear:
        """A linear layer whose inputs are split among ranks, and whose outputs are added up."""
        stored = self.matrix(name, self.spec.hidden_size, inputs, ALL, self._partition.of(inputs))
        packed = self.weights.load(stored, bias=self._added_once(self._bias_of(stored)) if bias else None)
        return Linear(self.backend, packed, self.peers, self._lora_slots(stored))

    def _added_once(self, bias: Tensor) -> Tensor | None:
        """For outputs that the ranks add up."""
        return bias if self._partition.rank == 0 else None

    def _bias_of(self, *matrices: MatrixRef) -> Tensor:
        def read(matrix: MatrixRef) -> Tensor:
            bias = self.weights.vector(matrix.name.removesuffix("weight") + "bias", matrix.shape[0], matrix.index[:1])
            return bias if matrix.rows is None else bias[matrix.rows]

        return torch.cat(list(map(read, matrices)))

    def _lora_slots(self, *matrices: MatrixRef) -> LoraSlots | None:
        return self.loras.attach(*matrices) if self.loras else None

    def _norm_weight(self, name: str, size: int) -> Tensor:
        return self.vector(f"{name}.weight", size) + self.spec.family.norm_offset

    def _outer_prefix(self, tensor: str, default: str) -> str:
        """What comes before this tensor's name in the checkpoint."""
        pattern = re.compile(f"({OUTER_NAMES}){re.escape(tensor)}")
        return min((found[1] for found in map(pattern.fullmatch, self.weights.source.unread) if found), default=default)
