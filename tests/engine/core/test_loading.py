import shutil
from pathlib import Path

import pytest
import torch
from checkpoints import edit_json, save_tiny_family
from safetensors.torch import load_file, save_file

from headway import Chat, EngineConfig, InvalidRequestError, LLMEngine, SamplingParams, StartupError, host
from headway.engine.core.startup import devices
from headway.engine.models.loader import read_spec
from headway.host import usable_cores  # the real one, which conftest.py replaces after collection
from headway_kernels.cpu import builds


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def assert_refused(model, reason, **settings):
    with pytest.raises(StartupError, match=reason) as refusal:
        LLMEngine(EngineConfig(model, **settings))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "bloom"}, "type 'bloom' aren't supported"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantised with 'aqlm'"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "quantised with 'MLX'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "generate text.*LlamaForTokenClassification"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "sliding_window is None"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types = 'linear_attention'"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3", "text_config": {"attn_logit_softcapping": 50.0}}, "attn_logit_softcapping"),
        ({"model_type": "gemma3", "text_config": {"quantization_config": {"bits": 4}}}, "no quant_method"),
        ({"model_type": "gemma3", "text_config": {"model_type": "llama"}}, "text_config.model_type"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "gpt2", "hidden_size": 90}, "even size.*15 dimensions"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own code"),
        ({"num_key_value_heads": 4}, "can't share its 4 KV heads"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "own code"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type"),
        ({"intermediate_size": 128}, "has shape"),
        ({"num_hidden_layers": 3}, "lacks the tensor"),
        ({"num_hidden_layers": 1}, "doesn't explain"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_model_that_would_be_served_wrongly_is_refused(folder, changes, reason):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, reason)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"moe_intermediate_size": 32}, "experts.0.gate_proj.weight has shape"),
        ({"num_hidden_layers": 1}, "doesn't explain: 'model.layers.1"),
    ],
)
def test_mixture_never_runs_on_tensors_that_do_not_fit_its_config(tmp_path, changes, reason):
    save_tiny_family(tmp_path, "qwen3_moe")
    edit_json(tmp_path / "config.json", **changes)
    assert_refused(tmp_path, reason)


def test_integer_weights_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor.to(torch.int8) for name, tensor in tensors.items()}, folder / "model.safetensors")
    assert_refused(folder, "type I8")


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [("config.json", "no config.json"), ("*.safetensors", "no model.safetensors"), ("tokenizer*", "tokenizer")],
)
def test_missing_file_is_named(folder, pattern, reason):
    for file in folder.glob(pattern):
        file.unlink()
    assert_refused(folder, reason)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert_refused(folder, f"/{name}")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_num_seqs": 0}, "--max-num-seqs"),
        ({"block_size": None}, "--block-size"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"swap_space": float("nan")}, "--swap-space"),
        ({"swap_space": 10**6}, "Too little memory.*--swap-space"),
        ({"device": "cuda", "kernels": "avx2"}, "auto with --device cuda"),
        ({"block_size": 24}, "multiple of 16"),
        ({"scheduling_policy": "random"}, "priority, fcfs"),
        ({"max_model_len": 513}, "at most 512"),
        ({"kv_cache_memory_bytes": 100}, "at least 8192"),
        ({"kv_cache_memory_bytes": 2**60}, "Too little memory"),
        ({"seed": 1.5}, "--seed"),
        ({"served_model_name": "\udcff"}, "valid text"),
        ({"chat_template": Path("missing.jinja")}, "missing.jinja"),
        ({"revision": "main"}, "is a folder"),
        ({"max_step_ms": 0}, "--max-step-ms must be above 0"),
        ({"tpot_slo_ms": float("nan")}, "--tpot-slo-ms must be above 0"),
        ({"max_starvation_s": -1}, "--max-starvation-s must be a number from 0 up"),
        ({"starvation_share": 1}, "--starvation-share must be between 0 and 1"),
        ({"max_num_queued_reqs": -1}, "--max-num-queued-reqs must be an integer from 0 up"),
    ],
)
def test_bad_setting_is_named(tiny_model, settings, reason):
    assert_refused(tiny_model, reason, **settings)


def test_weights_that_do_not_fit_are_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(host, "available_bytes", lambda: 100_000)
    assert_refused(tiny_model, "Too little memory")


def test_config_alone_is_enough_for_dummy_weights_and_token_ids(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    engine = LLMEngine(EngineConfig(tmp_path, load_format="dummy"))
    (output,) = engine.generate([[5, 6]], SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True))
    assert tuple(map(int, output.text.split())) == output.token_ids
    assert all(-10 < token.logprob < 0 for token in output.logprobs)
    for prompt in ("text", Chat([{"role": "user", "content": "text"}])):
        with pytest.raises(InvalidRequestError, match="no tokenizer"):
            engine.add_request(prompt)


def test_dummy_weights_keep_a_tokenizer_that_is_there_and_count_like_real_ones(folder):
    real, dummy = (LLMEngine(EngineConfig(folder, load_format=kind)) for kind in ("safetensors", "dummy"))
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
    assert real.generate(["hi"], params)[0].token_ids != dummy.generate(["hi"], params)[0].token_ids
    matrices = [tensor for tensor in load_file(folder / "model.safetensors").values() if tensor.ndim == 2]
    assert read_spec(folder / "config.json").matrix_weights == sum(tensor.numel() for tensor in matrices)


def test_every_eos_in_the_generation_config_ends_a_request(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    (output,) = LLMEngine(EngineConfig(folder)).generate(["hi"], SamplingParams(logit_bias={8: 100}))
    assert (output.token_ids, output.finish_reason) == ((8,), "stop")


def test_without_compiled_kernels_the_reference_serves_with_a_warning(tiny_model, monkeypatch, caplog):
    for module in (builds, devices):
        monkeypatch.setattr(module, "usable_builds", list)
    (output,) = LLMEngine(EngineConfig(tiny_model)).generate(["hi"], SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(output.token_ids) == 3
    assert "WERE NOT COMPILED" in caplog.text
    assert_refused(tiny_model, "not compiled", kernels="portable")


CGROUPS = {
    "version 2": {
        "own": "0::/pod/container\n",
        "pod/memory.max": "1000\n",
        "pod/memory.stat": "anon 300\nfile 600\n",
        "pod/cpu.max": "50000 100000\n",
        "pod/container/memory.max": "max\n",
        "pod/container/cpu.max": "max 100000\n",
    },
    "version 1": {
        "own": "4:memory:/pod/container\n2:cpu,cpuacct:/pod/container\n0::/\n",
        "memory/pod/memory.limit_in_bytes": "1000\n",
        "memory/pod/memory.stat": "cache 600\ntotal_rss 300\n",
        "cpu/pod/cpu.cfs_quota_us": "120000\n",
        "cpu/pod/cpu.cfs_period_us": "100000\n",
        "cpu/pod/container/cpu.cfs_quota_us": "-1\n",
        "cpu/pod/container/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_limits_of_a_parent_cgroup_apply(tmp_path, monkeypatch, version):
    for name, text in CGROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    assert (host.available_bytes(), usable_cores()) == (700, 1)


def test_each_usable_core_gets_a_thread_by_default(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 3)
    assert devices.open_backend(EngineConfig(), None, torch.bfloat16, []).description.endswith(", 3 threads")


def test_address_space_limit_applies(monkeypatch):
    monkeypatch.setattr(host.resource, "getrlimit", lambda _: (1000, 1000))
    assert host.available_bytes() == 0
