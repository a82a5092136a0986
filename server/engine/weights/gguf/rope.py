"""A GGUF's rotary embedding, as transformers' `rope_parameters`."""

import math
from typing import Any

import gguf

from headway.engine.weights.gguf.model import GgufModel, Metadata
from headway.errors import StartupError

DEFAULT_BASE = 10_000.0
DIVISORS, SHORT_DIVISORS, LONG_DIVISORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (DIVISORS, SHORT_DIVISORS, LONG_DIVISORS)
ROTATING_IN_PART = ("phi3", "glm4moe", "qwen3next", "qwen35", "qwen35moe")
UNROTATED = 1e20  # a divisor above this leaves its pair as it is
LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
YARN_SETTINGS = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "extrapolation_factor": "yarn_ext_factor",
}


def read_rope(model: GgufModel, head_size: int) -> dict[str, Any]:
    settings = model.settings
    rotated = settings.size("rope.dimension_count", head_size)
    if rotated > head_size or (rotated < head_size and model.architecture not in ROTATING_IN_PART):
        raise settings.refusal("rope.dimension_count", f"Its heads have {head_size} dimensions.")
    rope: dict[str, Any] = {"rope_theta": settings.get("rope.freq_base", DEFAULT_BASE)}
    if rotated < head_size:  # transformers multiplies this out, and rounds down
        rope["partial_rotary_factor"] = math.nextafter(rotated / head_size, 1)
    return rope | _scaling(model, rotated // 2)


def proportional_rope(model: GgufModel, head_size: int) -> dict[str, Any]:
    """That of Gemma 4's full layers, which rotates only the quickest of a whole head's frequencies."""
    settings, pairs = model.settings, head_size // 2
    for key, usual in (("rope.dimension_count", head_size), ("rope.scaling.type", "none")):
        if settings.get(key, usual) != usual:
            raise settings.refusal(key)
    divisors = _divisors(model, DIVISORS, pairs, 1.0)
    if min(divisors[(rotated := divisors.count(1)) :], default=math.inf) < UNROTATED:
        raise StartupError(f"The tensor {DIVISORS} in {model.path} does more than leave the slowest pairs unrotated.")
    return {
        "rope_type": "proportional",
        "rope_theta": settings.get("rope.freq_base", DEFAULT_BASE),
        "partial_rotary_factor": min(math.nextafter(rotated / pairs, 2), 1),
    }


def yarn_scale(factor: float, strength: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by."""
    return 1 + 0.1 * strength * math.log(factor) if factor > 1 else 1.0


def _scaling(model: GgufModel, pairs: int) -> dict[str, Any]:
    settings, context = model.settings, model.settings.size("context_length")
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear", 0.0)) or 1.0
    factor = 1.0 if kind == "none" else factor
    scale = settings.get("rope.scaling.attn_factor", 1.0)
    original = settings.get("rope.scaling.original_context_length", 0) or context
    has_divisors = not model.tensors.keys().isdisjoint(ROPE_TENSORS)
    if kind == "yarn" and not has_divisors:
        return _yarn(settings, factor, scale) | {"original_max_position_embeddings": original}
    if kind not in ("none", "linear", "longrope"):
        raise settings.refusal("rope.scaling.type")
    if kind == "longrope" or SHORT_DIVISORS in model.tensors:
        short, long = (_divisors(model, name, pairs, factor) for name in (SHORT_DIVISORS, LONG_DIVISORS))
    elif has_divisors or scale != 1:
        # Of Llama 3's settings, a file keeps only the result: a divisor for each frequency. longrope takes just that.
        short = long = _divisors(model, DIVISORS, pairs, factor) if has_divisors else [factor] * pairs
        original = context
    else:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": context / original,
        "attention_factor": scale,
        "original_max_position_embeddings": original,
    }


def _yarn(settings: Metadata, factor: float, scale: float) -> dict[str, Any]:
    own_scale = yarn_scale(factor)
    # The converter writes both `attention_factor`, which replaces YaRN's own scale, and `attn_factor`, which multiplies
    # it, under this one key. Only a value that restates that scale or cancels it shows which was meant.
    stated = settings.get(key := "rope.scaling.yarn_attn_factor", own_scale)
    if math.isclose(stated * own_scale, 1, rel_tol=1e-3):
        own_scale = 1.0
    elif not math.isclose(stated, own_scale, rel_tol=1e-3):
        raise settings.refusal(key, "The file doesn't say whether it replaces YaRN's own scale or multiplies it.")
    keys = {name: f"rope.scaling.{key}" for name, key in YARN_SETTINGS.items()}
    return {name: settings.require(key, float) for name, key in keys.items() if key in settings.entries} | {
        "rope_type": "yarn",
        "factor": factor,
        "attention_factor": own_scale * scale,
        "truncate": settings.get("rope.scaling.yarn_truncate", True),
    }


def _divisors(model: GgufModel, name: str, pairs: int, factor: float) -> list[float]:
    if (tensor := model.tensor(name)).shape != (pairs,):
        raise StartupError(f"The tensor {name} in {tensor.file.path} has shape {tensor.shape}, not {(pairs,)}.")
    return [factor * float(each) for each in gguf.dequantize(tensor.read(), tensor.type)]
