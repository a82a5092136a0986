"""The kinds of model that a test proves right. All others are refused."""

from dataclasses import dataclass
from typing import Any, Literal

from headway.errors import StartupError

# "dynamic" changes with a sequence's length, which would invalidate the keys already cached.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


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
    must_be_off: tuple[str, ...] = ()  # in config.json
    adopted_code: str | None = None  # a class that official checkpoints still bring, though transformers has it now


FAMILIES = {
    "llama": Family(native=True, must_be_off=("mlp_bias",)),
    "mistral": Family(native=True, windowed="every layer"),
    # transformers reads a Mistral whose layers differ in their windows as "ministral".
    "ministral": Family(native=True, windowed="by layer_types"),
    "qwen2": Family(native=True, windowed="by layer_types"),
    "qwen3": Family(native=True, windowed="by layer_types"),
    "smollm3": Family(native=True, windowed="by layer_types", must_be_off=("mlp_bias",)),
    "gpt2": Family(must_be_off=("add_cross_attention",)),
    "gemma2": Family(windowed="by layer_types", must_be_off=("use_bidirectional_attention",)),
    # transformers accepts these softcaps for Gemma 3 and then skips them, so nothing says what is right.
    "gemma3_text": Family(
        windowed="by layer_types", must_be_off=("use_bidirectional_attention", "attn_logit_softcapping")
    ),
    "gemma3": Family(
        windowed="by layer_types",
        must_be_off=("use_bidirectional_attention", "attn_logit_softcapping", "final_logit_softcapping"),
    ),
    "phi3": Family(
        windowed="every layer", rope_types=("default", "longrope"), adopted_code="modeling_phi3.Phi3ForCausalLM"
    ),
    "mixtral": Family(windowed="every layer", experts=ExpertNames("block_sparse_moe", "w1", "w3", "w2")),
    "qwen3_moe": Family(windowed="every layer", experts=ExpertNames("mlp", "gate_proj", "up_proj", "down_proj")),
}


def refuse_other_models(raw: dict[str, Any]) -> None:
    """From config.json as it is written, before transformers acts on any of it."""
    model_type = raw.get("model_type")
    if model_type not in FAMILIES:
        raise StartupError(f"Models of type {model_type!r} aren't supported. These are: {', '.join(FAMILIES)}.")
    for part in (raw, raw.get("text_config") or {}):
        if part.get("quantization_config") or part.get("quantization"):
            raise StartupError(
                "Quantised checkpoints aren't supported. Use the original one, on the CPU with --quantization int8."
            )
        if part.get("per_layer_config"):
            raise StartupError("Models whose layers have settings of their own (per_layer_config) aren't supported.")
    own_code, adopted = raw.get("auto_map"), FAMILIES[model_type].adopted_code
    if own_code and not (adopted and str(own_code.get("AutoModelForCausalLM")).endswith(adopted)):
        raise StartupError("Models that bring their own code (auto_map in config.json) aren't supported.")


def refuse_other_variants(family: Family, config: Any) -> None:
    _require("is_causal", getattr(config, "is_causal", True), (True, None))
    for name in family.must_be_off:
        _require(name, getattr(config, name, None), (False, None))
    if family.native or family.experts:  # `Backend.gated_linear` has no other activation
        _require("hidden_act", config.hidden_act, ("silu", "swish"))
    if family.windowed == "by layer_types":
        for kind in config.layer_types:
            _require("layer_types", kind, ("full_attention", "sliding_attention"))
    for rope in _ropes(config):
        _require("rope_type", rope.get("rope_type"), family.rope_types)
        if family.native:
            _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))


def _ropes(config: Any) -> list[dict[str, Any]]:
    """GPT-2 has none, and Gemma 3 has one for each type of layer."""
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return []
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def _require(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise StartupError(f"Models with {name} = {value!r} aren't supported.")
