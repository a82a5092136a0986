"""In every family, the answer doesn't depend on the schedule."""

import random
from unittest.mock import patch

import pytest
from checkpoints import NATIVE_FAMILIES, save_tiny_family
from in_process import load_untimed_core
from rig import Rig
from traffic import record_calls, related_requests, run_alone, run_crowded, watch_shortcuts

from headway import EngineConfig, SamplingParams
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.scheduler import Scheduler
from headway_kernels.cpu import backend as cpu_backend


@pytest.fixture(scope="module", params=[*NATIVE_FAMILIES, "gemma3_text"])
def folder(request, tmp_path_factory):
    return save_tiny_family(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def alone(folder):
    """The info of a roomy engine, and its answers to each request by itself."""
    plain, info = load_untimed_core(EngineConfig(folder, num_threads=1, enable_prefix_caching=False))
    return info, {request.request_id: run_alone(plain, request) for request in related_requests(random.Random(5), 10)}


@pytest.mark.parametrize(
    ("overlap", "threads"), [(False, 2), (True, 1)], ids=["abandoned and drafted", "overlapped and swapped"]
)
def test_crowded_requests_get_the_bits_of_lone_runs(folder, alone, monkeypatch, overlap, threads):
    (info, expected), counts, rng = alone, watch_shortcuts(monkeypatch), random.Random(5)
    transfers, abandoned = (
        record_calls(monkeypatch, KVCache, "transfer"),
        record_calls(monkeypatch, Scheduler, "abandon"),
    )
    monkeypatch.setattr(cpu_backend, "CHECK_EVERY_S", 0)  # so a step gives way within any layer
    blocks = info.limits.cache.least_blocks(96, 16) + 3 * info.limits.cache.state_blocks + 3
    settings = {"swap_space": 0.01} if overlap else {"speculative_ngram": 4}
    sizes = {"max_num_batched_tokens": 20, "kv_cache_memory_bytes": blocks * info.cache_bytes // info.blocks}
    with patch("headway.scheduling.cache.swap_space.SwapSpace.copy_tokens", return_value=0):
        crowded, _ = load_untimed_core(EngineConfig(folder, num_threads=threads, **sizes, **settings), overlap=overlap)
        requests = related_requests(rng, 10)
        samples, _, load = run_crowded(crowded, requests, rng, abort_rate=0, interrupt_rate=0.02)
    assert samples == expected
    swapped = sum(len(plan.transfers) for (plan,) in transfers)
    assert min(load.preemptions, counts["cached"], swapped if overlap else min(counts["accepted"], len(abandoned))) > 0
    assert load.kv_usage == 0


async def test_crashes_change_no_answer(folder):
    rig, rng = Rig(folder, num_threads=1), random.Random(0)
    params = (SamplingParams(n=2, max_tokens=24, seed=seed, logprobs=1, ignore_eos=True) for seed in range(4))
    requests = [("the lazy dog " * rng.randint(4, 14), each, rng.randint(-1, 1)) for each in params]
    expected = await rig.answers(requests)
    rig.crashes, rig.was_killed, rig.lives = lambda draws: len(draws) > 1 and rng.random() < 0.15, True, 0
    assert await rig.answers(requests) == expected
    assert rig.lives > 2
