"""The feed-forward layers: a gated MLP, and a mixture of experts that are such MLPs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headway.engine.models.layers.linear import GatedLinear, Linear


@dataclass(frozen=True)
class GatedMLP:
    gate_up: GatedLinear
    down: Linear

    def forward(self, x: Tensor, lora_slots: Tensor | None = None) -> Tensor:
        return self.down.forward(self.gate_up.forward(x, lora_slots), lora_slots)


@dataclass(frozen=True)
class MixtureOfExperts:
    """Sends each token to the `top_k` experts that the router scores best, and mixes their outputs in float32."""

    router: Linear
    experts: Sequence[GatedMLP]
    top_k: int
    normalise: bool  # the chosen experts' shares then add up to 1

    def forward(self, x: Tensor, lora_slots: Tensor | None = None) -> Tensor:
        """No adapter changes an expert."""
        shares, chosen = self.router.forward(x).float().softmax(dim=1).topk(self.top_k)
        if self.normalise:
            shares /= _sum_in_order(shares)[:, None]
        return _sum_in_order(self._run_experts(x, chosen) * shares[:, :, None])

    def _run_experts(self, x: Tensor, chosen: Tensor) -> Tensor:
        """[tokens, experts for each, hidden size]. An expert takes all its rows at once, so it is read only once."""
        numbers, order = chosen.flatten().sort()
        counts = numbers.bincount(minlength=len(self.experts)).tolist()  # on a GPU, this waits
        inputs = x[order // self.top_k].split(counts)
        outputs = [expert.forward(rows) for expert, rows in zip(self.experts, inputs, strict=True) if len(rows)]
        return torch.cat(outputs)[order.argsort()].view(*chosen.shape, -1)


def _sum_in_order(terms: Tensor) -> Tensor:
    """Over the second dimension. `Tensor.sum` chooses its order by the shape."""
    first, *others = terms.unbind(dim=1)
    return sum(others, first)
