"""Stores a vocabulary's vectors as differences from their mean, which is kept as one more row.

GPT-2's share a large part, which puts all its logits near -100. In 8 or 16 bits, that part takes up the precision that
should tell the tokens apart.
"""

import torch
from torch import Tensor, nn


def centred(vectors: Tensor) -> Tensor:
    mean = vectors.mean(dim=0, keepdim=True)
    return torch.cat([vectors - mean, mean])


class CentredEmbedding(nn.Module):
    def __init__(self, differences: nn.Module, vocab_size: int, device: torch.device) -> None:
        super().__init__()
        self._differences = differences
        self._mean: Tensor = differences(torch.tensor([vocab_size], device=device))

    def forward(self, ids: Tensor) -> Tensor:
        differences: Tensor = self._differences(ids)
        return differences + self._mean


class CentredHead(nn.Module):
    def __init__(self, differences: nn.Module) -> None:
        super().__init__()
        self._differences = differences

    def forward(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._differences(hidden)
        return logits[:, :-1] + logits[:, -1:]  # a softmax wouldn't miss the mean, but a repetition penalty would
