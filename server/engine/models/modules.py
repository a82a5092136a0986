"""Stand-ins for the parts of transformers' models that hold matrices, or whose bits would depend on the batch.

They return float32, so that is what transformers' own code computes in, whatever the weights' type.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from headway_kernels.backend import Backend, Matrix

WIDEST_LOOP = 64  # the most floats that one turn of torch's vectorised loops takes


@dataclass(frozen=True)
class Products:
    """A back end, and the type that it takes activations in."""

    backend: Backend
    dtype: torch.dtype

    def rows_of(self, x: Tensor) -> Tensor:
        return x.flatten(0, -2).to(self.dtype).contiguous()


class Linear(nn.Module):
    def __init__(self, products: Products, matrix: Matrix) -> None:
        super().__init__()
        self._products = products
        self._matrix = matrix

    def forward(self, x: Tensor) -> Tensor:
        rows = self._products.backend.linear(self._products.rows_of(x), self._matrix)
        return rows.float().view(*x.shape[:-1], self._matrix.out_features)


class Embedding(nn.Module):
    def __init__(self, backend: Backend, table: Matrix, scale: float) -> None:
        super().__init__()
        self._backend = backend
        self._table = table
        self._scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        return self._backend.embed(ids.flatten(), self._table).float().view(*ids.shape, -1) * self._scale


class Elementwise(nn.Module):
    """torch computes a tensor's last few elements by scalar code that rounds differently. Padding takes their place."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        flat, missing = x.flatten().contiguous(), -x.numel() % WIDEST_LOOP
        return self._function(functional.pad(flat, [0, missing]) if missing else flat)[: x.numel()].view(x.shape)
