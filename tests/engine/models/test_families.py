"""Each family of our own layers gets all that a Llama gets. test_models.py compares their plain answers."""

import json
import random
from pathlib import Path

import pytest
import torch
from checkpoints import (
    NATIVE_FAMILIES,
    VOCAB_SIZE,
    assert_matches_transformers,
    edit_json,
    load_in_float32,
    save_tiny_family,
)
from random_adapters import adapt
from safetensors.torch import load_file
from single_steps import assert_step_can_be_abandoned, host_bound_operations, one_step

from headway import EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.engine.models.loader import read_spec

PROMPT = random.Random(1).choices(range(VOCAB_SIZE), k=30)
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=3, ignore_eos=True)


@pytest.fixture(scope="module", params=NATIVE_FAMILIES)
def folder(request, tmp_path_factory):
    return Path(save_tiny_family(tmp_path_factory.mktemp(request.param), request.param))


def prompt_logprobs(folder, **settings):
    engine = LLMEngine(EngineConfig(folder, num_threads=1, **settings))
    (output,) = engine.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return torch.tensor([token.logprob for token in output.prompt_logprobs if token])


def test_rounded_weights_stay_near_the_originals(folder):
    exact = prompt_logprobs(folder)
    int8, int4 = ((prompt_logprobs(folder, quantization=each) - exact).abs().median() for each in ("int8", "int4"))
    assert 0 < int8 < 0.1
    assert int8 < int4 < 0.7


def test_dummy_weights_run_and_count_like_real_ones(folder):
    assert prompt_logprobs(folder, load_format="dummy").gt(-10).all()
    matrices = [each for each in load_file(folder / "model.safetensors").values() if each.ndim > 1]
    assert read_spec(folder / "config.json").matrix_weights == sum(each.numel() for each in matrices)


def test_step_never_waits_for_the_device_and_can_be_abandoned(folder):
    assert not host_bound_operations(folder)
    assert_step_can_be_abandoned(folder)


def test_adapter_on_every_dense_matrix_matches_the_merged_model(folder, tmp_path):
    oracle = load_in_float32(folder)
    engine = LLMEngine(EngineConfig(folder, num_threads=1, dtype="float32", **adapt(oracle, tmp_path / "adapter")))
    (output,) = engine.generate([PROMPT], GREEDY, lora="own")
    assert_matches_transformers(oracle, PROMPT, output, tolerance=0.01)


@pytest.mark.parametrize(("family", "matrix"), [("deepseek_v3", "kv_b_proj"), ("qwen3_next", "shared_expert_gate")])
def test_adapter_on_an_absorbed_matrix_or_a_router_is_refused(tmp_path, family, matrix):
    settings = adapt(load_in_float32(save_tiny_family(tmp_path, family)), tmp_path / "adapter", matrix)
    with pytest.raises(StartupError, match=f"it changes .*{matrix}'"):
        LLMEngine(EngineConfig(tmp_path, **settings))


def test_layers_share_rotary_tables_that_have_only_the_turning_pairs(tmp_path):
    save_tiny_family(tmp_path, "gemma4_text")
    model, _ = one_step(tmp_path)
    tables = {id(angles): angles.shape[1] for block in model.blocks for angles in [block.attention.constants.angles]}
    assert list(tables.values()) == [24, 48 // 4]


@pytest.mark.parametrize(
    ("family", "written", "reason"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method = 'greedy'"),
        ("deepseek_v3", {"n_group": 7}, "n_group must divide the 256 experts"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 33}, "num_experts_per_tok must be from 1 .* 32"),
        ("deepseek_v3", {"auto_map": {"AutoModelForCausalLM": "modeling_other.OtherForCausalLM"}}, "own code"),
        ("kimi_k2", {"moe_layer_freq": 2}, "moe_layer_freq = 2"),
        ("glm4_moe", {"partial_rotary_factor": 2}, "partial_rotary_factor must be"),
        ("glm4_moe", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("mistral3", {"text_config": {"model_type": "llama"}}, "text_config.model_type = 'llama'"),
        ("qwen3_5", {"text_config": {"output_gate_type": "sigmoid"}}, "output_gate_type = 'sigmoid'"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate = False"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "multiple of linear_num_key_heads"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 48}, "layer_types = 'sliding_attention'"),
        ("qwen3_vl_moe", {"text_config": {"norm_topk_prob": False}}, "norm_topk_prob = False"),
        ("gemma4", {"text_config": {"use_bidirectional_attention": "all"}}, "use_bidirectional_attention = 'all'"),
        ("gemma4_text", {"hidden_activation": "gelu"}, "hidden_activation = 'gelu'"),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "no layer with full_attention that has keys"),
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 5}, "top_k_experts must be"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 4}}}, "their own sliding_window"),
        ("gemma4_unified_text", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input = 8"),
    ],
)
def test_setting_that_would_be_served_wrongly_is_refused_by_name(tmp_path, family, written, reason):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | written))
    with pytest.raises(StartupError, match=reason):
        read_spec(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("deepseek_v3", {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, "doesn't explain: 'model.layers.1"),
        ("deepseek_v3", {"head_dim": 16}, "16 rotated dimensions"),
        ("qwen3_5_text", {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [6]}}, "mrope_section .* three"),
        ("gemma4_text", {"vocab_size_per_layer_input": 400}, "vocab_size_per_layer_input must be"),
        ("gemma4_text", {"attention_k_eq_v": True}, "doesn't explain: .*v_proj"),
    ],
)
def test_config_that_does_not_fit_the_tensors_is_refused(tmp_path, family, changes, reason):
    save_tiny_family(tmp_path, family)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=reason):
        LLMEngine(EngineConfig(tmp_path))
