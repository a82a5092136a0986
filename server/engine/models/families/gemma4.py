"""Gemma 4: heads of two sizes, last layers that reuse earlier keys and values, and a norm after each part as well.

The small models also give each layer an input of its own, and one model has a mixture of experts beside each MLP.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.caches import KVSpec, grouped_query_heads, has_type, window_of
from headway.engine.models.layers.norm import RMSNorm
from headway.engine.models.layers.sandwich import (
    LayerInputGate,
    LayerInputs,
    SandwichBlock,
    SandwichDecoder,
    SideMixture,
)
from headway.engine.models.registry import register, register_multimodal
from headway.engine.models.rope_settings import ropes_of
from headway.engine.models.spec import Family
from headway.errors import StartupError
from headway_kernels.layers import GELU_TANH, Routing


def read_caches(config: Any, *, all_both_ways: bool = False) -> list[KVSpec]:
    """If it attends both ways within images, it does so in the layers with a window, or in all."""
    both_ways = config.use_bidirectional_attention == "vision"
    types, first_shared = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    caches = [
        KVSpec(
            grouped_query_heads(own),
            window_of(config) if slides else None,
            both_ways=both_ways and (slides or all_both_ways),
        )
        for own, slides in zip(config.per_layer_config, has_type(config, "sliding_attention"), strict=True)
    ]
    if lacking := set(types) - ropes_of(config).keys():
        raise StartupError(f"rope_parameters has no settings for the layers with {min(lacking)}.")
    sources = {layer_type: index for index, layer_type in enumerate(types) if index < first_shared}  # the last of each
    if lacking := set(types) - sources.keys():
        raise StartupError(f"num_kv_shared_layers leaves no layer with {min(lacking)} that has keys of its own.")
    return caches[:first_shared] + [
        replace(caches[sources[each]], source=sources[each]) for each in types[first_shared:]
    ]


GEMMA4 = Family(
    read_caches=read_caches,
    rope_types=("default", "proportional", "linear"),
    has_experts=True,
    overflows_float16=True,
    must_be_off=("attn_logit_softcapping",),
    only_values={
        "hidden_act": ("gelu_pytorch_tanh",),
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": ("vision",),
    },
    per_layer_settings=("head_dim", "num_key_value_heads"),
)
UNIFIED = replace(
    GEMMA4,
    read_caches=partial(read_caches, all_both_ways=True),
    # transformers' model of this type has neither, and its config needn't mention them.
    must_be_off=(*GEMMA4.must_be_off, "enable_moe_block", "hidden_size_per_layer_input"),
)

register_multimodal("gemma4", "gemma4_text")
register_multimodal("gemma4_unified", "gemma4_unified_text")


@register("gemma4_unified_text", UNIFIED)
@register("gemma4_text", GEMMA4)
def gemma4(config: Any, build: LayerBuilder) -> SandwichDecoder:
    has_inputs, has_mixture = (getattr(config, each, 0) for each in ("hidden_size_per_layer_input", "enable_moe_block"))

    def block(layer: LayerBuilder) -> SandwichBlock:
        attention = layer.attention(
            "self_attn",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            value_norm=True,
            keys_as_values=config.attention_k_eq_v and config.layer_types[layer.index] == "full_attention",
            scale=1,
        )
        is_wide = config.use_double_wide_mlp and attention.constants.shares_kv
        return SandwichBlock(
            layer.norm("input_layernorm"),
            attention,
            layer.norm("post_attention_layernorm"),
            layer.norm("pre_feedforward_layernorm"),
            layer.mlp("mlp", config.intermediate_size * (2 if is_wide else 1), GELU_TANH),
            side_mixture(config, layer) if has_mixture else None,
            layer.norm("post_feedforward_layernorm"),
            layer_input_gate(config, layer) if has_inputs else None,
            scale=float(layer.vector("layer_scalar", 1)),
        )

    model = build.text_model()
    return SandwichDecoder(
        model.embeddings("embed_tokens", scale=config.hidden_size**0.5),
        layer_inputs(config, model) if has_inputs else None,
        list(map(block, model.layers("layers"))),
        model.norm("norm"),
        config.final_logit_softcapping,
    )


def side_mixture(config: Any, layer: LayerBuilder) -> SideMixture:
    count, hidden = config.num_experts, config.hidden_size
    routing = Routing(config.top_k_experts, scales=layer.vector("router.per_expert_scale", count))
    experts = layer.experts(count, config.moe_intermediate_size, GELU_TANH)
    return SideMixture(
        layer.norm("post_feedforward_layernorm_1"),
        RMSNorm(layer.backend, layer.vector("router.scale", hidden) * hidden**-0.5, config.rms_norm_eps),
        layer.norm("pre_feedforward_layernorm_2"),
        layer.mixture(layer.router("router.proj", count), routing, experts),
        layer.norm("post_feedforward_layernorm_2"),
    )


def layer_inputs(config: Any, model: LayerBuilder) -> LayerInputs:
    size, tokens = config.hidden_size_per_layer_input, config.vocab_size_per_layer_input
    if tokens < config.vocab_size:
        raise StartupError(f"vocab_size_per_layer_input must be at least vocab_size, which is {config.vocab_size}.")
    width = config.num_hidden_layers * size
    return LayerInputs(
        model.lookup_table("embed_tokens_per_layer", tokens, width, scale=size**0.5),
        model.linear(model.matrix("per_layer_model_projection", width, config.hidden_size)),
        model.norm("per_layer_projection_norm", size),
        placeholder_id=config.pad_token_id or 0,
    )


def layer_input_gate(config: Any, layer: LayerBuilder) -> LayerInputGate:
    size, hidden = config.hidden_size_per_layer_input, config.hidden_size
    return LayerInputGate(
        layer.linear(layer.matrix("per_layer_input_gate", size, hidden)),
        layer.linear(layer.matrix("per_layer_projection", hidden, size)),
        layer.norm("post_per_layer_input_norm"),
    )
