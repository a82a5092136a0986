"""BERT, and the models that have its shape: MiniLM, E5, BGE and many others."""

from typing import Any

from headway.engine.models.encoders.builder import ENCODER, EncoderBuilder
from headway.engine.models.encoders.encoder import Encoder
from headway.engine.models.encoders.registry import register_encoder
from headway_kernels.backend import EncoderLayer


@register_encoder("bert", ENCODER)
def bert(config: Any, build: EncoderBuilder) -> Encoder:
    model = build.base_model("bert")
    embeddings = model.embeddings(segments=config.type_vocab_size)
    return Encoder(embeddings, layers(model), build.classifier(f"{model.prefix}pooler.dense", "classifier"))


def layers(model: EncoderBuilder) -> list[EncoderLayer]:
    qkv = "attention.self.query", "attention.self.key", "attention.self.value"
    return [
        layer.encoder_layer(qkv, "attention.output.dense", "attention.output.LayerNorm")
        for layer in model.layers("encoder.layer")
    ]
