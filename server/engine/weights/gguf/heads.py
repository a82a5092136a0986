"""The kinds of a GGUF model's layers, and the numbers and sizes of their heads."""

from typing import NamedTuple

import numpy as np

from headway.engine.weights.gguf.model import GgufModel


class AttentionHeads(NamedTuple):
    queries: int
    kv: int
    size: int


class DeltaHeads(NamedTuple):
    keys: int
    values: int
    key_size: int
    value_size: int


def attention_heads(model: GgufModel, layer: int = 0) -> AttentionHeads:
    """Only Gemma 4's depend on the layer."""
    settings, queries, differ = (
        model.settings,
        model.settings.size("attention.head_count"),
        model.architecture == "gemma4",
    )
    suffix = "_swa" if differ and is_sliding(model, period=6)[layer] else ""
    size = settings.size(f"attention.key_length{suffix}", settings.size("embedding_length") // queries)
    if settings.get(key := f"attention.value_length{suffix}", size) != size:
        raise settings.refusal(key, f"Its keys have {size} dimensions.")
    key = "attention.head_count_kv"
    return AttentionHeads(queries, model.for_each_layer(key)[layer] if differ else settings.size(key, queries), size)


def delta_heads(model: GgufModel) -> DeltaHeads:
    """llama.cpp keeps these under the names of Mamba's settings."""
    keys, values, key_size, width = (
        model.settings.size(f"ssm.{each}") for each in ("group_count", "time_step_rank", "state_size", "inner_size")
    )
    if values % keys or width % values:
        raise model.settings.refusal("ssm.time_step_rank", f"It has {keys} key heads, and values of {width} in all.")
    return DeltaHeads(keys, values, key_size, width // values)


def is_sliding(model: GgufModel, *, period: int) -> list[bool]:
    """For each layer. Unless the file says otherwise, every `period`th attends to everything."""
    return _all_but_each(model, "attention.sliding_window_pattern", "attention.sliding_window_pattern", period)


def is_recurrent(model: GgufModel) -> list[bool]:
    return _all_but_each(model, "attention.recurrent_layers", "full_attention_interval", 4)


def _all_but_each(model: GgufModel, array_key: str, period_key: str, usual_period: int) -> list[bool]:
    if isinstance(model.settings.entries.get(array_key), np.ndarray):
        return [bool(each) for each in model.for_each_layer(array_key)]
    period = model.settings.size(period_key, usual_period)
    return [(layer + 1) % period != 0 for layer in range(model.layers)]
