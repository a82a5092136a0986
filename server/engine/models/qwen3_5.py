"""Qwen3.5: most layers are gated delta layers, and the rest have gated attention."""

from typing import Any

from headway.engine.models.caches import CacheSpec, KVSpec, StateSpec, grouped_query_heads, has_type
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family
from headway_kernels.layers import DeltaHeads


def read_caches(config: Any) -> list[CacheSpec]:
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    state = DeltaHeads(*heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim)
    attention = KVSpec(grouped_query_heads(config))
    return [StateSpec(state) if is_linear else attention for is_linear in has_type(config, "linear_attention")]


@register("qwen3_5_text", Family(read_caches=read_caches, rotates_in_part=True, norm_offset=1))
def qwen3_5(config: Any, build: LayerBuilder) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        is_linear = config.layer_types[layer.index] == "linear_attention"
        return DecoderBlock(
            layer.norm("input_layernorm"),
            layer.gated_delta("linear_attn") if is_linear else layer.attention("self_attn", qk_norm=True, gated=True),
            layer.norm("post_attention_layernorm"),
            layer.mlp("mlp", config.intermediate_size),
        )

    embeddings = build.embeddings("model.embed_tokens")
    return Decoder(embeddings, [block(layer) for layer in build.layers("model.layers")], build.norm("model.norm"))
