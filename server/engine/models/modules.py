"""Stand-ins for the parts of transformers' models that hold matrices, or whose bits would depend on the batch.

They return float32, so that is what transformers' own code computes in: Gemma's residuals can overflow float16.
`dtype` is always the type that the back end takes activations in.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from headway_kernels.backend import Backend, Matrix

WIDEST_LOOP = 64  # the most floats that one turn of torch's vectorised loops takes


class Linear(nn.Module):
    def __init__(self, backend: Backend, dtype: torch.dtype, matrix: Matrix) -> None:
        super().__init__()
        self._backend = backend
        self._dtype = dtype
        self._matrix = matrix

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self._dtype).contiguous()
        return self._backend.linear(rows, self._matrix).float().view(*x.shape[:-1], self._matrix.out_features)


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


class MixtureOfExperts(nn.Module):
    def __init__(
        self,
        backend: Backend,
        dtype: torch.dtype,
        router: Matrix,
        experts: Sequence[tuple[Matrix, Matrix]],  # gate and up, and down
        *,
        per_token: int,
        normalise: bool,
    ) -> None:
        super().__init__()
        self._backend = backend
        self._dtype = dtype
        self._router = router
        self._experts = experts
        self._per_token = per_token
        self._normalise = normalise

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self._dtype).contiguous()
        shares, chosen = self._backend.linear(rows, self._router).float().softmax(dim=1).topk(self._per_token)
        if self._normalise:
            shares /= _sum_in_order(shares)[:, None]
        return _sum_in_order(self._run_experts(rows, chosen) * shares[:, :, None]).view(x.shape)

    def _run_experts(self, rows: Tensor, chosen: Tensor) -> Tensor:
        """[tokens, experts for each, hidden size]. An expert takes all its rows at once, so it is read only once."""
        experts, order = chosen.flatten().sort()
        counts = experts.bincount(minlength=len(self._experts)).tolist()  # on a GPU, this waits
        outputs = [
            self._backend.linear(self._backend.gated_linear(own, gate_up), down)
            for own, (gate_up, down) in zip(rows[order // self._per_token].split(counts), self._experts, strict=True)
            if len(own)
        ]
        return torch.cat(outputs)[order.argsort()].view(*chosen.shape, -1)


def _sum_in_order(terms: Tensor) -> Tensor:
    """Over the second dimension. `Tensor.sum` chooses its order by the shape."""
    first, *others = terms.unbind(dim=1)
    return sum(others, first)
