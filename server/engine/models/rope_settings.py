"""Completes transformers' reading of the rope settings in config.json, which passes over some that models rely on."""

import logging
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headway.errors import StartupError

Rope = dict[str, Any]

# What transformers reads for each type that we serve.
SETTINGS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    "proportional": {"factor", "partial_rotary_factor"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor", "long_mscale"},
}
COMMON_SETTINGS = {"rope_type", "type", "rope_theta", "original_max_position_embeddings"}
TOP_LEVEL_SETTINGS = {"rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor"}
MROPE_SETTINGS = ("mrope_section", "mrope_interleaved")  # transformers interleaves, whatever the second says
NEUTRAL_VALUES = {"partial_rotary_factor": 1, "extrapolation_factor": 1, "rotary_pct": 1, "truncate": True}


def ropes_of(config: Any) -> dict[str | None, Rope]:
    """A model's ropes by type of layer. GPT-2 has none, Gemma 3 and 4 have two, and the others have one, under None."""
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return {}
    return {kind: each for kind, each in rope.items() if isinstance(each, dict)} or {None: rope}


def mrope_sections(config: Any, default: tuple[int, int, int]) -> tuple[int, int]:
    """How many pairs turn by an image's rows, and how many by its columns. The rest go by the first axis, time."""
    sections = config.rope_parameters.get("mrope_section") or default
    if (
        not isinstance(sections, list | tuple)
        or len(sections) < 3
        or any(type(n) is not int or n < 0 for n in sections)
    ):
        raise StartupError(f"mrope_section in config.json must be a list of three counts, not {sections!r}.")
    return sections[1], sections[2]


def complete_ropes(config: Any, written: dict[str, Any]) -> None:
    """Restates in transformers' terms what it would pass over. `written` is the part of config.json behind `config`."""
    _merge_rope_scaling(config, written)
    for layer_type, rope in ropes_of(config).items():
        if rope["rope_type"] == "yarn" and rope.keys() & {"attn_factor", "apply_yarn_scaling"}:
            # vLLM's names, in which DeepSeek-R1-0528-Qwen3-8B is written: a factor on top of YaRN's own scale.
            _, own_scale = ROPE_INIT_FUNCTIONS["yarn"](config, layer_type=layer_type)
            is_scaled = rope.pop("apply_yarn_scaling", None) is not False
            _set_scale(rope, (own_scale if is_scaled else 1.0) * _take_factor(rope, "attn_factor"))
        if rope["rope_type"] == "longrope" and rope.get("short_mscale") is not None:
            _set_scale(rope, _take_factor(rope, "short_mscale"))  # the context ends where long_mscale would begin


def ignored_settings(config: Any, written: dict[str, Any], also_read: Collection[str]) -> tuple[str, ...]:
    """The rope settings that ask for something and have no effect, even after `complete_ropes` and the family."""
    stated = {
        name: value
        for name, value in written.items()
        if ("rope" in name.split("_") or "rotary" in name)
        and name not in TOP_LEVEL_SETTINGS
        and not hasattr(type(config), name)
    }
    ignored = {name for name, value in stated.items() if value and value != NEUTRAL_VALUES.get(name)}
    for layer_type, rope in ropes_of(config).items():
        read = COMMON_SETTINGS | SETTINGS_BY_TYPE[rope["rope_type"]]
        if not (rope.get("mscale") and rope.get("mscale_all_dim")):  # they count only as a pair
            read -= {"mscale", "mscale_all_dim"}
        if layer_type:  # transformers looks for it only in a model's sole rope
            read.discard("truncate")
        read.update(also_read)
        ignored |= {name for name in rope.keys() - read if rope[name] not in (None, NEUTRAL_VALUES.get(name))}
    return tuple(sorted(ignored))


@contextmanager
def without_unknown_key_warnings() -> Iterator[None]:
    """Keeps transformers from calling keys unrecognized. Some take effect here, and we name the others ourselves."""

    def is_other(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Unrecognized keys")

    logger = logging.getLogger("transformers.modeling_rope_utils")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _merge_rope_scaling(config: Any, written: dict[str, Any]) -> None:
    """Model cards tell users to add `rope_scaling` to config.json, whichever format that is in."""
    if not (scaling := written.get("rope_scaling")):
        return
    ropes = ropes_of(config)
    if None in ropes:  # transformers has dropped `rope_parameters` for it, and fallen back on defaults
        for name in ("rope_theta", "partial_rotary_factor"):
            if name in (written.get("rope_parameters") or {}) and name not in scaling and name not in written:
                ropes[None][name] = written["rope_parameters"][name]
    elif "full_attention" in ropes and "rope_type" not in scaling and "type" in scaling:
        ropes["full_attention"]["rope_type"] = scaling["type"]  # Gemma 3's config class misses this older name
        config.standardize_rope_params()


def _take_factor(rope: Rope, name: str) -> float:
    if (factor := rope.pop(name, None)) is None:
        return 1.0
    if type(factor) not in (int, float) or not 0 < factor < math.inf:
        raise StartupError(f"The rope setting {name} in config.json must be a number above 0, not {factor!r}.")
    return float(factor)


def _set_scale(rope: Rope, scale: float) -> None:
    """An `attention_factor` that the model states is the final scale already."""
    if rope.get("attention_factor") is None:
        rope["attention_factor"] = scale
