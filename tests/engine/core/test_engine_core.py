"""The answer never depends on the schedule."""

import itertools
import math
import random
import socket
import time
from unittest.mock import ANY, Mock

import msgspec
import pytest
from checkpoints import REAL_MODEL
from traffic import (
    TINY_TOKEN_BYTES,
    random_requests,
    record_calls,
    related_requests,
    run_alone,
    run_crowded,
    watch_shortcuts,
)

from headway import EngineConfig, SamplingParams
from headway.engine.core import engine_core
from headway.engine.core.main import FrontendConnection
from headway.engine.core.startup.loading import load_core
from headway.engine.core.startup.profiler import Profiler
from headway.engine.models.layers import decoder
from headway.engine.process.framing import framed
from headway.engine.process.messages import Abort, AddChoices, EngineCoreRequest, Reprioritise
from headway.sampling import sampler
from headway_kernels.cpu import backend as cpu_backend
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import usable_builds

REAL_TOKEN_BYTES = 30 * 2 * 3 * 64 * 2
SQUEEZES = {
    "slots": {"max_num_seqs": 2},
    "memory": {"kv_cache_memory_bytes": 96 * TINY_TOKEN_BYTES},
    "both": {"max_num_seqs": 3, "max_num_batched_tokens": 7, "kv_cache_memory_bytes": 192 * TINY_TOKEN_BYTES},
    "swap": {"kv_cache_memory_bytes": 96 * TINY_TOKEN_BYTES, "swap_space": 0.0001},
}
# Only kernels see the build. So the best build has every schedule, and the others have chunks and swapped blocks.
SCHEDULES = [
    *itertools.product(usable_builds()[:1], SQUEEZES, [False, True]),
    *((build, *schedule) for build in usable_builds()[1:] for schedule in [("both", False), ("swap", True)]),
]


@pytest.mark.parametrize(("kernels", "squeeze", "overlap"), SCHEDULES)
def test_preempted_requests_get_the_bits_of_a_lone_run(tiny_model, kernels, overlap, squeeze):
    rng = random.Random(1)
    requests, sizes = random_requests(rng, 24), SQUEEZES[squeeze]
    roomy, _ = load_core(EngineConfig(tiny_model, kernels=kernels, num_threads=1, block_size=32))
    crowded, _ = load_core(EngineConfig(tiny_model, kernels=kernels, num_threads=3, **sizes), overlap=overlap)
    samples, aborted, load = run_crowded(crowded, requests, rng, abort_rate=0.02)
    assert load.preemptions >= 5
    assert load.kv_usage == 0
    for request in requests:
        expected, actual = run_alone(roomy, request), samples[request.request_id]
        assert actual == (expected[: len(actual)] if request.request_id in aborted else expected)


@pytest.mark.parametrize(("overlap", "swap_space"), [(False, 0), (True, 0.0001)], ids=["plain", "overlap and swap"])
def test_shared_prefixes_and_drafts_give_the_bits_of_a_lone_run(tiny_model, monkeypatch, overlap, swap_space):
    counts, rng = watch_shortcuts(monkeypatch), random.Random(5)
    monkeypatch.setattr(Profiler, "measure_block_cost", lambda *_: 0)
    requests = related_requests(rng, 24)
    plain, _ = load_core(EngineConfig(tiny_model))
    tight = {"max_num_batched_tokens": 20, "kv_cache_memory_bytes": 192 * TINY_TOKEN_BYTES, "swap_space": swap_space}
    crowded, _ = load_core(EngineConfig(tiny_model, speculative_ngram=6, **tight), overlap=overlap)
    samples, aborted, load = run_crowded(crowded, requests, rng, abort_rate=0.02)
    assert (load.preemptions >= 3, load.kv_usage, counts["cached"] > 100) == (True, 0, True)
    assert counts["drafted"] > counts["accepted"] > 50
    for request in requests:
        expected, actual = run_alone(plain, request), samples[request.request_id]
        assert actual == (expected[: len(actual)] if request.request_id in aborted else expected)


@pytest.mark.parametrize("kernels", ["auto", "emulated"])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantised_model_gives_the_bits_of_a_lone_run(tiny_model, quantization, kernels):
    rng = random.Random(1)
    requests = random_requests(rng, 12)
    core, _ = load_core(
        EngineConfig(
            tiny_model, quantization=quantization, kernels=kernels, kv_cache_memory_bytes=96 * TINY_TOKEN_BYTES
        )
    )
    samples, _, load = run_crowded(core, requests, rng, abort_rate=0)
    assert load.preemptions >= 2
    assert samples == {request.request_id: run_alone(core, request) for request in requests}


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_layers_in_one_native_call_give_the_bits_of_kernel_after_kernel(tiny_model, monkeypatch, quantization):
    config, requests = EngineConfig(tiny_model, quantization=quantization), random_requests(random.Random(1), 4)
    fusions = record_calls(monkeypatch, CpuBackend, "fuse")
    fused, _ = load_core(config)
    monkeypatch.setattr(decoder, "fuse_blocks", lambda backend, blocks: None)
    in_turn, _ = load_core(config)
    assert len(fusions) == 1
    assert [run_alone(fused, each) for each in requests] == [run_alone(in_turn, each) for each in requests]


def test_with_caching_off_what_choices_shared_does_not_pile_up(tiny_model):
    core, _ = load_core(EngineConfig(tiny_model, enable_prefix_caching=False))
    for number in range(5):
        run_alone(
            core,
            EngineCoreRequest(
                number, list(range(40)), 40, 42, frozenset(), SamplingParams(), 0, 0, 0, cache_scope=b"%d" % number
            ),
        )
    assert len(core.scheduler._kv_cache.pool.blocks) == 3


def test_each_token_reports_how_much_of_its_prompt_was_cached(tiny_model):
    core, _ = load_core(EngineConfig(tiny_model))
    for number in range(2):
        core.add(
            EngineCoreRequest(
                number, list(range(40)), 40, 42, frozenset(), SamplingParams(), 0, 0, number, cache_scope=b""
            )
        )
    tokens = [token for _ in range(3) for token in core.step().tokens]
    assert [(token.request_id, token.cached_tokens) for token in tokens] == [(0, 0), (0, 0), (1, 32), (1, 32)]


def test_real_model_gives_the_bits_of_a_lone_run_after_losing_its_kv():
    rng = random.Random(2)
    requests = random_requests(rng, 6)
    core, _ = load_core(EngineConfig(REAL_MODEL, kv_cache_memory_bytes=112 * REAL_TOKEN_BYTES))
    samples, _, load = run_crowded(core, requests, rng, abort_rate=0)
    assert load.preemptions >= 2
    assert samples == {request.request_id: run_alone(core, request) for request in requests}


def test_request_added_with_part_of_its_output_goes_on_exactly(tiny_model):
    core, _ = load_core(EngineConfig(tiny_model))
    for request in random_requests(random.Random(3), 6):
        whole = run_alone(core, request)
        received = [sample.token_id for sample in whole[: len(whole) // 2]]
        resubmitted = msgspec.structs.replace(request, token_ids=request.token_ids + received)
        assert run_alone(core, resubmitted) == whole[len(received) :]


def test_step_is_abandoned_for_an_urgent_arrival_but_not_for_ever(tiny_model, monkeypatch):
    monkeypatch.setattr(cpu_backend, "CHECK_EVERY_S", 0)
    core, _ = load_core(EngineConfig(tiny_model, max_num_batched_tokens=64))
    request = random_requests(random.Random(4), 3)[2]
    expected = run_alone(core, request)
    listener = Mock()
    listener.has_arrival_better_than.side_effect = itertools.cycle([False, False, True])  # so, within a layer
    core.add(request)
    abandoned = [[]] * engine_core.MAX_ABANDONED_IN_A_ROW
    wanted = [step for sample in expected for step in (*abandoned, [sample])]
    assert [[token.sample for token in core.step(listener).tokens] for _ in wanted] == wanted
    listener.has_arrival_better_than.assert_called_with(request.priority, ANY)
    listener.note_started.assert_called_once_with((request.request_id,))


def test_engine_makes_way_only_for_a_first_token_that_has_overtaken_others(tiny_model):
    core, _ = load_core(EngineConfig(tiny_model))
    flags = []
    for number, priority in enumerate((5, 5, 0)):
        core.add(EngineCoreRequest(number, [1, 2], 2, 20, frozenset(), SamplingParams(), 0, priority, number))
        for _ in range(2):
            core.step()
            flags.append(core.gave_urgent_first_token)
    assert flags == [False, False, False, False, True, False]


def test_scheduler_learns_what_each_request_s_sampling_takes(tiny_model, monkeypatch):
    core, _ = load_core(EngineConfig(tiny_model))
    spent_s = [0.0]
    monkeypatch.setattr(time, "thread_time", lambda: spent_s[0])
    monkeypatch.setattr(sampler, "_adjust", lambda _, draw, __: spent_s.__setitem__(0, spent_s[0] + draw.sequence.seed))
    for number, seconds in enumerate((0, 2)):
        core.add(EngineCoreRequest(number, [1, 2], 2, 20, frozenset(), SamplingParams(), seconds, 0, number))
    core.step()
    assert [each.sampling_s for each in core.scheduler.sequences.values()] == [0, 3]


def test_only_a_better_priority_interrupts_and_no_message_is_lost_however_it_is_cut():
    request = random_requests(random.Random(0), 1)[0]
    messages = [Abort(7), AddChoices.pack(request), Reprioritise(3, request.priority - 5)]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        frontend = FrontendConnection(theirs)
        for message, best in zip(messages, (math.inf, request.priority, request.priority - 5), strict=True):
            for byte in framed(msgspec.msgpack.encode(message)):
                assert not frontend.has_arrival_better_than(best, 0)
                ours.send(bytes([byte]))
            assert frontend.has_arrival_better_than(best + 1, 0) == (best < math.inf)
        assert frontend.receive() == messages
        assert not frontend.has_arrival_better_than(request.priority + 1, 0)
