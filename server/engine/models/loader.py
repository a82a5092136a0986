"""Finds a model's family by its config.json, refuses what we can't serve, and builds the model."""

import json
import re
from pathlib import Path
from typing import Any

import transformers

from headway.engine.models import llama, mistral, mixtral, qwen, qwen3_5, qwen3_moe, smollm3  # noqa: F401
from headway.engine.models.caches import KVSpec
from headway.engine.models.hf import families  # noqa: F401
from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.lora import LoraBank
from headway.engine.models.layers.parallel import Communicator
from headway.engine.models.registry import BUILDERS, FAMILIES, CausalLM
from headway.engine.models.rope_settings import without_unknown_key_warnings
from headway.engine.models.spec import ModelSpec, make_spec, require_setting
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.quantized.methods import find_reader
from headway.errors import StartupError

GENERATES_TEXT = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$")


def read_spec(config_file: Path, *, trust_remote_code: bool = False) -> ModelSpec:
    raw = json.loads(config_file.read_bytes())
    is_own = _needs_own_config_class(raw, trust_remote_code=trust_remote_code)
    _refuse_other_models(raw)
    find_reader(config_file.parent)  # refuses unknown schemes while no weights have been downloaded
    with without_unknown_key_warnings():
        config = transformers.AutoConfig.from_pretrained(config_file.parent, trust_remote_code=is_own)
    built_in = transformers.CONFIG_MAPPING[raw["model_type"]]
    if is_own and not (isinstance(config, built_in) and config.model_type == raw["model_type"]):
        raise StartupError(f"The model's own config class must extend {built_in.__name__}, and keep its model_type.")
    return make_spec(FAMILIES[config.model_type], config, raw)


def load_model(
    spec: ModelSpec,
    weights: WeightLoader,
    max_length: int,
    peers: Communicator | None = None,
    loras: LoraBank | None = None,
) -> CausalLM:
    """Builds the model from its weights. With `peers`, only this rank's partition is loaded."""
    model = BUILDERS[spec.model_type](spec.config, LayerBuilder(spec, weights, max_length, peers, loras))
    weights.check_all_read()
    return model


def check_divisible(spec: ModelSpec, ranks: int) -> None:
    """Refuses a --tensor-parallel-size that the model can't be split by."""
    if ranks > 1 and not spec.family.native:
        native = ", ".join(name for name, family in FAMILIES.items() if family.native)
        raise StartupError(
            f"--tensor-parallel-size must be 1 for models of type {spec.config.model_type!r}. "
            f"These can be split: {native}."
        )
    heads = next((each.heads for each in spec.caches if isinstance(each, KVSpec)), None)
    queries, kv = (heads.queries, heads.kv) if heads else (1, 1)
    sizes = [size for size in range(1, queries + 1) if queries % size == 0 and 0 in (kv % size, size % kv)]
    if ranks not in sizes:
        raise StartupError(
            f"--tensor-parallel-size {ranks} doesn't divide the model's {queries} query heads and {kv} KV heads. "
            f"These sizes do: {', '.join(map(str, sizes))}."
        )


def _refuse_other_models(raw: dict[str, Any]) -> None:
    """Refuses what we can't serve by config.json as it is written, before transformers acts on any of it."""
    model_type = raw.get("model_type")
    if model_type not in FAMILIES:
        raise StartupError(f"Models of type {model_type!r} aren't supported. These are: {', '.join(FAMILIES)}.")
    if (classes := raw.get("architectures")) and not any(map(GENERATES_TEXT.search, classes)):
        raise StartupError(f"Only models that generate text are supported, and this one is a {classes[0]}.")
    text = raw.get("text_config") or {}
    require_setting("text_config.model_type", text.get("model_type"), (None, f"{model_type}_text"))
    for part in (raw, text):
        if part.get("per_layer_config"):
            raise StartupError("Models whose layers have settings of their own (per_layer_config) aren't supported.")


def _needs_own_config_class(raw: dict[str, Any], *, trust_remote_code: bool) -> bool:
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
