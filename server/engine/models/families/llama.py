"""Llama, and SmolLM up to version 2, and SmolVLM's text model."""

from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register, register_multimodal
from headway.engine.models.spec import Family

register_multimodal("idefics3", "llama")
register_multimodal("smolvlm", "llama")


@register("llama", Family(must_be_off=("mlp_bias",)))
def llama(config: Any, build: LayerBuilder) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        attention = layer.attention("self_attn", qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        return layer.block(attention, layer.mlp("mlp", config.intermediate_size))

    return build.decoder(block)
