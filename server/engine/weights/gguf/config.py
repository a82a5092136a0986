"""Restates a GGUF's metadata as the config.json and generation_config.json of the same model.

What a file leaves unsaid is as llama.cpp has it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from headway.engine.weights.gguf.model import GgufModel
from headway.engine.weights.gguf.rope import DEFAULT_BASE, read_rope
from headway.engine.weights.gguf.vocabulary import Vocabulary
from headway.errors import StartupError

Config = dict[str, Any]

SAMPLING_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_config(model: GgufModel) -> Config:
    if model.architecture not in ARCHITECTURES:
        raise StartupError(
            f"GGUF models of the architecture {model.architecture!r} aren't supported. "
            f"These are: {', '.join(ARCHITECTURES)}."
        )
    for key, neutral in (("attention.causal", True), ("pooling_type", 0)):
        if model.settings.get(key, neutral) != neutral:
            raise model.settings.refusal(key, "Only models that generate text are.")
    vocabulary, rows = Vocabulary(model), model.tensor("token_embd.weight").shape[0]
    if len(vocabulary.tokens) > rows:
        raise StartupError(f"{model.path} has {len(vocabulary.tokens)} tokens, but token_embd.weight has {rows} rows.")
    return ARCHITECTURES[model.architecture](model) | {
        "vocab_size": rows,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": vocabulary.end_ids or None,
        "pad_token_id": None,
    }


def read_generation_config(model: GgufModel) -> Config:
    stored = model.under("general.sampling.").entries
    return {name: stored[key] for key, name in SAMPLING_NAMES.items() if key in stored}


def head_counts(model: GgufModel) -> tuple[int, int, int]:
    """The numbers of query heads and KV heads, and a head's size."""
    settings, queries = model.settings, model.settings.size("attention.head_count")
    size = settings.size("attention.key_length", settings.size("embedding_length") // queries)
    if settings.get("attention.value_length", size) != size:
        raise settings.refusal("attention.value_length", f"Its keys have {size} dimensions.")
    return queries, settings.size("attention.head_count_kv", queries), size


def _decoder(model: GgufModel, model_type: str) -> Config:
    """What all the descendants of Llama have."""
    settings, (queries, kv, head_size) = model.settings, head_counts(model)
    return {
        "model_type": model_type,
        "num_hidden_layers": settings.size("block_count"),
        "hidden_size": settings.size("embedding_length"),
        "intermediate_size": settings.size("feed_forward_length"),
        "num_attention_heads": queries,
        "num_key_value_heads": kv,
        "head_dim": head_size,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.require("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": read_rope(model, head_size),
        "attention_bias": "blk.0.attn_output.bias" in model.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in model.tensors,
    }


def _experts(model: GgufModel) -> Config:
    size = model.settings.size
    return {"num_local_experts": size("expert_count"), "num_experts_per_tok": size("expert_used_count")}


def _llama(model: GgufModel) -> Config:
    """Also Mistral and Mixtral, whose sliding window the converter drops."""
    if model.settings.get("expert_count", 0):
        return _decoder(model, "mixtral") | _experts(model) | {"sliding_window": None}
    return _decoder(model, "llama")


def _smollm3(model: GgufModel) -> Config:
    all_but_each_fourth = np.arange(1, model.settings.size("block_count") + 1) % 4 != 0
    rotates = model.settings.get("attention.rope_pattern", all_but_each_fourth)
    if len(rotates) != len(all_but_each_fourth):
        raise model.settings.refusal("attention.rope_pattern")
    return _decoder(model, "smollm3") | {"no_rope_layers": rotates.astype(int).tolist()}


def _qwen3_moe(model: GgufModel) -> Config:
    config = _decoder(model, "qwen3_moe") | _experts(model)
    size = model.settings.size(
        "expert_feed_forward_length", config["intermediate_size"] // config["num_experts_per_tok"]
    )
    return config | {"moe_intermediate_size": size, "norm_topk_prob": True}


def _phi3(model: GgufModel) -> Config:
    config = _decoder(model, "phi3")
    original = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    window = model.settings.get("attention.sliding_window", 0)
    return config | {"original_max_position_embeddings": original, "sliding_window": window or None}


def _gemma(model: GgufModel, model_type: str, *, window: int, period: int, layers_of_27b: int) -> Config:
    """Every `period`th layer attends to everything. Only the 27B models don't scale queries by a head's size."""
    settings, config = model.settings, _decoder(model, model_type)
    layers, window = config["num_hidden_layers"], settings.get("attention.sliding_window", window)
    if not isinstance(slides := settings.entries.get(key := "attention.sliding_window_pattern"), np.ndarray):
        slides = np.arange(1, layers + 1) % settings.size(key, period)
    width = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
        "query_pre_attn_scalar": width if layers == layers_of_27b else config["head_dim"],
    }


def _gemma2(model: GgufModel) -> Config:
    return _gemma(model, "gemma2", window=4096, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": model.settings.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": model.settings.get("final_logit_softcapping", 30.0),
    }


def _gemma3(model: GgufModel) -> Config:
    config = _gemma(model, "gemma3_text", window=0, period=6, layers_of_27b=62)
    local = {"rope_type": "default", "rope_theta": model.settings.get("rope.freq_base_swa", DEFAULT_BASE)}
    return config | {
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": model.settings.get("final_logit_softcapping", 0.0) or None,
    }


def _gpt2(model: GgufModel) -> Config:
    settings = model.settings
    return {
        "model_type": "gpt2",
        "n_layer": settings.size("block_count"),
        "n_embd": settings.size("embedding_length"),
        "n_inner": settings.size("feed_forward_length"),
        "n_head": settings.size("attention.head_count"),
        "n_positions": settings.size("context_length"),
        "layer_norm_epsilon": settings.require("attention.layer_norm_epsilon", float),
    }


ARCHITECTURES: dict[str, Callable[[GgufModel], Config]] = {
    "llama": _llama,
    "qwen2": lambda model: _decoder(model, "qwen2"),
    "qwen3": lambda model: _decoder(model, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
