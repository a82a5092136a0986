"""Registers the families that run as transformers' code, each with what sets it apart."""

from dataclasses import replace
from typing import Any

from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.registry import CausalLM, register
from headway.engine.models.spec import Family
from headway_kernels.backend import Heads

GEMMA = Family(
    native=False, windowed="by layer_types", overflows_float16=True, must_be_off=("use_bidirectional_attention",)
)
# transformers accepts softcaps for Gemma 3 and then skips some, so nothing says what is right.
GEMMA3 = replace(GEMMA, must_be_off=(*GEMMA.must_be_off, "attn_logit_softcapping"))
PHI3 = Family(
    native=False,
    windowed="every layer",
    rope_types=("default", "longrope"),
    rotates_in_part=True,
    adopted_code="modeling_phi3.Phi3ForCausalLM",
)
MIXTURE = Family(native=False, windowed="every layer", has_experts=True)


def _gpt2_heads(config: Any) -> Heads:
    return Heads(config.n_head, config.n_head, config.n_embd // config.n_head)


@register("gpt2", Family(native=False, read_heads=_gpt2_heads, must_be_off=("add_cross_attention",)))
def gpt2(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build, off_centre=True)


@register("gemma2", GEMMA)
def gemma2(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build, attention_softcap=config.attn_logit_softcapping, logit_softcap=config.final_logit_softcapping)


@register("gemma3", replace(GEMMA3, must_be_off=(*GEMMA3.must_be_off, "final_logit_softcapping")))
@register("gemma3_text", GEMMA3)
def gemma3(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build, logit_softcap=config.final_logit_softcapping)


@register("phi3", PHI3)
def phi3(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build)


@register("mixtral", MIXTURE)
def mixtral(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build, expert_names=("block_sparse_moe", ("w1", "w3", "w2")))


@register("qwen3_moe", MIXTURE)
def qwen3_moe(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build, expert_names=("mlp", ("gate_proj", "up_proj", "down_proj")))


def _load(build: LayerBuilder, **options: Any) -> CausalLM:
    # Imported late: transformers' modelling code takes seconds, and memory.
    from headway.engine.models.hf.decoder import TransformersDecoder

    return TransformersDecoder(build, **options)
