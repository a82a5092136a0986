"""A model's shape, read from its config.json."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from headway.engine.models.families import (
    FAMILIES,
    Family,
    needs_own_config_class,
    refuse_other_models,
    refuse_other_variants,
)
from headway.engine.models.rope_settings import complete_ropes, ignored_settings, without_unknown_key_warnings
from headway.errors import StartupError
from headway_kernels.backend import Heads


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    config: Any  # transformers' reading of it; of a multimodal model, the part for text
    vocab_size: int
    hidden_size: int
    heads: Heads
    windows: tuple[int | None, ...]  # one for each layer
    max_positions: int
    why_no_more_positions: str | None  # if the model itself would take more
    tied_embeddings: bool
    eos_token_id: int | list[int] | None
    dtype: torch.dtype
    ignored_rope_settings: tuple[str, ...]

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def matrix_weights(self) -> int:
        """The number of weights, leaving out the few of norms and biases."""
        head = 0 if self.tied_embeddings else self.vocab_size * self.hidden_size
        return head + sum(weight.numel() for weight in self.skeleton().parameters() if weight.ndim > 1)

    def skeleton(self, attention: str = "eager") -> nn.Module:
        """transformers' model without its output head, and with no memory behind its tensors."""
        config = copy.deepcopy(self.config)  # transformers writes the attention's name into it
        # Not AutoModel, which goes by the config's class, and that may be the model's own.
        built_in: Any = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config.model_type]]
        with torch.device("meta"):
            model: nn.Module = built_in._from_config(config, attn_implementation=attention, dtype=torch.float32)
        return model.eval()


def read_spec(config_file: Path, *, trust_remote_code: bool = False) -> ModelSpec:
    raw = json.loads(config_file.read_bytes())
    whole = _read_config(raw, config_file.parent, trust_remote_code)
    family, config = FAMILIES[whole.model_type], whole.get_text_config()
    written = raw if config is whole else raw.get("text_config") or {}
    complete_ropes(config, written)
    refuse_other_variants(family, config)
    max_positions, why_no_more_positions = _max_positions(config)
    return ModelSpec(
        family=family,
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=_heads(config),
        windows=_windows(family, config),
        max_positions=max_positions,
        why_no_more_positions=why_no_more_positions,
        tied_embeddings=bool(whole.tie_word_embeddings),
        eos_token_id=getattr(whole, "eos_token_id", None) or config.eos_token_id,
        dtype=whole.dtype or torch.bfloat16,
        ignored_rope_settings=ignored_settings(config, written, rotates_in_part=family.rotates_in_part),
    )


def _read_config(raw: dict[str, Any], folder: Path, trust_remote_code: bool) -> Any:
    is_own = needs_own_config_class(raw, trust_remote_code=trust_remote_code)
    refuse_other_models(raw)
    with without_unknown_key_warnings():
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=is_own)
    built_in = transformers.CONFIG_MAPPING[raw["model_type"]]
    if is_own and not (isinstance(config, built_in) and config.model_type == raw["model_type"]):
        raise StartupError(f"The model's own config class must extend {built_in.__name__}, and keep its model_type.")
    return config


def _heads(config: Any) -> Heads:
    queries = config.num_attention_heads
    if config.model_type == "gpt2":
        heads = Heads(queries, queries, config.hidden_size // queries)
    else:
        size = getattr(config, "head_dim", None) or config.hidden_size // queries
        heads = Heads(queries, config.num_key_value_heads, size)
    if heads.queries % heads.kv:
        raise StartupError(f"The model's {heads.queries} query heads can't share its {heads.kv} KV heads evenly.")
    if heads.size % 2:
        raise StartupError(f"Attention heads must have an even size, but the model's have {heads.size} dimensions.")
    return heads


def _windows(family: Family, config: Any) -> tuple[int | None, ...]:
    window = None if family.windowed == "no layer" else config.sliding_window
    if family.windowed == "by layer_types":
        slides = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        slides = [window is not None] * config.num_hidden_layers
    if any(slides) and (window or 0) < 1:
        raise StartupError(f"The model has layers with a sliding window, but its sliding_window is {window}.")
    return tuple(window if sliding else None for sliding in slides)


def _max_positions(config: Any) -> tuple[int, str | None]:
    rope, stated = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    if rope.get("rope_type") == "yarn":  # often switched on without raising max_position_embeddings to match
        return int(max(stated, rope["original_max_position_embeddings"] * (rope["factor"] or 1))), None
    if rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"] < stated:
        reason = "Beyond that, longrope changes the angles of all positions, which would invalidate the cached keys."
        return rope["original_max_position_embeddings"], reason
    return stated, None
