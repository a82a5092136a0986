"""Configs and tensors as the models' makers and older versions of transformers wrote them, at a tiny size."""

import json
import random

import pytest
import torch
from checkpoints import SHAPE, VISION_SHAPE, assert_matches_transformers, load_in_float32, save_tiny_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from headway import EngineConfig, LLMEngine, SamplingParams, StartupError

PROMPT = random.Random(0).choices(range(SHAPE["vocab_size"]), k=40)
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=3, ignore_eos=True)
OLD = {name: value for name, value in SHAPE.items() if name != "head_dim"} | {"torch_dtype": "bfloat16"}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
GPT2 = {"model_type": "gpt2", "vocab_size": 420, "n_embd": 72, "n_head": 6, "n_layer": 2, "n_positions": 64}
GEMMA = OLD | {"head_dim": 80, "sliding_window": 9, "cache_implementation": "hybrid", "query_pre_attn_scalar": 144}
GEMMA3 = GEMMA | {
    "model_type": "gemma3_text",
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 50,
    "rope_theta": 1000,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "attn_logit_softcapping": None,
}
PHI3 = OLD | {
    "model_type": "phi3",
    "pad_token_id": 1,
    "original_max_position_embeddings": 48,
    "auto_map": {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
    },
}


def longrope(name, frequencies):
    short = [1 + index / 4 for index in range(frequencies)]
    return {"rope_scaling": {"type": name, "short_factor": short, "long_factor": [8.0] * frequencies}}


CONFIGS = {
    "llama 2": OLD | {"model_type": "llama", "pretraining_tp": 1, "rope_scaling": None, "num_key_value_heads": None},
    "llama 3.1": OLD
    | {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE | {"rope_type": "llama3"}},
    "mistral 0.3": OLD | {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
    "qwen 2.5": OLD
    | {"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 9, "max_window_layers": 1}
    | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    "gpt-2": GPT2 | {"n_ctx": 64, "n_inner": 50, "scale_attn_weights": False, "reorder_and_upcast_attn": True},
    "gemma 2": GEMMA | {"model_type": "gemma2", "hidden_act": "gelu_pytorch_tanh", "attention_bias": True},
    "gemma 3": GEMMA3 | {"final_logit_softcapping": 5.0},
    "gemma 3 with vision": {"model_type": "gemma3", "text_config": GEMMA3, "vision_config": VISION_SHAPE},
    "phi-3 128k": PHI3 | longrope("su", 6),
    "phi-4 mini": PHI3 | longrope("longrope", 3) | {"partial_rotary_factor": 0.5, "tie_word_embeddings": True},
    "mixtral": OLD | {"model_type": "mixtral", "sliding_window": None, "router_jitter_noise": 0.1},
    "qwen3 moe": OLD
    | {"model_type": "qwen3_moe", "head_dim": 32, "num_experts": 8, "moe_intermediate_size": 24, "norm_topk_prob": True}
    | {"num_experts_per_tok": 4, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9},
}


def save_with_config(folder, name):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    save_tiny_model(folder, config=AutoConfig.from_pretrained(folder, trust_remote_code=False))
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))


def assert_served_like(oracle, folder):
    (output,) = LLMEngine(EngineConfig(folder, num_threads=1, max_num_batched_tokens=23)).generate([PROMPT], GREEDY)
    assert_matches_transformers(oracle, PROMPT, output, tolerance=0.01)


@pytest.mark.parametrize("name", CONFIGS)
def test_config_in_its_makers_format_matches_transformers(tmp_path, name):
    save_with_config(tmp_path, name)
    assert_served_like(load_in_float32(tmp_path), tmp_path)


def as_in_memory(model, stored):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def under_the_heads_name(model, stored):
    return {"lm_head.weight" if "embed_tokens" in name else name: tensor for name, tensor in stored.items()}


def without_prefix_and_with_masks(model, stored):
    masks = {"h.0.attn.bias": torch.ones(1, 1, 64, 64, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    return {name.removeprefix("transformer."): tensor for name, tensor in stored.items()} | masks


def with_frequencies(model, stored):
    return stored | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mixtral", as_in_memory),
        ("qwen3 moe", as_in_memory),
        ("gemma 3 with vision", as_in_memory),
        ("gemma 2", under_the_heads_name),
        ("gpt-2", without_prefix_and_with_masks),
        ("llama 2", with_frequencies),
    ],
)
def test_tensors_in_another_layout_give_the_same_model(tmp_path, name, layout):
    save_with_config(tmp_path, name)
    oracle, file = load_in_float32(tmp_path), tmp_path / "model.safetensors"
    stored = load_file(file)
    changed = layout(oracle, stored)
    assert changed.keys() != stored.keys()
    file.unlink()  # the tensors are mapped from it, so it must not be overwritten
    save_file(changed, file)
    assert_served_like(oracle, tmp_path)


def test_longrope_context_ends_where_the_angles_would_change(tmp_path, caplog):
    save_with_config(tmp_path, "phi-3 128k")
    assert LLMEngine(EngineConfig(tmp_path)).max_model_len == 48
    assert "limited to 48 tokens" in caplog.text
    with pytest.raises(StartupError, match=r"at most 48 tokens.*longrope"):
        LLMEngine(EngineConfig(tmp_path, max_model_len=49))
