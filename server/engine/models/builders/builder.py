"""The builder that a family gets."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from headway.engine.models.builders.attention import AttentionBuilder
from headway.engine.models.builders.delta import DeltaBuilder
from headway.engine.models.builders.embeddings import EmbeddingsBuilder
from headway.engine.models.builders.latent import LatentBuilder
from headway.engine.models.builders.mlp import MlpBuilder
from headway.engine.models.layers.block import DecoderBlock, Mixer
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.layers.embeddings import Embeddings
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.models.layers.predictor import Predictor


class LayerBuilder(EmbeddingsBuilder, AttentionBuilder, LatentBuilder, DeltaBuilder, MlpBuilder):
    """Loads layers of every kind, and puts them together under the names that most families give them."""

    def decoder(self, block: Callable[[Self], DecoderBlock], layers: str = "layers") -> Decoder:
        """Embeddings, a block for each layer, and a last norm."""
        model = self.text_model()
        embeddings = model.embeddings("embed_tokens")
        blocks, norm = list(map(block, model.layers(layers))), model.norm("norm")
        return Decoder(embeddings, blocks, norm, self._predictor(embeddings, block) if self.predicts else None)

    def block(self, mixer: Mixer, mlp: GatedMLP | MixtureOfExperts, epsilon: float | None = None) -> DecoderBlock:
        """Puts a norm before each of the two."""
        first, second = (self.norm(each, epsilon=epsilon) for each in ("input_layernorm", "post_attention_layernorm"))
        return DecoderBlock(first, mixer, second, mlp)

    def _predictor(self, embeddings: Embeddings, block: Callable[[Self], DecoderBlock]) -> Predictor:
        assert self.spec.family.predictor
        names, size = self.spec.family.predictor.after(self.spec.layers), self.spec.hidden_size
        prefix = self._outer_prefix(f"{names.projection}.weight", default="")
        head = replace(self, prefix=prefix, index=self.spec.last_attention_layer, loras=None)
        norms = head.norm(names.embedding_norm), head.norm(names.hidden_norm)
        projection = head.linear(head.matrix(names.projection, size, 2 * size))
        return Predictor(embeddings, *norms, projection, block(head.at(names.block)), head.norm(names.norm))
