"""DeepSeek-V3 and its kin: latent attention, a few dense layers, and then many small experts beside a shared one."""

import itertools
import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.caches import KVSpec
from headway.engine.models.families.mistral import QUERY_SCALING, growing_query_scales
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.models.registry import register, register_multimodal
from headway.engine.models.spec import Family, PredictorNames
from headway_kernels.layers import Heads, Routing

# DeepSeek's own code heeds these, and transformers' has them built in.
BUILT_IN_ROUTING = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
PARTS_OF_A_PREDICTOR = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
PREDICTOR = PredictorNames(
    "layers.{}.enorm", "layers.{}.hnorm", "layers.{}.eh_proj", "layers.{}", "layers.{}.shared_head.norm"
)


def read_caches(config: Any) -> list[KVSpec]:
    latent = config.kv_lora_rank
    heads = Heads(config.num_attention_heads, kv=1, size=config.qk_rope_head_dim + latent, latent=latent)
    return [KVSpec(heads)] * int(config.num_hidden_layers)


LATENT = Family(
    read_caches=read_caches,
    own_rope_settings=("mscale_all_dim",),
    has_experts=True,
    only_values=BUILT_IN_ROUTING,
    predictor=PREDICTOR,
)
MISTRAL4 = replace(
    LATENT,
    own_rope_settings=("mscale_all_dim", "partial_rotary_factor", *QUERY_SCALING),
    only_values={"scoring_func": ("softmax",)},
    predictor=None,
)

register_multimodal(
    "kimi_k25", "deepseek_v3", "kimi_k2", adopted_code="modeling_kimi_k25.KimiK25ForConditionalGeneration"
)


@register("glm4_moe_lite", LATENT)
@register("deepseek_v3", replace(LATENT, adopted_code="modeling_deepseek.DeepseekV3ForCausalLM"), aliases=("kimi_k2",))
def deepseek_v3(
    config: Any, build: LayerBuilder, *, sigmoid: bool = True, query_scales: Tensor | None = None
) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        attention = layer.latent_attention("self_attn", scale=score_scale(config), query_scales=query_scales)
        return layer.block(attention, mlp_or_mixture(config, layer, sigmoid=sigmoid))

    skip_predictors(config, build)
    is_renamed = build.text_model().has("blocks.0.input_layernorm")  # as transformers saves Kimi K2.5
    return build.decoder(block, "blocks" if is_renamed else "layers")


@register("mistral4", MISTRAL4)
def mistral4(config: Any, build: LayerBuilder) -> Decoder:
    return deepseek_v3(config, build, sigmoid=False, query_scales=growing_query_scales(config, build))


def score_scale(config: Any) -> float:
    """That of the heads before they are absorbed, with YaRN's correction."""
    rope, scale = config.rope_parameters, 1 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)
    if rope["rope_type"] != "default" and (strength := rope.get("mscale_all_dim")):
        scale *= (1 + 0.1 * strength * math.log(max(1, rope["factor"]))) ** 2
    return scale


def mlp_or_mixture(config: Any, layer: LayerBuilder, *, sigmoid: bool = True) -> GatedMLP | MixtureOfExperts:
    """A router with a `sigmoid` also has a bias, which keeps the experts' loads even."""
    kinds = getattr(config, "mlp_layer_types", None)
    if kinds[layer.index] != "sparse" if kinds else layer.index < config.first_k_dense_replace:
        return layer.mlp("mlp", config.intermediate_size)
    moe, count, size = layer.at("mlp"), config.n_routed_experts, config.moe_intermediate_size
    routing = Routing(
        config.num_experts_per_tok,
        normalise=bool(config.norm_topk_prob),
        sigmoid=sigmoid,
        bias=moe.vector("gate.e_score_correction_bias", count) if sigmoid else None,
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        scales=moe.constant(config.routed_scaling_factor, count),
    )
    if not config.n_shared_experts:
        moe.skip("shared_experts")  # transformers saves empty tensors
    shared = moe.mlp("shared_experts", size * config.n_shared_experts) if config.n_shared_experts else None
    return moe.mixture(moe.router("gate", count), routing, moe.experts(count, size), shared)


def skip_predictors(config: Any, build: LayerBuilder) -> None:
    """Passes over the layers for multi-token prediction, which are numbered after the model's own."""
    model = build.text_model()
    for name in (f"layers.{index}" for index in itertools.count(config.num_hidden_layers)):
        if not any(map(model.at(name).has, PARTS_OF_A_PREDICTOR)):
            return
        model.skip(name)
