"""The host tier and the copy stream in a whole engine, on the CPU kernels: they are exact in any batch."""

import random

import msgspec
import pytest
from checkpoints import VOCAB_SIZE
from traffic import TINY_TOKEN_BYTES, random_requests, record_calls, run_alone, run_crowded, watch_shortcuts
from two_streams import ORDERS, TwoStreamGpu

from headway import EngineConfig, SamplingParams
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.core.startup.swap import STAGING_BLOCKS
from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner import graphs, pieces
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.cache.host_tier import HostTier
from headway.scheduling.cache.manager import KVCacheManager
from headway.scheduling.scheduler import Scheduler
from headway_kernels.cpu import backend as cpu_backend
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.gpu import InterpretedGpu

BLOCK_BYTES = 16 * TINY_TOKEN_BYTES


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    watch_shortcuts(monkeypatch)
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0.2)


def load(model, *, host_blocks=40, overlap=None, **settings):
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "kv_cache_memory_bytes": 14 * BLOCK_BYTES}
    config = EngineConfig(model, swap_space=host_blocks * BLOCK_BYTES / 2**30, **sizes | settings)
    return load_core(config, overlap=overlap)


def returning_requests(rng, count):
    """They come back to a few long prefixes, in two scopes, which the device can't hold together."""
    prefixes, requests = [rng.choices(range(VOCAB_SIZE), k=70) for _ in range(3)], []
    for request in random_requests(rng, count, longest_prompt=6):
        prompt = rng.choice(prefixes)[: rng.randint(40, 70)] + request.token_ids
        lengths = {"prompt_length": len(prompt), "max_length": len(prompt) + rng.randint(4, 24)}
        rest = {"cache_scope": rng.choice([b"a", b"b"]), "priority": rng.randint(0, 2)}
        requests.append(msgspec.structs.replace(request, token_ids=prompt, **lengths, **rest))
    return requests


def assert_bits_of_a_lone_run(monkeypatch, crowded, plain, seed, *, drops_steps, rate=0.1):
    """`rate` is the chance that an arrival comes at one check. The CPU's step has about a hundred."""
    restored, restore = [], HostTier.restore
    monkeypatch.setattr(HostTier, "restore", lambda *given: restored.append(restore(*given)) or restored[-1])
    swaps, drops = (
        record_calls(monkeypatch, KVCacheManager, "_swap_in"),
        record_calls(monkeypatch, Scheduler, "abandon"),
    )
    requests = returning_requests(rng := random.Random(seed), 36)
    samples, aborted, last = run_crowded(
        crowded, requests, rng, abort_rate=0.03, arrival_rate=0.12, interrupt_rate=rate
    )
    assert sum(map(len, restored)) >= 10
    assert (bool(aborted), bool(swaps), bool(drops)) == (True, True, drops_steps)
    assert (last.preemptions >= 3, last.kv_usage) == (True, 0)
    for request in requests:
        expected, actual = run_alone(plain, request), samples[request.request_id]
        assert actual == (expected[: len(actual)] if request.request_id in aborted else expected)


@pytest.mark.parametrize("host_blocks", [10, 100])
@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlapped"])
def test_restored_prefixes_give_the_bits_of_a_lone_run(tiny_model, monkeypatch, overlap, host_blocks):
    monkeypatch.setattr(cpu_backend, "CHECK_EVERY_S", 0)
    crowded, _ = load(tiny_model, host_blocks=host_blocks, overlap=overlap, speculative_ngram=3)
    plain, _ = load_core(EngineConfig(tiny_model))
    assert_bits_of_a_lone_run(monkeypatch, crowded, plain, seed=host_blocks, drops_steps=not overlap, rate=0.005)


@pytest.mark.parametrize("order", ORDERS)
def test_copy_stream_and_dropped_pieces_give_the_bits_of_a_lone_run(tiny_model, monkeypatch, order):
    monkeypatch.setattr(pieces, "PIECE_S", 1e-9)
    monkeypatch.setattr(graphs, "LAYERS_IN_A_PIECE", 1)
    monkeypatch.setattr("headway.engine.core.startup.swap.STAGING_BLOCKS", 3)
    plain, _ = load_core(EngineConfig(tiny_model, device="cuda", enforce_eager=True), overlap=False)
    gpu, transfer = TwoStreamGpu(order), KVCache.transfer
    monkeypatch.setattr(devices, "find_gpu", lambda *_: gpu)
    # The model's kernels run at once, so what comes before them in the compute stream has to run first.
    monkeypatch.setattr(KVCache, "transfer", lambda *given: (transfer(*given), gpu.finish(gpu.compute)))
    crowded, _ = load(tiny_model, host_blocks=16, device="cuda", gpu_preview="host-prefixes,copy-stream,pieces")
    assert_bits_of_a_lone_run(monkeypatch, crowded, plain, seed=ORDERS.index(order), drops_steps=True)
    assert gpu.copy.done > 0


@pytest.mark.parametrize(
    ("settings", "block_cost_tokens", "cached"),
    [
        ({}, 15.9, 192),
        ({}, 16, 0),
        ({"host_blocks": 0}, 1, 0),
        ({"enable_prefix_caching": False}, 1, 0),
        ({"device": "cuda"}, 1, 0),
        ({"device": "cuda", "gpu_preview": "host-prefixes"}, 1, 192),
    ],
    ids=["CPU", "no quicker", "no swap", "no caching", "GPU", "GPU with the preview"],
)
def test_evicted_prefix_counts_as_cached_where_the_tier_is_on(
    tiny_model, monkeypatch, settings, block_cost_tokens, cached
):
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: block_cost_tokens)
    (core, info), tokens = load(tiny_model, **settings), []
    for number, prompt in enumerate([[1] * 200, [2] * 220, [1] * 200]):
        lengths = len(prompt), len(prompt) + 1
        core.add(EngineCoreRequest(number, prompt, *lengths, frozenset(), SamplingParams(), 0, 0, 0, cache_scope=b""))
        while core.has_work:
            tokens += core.step().tokens
    assert [token.cached_tokens for token in tokens] == [0, 0, cached]
    assert (info.cached_tokens > 14 * 16) == (cached > 0)
    assert any("evicted prefixes move to swap" in line for _, line in info.log) == (cached > 0)


def test_staging_buffer_comes_out_of_the_kv_cache_s_memory(tiny_model, monkeypatch):
    monkeypatch.setattr(InterpretedGpu, "memory", lambda _: (2**30, 2**30))
    settings = {"device": "cuda", "gpu_memory_utilization": 1 / 64, "swap_space": 0.001, "enforce_eager": True}
    without, with_it = (
        load_core(EngineConfig(tiny_model, gpu_preview=previews, **settings))[1].blocks
        for previews in ("", "copy-stream")
    )
    assert without - with_it == STAGING_BLOCKS
