"""The head for multi-token prediction (MTP), which some checkpoints bring beside their model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.embeddings import Embeddings
from headway.engine.models.layers.linear import Linear
from headway.engine.models.layers.norm import RMSNorm
from headway_kernels.metadata import AttentionMetadata, LayerCache


@dataclass(frozen=True)
class Predictor:
    """One more block. It takes a token and the hidden state that chose it, and gives a hidden state for the next."""

    embeddings: Embeddings  # the model's
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    projection: Linear
    block: DecoderBlock
    norm: RMSNorm

    def forward(self, token_ids: Tensor, previous: Tensor, batch: AttentionMetadata, cache: LayerCache) -> Tensor:
        embedded = self.embedding_norm.of(self.embeddings.forward(token_ids))
        x = self.projection.forward(torch.cat([embedded, self.hidden_norm.of(previous.to(embedded.dtype))], dim=1))
        x = self.block.forward(x, residual := torch.zeros_like(x), cache, batch)
        self.norm.forward(x, residual)
        return x
