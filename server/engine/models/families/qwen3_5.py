"""Qwen3.5 and Qwen3-Next: most layers are gated delta layers, and the rest have Qwen3's attention with a gate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.caches import CacheSpec, KVSpec, StateSpec, grouped_query_heads, has_type
from headway.engine.models.families import qwen
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.models.registry import register, register_multimodal
from headway.engine.models.rope_settings import MROPE_SETTINGS, mrope_sections
from headway.engine.models.spec import Family, PredictorNames
from headway.errors import StartupError
from headway_kernels.layers import DeltaHeads


def read_caches(config: Any) -> list[CacheSpec]:
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if values % keys:
        raise StartupError(f"linear_num_value_heads must be a multiple of linear_num_key_heads, which is {keys}.")
    sizes = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    state, attention = StateSpec(DeltaHeads(keys, values, *sizes)), KVSpec(grouped_query_heads(config))
    return [state if is_linear else attention for is_linear in has_type(config, "linear_attention")]


HYBRID = Family(
    read_caches=read_caches,
    own_rope_settings=("partial_rotary_factor", *MROPE_SETTINGS),
    norm_offset=1,
    # vLLM heeds these and transformers doesn't, so only the values on which they agree are served.
    must_be_off=("layer_scale",),
    only_values={"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")},
    predictor=PredictorNames(
        "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm"
    ),
)
SPARSE = replace(HYBRID, has_experts=True)

register_multimodal("qwen3_5", "qwen3_5_text")
register_multimodal("qwen3_5_moe", "qwen3_5_moe_text")


@register("qwen3_5_text", HYBRID)
def qwen3_5(config: Any, build: LayerBuilder) -> Decoder:
    return hybrid(config, build, lambda layer: layer.mlp("mlp", config.intermediate_size))


@register("qwen3_5_moe_text", replace(SPARSE, only_values={**SPARSE.only_values, "norm_topk_prob": (True,)}))
def qwen3_5_moe(config: Any, build: LayerBuilder) -> Decoder:
    return hybrid(config, build, lambda layer: qwen.mixture(config, layer.at("mlp"), normalise=True, shared=True))


@register("qwen3_next", SPARSE)
def qwen3_next(config: Any, build: LayerBuilder) -> Decoder:
    return hybrid(config, build, lambda layer: qwen.mlp_or_mixture(config, layer, shared=True), is_next=True)


def hybrid(
    config: Any,
    build: LayerBuilder,
    mlp: Callable[[LayerBuilder], GatedMLP | MixtureOfExperts],
    *,
    is_next: bool = False,
) -> Decoder:
    sections = None if is_next else mrope_sections(config, default=(11, 11, 10))

    def block(layer: LayerBuilder) -> DecoderBlock:
        if config.layer_types[layer.index] == "linear_attention":
            return layer.block(layer.gated_delta("linear_attn", by_key_head=is_next), mlp(layer))
        return layer.block(qwen.attention(config, layer, gated=True, sections=sections), mlp(layer))

    build.skip("mtp", "model.mtp")  # the head for multi-token prediction
    return build.decoder(block)
