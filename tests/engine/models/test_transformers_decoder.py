"""The families that run as transformers' code keep every promise that the native ones do."""

import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from checkpoints import TRANSFORMERS_FAMILIES, edit_json, save_tiny_family
from safetensors.torch import load_file
from single_steps import assert_step_can_be_abandoned, host_bound_operations, least_cache_bytes
from traffic import record_calls, related_requests, run_alone, run_crowded, watch_shortcuts

from headway import EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.engine.core.startup.devices import choose_dtype
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.models.loader import read_spec
from headway.engine.runner.kv_cache import KVCache
from headway_kernels.gpu import CudaGpu

FORCED = SamplingParams(max_tokens=12, logprobs=0, logit_bias={7: 100})


@pytest.fixture(scope="module", params=TRANSFORMERS_FAMILIES)
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param)
    save_tiny_family(path, request.param)
    # Left on from training, these must neither fail nor matter.
    edit_json(path / "config.json", output_router_logits=True, output_hidden_states=True, return_dict=False)
    return path


def forced_logprobs(folder, **settings):
    (output,) = LLMEngine(EngineConfig(folder, num_threads=1, **settings)).generate([list(range(5, 40))], FORCED)
    return [token.logprob for token in output.logprobs]


def test_swap_shared_prefixes_and_drafts_give_the_bits_of_a_lone_run(folder, monkeypatch):
    counts, transfers = watch_shortcuts(monkeypatch), record_calls(monkeypatch, KVCache, "transfer")
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0)
    rng, config = random.Random(5), EngineConfig(folder, num_threads=1)
    requests = related_requests(rng, 8)
    tight = {
        "max_num_batched_tokens": 20,
        "kv_cache_memory_bytes": least_cache_bytes(config, 128),
        "swap_space": 0.0001,
    }
    crowded, _ = load_core(replace(config, speculative_ngram=6, **tight))
    samples, _, load = run_crowded(crowded, requests, rng, abort_rate=0)
    assert (
        min(load.preemptions, counts["cached"], counts["accepted"], sum(len(plan.transfers) for (plan,) in transfers))
        > 0
    )
    plain, _ = load_core(config)
    assert samples == {request.request_id: run_alone(plain, request) for request in requests}


def test_weights_in_other_types_stay_near_the_originals(folder):
    exact, rounded = forced_logprobs(folder), forced_logprobs(folder, quantization="int8")
    assert forced_logprobs(folder, dtype="float16") == pytest.approx(exact, abs=0.01)
    assert rounded != exact
    assert rounded == pytest.approx(exact, abs=0.3)
    assert rounded == pytest.approx(forced_logprobs(folder, quantization="int8", kernels="reference"), abs=0.01)


def test_dummy_weights_run_and_count_like_real_ones(folder):
    assert all(-10 < logprob < 0 for logprob in forced_logprobs(folder, load_format="dummy"))
    stored = load_file(folder / "model.safetensors")
    for_text = [tensor for name, tensor in stored.items() if "vision" not in name and "projector" not in name]
    assert read_spec(folder / "config.json").matrix_weights == sum(each.numel() for each in for_text if each.ndim > 1)


def test_step_never_waits_for_the_device_and_can_be_abandoned(folder):
    assert not host_bound_operations(folder)
    assert_step_can_be_abandoned(folder)


def test_model_that_overflows_float16_gets_bfloat16_on_a_gpu():
    gpu = Mock(dtypes=CudaGpu.dtypes)
    assert choose_dtype(EngineConfig(), torch.float16, gpu, overflows_float16=True) == torch.bfloat16
    with pytest.raises(StartupError, match=r"must be bfloat16.*overflow float16"):
        choose_dtype(EngineConfig(dtype="float16"), torch.bfloat16, gpu, overflows_float16=True)
