"""Qwen2 is Llama with biases on its queries, keys and values. Qwen3 normalises each query and key instead."""

from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.caches import one_window, windows_by_layer_types
from headway.engine.models.layers.attention import SelfAttention
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.models.registry import register
from headway.engine.models.spec import Family
from headway_kernels.layers import Routing


@register("qwen2", Family(read_caches=windows_by_layer_types))
def qwen2(config: Any, build: LayerBuilder) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        return layer.block(layer.attention("self_attn", qkv_bias=True), layer.mlp("mlp", config.intermediate_size))

    return build.decoder(block)


@register("qwen3", Family(read_caches=windows_by_layer_types))
def qwen3(config: Any, build: LayerBuilder) -> Decoder:
    return build.decoder(
        lambda layer: layer.block(attention(config, layer), layer.mlp("mlp", config.intermediate_size))
    )


@register("qwen3_moe", Family(read_caches=one_window, has_experts=True))
def qwen3_moe(config: Any, build: LayerBuilder) -> Decoder:
    return build.decoder(lambda layer: layer.block(attention(config, layer), mlp_or_mixture(config, layer)))


def attention(
    config: Any, layer: LayerBuilder, *, gated: bool = False, sections: tuple[int, int] | None = None
) -> SelfAttention:
    bias = config.attention_bias
    return layer.attention("self_attn", qkv_bias=bias, output_bias=bias, qk_norm=True, gated=gated, sections=sections)


def mlp_or_mixture(config: Any, layer: LayerBuilder, *, shared: bool = False) -> GatedMLP | MixtureOfExperts:
    if (
        not config.num_experts
        or layer.index in config.mlp_only_layers
        or (layer.index + 1) % config.decoder_sparse_step
    ):
        return layer.mlp("mlp", config.intermediate_size)
    normalise = getattr(config, "norm_topk_prob", True)  # Qwen3-VL always does
    return mixture(config, layer.at("mlp"), normalise=normalise, shared=shared)


def mixture(config: Any, moe: LayerBuilder, *, normalise: bool, shared: bool) -> MixtureOfExperts:
    """With `shared`, every token also goes to one more expert, which has a gate of its own."""
    return moe.mixture(
        moe.router("gate", config.num_experts),
        Routing(config.num_experts_per_tok, normalise=normalise),
        moe.experts(config.num_experts, config.moe_intermediate_size),
        moe.mlp("shared_expert", config.shared_expert_intermediate_size) if shared else None,
        moe.router("shared_expert_gate", 1) if shared else None,
    )
