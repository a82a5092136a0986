"""RoBERTa and XLM-RoBERTa are BERT with another head, and with positions that count on from the padding token's id."""

from dataclasses import replace
from typing import Any

from headway.engine.models.encoders import bert
from headway.engine.models.encoders.builder import ENCODER, EncoderBuilder
from headway.engine.models.encoders.encoder import Encoder
from headway.engine.models.encoders.registry import register_encoder
from headway.errors import StartupError


def first_position(config: Any) -> int:
    if config.pad_token_id is None or config.pad_token_id < 0:
        raise StartupError("RoBERTa's positions count on from pad_token_id, so config.json must give that token's id.")
    return int(config.pad_token_id) + 1


ROBERTA = replace(ENCODER, first_position=first_position)


@register_encoder("xlm-roberta", ROBERTA)
@register_encoder("roberta", ROBERTA)
def roberta(config: Any, build: EncoderBuilder) -> Encoder:
    model = build.base_model("roberta")
    embeddings = model.embeddings(segments=config.type_vocab_size, padding_id=config.pad_token_id)
    return Encoder(embeddings, bert.layers(model), build.classifier("classifier.dense", "classifier.out_proj"))
