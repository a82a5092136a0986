"""Qwen2 is Llama with biases on its queries, keys and values. Qwen3 normalises each query and key instead."""

from typing import Any

from headway.engine.models.caches import windows_by_layer_types
from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.llama import llama_decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family


@register("qwen2", Family(read_caches=windows_by_layer_types))
def qwen2(config: Any, build: LayerBuilder) -> Decoder:
    return llama_decoder(config, build, lambda layer: layer.attention("self_attn", qkv_bias=True))


@register("qwen3", Family(read_caches=windows_by_layer_types))
def qwen3(config: Any, build: LayerBuilder) -> Decoder:
    bias = config.attention_bias
    return llama_decoder(
        config, build, lambda layer: layer.attention("self_attn", qkv_bias=bias, output_bias=bias, qk_norm=True)
    )
