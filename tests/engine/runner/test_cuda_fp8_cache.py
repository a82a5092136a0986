"""--kv-cache-dtype fp8 through the whole engine, on the reference back end and the CUDA path."""

import random

import pytest
from checkpoints import VOCAB_SIZE, assert_matches_transformers, load_in_float32, save_tiny_model
from traffic import record_calls, watch_shortcuts

from headway import EngineConfig, LLMEngine, RequestOutput, SamplingParams, StartupError
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.runner.kv_cache import KVCache

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=3, ignore_eos=True)
TOKEN_BYTES = 2 * 2 * (128 + 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("fp8"), num_attention_heads=2, num_key_value_heads=1, head_dim=128)


@pytest.fixture(params=["reference", "cuda"])
def settings(request, monkeypatch):
    monkeypatch.setattr(Profiler, "warm_up", lambda *_: None)
    watch_shortcuts(monkeypatch)
    if request.param == "reference":
        return {"kernels": "reference", "num_threads": 1}
    request.getfixturevalue("gpu")
    return {"device": "cuda", "dtype": "float16", "max_num_seqs": 2}


def test_nearly_twice_the_tokens_fit(folder, settings):
    sized = settings | {"kv_cache_memory_bytes": 100 * 16 * 2 * 2 * 128 * 2, "swap_space": 0}
    blocks = [load_core(EngineConfig(folder, kv_cache_dtype=name, **sized))[1].blocks for name in ("auto", "fp8")]
    assert blocks == [100, 188]


def test_answer_stays_near_transformers_through_swap(folder, settings, monkeypatch):
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0)
    sizes = {"kv_cache_memory_bytes": 40 * TOKEN_BYTES, "swap_space": 0.001}
    engine = LLMEngine(EngineConfig(folder, kv_cache_dtype="fp8", **settings, **sizes))
    transfers, prompt = (
        record_calls(monkeypatch, KVCache, "transfer"),
        random.Random(0).choices(range(VOCAB_SIZE), k=18),
    )
    bulk = engine.add_request(prompt, GREEDY, priority=1)
    outputs = engine.step() + engine.step()
    engine.add_request(prompt[:0:-1], SamplingParams(max_tokens=1))
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert any(plan.transfers for (plan,) in transfers)
    victim = RequestOutput.join([output for output in outputs if output.request_id == bulk])
    assert_matches_transformers(load_in_float32(folder), prompt, victim, tolerance=0.3)


def test_cpu_kernels_refuse_it(folder):
    with pytest.raises(StartupError, match="The CPU kernels have no FP8 cache"):
        load_core(EngineConfig(folder, device="cpu", kv_cache_dtype="fp8"))
