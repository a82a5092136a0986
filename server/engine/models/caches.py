"""What each layer of a model keeps of a sequence. A family names one of the readers here, or brings its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from headway.errors import StartupError
from headway_kernels.layers import DeltaHeads, Heads


@dataclass(frozen=True)
class KVSpec:
    """Keys and values: of all tokens or of a window, and whole or in their latent form."""

    heads: Heads
    window: int | None = None
    source: int | None = None  # the earlier layer whose keys and values it reads, if it has none of its own
    both_ways: bool = False  # an image's placeholder also sees the later ones of its run

    def __post_init__(self) -> None:
        queries, kv, size = self.heads.queries, self.heads.kv, self.heads.size
        if queries % kv:
            raise StartupError(f"The model's {queries} query heads can't share its {kv} KV heads evenly.")
        if size % 2:
            raise StartupError(f"Attention heads must have an even size, but the model's have {size} dimensions.")


@dataclass(frozen=True)
class StateSpec:
    """The recurrent state of a gated delta layer."""

    heads: DeltaHeads


CacheSpec = KVSpec | StateSpec
ReadCaches = Callable[[Any], Sequence[CacheSpec]]  # from transformers' config for the model's text


def grouped_query_heads(config: Any) -> Heads:
    queries = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // queries
    return Heads(queries, config.num_key_value_heads, size)


def full_attention(config: Any) -> list[KVSpec]:
    return [KVSpec(grouped_query_heads(config))] * int(config.num_hidden_layers)


def one_window(config: Any) -> list[KVSpec]:
    """All layers have the config's `sliding_window`, if it has one."""
    window = None if config.sliding_window is None else window_of(config)
    return [KVSpec(grouped_query_heads(config), window)] * int(config.num_hidden_layers)


def windows_by_layer_types(config: Any) -> list[KVSpec]:
    slides = has_type(config, "sliding_attention")
    return [KVSpec(grouped_query_heads(config), window_of(config) if each else None) for each in slides]


def has_type(config: Any, layer_type: str) -> list[bool]:
    """Whether each layer has this type. All others must have full attention."""
    if others := set(config.layer_types) - {layer_type, "full_attention"}:
        raise StartupError(f"Models with layer_types = {min(others)!r} aren't supported.")
    return [each == layer_type for each in config.layer_types]


def window_of(config: Any) -> int:
    if (config.sliding_window or 0) < 1:
        window = config.sliding_window
        raise StartupError(f"The model has layers with a sliding window, but its sliding_window is {window}.")
    return int(config.sliding_window)
