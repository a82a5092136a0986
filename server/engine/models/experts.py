"""A layer's mixture of experts, on the back end's products. It stands in for transformers' own."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headway.engine.models.families import ExpertNames
from headway.engine.models.modules import Products
from headway.engine.models.weights import Weights


class MixtureOfExperts(nn.Module):
    def __init__(self, original: Any, products: Products, weights: Weights, layer: str, names: ExpertNames) -> None:
        """`original` is transformers' module, which gives the shape, and `layer` starts the names of the tensors."""
        super().__init__()
        self._products = products
        self._per_token: int = original.gate.top_k
        self._normalise: bool = getattr(original.gate, "norm_topk_prob", True)  # Mixtral has no such setting
        count, hidden, inner = original.experts.down_proj.shape
        if f"{layer}mlp.experts.gate_up_proj" in weights:
            path = f"{layer}mlp."
            matrices = _stacked(weights, path, count, hidden, inner)
        else:
            path = f"{layer}{names.block}."
            matrices = _one_by_one(weights, path, names, count, hidden, inner)
        backend = products.backend
        self._router = backend.pack(weights.matrix(f"{path}gate.weight", count, hidden))
        self._experts = [(backend.pack_gated(gate, up), backend.pack(down)) for gate, up, down in matrices]

    def forward(self, x: Tensor) -> Tensor:
        rows = self._products.rows_of(x)
        scores = self._products.backend.linear(rows, self._router).float()
        shares, chosen = scores.softmax(dim=1).topk(self._per_token)
        if self._normalise:
            shares /= _sum_in_order(shares)[:, None]
        return _sum_in_order(self._run_experts(rows, chosen) * shares[:, :, None]).view(x.shape)

    def _run_experts(self, rows: Tensor, chosen: Tensor) -> Tensor:
        """[tokens, experts for each, hidden size]. An expert takes all its rows at once, so it is read only once."""
        backend = self._products.backend
        experts, order = chosen.flatten().sort()
        counts = experts.bincount(minlength=len(self._experts)).tolist()  # on a GPU, this waits
        outputs = [
            backend.linear(backend.gated_linear(own, gate_up), down)
            for own, (gate_up, down) in zip(rows[order // self._per_token].split(counts), self._experts, strict=True)
            if len(own)
        ]
        return torch.cat(outputs)[order.argsort()].view(*chosen.shape, -1)


def _one_by_one(
    weights: Weights, path: str, names: ExpertNames, count: int, hidden: int, inner: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each expert's gate, up and down matrices, as published checkpoints hold them."""
    for index in range(count):
        gate, up, down = (f"{path}experts.{index}.{name}.weight" for name in (names.gate, names.up, names.down))
        yield (
            weights.matrix(gate, inner, hidden),
            weights.matrix(up, inner, hidden),
            weights.matrix(down, hidden, inner),
        )


def _stacked(
    weights: Weights, path: str, count: int, hidden: int, inner: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The same, as transformers holds them in memory and some trainers save them."""
    gate_ups = weights.matrix(f"{path}experts.gate_up_proj", count, 2 * inner, hidden)
    downs = weights.matrix(f"{path}experts.down_proj", count, hidden, inner)
    for gate_up, down in zip(gate_ups, downs, strict=True):
        yield gate_up[:inner], gate_up[inner:], down


def _sum_in_order(terms: Tensor) -> Tensor:
    """Over the second dimension. `Tensor.sum` chooses its order by the shape."""
    first, *others = terms.unbind(dim=1)
    return sum(others, first)
