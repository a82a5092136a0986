"""Finds a model's family by its config.json, refuses what we can't serve, and builds the model."""

import copy
import importlib
import json
import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from headway.engine.models import encoders, families
from headway.engine.models.builders.base import BaseBuilder
from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.caches import CacheSpec, StateSpec
from headway.engine.models.encoders.builder import EncoderBuilder
from headway.engine.models.encoders.encoder import Encoder
from headway.engine.models.encoders.registry import ENCODER_BUILDERS, ENCODER_FAMILIES
from headway.engine.models.hf import families as hf_families  # noqa: F401
from headway.engine.models.layers.lora import LoraBank
from headway.engine.models.layers.parallel import Communicator, Partition
from headway.engine.models.pooler import Dense, Pooler, load_dense, load_dense_module
from headway.engine.models.registry import ALIASES, BUILDERS, FAMILIES, MULTIMODAL, CausalLM, family_of
from headway.engine.models.rope_settings import without_unknown_key_warnings
from headway.engine.models.spec import Family, ModelSpec, make_spec, require_setting
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.quantized.methods import find_reader
from headway.engine.weights.tensors import RandomTensors, TensorSource
from headway.errors import StartupError

# The heads of transformers' classes for other tasks, which a pooling model's checkpoint may still have.
HEADS = ("lm_head", "cls", "classifier", "score", "qa_outputs")

for package in (families, encoders):
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def read_spec(config_file: Path, *, trust_remote_code: bool = False) -> ModelSpec:
    raw = json.loads(config_file.read_bytes())
    family = family_of(raw.get("model_type"), (raw.get("text_config") or {}).get("model_type"))
    is_own = _needs_own_config_class(raw, family, trust_remote_code=trust_remote_code)
    _refuse_other_models(raw, family)
    find_reader(config_file.parent)  # refuses unknown schemes while no weights have been downloaded
    with without_unknown_key_warnings():
        config = _read_config(config_file, raw, is_own=is_own)
    family = family_of(config.model_type, config.get_text_config().model_type)  # transformers may see another in it
    assert family
    return make_spec(family, config, raw)


def load_model(
    spec: ModelSpec,
    weights: WeightLoader,
    max_length: int,
    peers: Communicator | None = None,
    loras: LoraBank | None = None,
    *,
    predicts: bool = False,
) -> CausalLM:
    """Builds the model from its weights. With `peers`, only this rank's partition is loaded."""
    build = LayerBuilder(spec, weights, max_length, peers, loras, predicts)
    model = BUILDERS[spec.model_type](spec.config, build)
    _refuse_leftovers(build)
    return model


def load_pooling_model(spec: ModelSpec, weights: WeightLoader, max_length: int) -> tuple[Encoder | CausalLM, Pooler]:
    """Builds a model that embeds or scores, and what pools its hidden states."""
    assert spec.pooling
    model: Encoder | CausalLM
    build: BaseBuilder
    if spec.family.is_encoder:
        build = EncoderBuilder(spec, weights, max_length)
        model = ENCODER_BUILDERS[spec.model_type](spec.config, build)
        head = list(model.head)
    else:
        build = LayerBuilder(_without_output_head(spec, weights), weights, max_length)
        model, head = BUILDERS[spec.model_type](spec.config, build), _score_head(spec, weights)
    build.skip(*HEADS, "language_model.lm_head")
    _refuse_leftovers(build)
    head += (load_dense_module(module, weights) for module in spec.dense_modules)
    return model, Pooler(spec.pooling.method, head)


def check_has_predictor(spec: ModelSpec, source: TensorSource | None = None) -> None:
    """Refuses the method mtp for a family whose head we don't run, or for a checkpoint that lacks its head."""
    if not spec.family.predictor:
        known = ", ".join(sorted(name for name, family in FAMILIES.items() if family.predictor))
        raise StartupError(
            f"The method mtp of --speculative-config is for models of type {known}, not {spec.model_type!r}."
        )
    name = f"{spec.family.predictor.after(spec.layers).projection}.weight"
    if source and not (isinstance(source, RandomTensors) or any(each.endswith(name) for each in source.unread)):
        raise StartupError(
            f"The method mtp of --speculative-config needs the model's MTP head, but found no tensor {name}. "
            "Many quantised and fine-tuned checkpoints leave the head out, and a GGUF's isn't read."
        )


def check_divisible(spec: ModelSpec, ranks: int) -> None:
    """Refuses a --tensor-parallel-size that the model can't be split by."""
    if ranks > 1 and not spec.family.native:
        raise StartupError(
            f"--tensor-parallel-size must be 1 for models of type {spec.model_type!r}, which run as transformers' code."
        )

    def fits(size: int) -> bool:
        return all(map(Partition(0, size).divides, spec.caches))

    if not fits(ranks):
        most = min(each.heads.keys if isinstance(each, StateSpec) else each.heads.queries for each in spec.caches)
        heads = ", and ".join(dict.fromkeys(map(_describe_heads, spec.caches)))
        sizes = ", ".join(str(size) for size in range(1, most + 1) if fits(size))
        raise StartupError(
            f"--tensor-parallel-size {ranks} doesn't divide the model's {heads}. These sizes do: {sizes}."
        )


def _refuse_leftovers(build: BaseBuilder) -> None:
    if left := [name for name in build.weights.source.unread if not name.startswith(tuple(build.skipped))]:
        raise StartupError(f"The checkpoint has tensors that its config doesn't explain: {min(left)!r}.")


def _without_output_head(spec: ModelSpec, weights: WeightLoader) -> ModelSpec:
    """A decoder that pools computes no logits. So its embeddings stand in for a head, whether it has one or not."""
    if not spec.tied_embeddings:  # else the one tensor may be stored under the head's name
        for name in [name for name in weights.source.unread if name.endswith("lm_head.weight")]:
            weights.leave_out(name)
    return replace(spec, tied_embeddings=True)


def _score_head(spec: ModelSpec, weights: WeightLoader) -> list[Dense]:
    if not (spec.pooling and spec.pooling.task == "classify"):
        return []
    return [load_dense(weights, "score", spec.pooling.size, spec.hidden_size, has_bias="score.bias" in weights)]


def _describe_heads(cache: CacheSpec) -> str:
    if isinstance(cache, StateSpec):
        return f"{cache.heads.keys} key heads of gated delta layers"
    return f"{cache.heads.queries} query heads" + ("" if cache.heads.latent else f" and {cache.heads.kv} KV heads")


def _read_config(config_file: Path, raw: dict[str, Any], *, is_own: bool) -> Any:
    model_type = ALIASES.get(raw["model_type"], raw["model_type"])
    if model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(f"Models of type {model_type!r} need a newer transformers than {transformers.__version__}.")
    built_in = transformers.CONFIG_MAPPING[model_type]
    if model_type != raw["model_type"] and not is_own:
        return built_in.from_dict(copy.deepcopy(raw) | {"model_type": model_type})
    config = transformers.AutoConfig.from_pretrained(config_file.parent, trust_remote_code=is_own)
    if is_own and not (isinstance(config, built_in) and config.model_type == model_type):
        raise StartupError(f"The model's own config class must extend {built_in.__name__}, and keep its model_type.")
    return config


def _refuse_other_models(raw: dict[str, Any], family: Family | None) -> None:
    """Refuses what we can't serve by config.json as it is written, before transformers acts on any of it."""
    model_type = raw.get("model_type")
    if not family:
        known = ", ".join(sorted({*FAMILIES, *ENCODER_FAMILIES, *MULTIMODAL, *ALIASES}))
        raise StartupError(f"Models of type {model_type!r} aren't supported. These are: {known}.")
    text = raw.get("text_config") or {}
    text_types = MULTIMODAL[model_type].text_types if model_type in MULTIMODAL else ()
    require_setting("text_config.model_type", text.get("model_type"), (None, *text_types))
    for part in (raw, text):
        names = {name for layer in (part.get("per_layer_config") or {}).values() for name in layer}
        if others := names - set(family.per_layer_settings):
            raise StartupError(f"Models whose layers have their own {min(others)} (per_layer_config) aren't supported.")


def _needs_own_config_class(raw: dict[str, Any], family: Family | None, *, trust_remote_code: bool) -> bool:
    """Refuses the model if it needs code of its own that may not run."""
    classes = raw.get("auto_map") or {}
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
