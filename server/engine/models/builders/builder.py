"""The builder that a family gets."""

from collections.abc import Callable
from typing import Self

from headway.engine.models.builders.attention import AttentionBuilder
from headway.engine.models.builders.delta import DeltaBuilder
from headway.engine.models.builders.embeddings import EmbeddingsBuilder
from headway.engine.models.builders.latent import LatentBuilder
from headway.engine.models.builders.mlp import MlpBuilder
from headway.engine.models.layers.block import DecoderBlock, Mixer
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts


class LayerBuilder(EmbeddingsBuilder, AttentionBuilder, LatentBuilder, DeltaBuilder, MlpBuilder):
    """Loads layers of every kind, and puts them together under the names that most families give them."""

    def decoder(self, block: Callable[[Self], DecoderBlock], layers: str = "layers") -> Decoder:
        """Embeddings, a block for each layer, and a last norm."""
        model = self.text_model()
        embeddings = model.embeddings("embed_tokens")
        return Decoder(embeddings, list(map(block, model.layers(layers))), model.norm("norm"))

    def block(self, mixer: Mixer, mlp: GatedMLP | MixtureOfExperts, epsilon: float | None = None) -> DecoderBlock:
        """Puts a norm before each of the two."""
        first, second = (self.norm(each, epsilon=epsilon) for each in ("input_layernorm", "post_attention_layernorm"))
        return DecoderBlock(first, mixer, second, mlp)
