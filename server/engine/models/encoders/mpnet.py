"""MPNet is RoBERTa without segments, and with a learned bias on attention by the distance between two tokens."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headway.engine.models.encoders.builder import ENCODER, EncoderBuilder
from headway.engine.models.encoders.encoder import Encoder
from headway.engine.models.encoders.registry import register_encoder

# transformers' code has these three, whatever config.json says.
PADDING_ID, BUCKETS, MAX_DISTANCE = 1, 32, 128
MPNET = replace(
    ENCODER,
    first_position=lambda config: PADDING_ID + 1,
    only_values={**ENCODER.only_values, "relative_attention_num_buckets": (BUCKETS,)},
)


@register_encoder("mpnet", MPNET)
def mpnet(config: Any, build: EncoderBuilder) -> Encoder:
    model = build.base_model("mpnet")
    embeddings = model.embeddings(padding_id=PADDING_ID)
    by_bucket = model.table("encoder.relative_attention_bias", BUCKETS, config.num_attention_heads)
    by_distance = by_bucket[buckets_of(torch.arange(-MAX_DISTANCE, MAX_DISTANCE + 1))].T.contiguous()
    qkv = "attention.attn.q", "attention.attn.k", "attention.attn.v"
    layers = [
        layer.encoder_layer(qkv, "attention.attn.o", "attention.LayerNorm", by_distance)
        for layer in model.layers("encoder.layer")
    ]
    return Encoder(embeddings, layers, build.classifier("classifier.dense", "classifier.out_proj"))


def buckets_of(distances: Tensor) -> Tensor:
    """As in T5, each direction has half the buckets. Half of those hold one distance each, and the rest grow wider."""
    each_way, exact, lengths = BUCKETS // 2, BUCKETS // 4, distances.abs()
    share = (lengths.clamp(min=exact) / exact).log() / math.log(MAX_DISTANCE / exact)
    far = (exact + (share * (each_way - exact)).long()).clamp(max=each_way - 1)
    return torch.where(lengths < exact, lengths, far) + each_way * (distances < 0)
