"""Experts, windows and states through the GPU's runner, on top of the CPU kernels, which are exact in any batch."""

import random

import pytest
from checkpoints import save_tiny_family
from traffic import record_calls, related_requests, run_alone, run_crowded, watch_shortcuts

from headway import EngineConfig
from headway.engine.core import devices
from headway.engine.core.loading import load_core
from headway.engine.core.profiler import Profiler
from headway.engine.runner import graphs, pieces
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.scheduler import Scheduler
from headway_kernels.cpu.backend import CpuBackend

# A mixture whose layers all have one window, a mixture with two block tables, and a hybrid. Each has room for a few.
CACHE_BYTES = {"mixtral": 48 << 10, "gpt_oss": 72 << 10, "qwen3_5_text": 256 << 10}


@pytest.fixture(scope="module", params=CACHE_BYTES)
def model(request, tmp_path_factory):
    return save_tiny_family(tmp_path_factory.mktemp(request.param), request.param), CACHE_BYTES[request.param]


@pytest.mark.parametrize("previews", ["", "pieces,copy-stream"], ids=["whole", "in pieces"])
def test_graphs_drafts_and_swap_give_the_tokens_of_the_plain_loop(model, monkeypatch, previews):
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0)
    monkeypatch.setattr(pieces, "PIECE_S", 1e-9)
    monkeypatch.setattr(graphs, "LAYERS_IN_A_PIECE", 1)
    monkeypatch.setattr(graphs, "MIXED_SIZES", (8, 16))  # so that some steps are too long for any
    (folder, cache_bytes), counts, rng = model, watch_shortcuts(monkeypatch), random.Random(5)
    common = {"device": "cuda", "max_model_len": 96, "max_num_seqs": 5, "swap_space": 0.002}
    plain, _ = load_core(EngineConfig(folder, enforce_eager=True, **common), overlap=False)
    tight = {"max_num_batched_tokens": 24, "kv_cache_memory_bytes": cache_bytes}

    # Drafts keep steps from overlapping, so each gets a run of its own.
    requests = related_requests(rng, 8)
    expected = {request.request_id: run_alone(plain, request) for request in requests}
    for draft_tokens in (0, 3):
        crowded, _ = load_core(
            EngineConfig(folder, gpu_preview=previews, speculative_ngram=draft_tokens, **common, **tight)
        )
        kinds = (graphs.DecodeGraphs, "replay"), (graphs.MixedGraphs, "replay"), (Scheduler, "abandon")
        decodes, mixed, dropped = (record_calls(monkeypatch, *kind) for kind in kinds)
        plans = record_calls(monkeypatch, KVCache, "transfer")
        samples, _, load = run_crowded(crowded, requests, rng, abort_rate=0, arrival_rate=0.3, interrupt_rate=0.1)
        assert (samples, load.kv_usage) == (expected, 0)
        assert (bool(decodes), bool(mixed), bool(dropped)) == (True, bool(previews), bool(previews))
        assert {each.to_host for (plan,) in plans for each in plan.transfers} == {True, False}
    assert counts["drafted"] > counts["accepted"] > 0
    assert counts["cached"] > 0
