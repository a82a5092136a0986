"""`--gpu-preview pieces`, on top of the CPU kernels: they are quick, and exact in any batch."""

import dataclasses
import itertools
import random
from unittest.mock import Mock

import msgspec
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

from headway import EngineConfig
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.runner import graphs, pieces
from headway.engine.runner.pieces import PIECE_S, PieceQueue
from headway.scheduling.scheduler import Scheduler
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.gpu import InterpretedGpu

TIGHT = {"max_num_seqs": 7, "max_num_batched_tokens": 40, "kv_cache_memory_bytes": 256 * TINY_TOKEN_BYTES}


@pytest.fixture
def load(tiny_model, monkeypatch):
    """Loads a core in which each layer is a piece, or a plain one for comparison."""
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 2)
    monkeypatch.setattr(pieces, "PIECE_S", 1e-9)
    monkeypatch.setattr(graphs, "LAYERS_IN_A_PIECE", 1)
    monkeypatch.setattr(graphs, "MIXED_SIZES", (8, 16, 32))  # so that some steps are too long for any

    def load(plain=False, **settings):
        if plain:
            return load_core(EngineConfig(tiny_model, device="cuda", enforce_eager=True), overlap=False)[0]
        return load_core(EngineConfig(tiny_model, device="cuda", gpu_preview="pieces", **settings))[0]

    return load


@pytest.mark.parametrize(("swap_space", "seed"), [(0, 0), (0, 1), (0.001, 2), (0.001, 3)])
def test_dropped_pieces_change_no_answer_under_aborts_and_preemptions(load, monkeypatch, swap_space, seed):
    plain, crowded, rng = load(plain=True), load(swap_space=swap_space, **TIGHT), random.Random(seed)
    kinds = (Scheduler, "abandon"), (graphs.DecodeGraphs, "replay"), (graphs.MixedGraphs, "replay")
    calls = [record_calls(monkeypatch, *kind) for kind in kinds]
    requests = [
        msgspec.structs.replace(each, params=dataclasses.replace(each.params, prompt_logprobs=rng.choice([None, 1])))
        for each in random_requests(rng, 30)
    ]
    samples, aborted, last = run_crowded(crowded, requests, rng, abort_rate=0.03, arrival_rate=0.4, interrupt_rate=0.3)
    assert min(map(len, calls)) >= 5
    assert (last.preemptions >= 5, bool(aborted), last.kv_usage) == (True, True, 0)
    for request in requests:
        expected, actual = run_alone(plain, request), samples[request.request_id]
        assert actual == (expected[: len(actual)] if request.request_id in aborted else expected)


@pytest.mark.parametrize("draft_tokens", [0, 6])
def test_dropped_pieces_change_no_answer_with_shared_prefixes_and_drafts(load, monkeypatch, draft_tokens):
    counts, rng = watch_shortcuts(monkeypatch), random.Random(5)
    dropped = record_calls(monkeypatch, Scheduler, "abandon")
    requests, plain = related_requests(rng, 15), load(plain=True)
    crowded = load(speculative_ngram=draft_tokens, max_num_seqs=8)
    samples, _, _ = run_crowded(crowded, requests, rng, abort_rate=0, interrupt_rate=0.3)
    assert (counts["cached"] > 100, counts["accepted"] > 20, len(dropped) >= 5) == (True, draft_tokens > 0, True)
    assert samples == {request.request_id: run_alone(plain, request) for request in requests}


def test_block_that_only_a_dropped_step_would_have_completed_is_not_cached(load):
    core, plain = load(), load(plain=True)
    request = msgspec.structs.replace(random_requests(random.Random(0), 1)[0], cache_scope=b"a")
    first = msgspec.structs.replace(request, token_ids=[7] * 15, prompt_length=15, max_length=99)
    stop = run_alone(plain, first)[0].token_id
    core.add(msgspec.structs.replace(first, stop_token_ids=frozenset([stop])))
    core.step()
    frontend = Mock(has_arrival_better_than=lambda *_: True)
    core.step(frontend)  # it is planned before the stop token is known, and would have been the block's last
    assert [token.finish_reason for token in frontend.send.call_args.args[0].tokens] == ["stop"]

    second = msgspec.structs.replace(first, request_id=1, token_ids=[7] * 15 + [stop, 8], prompt_length=17)
    assert run_crowded(core, [second], random.Random(0), abort_rate=0)[0][1] == run_alone(plain, second)


def test_tokens_of_a_step_go_out_while_the_next_is_still_being_queued(load, monkeypatch):
    core, events = load(), []
    monkeypatch.setattr(InterpretedGpu, "download", lambda _, tensor: events.append("queued") or tensor.cpu)
    core.add(*random_requests(random.Random(0), 1))
    frontend = Mock(has_arrival_better_than=lambda *_: False, send=lambda report: events.append(len(report.tokens)))
    assert [core.step(frontend).tokens for _ in range(3)] == [[], [], []]
    assert events == ["queued", 1, "queued", 1, "queued"]


class TimedGpu:
    """Works off its queue on a simulated clock. The host takes no time."""

    def __init__(self):
        self.now_s = self.busy_until_s = self.idle_s = 0

    def queue(self, seconds):
        self.idle_s += max(0, self.now_s - self.busy_until_s)
        self.busy_until_s = max(self.now_s, self.busy_until_s) + seconds

    def mark(self):
        end_s = self.busy_until_s
        return lambda: setattr(self, "now_s", max(self.now_s, end_s))


@pytest.mark.parametrize(("step_s", "parts"), [(0.054, 32), (0.025, 8), (0.006, 8), (0.2, 80)])
def test_device_never_idles_and_an_arrival_waits_for_two_pieces_at_most(step_s, parts):
    gpu = TimedGpu()
    queue, looks = PieceQueue(gpu), []
    for _ in range(3):
        before_part = queue.pace(step_s, parts, lambda: looks.append((gpu.now_s, gpu.busy_until_s)))
        for _ in range(parts):
            before_part()
            gpu.queue(step_s / parts)
        queue.end_piece()
        looks.append((gpu.now_s, gpu.busy_until_s))  # between steps
    waits_s = [free_s - missed_s for (missed_s, _), (_, free_s) in itertools.pairwise(looks)]
    assert gpu.idle_s == 0
    assert max(waits_s) <= 2 * (PIECE_S + step_s / parts)
