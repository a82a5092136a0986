"""Steps on the CPU that give way within a layer, and whose tokens go on from where they were."""

import itertools
import math
import random
from unittest.mock import Mock

import msgspec
import pytest
from checkpoints import save_tiny_model
from traffic import random_requests, record_calls, related_requests, run_alone, run_crowded, watch_shortcuts

from headway import EngineConfig, SamplingParams
from headway.engine.core.engine_core import MAX_YIELDS_IN_A_ROW
from headway.engine.core.startup.loading import load_core
from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner import head_starts
from headway.scheduling.cost import StepCost
from headway.scheduling.targets import Targets
from headway_kernels.cpu import backend
from headway_kernels.cpu.backend import FusedLayers
from headway_kernels.metadata import AttentionMetadata

LAYERS = 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@pytest.fixture
def load(folder, monkeypatch):
    monkeypatch.setattr(backend, "CHECK_EVERY_S", 0)
    same_checks_anywhere = {"kernels": "portable", "num_threads": 1}
    return lambda **settings: load_core(EngineConfig(folder, **same_checks_anywhere | settings))[0]


@pytest.fixture
def slow_steps(monkeypatch):
    monkeypatch.setattr(StepCost, "empty_step_s", 100)


@pytest.fixture
def computed(monkeypatch):
    """How many layers each call has taken how many rows through."""
    counts, run = [], FusedLayers.run

    def counted(layers, hidden, passed, *rest):
        before = passed.value
        try:
            run(layers, hidden, passed, *rest)
        finally:
            counts.append(len(hidden) * (passed.value - before))

    monkeypatch.setattr(FusedLayers, "run", counted)
    return counts


def prompt(number, length, priority=0, **fields):
    token_ids = random.Random(number).choices(range(200), k=length)
    params = SamplingParams(temperature=0, logprobs=1)
    request = EngineCoreRequest(number, token_ids, length, length + 1, frozenset(), params, 0, priority, number)
    return msgspec.structs.replace(request, **fields)


def arrival_after(checks, priority=-math.inf):
    """A frontend at which a request arrives after so many of the step's checks."""
    numbers = itertools.count()
    return Mock(has_arrival_better_than=lambda than, _: next(numbers) >= checks and priority < than)


def checks_in_a_step(core, request):
    core.add(request)
    frontend = Mock(has_arrival_better_than=Mock(return_value=False))
    core.step(frontend)
    return frontend.has_arrival_better_than.call_count


def test_step_gives_way_within_a_layer_and_no_finished_layer_is_computed_again(load, computed):
    core = load(max_num_batched_tokens=64)
    checks = checks_in_a_step(core, prompt(0, 60))
    assert checks > 10 * LAYERS
    expected = run_alone(core, prompt(1, 60))
    computed.clear()
    core.add(prompt(1, 60))
    assert core.step(arrival_after(checks * 7 // 12)).tokens == []
    assert computed == [60 * 3]
    core.add(prompt(2, 10, priority=-1))
    assert [token.request_id for token in core.step().tokens] == [2]
    assert [token.sample for token in core.step().tokens] == expected
    assert computed == [60 * 3, 10 * LAYERS, 60 * 3]


def test_other_threads_stop_too_wherever_a_step_gives_way(load):
    core = load(num_threads=3)
    expected = run_alone(core, prompt(0, 60))
    for checks in range(0, 120, 7):
        core.add(prompt(0, 60))
        tokens = core.step(arrival_after(checks)).tokens or core.step().tokens
        assert [token.sample for token in tokens] == expected


def test_resumed_step_teaches_the_cost_model_nothing(load, monkeypatch):
    core = load()
    checks = checks_in_a_step(core, prompt(0, 60))
    lessons = record_calls(monkeypatch, StepCost, "learn")
    core.add(prompt(1, 60))
    core.step(arrival_after(checks // 2))
    assert (len(core.step().tokens), lessons) == (1, [])


@pytest.mark.parametrize(("max_step_ms", "order"), [(50, [1, 0]), (1e6, [0, 1])], ids=["long", "short"])
def test_long_step_gives_way_to_a_target_of_its_own_priority(load, slow_steps, max_step_ms, order):
    core = load(max_step_ms=max_step_ms, max_num_batched_tokens=64)
    core.add(prompt(0, 64))
    tokens = core.step(arrival_after(40, priority=0)).tokens
    core.add(prompt(1, 64, targets=Targets(first_token_s=1e9)))
    while core.has_work:
        tokens += core.step().tokens
    assert [token.request_id for token in tokens] == order


@pytest.mark.parametrize(
    ("settings", "fields", "yields"),
    [
        ({}, {}, [MAX_YIELDS_IN_A_ROW] * 2),
        ({}, {"targets": Targets(streamed=True)}, [MAX_YIELDS_IN_A_ROW, 0]),
        ({}, {"params": SamplingParams(prompt_logprobs=0)}, [0, MAX_YIELDS_IN_A_ROW]),
        ({"scheduling_policy": "fcfs"}, {}, [0, 0]),
        ({"kernels": "reference"}, {}, [0, 0]),
    ],
    ids=["plain", "streamed", "scored", "fcfs", "reference"],
)
def test_endless_equal_arrivals_hold_up_a_prompt_and_a_decode_only_so_long(load, slow_steps, settings, fields, yields):
    core = load(**settings)
    core.add(prompt(0, 20, max_length=22, **fields))
    counts = [len(core.step(arrival_after(2, priority=0)).tokens) for _ in range(sum(yields) + 2)]
    assert counts == [*[0] * yields[0], 1, *[0] * yields[1], 1]


def test_work_of_sequences_that_are_gone_does_not_pile_up(load, monkeypatch):
    monkeypatch.setattr(head_starts, "MAX_TOKENS", 150)
    core = load()
    checks = checks_in_a_step(core, prompt(0, 60))
    for number in range(1, 4):
        core.add(prompt(number, 60))
        core.step(arrival_after(checks // 2))
        core.abort(number)
    assert len(core._runner.runner._head_starts._kept) == 2


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_seqs": 3, "max_num_batched_tokens": 11},
        {"kv_cache_memory_bytes": 200_000, "swap_space": 0.001},
        {"speculative_ngram": 6, "max_num_batched_tokens": 30, "quantization": "int4"},
    ],
    ids=["slots", "swap", "drafts"],
)
def test_resumed_steps_change_no_answer_under_aborts_and_preemptions(load, monkeypatch, settings, seed):
    watch_shortcuts(monkeypatch)
    rng, catch_ups = random.Random(seed), record_calls(monkeypatch, AttentionMetadata, "of_rows")
    requests = related_requests(rng, 14) if seed else random_requests(rng, 14)
    plain, crowded = load(quantization=settings.get("quantization")), load(**settings)
    samples, aborted, _ = run_crowded(crowded, requests, rng, abort_rate=0.02, interrupt_rate=0.01)
    assert len(catch_ups) >= 5  # steps in which only some rows had a head start
    for request in requests:
        expected, actual = run_alone(plain, request), samples[request.request_id]
        assert actual == (expected[: len(actual)] if request.request_id in aborted else expected)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", {"num_local_experts": 4, "sliding_window": 9}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    ],
    ids=["experts and only windows", "windows beside full layers"],
)
def test_mixtures_and_windows_resume_with_the_same_answers(tmp_path, monkeypatch, model_type, settings):
    monkeypatch.setattr(backend, "CHECK_EVERY_S", 0)
    watch_shortcuts(monkeypatch)
    folder = save_tiny_model(tmp_path, model_type, num_hidden_layers=3, **settings)
    core, _ = load_core(EngineConfig(folder, num_threads=1, max_num_seqs=3, max_num_batched_tokens=30))
    rng, catch_ups = random.Random(0), record_calls(monkeypatch, AttentionMetadata, "of_rows")
    requests = related_requests(rng, 10)
    samples, *_ = run_crowded(core, requests, rng, abort_rate=0, interrupt_rate=0.01)
    assert catch_ups
    assert samples == {request.request_id: run_alone(core, request) for request in requests}
