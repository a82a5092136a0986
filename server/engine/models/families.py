"""The kinds of model that a test proves right. All others are refused."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from headway.engine.models.rope_settings import ropes_of
from headway.errors import StartupError

# "dynamic" changes with a sequence's length, which would invalidate the keys already cached.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
GENERATES_TEXT = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$")
SIGNS_OF_QUANTISATION = ("quantization_config", "compression_config", "quantization")


@dataclass(frozen=True)
class ExpertNames:
    """What a checkpoint calls a layer's mixture of experts, and each expert's matrices."""

    block: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class Family:
    native: bool = False  # else transformers' code runs it
    windowed: Literal["no layer", "every layer", "by layer_types"] = "no layer"
    rope_types: tuple[str, ...] = ROPE_TYPES
    experts: ExpertNames | None = None
    caps_attention: bool = False
    caps_logits: bool = False
    overflows_float16: bool = False  # its activations do
    rotates_in_part: bool = False  # its code heeds partial_rotary_factor
    off_centre: bool = False  # its vocabulary's vectors are: see centring.py
    must_be_off: tuple[str, ...] = ()  # in config.json
    adopted_code: str | None = None  # a class that official checkpoints still bring, though transformers has it now


GEMMA = Family(windowed="by layer_types", overflows_float16=True, must_be_off=("use_bidirectional_attention",))
FAMILIES = {
    "llama": Family(native=True, must_be_off=("mlp_bias",)),
    "mistral": Family(native=True, windowed="every layer"),
    # transformers reads a Mistral whose layers differ in their windows as "ministral".
    "ministral": Family(native=True, windowed="by layer_types"),
    "qwen2": Family(native=True, windowed="by layer_types"),
    "qwen3": Family(native=True, windowed="by layer_types"),
    "smollm3": Family(native=True, windowed="by layer_types", must_be_off=("mlp_bias",)),
    "gpt2": Family(off_centre=True, must_be_off=("add_cross_attention",)),
    "gemma2": replace(GEMMA, caps_attention=True, caps_logits=True),
    # transformers accepts softcaps for Gemma 3 and then skips these, so nothing says what is right.
    "gemma3_text": replace(GEMMA, caps_logits=True, must_be_off=(*GEMMA.must_be_off, "attn_logit_softcapping")),
    "gemma3": replace(GEMMA, must_be_off=(*GEMMA.must_be_off, "attn_logit_softcapping", "final_logit_softcapping")),
    "phi3": Family(
        windowed="every layer",
        rope_types=("default", "longrope"),
        rotates_in_part=True,
        adopted_code="modeling_phi3.Phi3ForCausalLM",
    ),
    "mixtral": Family(windowed="every layer", experts=ExpertNames("block_sparse_moe", "w1", "w3", "w2")),
    "qwen3_moe": Family(windowed="every layer", experts=ExpertNames("mlp", "gate_proj", "up_proj", "down_proj")),
}


def refuse_other_models(raw: dict[str, Any]) -> None:
    """From config.json as it is written, before transformers acts on any of it."""
    model_type = raw.get("model_type")
    if model_type not in FAMILIES:
        raise StartupError(f"Models of type {model_type!r} aren't supported. These are: {', '.join(FAMILIES)}.")
    if (classes := raw.get("architectures")) and not any(map(GENERATES_TEXT.search, classes)):
        raise StartupError(f"Only models that generate text are supported, and this one is a {classes[0]}.")
    text = raw.get("text_config") or {}
    _require("text_config.model_type", text.get("model_type"), (None, f"{model_type}_text"))
    for part in (raw, text):
        if any(map(part.get, SIGNS_OF_QUANTISATION)):
            raise StartupError(
                "Quantised checkpoints aren't supported. Use the original one, on the CPU with --quantization int8."
            )
        if part.get("per_layer_config"):
            raise StartupError("Models whose layers have settings of their own (per_layer_config) aren't supported.")


def needs_own_config_class(raw: dict[str, Any], *, trust_remote_code: bool) -> bool:
    """Refuses the model if it needs code of its own that may not run."""
    classes, family = raw.get("auto_map") or {}, FAMILIES.get(raw.get("model_type", ""))
    if family and family.adopted_code and str(classes.get("AutoModelForCausalLM")).endswith(family.adopted_code):
        return False
    if any(name.startswith("AutoModel") for name in classes):
        raise StartupError(
            "Models that bring their own code for their layers (auto_map in config.json) aren't supported, even with "
            "--trust-remote-code: nothing shows that such code is right on a paged KV cache."
        )
    if "AutoConfig" in classes and not trust_remote_code:
        raise StartupError(
            "The model brings its own code for its config (auto_map in config.json). "
            "If you trust it, start with --trust-remote-code."
        )
    return "AutoConfig" in classes


def refuse_other_variants(family: Family, config: Any) -> None:
    _require("is_causal", getattr(config, "is_causal", True), (True, None))
    for name in family.must_be_off:
        _require(name, getattr(config, name, None), (False, None))
    if family.native or family.experts:  # `Backend.gated_linear` has no other activation
        _require("hidden_act", config.hidden_act, ("silu", "swish"))
    if family.windowed == "by layer_types":
        for kind in config.layer_types:
            _require("layer_types", kind, ("full_attention", "sliding_attention"))
    if family.experts and not 0 < config.num_experts_per_tok <= config.num_local_experts:
        raise StartupError(f"num_experts_per_tok must be from 1 to the number of experts, {config.num_local_experts}.")
    for rope in ropes_of(config).values():
        _require("rope_type", rope.get("rope_type"), family.rope_types)
        if rope["rope_type"] == "yarn":
            _require("extrapolation_factor", rope.get("extrapolation_factor"), (None, 1))  # vLLM's
        if family.native:
            _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))


def _require(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise StartupError(f"Models with {name} = {value!r} aren't supported.")
