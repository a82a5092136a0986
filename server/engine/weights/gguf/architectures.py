"""For each of llama.cpp's architectures, the settings that transformers' config.json has for the same model.

What a file leaves unsaid is as llama.cpp has it, unless a comment says otherwise.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType

from headway.engine.weights.gguf.heads import attention_heads, delta_heads, is_recurrent, is_sliding
from headway.engine.weights.gguf.model import GgufModel
from headway.engine.weights.gguf.rope import DEFAULT_BASE, LOG_MULTIPLIER, proportional_rope, read_rope, yarn_scale

Config = dict[str, Any]

TEMPERATURE = "attention.temperature_scale"


def _decoder(model: GgufModel, model_type: str) -> Config:
    """What all the descendants of Llama have."""
    config = _attending(model, model_type)
    return config | {
        "intermediate_size": model.settings.size("feed_forward_length"),
        "rope_parameters": read_rope(model, config["head_dim"]),
        "mlp_bias": "blk.0.ffn_down.bias" in model.tensors,
    }


def _attending(model: GgufModel, model_type: str) -> Config:
    settings, (queries, kv, head_size) = model.settings, attention_heads(model)
    return {
        "model_type": model_type,
        "num_hidden_layers": model.layers,
        "hidden_size": settings.size("embedding_length"),
        "num_attention_heads": queries,
        "num_key_value_heads": kv,
        "head_dim": head_size,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.require("attention.layer_norm_rms_epsilon", float),
        "attention_bias": "blk.0.attn_output.bias" in model.tensors,
    }


def _experts(model: GgufModel) -> Config:
    size = model.settings.size
    return {"num_local_experts": size("expert_count"), "num_experts_per_tok": size("expert_used_count")}


def _llama(model: GgufModel) -> Config:
    """Also Mistral and Mixtral, whose sliding window the converter drops."""
    if model.settings.get("expert_count", 0):
        return _decoder(model, "mixtral") | _experts(model) | {"sliding_window": None}
    return _decoder(model, "llama")


def _mistral3(model: GgufModel) -> Config:
    """Ministral 3 and Devstral 2, whose queries grow with their position, and Mistral Small 3, whose don't."""
    config = _decoder(model, "llama")
    rope, growth = config["rope_parameters"], model.settings.get(TEMPERATURE, 0.0)
    if rope["rope_type"] != "yarn":
        if growth:
            raise model.settings.refusal(TEMPERATURE, "It needs YaRN.")
        return config
    rope["attention_factor"] /= yarn_scale(rope["factor"], model.settings.get(LOG_MULTIPLIER, 0.0))
    return config | {"model_type": "ministral3", "rope_parameters": rope | {"llama_4_scaling_beta": growth}}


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


def _qwen3_5(model: GgufModel) -> Config:
    return _hybrid(model, "qwen3_5_text") | {"intermediate_size": model.settings.size("feed_forward_length")}


def _qwen3_5_moe(model: GgufModel) -> Config:
    """Also Qwen3-Next, which differs only in how it groups the rows of a gated delta layer. Its files don't."""
    size = model.settings.size
    return _hybrid(model, "qwen3_5_moe_text") | {
        "num_experts": size("expert_count"),
        "num_experts_per_tok": size("expert_used_count"),
        "moe_intermediate_size": size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": size("expert_shared_feed_forward_length"),
    }


def _hybrid(model: GgufModel, model_type: str) -> Config:
    config, heads = _attending(model, model_type), delta_heads(model)
    return config | {
        "rope_parameters": {"partial_rotary_factor": 1.0} | read_rope(model, config["head_dim"]),
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent(model)],
        "linear_num_key_heads": heads.keys,
        "linear_num_value_heads": heads.values,
        "linear_key_head_dim": heads.key_size,
        "linear_value_head_dim": heads.value_size,
        "linear_conv_kernel_dim": model.settings.size("ssm.conv_kernel"),
    }


def _gpt_oss(model: GgufModel) -> Config:
    config = _decoder(model, "gpt_oss") | _experts(model)
    if config["rope_parameters"]["rope_type"] == "yarn":  # as in the original. The first files couldn't say so
        config["rope_parameters"]["truncate"] = model.settings.get("rope.scaling.yarn_truncate", False)
    return config | {
        "intermediate_size": model.settings.size("expert_feed_forward_length"),
        "sliding_window": model.settings.size("attention.sliding_window"),
        "layer_types": _layer_types(is_sliding(model, period=2)),
    }


def _glm4_moe(model: GgufModel) -> Config:
    config = _decoder(model, "glm4_moe") | _grouped_experts(model, ExpertGatingFuncType.SIGMOID)
    return config | {
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
        "attention_bias": not model.tensors.keys().isdisjoint(["blk.0.attn_q.bias", "blk.0.attn_qkv.bias"]),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in model.tensors,
    }


def _deepseek2(model: GgufModel) -> Config:
    """DeepSeek-V3 and its kin, but not DeepSeek-V2, whose router is another."""
    settings, size = model.settings, model.settings.size
    if settings.get(TEMPERATURE, 0.0):
        raise settings.refusal(TEMPERATURE)
    # In newer files, the usual keys describe the compressed form.
    key_size, value_size = (
        size(f"attention.{each}_length_mla", size(f"attention.{each}_length")) for each in ("key", "value")
    )
    rope = read_rope(model, rotated := size("rope.dimension_count"))
    if rope["rope_type"] == "yarn" and (strength := 10 * settings.get(LOG_MULTIPLIER, 0.0)):
        rope["attention_factor"] /= yarn_scale(rope["factor"])  # it moves from the angles to the scores
        rope |= {"mscale": strength, "mscale_all_dim": strength}
    return _grouped_experts(model, ExpertGatingFuncType.SOFTMAX) | {
        "model_type": "deepseek_v3",
        "num_hidden_layers": model.layers,
        "hidden_size": size("embedding_length"),
        "intermediate_size": size("feed_forward_length"),
        "num_attention_heads": size("attention.head_count"),
        "num_key_value_heads": size("attention.head_count"),
        "q_lora_rank": settings.get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_size - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": value_size,
        "max_position_embeddings": size("context_length"),
        "rms_norm_eps": settings.require("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope,
    }


def _grouped_experts(model: GgufModel, usual_gating: ExpertGatingFuncType) -> Config:
    """DeepSeek-V3's mixture, which GLM has too."""
    settings, size = model.settings, model.settings.size
    if settings.get(key := "expert_gating_func", usual_gating.value) != ExpertGatingFuncType.SIGMOID:
        raise settings.refusal(key, "Only routers that take a sigmoid are, as DeepSeek-V3's does and V2's doesn't.")
    return {
        "n_routed_experts": size("expert_count"),
        "num_experts_per_tok": size("expert_used_count"),
        "n_shared_experts": settings.require("expert_shared_count", int),
        "moe_intermediate_size": size("expert_feed_forward_length"),
        "first_k_dense_replace": settings.get("leading_dense_block_count", 0),
        "n_group": settings.get("expert_group_count", 0) or 1,
        "topk_group": settings.get("expert_group_used_count", 0) or 1,
        "routed_scaling_factor": settings.get("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": settings.get("expert_weights_norm", False),
    }


def _phi3(model: GgufModel) -> Config:
    config = _decoder(model, "phi3")
    original = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    window = model.settings.get("attention.sliding_window", 0)
    return config | {"original_max_position_embeddings": original, "sliding_window": window or None}


def _gemma(model: GgufModel, model_type: str, *, window: int, period: int, layers_of_27b: int) -> Config:
    """Every `period`th layer attends to everything. Only the 27B models don't scale queries by a head's size."""
    settings, config = model.settings, _decoder(model, model_type)
    layers, window = config["num_hidden_layers"], settings.get("attention.sliding_window", window)
    width = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types([bool(window) and each for each in is_sliding(model, period=period)]),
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


def _gemma4(model: GgufModel) -> Config:
    settings, slides = model.settings, is_sliding(model, period=6)
    if all(slides) or not slides[0]:
        raise settings.refusal("attention.sliding_window_pattern", "The first layer must slide, and another not.")
    full, shared = slides.index(False), settings.get("attention.shared_kv_layers", 0)
    config, heads = _attending(model, "gemma4_text"), attention_heads(model, full)
    if settings.size(key := "rope.dimension_count_swa", config["head_dim"]) != config["head_dim"]:
        raise settings.refusal(key, f"Its sliding heads have {config['head_dim']} dimensions.")
    mlp_sizes, table = model.for_each_layer("feed_forward_length"), model.tensors.get("per_layer_token_embd.weight")
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", DEFAULT_BASE)}
    if has_experts := "blk.0.ffn_gate_inp.weight" in model.tensors:
        config["num_experts"], config["top_k_experts"] = map(settings.size, ("expert_count", "expert_used_count"))
        config["moe_intermediate_size"] = settings.size("expert_feed_forward_length")
    return config | {
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "enable_moe_block": has_experts,
        "layer_types": _layer_types(slides),
        "sliding_window": settings.size("attention.sliding_window"),
        "global_head_dim": heads.size,
        "num_global_key_value_heads": heads.kv,
        "attention_k_eq_v": model.tensors.keys().isdisjoint(f"blk.{full}.attn_{each}.weight" for each in ("v", "qkv")),
        "num_kv_shared_layers": shared,
        "rope_parameters": {"full_attention": proportional_rope(model, heads.size), "sliding_attention": local},
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": (table or model.tensor("token_embd.weight")).shape[0],
        "final_logit_softcapping": settings.get("final_logit_softcapping", 0.0) or None,
    }


def _layer_types(slides: list[bool]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in slides]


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
    "mistral3": _mistral3,
    "qwen2": lambda model: _decoder(model, "qwen2"),
    "qwen3": lambda model: _decoder(model, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_5_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gpt-oss": _gpt_oss,
    "glm4moe": _glm4_moe,
    "deepseek2": _deepseek2,
    "smollm3": _smollm3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
