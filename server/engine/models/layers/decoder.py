"""A decoder-only transformer: embeddings, blocks, and a last norm."""

from collections.abc import Callable, Sequence
from ctypes import c_int64

import torch
from torch import Tensor

from headway.engine.models.image_tokens import deepstack_layers, place_features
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
        place_features(x, batch)
        if self.fused_blocks:
            self.run_fused(x, c_int64(0), len(caches), batch, caches, between_layers)
        else:
            for passed, (block, cache) in enumerate(zip(self.blocks, caches, strict=True), start=1):
                between_layers()
                x = block.forward(x, residual, cache, batch)
                if batch.images and passed <= deepstack_layers(batch, x.shape[1]):
                    # The block's update goes in first, as it does in `run_fused`, and the features become the next.
                    residual[batch.images.rows] += x[batch.images.rows]
                    place_features(x, batch, part=passed)
        self.norm.forward(x, residual)
        return x

    def run_fused(
        self,
        hidden: Tensor,
        passed: c_int64,
        end: int,
        batch: AttentionMetadata,
        caches: Sequence[LayerCache],
        check: Callable[[], None],
    ) -> None:
        """`FusedLayers.run`, where a layer that counts as passed has also had its deepstack features added."""
        assert self.fused_blocks
        size = hidden.shape[1]
        for stop in range(passed.value + 1, min(deepstack_layers(batch, size), end) + 1):
            try:
                self.fused_blocks.run(hidden, passed, stop, batch, caches, check)
            finally:
                if batch.images and passed.value == stop:
                    hidden[batch.images.rows] += batch.images.part(stop, size)
        if passed.value < end:
            self.fused_blocks.run(hidden, passed, end, batch, caches, check)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self.embeddings.logits(hidden if rows.shape[0] == hidden.shape[0] else hidden.index_select(0, rows))

    def embed(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """What the first block takes: the embeddings, as the update of an empty residual."""
        x = self.embeddings.forward(token_ids)
        return x, torch.zeros_like(x)
