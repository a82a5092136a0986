"""Experts, windows and states through the GPU's runner, on top of the CPU kernels, which are exact in any batch."""

import random
from unittest.mock import patch

import pytest
from checkpoints import save_tiny_family
from traffic import record_calls, related_requests, run_alone, run_crowded, watch_shortcuts

from headway import EngineConfig
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.runner import graphs, pieces
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.scheduler import Scheduler
from headway_kernels.cpu.backend import CpuBackend

# A mixture whose layers all have one window, a mixture with two block tables, and a hybrid. Each has room for a few.
CACHE_BYTES = {"mixtral": 48 << 10, "gpt_oss": 72 << 10, "qwen3_5_text": 256 << 10}


def load(folder, overlap, **settings):
    sizes = {"max_model_len": 96, "max_num_seqs": 5, "max_num_batched_tokens": 24, "swap_space": 0.002}
    with patch.object(devices, "open_backend", return_value=CpuBackend("portable", threads=1)):
        return load_core(EngineConfig(folder, device="cuda", **sizes, **settings), overlap=overlap)[0]


@pytest.fixture(scope="module", params=CACHE_BYTES)
def model(request, tmp_path_factory):
    """Its folder and its cache's size, some requests, and their answers in the plain loop."""
    folder = save_tiny_family(tmp_path_factory.mktemp(request.param), request.param)
    plain, requests = load(folder, overlap=False, enforce_eager=True), related_requests(random.Random(3), 6)
    return folder, CACHE_BYTES[request.param], requests, {each.request_id: run_alone(plain, each) for each in requests}


@pytest.mark.parametrize(("previews", "draft_tokens"), [("", 0), ("pieces,copy-stream", 3)], ids=["whole", "in pieces"])
def test_graphs_drafts_and_swap_give_the_tokens_of_the_plain_loop(model, monkeypatch, previews, draft_tokens):
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0)
    monkeypatch.setattr(pieces, "PIECE_S", 1e-9)
    monkeypatch.setattr(graphs, "LAYERS_IN_A_PIECE", 1)
    monkeypatch.setattr(graphs, "MIXED_SIZES", (8, 16))  # so that some steps are too long for any
    (folder, cache_bytes, requests, expected), counts = model, watch_shortcuts(monkeypatch)
    settings = {"gpu_preview": previews, "speculative_ngram": draft_tokens, "kv_cache_memory_bytes": cache_bytes}
    crowded = load(folder, overlap=True, **settings)
    kinds = (graphs.DecodeGraphs, "replay"), (graphs.MixedGraphs, "replay"), (Scheduler, "abandon")
    decodes, mixed, dropped = (record_calls(monkeypatch, *kind) for kind in kinds)
    plans = record_calls(monkeypatch, KVCache, "transfer")

    samples, _, last = run_crowded(crowded, requests, random.Random(0), 0, arrival_rate=0.3, interrupt_rate=0.1)
    assert (samples, last.kv_usage) == (expected, 0)
    assert (bool(decodes), bool(mixed), bool(dropped)) == (True, bool(previews), bool(previews))
    assert {each.to_host for (plan,) in plans for each in plan.transfers} == {True, False}
    assert (counts["drafted"] > counts["accepted"] > 0) == (draft_tokens > 0)
