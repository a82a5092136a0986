"""Swap's copies on the real device with --gpu, where the streams do run side by side. Otherwise, on the host."""

import random

import pytest
import torch
from block_traffic import queue_block_traffic
from checkpoints import VOCAB_SIZE, assert_matches_transformers, load_in_float32
from traffic import TINY_TOKEN_BYTES

from headway import EngineConfig, LLMEngine, SamplingParams
from headway.engine.core.startup import profiler
from headway.engine.core.startup.profiler import Profiler
from headway.engine.models.caches import KVSpec
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.kv_cache import KVCache
from headway_kernels.layers import Heads

BUSY_CYCLES = 2_000_000  # about a millisecond


@pytest.mark.parametrize(
    ("staging_blocks", "slow_stream"), [(0, None), (1, None), (16, None), (16, "compute"), (16, "copy")]
)
def test_steps_read_what_transfers_in_the_plans_order_would_give(gpu, staging_blocks, slow_stream):
    from headway_kernels.cuda.backend import CudaBackend

    is_real = gpu.device.type == "cuda"
    # On a GPU a block has 2 MiB, as Llama-3.1-8B's has, so that its copy outlasts many launches.
    backend, layers = CudaBackend(gpu, torch.float16), [KVSpec(Heads(64, 64, 128) if is_real else Heads(1, 1, 16))] * 4
    cache = KVCache(backend, plan_layout(layers, backend.kv_bytes_per_slot, 16, 16), 24)
    cache.add_swap(160, gpu, staging_blocks=staging_blocks)
    if slow_stream and is_real:
        stream = getattr(cache._copier, f"_{slow_stream}_stream")
        run = stream.run
        stream.run = lambda work: run(lambda: (torch.cuda._sleep(BUSY_CYCLES), work()))
    sizes = {"host_blocks": 160, "longest_run": 20, "steps": 40}
    seen, expected = queue_block_traffic(cache, random.Random(0), lambda work: work(), **sizes)
    gpu.synchronize()
    assert [each.tolist() for each in seen] == expected


def test_prefix_comes_back_from_the_host_and_matches_transformers(tiny_model, gpu, monkeypatch):
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0)
    monkeypatch.setattr(Profiler, "warm_up", lambda *_: None)
    monkeypatch.setattr(profiler, "TIMED_CONTEXT", 1)
    monkeypatch.setattr(profiler, "TIMED_DECODES", 1)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 20, "kv_cache_memory_bytes": 32 * TINY_TOKEN_BYTES}
    previews = "host-prefixes,copy-stream"
    config = EngineConfig(tiny_model, device="cuda", dtype="float16", swap_space=0.001, gpu_preview=previews, **sizes)
    engine, params = LLMEngine(config), SamplingParams(temperature=0, max_tokens=2, logprobs=3, ignore_eos=True)
    first, other = (random.Random(seed).choices(range(VOCAB_SIZE), k=18) for seed in range(2))
    outputs = [engine.generate([prompt], params)[0] for prompt in (first, other, first)]
    assert [output.cached_tokens for output in outputs] == [0, 0, 16]
    assert_matches_transformers(load_in_float32(tiny_model), first, outputs[-1], 0.03)
