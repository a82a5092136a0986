"""The shape of a Llama-family model, read from its config.json. What we would serve wrongly is refused here."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headway.errors import StartupError
from headway_kernels.backend import Heads

# transformers reads a Mistral whose layers differ in their windows as "ministral".
MODEL_TYPES = ("llama", "ministral", "mistral", "qwen2", "qwen3")
# The other types change with a sequence's length, which would invalidate the keys already cached.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: Heads
    windows: tuple[int | None, ...]  # one for each layer
    max_positions: int
    epsilon: float
    frequencies: Tensor
    rotary_scale: float
    qkv_bias: bool
    output_bias: bool
    head_norms: bool
    tied_embeddings: bool
    eos_token_id: int | list[int] | None
    dtype: torch.dtype

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def matrix_weights(self) -> int:
        """The number of weights, leaving out the few of norms and biases."""
        layer_rows = 2 * (self.heads.queries + self.heads.kv) * self.heads.size + 3 * self.intermediate_size
        return self.hidden_size * (self.layers * layer_rows + self.vocab_size * (1 if self.tied_embeddings else 2))

    def rotary_angles(self, positions: int) -> Tensor:
        """One table, so that a position's angles are the same bits in every step."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rotary_scale


def read_spec(config_file: Path) -> ModelSpec:
    _refuse_other_models(json.loads(config_file.read_bytes()))
    config = AutoConfig.from_pretrained(config_file.parent)
    _refuse_other_variants(config)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_size)
    if heads.queries % heads.kv or heads.size % 2:
        raise StartupError(f"The model's attention heads don't fit together: {heads}.")
    frequencies, rotary_scale = _rotary(config, head_size)
    attention_bias = config.model_type in ("llama", "qwen3") and config.attention_bias
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        windows=_windows(config),
        max_positions=_max_positions(config),
        epsilon=config.rms_norm_eps,
        frequencies=frequencies,
        rotary_scale=rotary_scale,
        qkv_bias=attention_bias or config.model_type == "qwen2",
        output_bias=attention_bias,
        head_norms=config.model_type == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
        eos_token_id=config.eos_token_id,
        dtype=config.dtype or torch.bfloat16,
    )


def _refuse_other_models(raw: dict[str, Any]) -> None:
    if raw.get("model_type") not in MODEL_TYPES:
        raise StartupError(
            f"Models of type {raw.get('model_type')!r} aren't supported. These are: {', '.join(MODEL_TYPES)}."
        )
    if raw.get("quantization_config"):
        raise StartupError("Quantised checkpoints aren't supported.")
    if raw.get("auto_map"):
        raise StartupError("Models that bring their own code (auto_map in config.json) aren't supported.")


def _refuse_other_variants(config: Any) -> None:
    rope = config.rope_parameters
    for name, value, supported in (
        ("model_type", config.model_type, MODEL_TYPES),
        ("hidden_act", config.hidden_act, ("silu", "swish")),
        ("mlp_bias", getattr(config, "mlp_bias", False), (False,)),
        ("rope_type", rope.get("rope_type"), ROPE_TYPES),
        ("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,)),
    ):
        if value not in supported:
            raise StartupError(f"Models with {name} = {value!r} aren't supported.")


def _rotary(config: Any, head_size: int) -> tuple[Tensor, float]:
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size), 1.0


def _max_positions(config: Any) -> int:
    """YaRN is often switched on without raising max_position_embeddings to match."""
    rope = config.rope_parameters
    stretched = rope["original_max_position_embeddings"] * (rope["factor"] or 1) if rope["rope_type"] == "yarn" else 0
    return int(max(config.max_position_embeddings, stretched))


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("ministral", "qwen2", "qwen3"):
        return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    window: int | None = config.sliding_window if config.model_type == "mistral" else None
    return (window,) * int(config.num_hidden_layers)
