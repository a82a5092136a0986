"""What a runner needs of a model."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from headway_kernels.backend import AttentionMetadata


class Decoder(Protocol):
    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[Tensor],
        between_layers: Callable[[], None] = ...,
    ) -> Tensor:
        """Cache the keys and values of every token, and return their final hidden states."""

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor: ...
