"""A decoder-only transformer: embeddings, blocks, and a last norm."""

from collections.abc import Callable, Sequence
from ctypes import c_int64

import torch
from torch import Tensor

from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.embeddings import Embeddings
from headway.engine.models.layers.fusion import fuse_blocks
from headway.engine.models.layers.norm import RMSNorm
from headway.engine.models.layers.predictor import Predictor
from headway_kernels.metadata import AttentionMetadata, LayerCache


class Decoder:
    """The `CausalLM` that is made of our layers."""

    def __init__(
        self, embeddings: Embeddings, blocks: Sequence[DecoderBlock], norm: RMSNorm, predictor: Predictor | None = None
    ) -> None:
        self.embeddings = embeddings
        self.blocks = blocks
        self.norm = norm
        self.predictor = predictor
        self.fused_blocks = fuse_blocks(embeddings.backend, blocks)

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[LayerCache],
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        x, residual = self.embed(token_ids)
        if self.fused_blocks:
            self.fused_blocks.run(x, c_int64(0), len(caches), batch, caches, between_layers)
        else:
            for block, cache in zip(self.blocks, caches, strict=True):
                between_layers()
                x = block.forward(x, residual, cache, batch)
        self.norm.forward(x, residual)
        return x

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self.embeddings.logits(hidden if rows.shape[0] == hidden.shape[0] else hidden.index_select(0, rows))

    def embed(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """What the first block takes: the embeddings, as the update of an empty residual."""
        x = self.embeddings.forward(token_ids)
        return x, torch.zeros_like(x)
