"""--deterministic through the whole engine: under the interpreter, or with --gpu on a GPU."""

import random
from dataclasses import replace

import msgspec
import pytest
from checkpoints import VOCAB_SIZE, save_tiny_family, save_tiny_model
from traffic import random_requests, record_calls, run_alone, run_crowded, watch_shortcuts

from headway import EngineConfig, StartupError
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.models.loader import read_spec
from headway.engine.runner.kv_cache import KVCache

NARROW = {
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "hidden_size": 64,
    "intermediate_size": 32,
}
TOKEN_BYTES = 2 * 2 * 16 * 2


def shorten_spans(monkeypatch, keys):
    from headway_kernels.cuda.attention import launcher

    shapes_for, short = launcher.choose_shapes, {"tile_keys": keys, "span": keys}
    monkeypatch.setattr(
        launcher, "choose_shapes", lambda *key: (own := shapes_for(*key))._make(replace(each, **short) for each in own)
    )


def requests_with_one_prefix(rng, count, prefix_length):
    prefix, requests = rng.choices(range(VOCAB_SIZE), k=prefix_length), []
    for request in random_requests(rng, count, longest_prompt=5):
        prompt = prefix + request.token_ids
        lengths = {"prompt_length": len(prompt), "max_length": len(prompt) + 4}
        requests.append(msgspec.structs.replace(request, token_ids=prompt, cache_scope=b"all", **lengths))
    return requests


def test_answers_under_load_are_those_of_a_lone_run(tmp_path, monkeypatch, gpu, gpu_dtype, invariant_dot):
    span, count = (64, 60) if gpu.device.type == "cuda" else (16, 4)
    shorten_spans(monkeypatch, span)
    monkeypatch.setattr(Profiler, "warm_up", lambda *_: None)
    folder, counts = save_tiny_model(tmp_path, **NARROW), watch_shortcuts(monkeypatch)
    common = {"device": "cuda", "dtype": gpu_dtype, "deterministic": True, "swap_space": 0}
    tight = {"max_num_seqs": 2, "max_num_batched_tokens": 11, "kv_cache_memory_bytes": (2 * span + 16) * TOKEN_BYTES}
    plain, _ = load_core(EngineConfig(folder, enforce_eager=True, **common), overlap=False)
    crowded, _ = load_core(EngineConfig(folder, **common, **tight))

    rng, plans = random.Random(4), record_calls(monkeypatch, KVCache, "transfer")
    requests = requests_with_one_prefix(rng, count, 2 * span - 4)  # so that answers cross into a third span
    samples, aborted, load = run_crowded(crowded, requests, rng, abort_rate=0.1, arrival_rate=0.4)
    cut_short = [request for request in requests if len(samples[request.request_id]) < 4]
    assert (load.preemptions > 0, bool(cut_short), counts["cached"] > 0) == (True, True, True)
    chunks = [chunk for (plan,) in plans for chunk in plan.chunks if len(chunk.token_ids) > 1]
    assert any(chunk.end > requests[chunk.sequence_id].prompt_length + 1 for chunk in chunks)  # decodes, recomputed
    for request in requests:
        expected, actual = run_alone(plain, request), samples[request.request_id]
        assert actual == (expected[: len(actual)] if request.request_id in aborted else expected)


def test_transformers_code_is_refused_on_a_gpu(tmp_path, gpu):
    with pytest.raises(StartupError, match="--deterministic can't be used for models of type 'gpt2'"):
        load_core(EngineConfig(save_tiny_family(tmp_path, "gpt2"), device="cuda", deterministic=True))


def test_tensor_parallelism_is_refused_on_a_gpu_only(tmp_path, gpu):
    config = EngineConfig(save_tiny_model(tmp_path), tensor_parallel_size=2, deterministic=True)
    spec = read_spec(tmp_path / "config.json")
    devices.check_deterministic(config, spec, gpu=None)
    with pytest.raises(StartupError, match="--deterministic can't be used with --tensor-parallel-size"):
        devices.check_deterministic(config, spec, gpu)


def test_flag_changes_nothing_on_the_cpu(tiny_model):
    (request,) = random_requests(random.Random(0), 1)
    cores = (load_core(EngineConfig(tiny_model, device="cpu", deterministic=flag))[0] for flag in (False, True))
    plain, flagged = (run_alone(core, request) for core in cores)
    assert flagged == plain
