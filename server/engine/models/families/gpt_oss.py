"""gpt-oss: attention with sinks, every other layer's in a window, and experts with biases and a clamped activation."""

from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.builders.mlp import Stacks
from headway.engine.models.caches import windows_by_layer_types
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family
from headway_kernels.layers import Activation, Routing

STACKS = Stacks(transposed=True, interleaved=True)


@register("gpt_oss", Family(read_caches=windows_by_layer_types, has_experts=True, overflows_float16=True))
def gpt_oss(config: Any, build: LayerBuilder) -> Decoder:
    count, bias = config.num_local_experts, config.attention_bias
    # Older versions of transformers have these two as constants.
    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    activation = Activation(slope=slope, offset=1, limit=limit)

    def block(layer: LayerBuilder) -> DecoderBlock:
        attention, moe = layer.attention("self_attn", qkv_bias=bias, output_bias=bias, sinks=True), layer.at("mlp")
        experts = moe.experts(count, config.intermediate_size, activation, bias=True, stacks=STACKS)
        router = moe.router("router", count, bias=True)
        return layer.block(attention, moe.mixture(router, Routing(config.num_experts_per_tok), experts))

    return build.decoder(block)
