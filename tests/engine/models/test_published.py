"""Checkpoints in the shapes that are published: other variants, towers, older configs, and tensors that go unused.

transformers' answer is always for the checkpoint as it saved it, before a test rewrites that.
"""

import json
import random

import pytest
import torch
from checkpoints import (
    FAMILIES,
    GEMMA4_KEYS_AS_VALUES,
    LATENT,
    MULTIMODAL,
    VOCAB_SIZE,
    YARN,
    assert_matches_transformers,
    load_in_float32,
    save_tiny_family,
    save_tiny_model,
)
from safetensors.torch import load_file, save_file
from vision_checkpoints import load_vision_model, save_vision_model

from headway import EngineConfig, LLMEngine, SamplingParams
from headway.engine.models.loader import read_spec

PROMPT = random.Random(2).choices(range(VOCAB_SIZE), k=30)
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=3, ignore_eos=True)
DEEPSEEK_CODE = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModel": "modeling_deepseek.DeepseekV3Model",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}
KIMI_CODE = dict.fromkeys(DEEPSEEK_CODE, "modeling_kimi_k25.KimiK25ForConditionalGeneration")
DEEPSEEK_SETTINGS = {
    "auto_map": DEEPSEEK_CODE,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
MROPE = FAMILIES["qwen3_5_text"]["rope_parameters"] | {"mrope_interleaved": True, "mrope_section": [2, 2, 2]}


def assert_served_like(oracle, folder, caplog):
    (output,) = LLMEngine(EngineConfig(folder, num_threads=1, dtype="float32")).generate([PROMPT], GREEDY)
    assert_matches_transformers(oracle, PROMPT, output, tolerance=0.01)
    assert "no effect" not in caplog.text


VARIANTS = {
    "Mistral Small 3": {"model_type": "mistral3", "text_type": "mistral", "sliding_window": 9},
    "Mistral Small 4": {"model_type": "mistral3", "text_type": "mistral4"} | FAMILIES["mistral4"],
    "Gemma 4 with keys as values": {"model_type": "gemma4_text", "attention_bias": True}
    | GEMMA4_KEYS_AS_VALUES
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": None, "tie_word_embeddings": False},
    "DeepSeek with whole queries": {"model_type": "deepseek_v3", "attention_bias": True}
    | LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2},
    "DeepSeek with one mscale": {"model_type": "deepseek_v3", "rope_parameters": YARN | {"mscale_all_dim": 1.0}}
    | LATENT,
    "Qwen3.5 with biases and YaRN": {"model_type": "qwen3_5_text", "attention_bias": True}
    | FAMILIES["qwen3_5_text"]
    | {"rope_parameters": MROPE | YARN, "linear_conv_kernel_dim": 3, "linear_num_value_heads": 2},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_transformers(tmp_path, caplog, variant):
    assert_served_like(load_in_float32(save_tiny_model(tmp_path, **VARIANTS[variant])), tmp_path, caplog)


def edit_config(edit):
    def change(folder, oracle):
        edit(config := json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(config))

    return change


def settings(**changes):
    return edit_config(lambda config: config.update(changes))


def text_settings(without=(), **changes):
    def edit(config):
        text = config.get("text_config", config)
        for name in without:
            del text[name]
        text.update(changes)

    return edit_config(edit)


@edit_config
def as_in_transformers_4(config):
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters")
    text |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    rope["type"] = rope.pop("rope_type")
    text["rope_scaling"] = None if rope["type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")


def edit_tensors(edit):
    def change(folder, oracle):
        save_file(edit(load_file(folder / "model.safetensors"), oracle), folder / "model.safetensors")

    return change


def unused(*names):
    return edit_tensors(lambda tensors, _: tensors | {name: torch.full((4, 4), torch.nan) for name in names})


def renamed(old, new):
    return edit_tensors(lambda tensors, _: {name.replace(old, new): each for name, each in tensors.items()})


@edit_tensors
def as_in_memory(_, oracle):
    """With stacked experts, and without the names of older checkpoints."""
    return {name: each.clone() for name, each in oracle.state_dict().items()}


@edit_tensors
def experts_one_by_one(tensors, _):
    for name in [each for each in tensors if each.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, _, kind = name.rpartition(".")
        projections = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
        for number, matrix in enumerate(tensors.pop(name)):
            parts = zip(projections, matrix.chunk(len(projections)), strict=True)
            tensors |= {f"{experts}.{number}.{each}.weight": part.clone() for each, part in parts}
    return tensors


PREDICTOR = unused(*(f"model.layers.2.{each}.weight" for each in ("eh_proj", "shared_head.head", "mlp.gate")))
QWEN_PREDICTOR = unused("mtp.fc.weight", "mtp.norm.weight", "mtp.layers.0.input_layernorm.weight")
LEFTOVERS = unused(
    *(f"model.language_model.layers.3.self_attn.{each}.weight" for each in ("k_proj", "v_proj", "k_norm"))
)
PUBLISHED = {
    "mixtral": [as_in_transformers_4, as_in_memory],
    "qwen3_moe": [as_in_transformers_4],
    "granitemoe": [as_in_transformers_4, as_in_memory],
    "glm4_moe": [as_in_transformers_4, PREDICTOR],
    "glm4_moe_lite": [as_in_transformers_4, text_settings(without=["mlp_layer_types"]), PREDICTOR],
    "mistral3": [as_in_memory],
    "qwen3_5": [text_settings(rope_parameters=MROPE, attn_output_gate=True, output_gate_type="swish"), QWEN_PREDICTOR],
    "qwen3_5_moe": [as_in_memory, QWEN_PREDICTOR],
    "qwen3_5_text": [renamed("model.", "model.language_model.")],
    "qwen3_next": [
        as_in_transformers_4,
        text_settings(without=["layer_types"], full_attention_interval=2),
        QWEN_PREDICTOR,
    ],
    "gpt_oss": [as_in_transformers_4, text_settings(experts_per_token=2)],
    "gemma4": [text_settings(without=["per_layer_config"], global_head_dim=48), LEFTOVERS, experts_one_by_one],
    "gemma4_unified": [text_settings(without=["per_layer_config"], global_head_dim=48, num_global_key_value_heads=1)],
    "deepseek_v3": [
        as_in_transformers_4,
        text_settings(without=["head_dim", "qk_head_dim", "rope_interleave"], **DEEPSEEK_SETTINGS),
        PREDICTOR,
    ],
    "kimi_k2": [as_in_transformers_4, settings(model_type="kimi_k2", **DEEPSEEK_SETTINGS)],
    "kimi_k25": [
        as_in_transformers_4,
        settings(auto_map=KIMI_CODE, architectures=["KimiK25ForConditionalGeneration"]),
        text_settings(model_type="kimi_k2", **DEEPSEEK_SETTINGS),
        renamed("language_model.model.blocks.", "language_model.model.layers."),
    ],
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_checkpoint_is_the_same_model_in_its_other_forms(tmp_path, caplog, family):
    oracle = load_in_float32(save_tiny_family(tmp_path, "deepseek_v3" if family == "kimi_k2" else family))
    if family in MULTIMODAL:  # test_models.py has the others as they are saved
        assert_served_like(oracle, tmp_path, caplog)
    for change in PUBLISHED[family]:
        change(tmp_path, oracle)
    assert_served_like(oracle, tmp_path, caplog)


@edit_tensors
def experts_transposed(tensors, _):
    return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}


def test_qwen3_vl_moe_is_the_same_model_as_it_was_published(tmp_path, caplog):
    oracle = load_vision_model(save_vision_model(tmp_path, "qwen3_vl_moe"))
    rope = {"rope_type": "default", "mrope_section": [6, 3, 3], "mrope_interleaved": True}
    text_settings(["rope_parameters"], rope_theta=100.0, rope_scaling=rope, norm_topk_prob=True)(tmp_path, oracle)
    experts_transposed(tmp_path, oracle)
    assert_served_like(oracle, tmp_path, caplog)


@pytest.mark.parametrize(
    ("outer", "text", "tied", "eos"),
    [
        ({"tie_word_embeddings": True}, {"eos_token_id": 7}, True, 7),
        ({"eos_token_id": [7, 8]}, {"tie_word_embeddings": True, "eos_token_id": 7}, True, [7, 8]),
        ({}, {}, False, None),
    ],
)
def test_settings_count_at_either_level_of_a_multimodal_config(tmp_path, outer, text, tied, eos):
    config = {"model_type": "qwen3_5", "text_config": text | {"dtype": "float16"}} | outer
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_spec(tmp_path / "config.json")
    assert (spec.tied_embeddings, spec.eos_token_id, spec.dtype) == (tied, eos, torch.float16)
