"""Root-mean-square normalisation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headway_kernels.backend import Backend


@dataclass(frozen=True)
class RMSNorm:
    backend: Backend
    weight: Tensor
    epsilon: float

    def forward(self, x: Tensor, residual: Tensor | None = None) -> None:
        """Adds `x` to `residual` if there is one, then overwrites `x` with the normalised sum, both in place."""
        self.backend.add_rms_norm(x, residual, self.weight, self.epsilon)

    def of(self, x: Tensor) -> Tensor:
        """A normalised copy."""
        self.forward(copy := x.clone(memory_format=torch.contiguous_format))
        return copy
