"""Registers the families that run as transformers' code, each with what sets it apart."""

from dataclasses import replace
from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.caches import KVSpec, one_window, windows_by_layer_types
from headway.engine.models.registry import CausalLM, register, register_multimodal
from headway.engine.models.spec import Family
from headway_kernels.layers import Heads

GEMMA = Family(
    native=False,
    read_caches=windows_by_layer_types,
    overflows_float16=True,
    must_be_off=("use_bidirectional_attention",),
)
GEMMA3 = replace(
    GEMMA,
    read_caches=lambda config: [replace(each, both_ways=True) for each in windows_by_layer_types(config)],
    # transformers accepts softcaps for Gemma 3 and then skips some, so nothing says what is right.
    must_be_off=(*GEMMA.must_be_off, "attn_logit_softcapping"),
)
PHI3 = Family(
    native=False,
    read_caches=one_window,
    rope_types=("default", "longrope"),
    own_rope_settings=("partial_rotary_factor",),
    adopted_code="modeling_phi3.Phi3ForCausalLM",
)


def _gpt2_caches(config: Any) -> list[KVSpec]:
    return [KVSpec(Heads(config.n_head, config.n_head, config.n_embd // config.n_head))] * int(config.n_layer)


@register("gpt2", Family(native=False, read_caches=_gpt2_caches, must_be_off=("add_cross_attention",)))
def gpt2(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build, off_centre=True)


@register("gemma2", GEMMA)
def gemma2(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build, attention_softcap=config.attn_logit_softcapping, logit_softcap=config.final_logit_softcapping)


@register("gemma3_text", GEMMA3)
def gemma3(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build, logit_softcap=config.final_logit_softcapping)


register_multimodal("gemma3", "gemma3_text", must_be_off=("final_logit_softcapping",))


@register("phi3", PHI3)
def phi3(config: Any, build: LayerBuilder) -> CausalLM:
    return _load(build)


def _load(build: LayerBuilder, **options: Any) -> CausalLM:
    # Imported late: transformers' modelling code takes seconds, and memory.
    from headway.engine.models.hf.decoder import TransformersDecoder

    return TransformersDecoder(build, **options)
