"""The GPU's runner and sizing, on top of the CPU kernels: they are quick, and exact in any batch."""

import random

import pytest
from traffic import (
    TINY_TOKEN_BYTES,
    random_requests,
    record_calls,
    related_requests,
    run_alone,
    run_crowded,
    watch_shortcuts,
)

from headway import EngineConfig, StartupError
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.runner.graphs import DecodeGraphs
from headway.engine.runner.kv_cache import KVCache
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.gpu import InterpretedGpu

MIB = 2**20


@pytest.fixture(autouse=True)
def cpu_kernels(monkeypatch):
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))


@pytest.mark.parametrize(("swap_blocks", "seed"), [(0, 0), (6, 1), (1000, 2)])
def test_padding_overlap_and_swap_give_the_tokens_of_the_plain_loop(tiny_model, monkeypatch, swap_blocks, seed):
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 2)
    plain, _ = load_core(EngineConfig(tiny_model, device="cuda", enforce_eager=True), overlap=False)
    tight = {"max_num_seqs": 7, "max_num_batched_tokens": 40, "kv_cache_memory_bytes": 256 * TINY_TOKEN_BYTES}
    swap_space = swap_blocks * 16 * TINY_TOKEN_BYTES / 2**30
    crowded, _ = load_core(EngineConfig(tiny_model, device="cuda", swap_space=swap_space, **tight))
    replays, transfers = (
        record_calls(monkeypatch, DecodeGraphs, "replay"),
        record_calls(monkeypatch, KVCache, "transfer"),
    )

    rng = random.Random(seed)
    requests = random_requests(rng, 30)
    samples, aborted, load = run_crowded(crowded, requests, rng, abort_rate=0.04, arrival_rate=0.5)
    padding_slot = 256
    assert any(padding_slot in batch.slots for _, batch, _ in replays)
    assert any(plan.transfers for (plan,) in transfers) == (swap_blocks > 0)
    assert (load.preemptions >= 5, bool(aborted), load.kv_usage) == (True, True, 0)
    for request in requests:
        expected, actual = run_alone(plain, request), samples[request.request_id]
        assert actual == (expected[: len(actual)] if request.request_id in aborted else expected)


@pytest.mark.parametrize("slots", [3, 32], ids=["mostly eager", "graphs"])
def test_shared_prefixes_and_drafts_give_the_tokens_of_the_plain_loop(tiny_model, monkeypatch, slots):
    counts, rng = watch_shortcuts(monkeypatch), random.Random(5)
    requests = related_requests(rng, 15)
    plain, _ = load_core(EngineConfig(tiny_model, device="cuda", enforce_eager=True), overlap=False)
    crowded, _ = load_core(EngineConfig(tiny_model, device="cuda", speculative_ngram=6, max_num_seqs=slots))
    samples, _, _ = run_crowded(crowded, requests, rng, abort_rate=0)
    assert counts["cached"] > 100
    assert counts["drafted"] > counts["accepted"] > 50
    assert samples == {request.request_id: run_alone(plain, request) for request in requests}


def test_next_step_is_submitted_before_the_last_is_waited_for(tiny_model, monkeypatch):
    core, _ = load_core(EngineConfig(tiny_model, device="cuda"))
    events = []

    def download(gpu, tensor):
        events.append("copy")
        return lambda: events.append("wait") or tensor

    monkeypatch.setattr(InterpretedGpu, "download", download)
    core.add(*random_requests(random.Random(0), 1))
    for _ in range(3):
        core.step()
    assert events == ["copy", "copy", "wait", "copy", "wait"]


def pretend_memory(monkeypatch, *, total, free, after_trial):
    readings = iter([free, after_trial])
    monkeypatch.setattr(InterpretedGpu, "memory", lambda _: (next(readings) * MIB, total * MIB))


@pytest.mark.parametrize(
    ("free", "settings", "cache_mib"),
    [
        (10_000, {}, 9000 - 8990),
        (10_000, {"gpu_memory_utilization": 0.9005}, 9005 - 8990),
        (9_505, {}, 9505 - 512 - 8990),
        (10_000, {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 20 * MIB}, 20),
    ],
)
def test_cache_gets_what_the_trial_step_leaves(tiny_model, monkeypatch, free, settings, cache_mib):
    pretend_memory(monkeypatch, total=10_000, free=free, after_trial=free - 8990)
    _, ready = load_core(EngineConfig(tiny_model, device="cuda", **settings))
    assert any(f"({cache_mib}.0 MiB)" in line for _, line in ready.log)


@pytest.mark.parametrize(
    ("free", "after_trial", "reason"),
    [
        (10_000, 500, "within --gpu-memory-utilization.*largest step"),
        (512, 0, "Too little GPU memory: .* the weights,"),
    ],
)
def test_too_little_gpu_memory_is_one_clear_error(tiny_model, monkeypatch, free, after_trial, reason):
    pretend_memory(monkeypatch, total=10_000, free=free, after_trial=after_trial)
    with pytest.raises(StartupError, match=reason):
        load_core(EngineConfig(tiny_model, device="cuda"))
