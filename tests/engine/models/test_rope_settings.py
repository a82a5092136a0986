"""Rope settings that transformers passes over. Its oracle gets the same model in the terms that it does read."""

import json
import math
import random

import pytest
from checkpoints import GEMMA, VOCAB_SIZE, assert_matches_transformers, load_in_float32, save_tiny_model

from headway import EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.engine.models.loader import read_spec

PROMPT = random.Random(0).choices(range(VOCAB_SIZE), k=40)
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=3, ignore_eos=True)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
YARN_SCALE = 1 + 0.1 * math.log(4)
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 6, "long_factor": [8.0] * 6}
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
FAMILY_SETTINGS = {
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "phi3": {"pad_token_id": None, "head_dim": 12, "original_max_position_embeddings": 64},
}


def by_layer(full):
    return {"full_attention": full, "sliding_attention": PLAIN}


def write_config(folder, family, **changes):
    config = json.loads((folder / "config.json").read_text())
    (config["text_config"] if family == "gemma3" else config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))


CASES = {
    "attn_factor undoes YaRN's scale, as in DeepSeek-R1-0528-Qwen3-8B": (
        "qwen3",
        {"rope_parameters": None, "rope_scaling": YARN | {"attn_factor": 0.8782488562869419}},
        YARN | {"attention_factor": 1.0},
    ),
    "attn_factor in transformers' layers": (
        "gemma3",
        {"rope_parameters": by_layer(YARN | {"attn_factor": 0.5})},
        by_layer(YARN | {"attention_factor": 0.5 * YARN_SCALE}),
    ),
    "apply_yarn_scaling": (
        "llama",
        {"rope_parameters": YARN | {"apply_yarn_scaling": False}},
        YARN | {"attention_factor": 1.0},
    ),
    "attention_factor is final": (
        "llama",
        {"rope_parameters": YARN | {"attention_factor": 0.7, "attn_factor": 2}},
        YARN | {"attention_factor": 0.7},
    ),
    "short_mscale": (
        "phi3",
        {"rope_parameters": LONGROPE | {"short_mscale": 0.6, "long_mscale": 1.3}},
        LONGROPE | {"attention_factor": 0.6},
    ),
    "rope_scaling added to a config of transformers 5": (
        "qwen3",
        {"rope_parameters": PLAIN, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        PLAIN | {"rope_type": "linear", "factor": 4.0},
    ),
    "Gemma 3's scaling under the older name": (
        "gemma3_text",
        {"rope_parameters": by_layer(PLAIN), "rope_scaling": {"type": "linear", "factor": 4.0}},
        by_layer(PLAIN | {"rope_type": "linear", "factor": 4.0}),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_setting_takes_effect(tmp_path, caplog, case):
    family, written, meant = CASES[case]
    save_tiny_model(tmp_path, family, **FAMILY_SETTINGS.get(family, {}))
    write_config(tmp_path, family, rope_parameters=meant)
    oracle = load_in_float32(tmp_path)
    write_config(tmp_path, family, **written)
    (output,) = LLMEngine(EngineConfig(tmp_path, num_threads=1)).generate([PROMPT], GREEDY)
    assert_matches_transformers(oracle, PROMPT, output, tolerance=0.01)
    assert "no effect" not in caplog.text


def test_settings_without_effect_are_named_in_the_log(tmp_path, caplog):
    save_tiny_model(tmp_path)
    rope = YARN | {"mscale": 0.7, "finetuned": True, "extrapolation_factor": 1.0, "beta_fast": 16.0}
    write_config(tmp_path, "llama", rope_parameters=rope, rope_ratio=50, rope_interleaved=False)
    LLMEngine(EngineConfig(tmp_path))
    assert "have no effect: finetuned, mscale, rope_ratio\n" in caplog.text


@pytest.mark.parametrize(
    ("family", "written", "reason"),
    [
        ("llama", {"rope_parameters": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor = 0.5"),
        ("llama", {"rope_parameters": YARN | {"attn_factor": "1"}}, "attn_factor .* a number above 0"),
        ("llama", {"rope_parameters": YARN | {"attn_factor": 0}}, "attn_factor .* a number above 0"),
        ("gemma3_text", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type = 'dynamic'"),
    ],
)
def test_setting_that_would_be_served_wrongly_is_refused(tmp_path, family, written, reason):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | written))
    with pytest.raises(StartupError, match=reason):
        read_spec(tmp_path / "config.json")
