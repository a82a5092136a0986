"""Llama, and SmolLM up to version 2. Other families reuse its decoder, with an attention of their own."""

from collections.abc import Callable
from typing import Any

from headway.engine.models.layers.attention import SelfAttention
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family


@register("llama", Family(must_be_off=("mlp_bias",)))
def llama(config: Any, build: LayerBuilder) -> Decoder:
    bias = config.attention_bias
    return llama_decoder(config, build, lambda layer: layer.attention("self_attn", qkv_bias=bias, output_bias=bias))


def llama_decoder(config: Any, build: LayerBuilder, attention: Callable[[LayerBuilder], SelfAttention]) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        return DecoderBlock(
            layer.norm("input_layernorm"),
            attention(layer),
            layer.norm("post_attention_layernorm"),
            layer.mlp("mlp", config.intermediate_size),
        )

    embeddings = build.embeddings("model.embed_tokens")
    return Decoder(embeddings, [block(layer) for layer in build.layers("model.layers")], build.norm("model.norm"))
