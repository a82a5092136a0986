"""Steps sized by time, deadlines, and buffered streams. A step takes 10 ms, and 1 ms for each token."""

import math
import random

import pytest
from simulation import MACHINE, Simulation

from headway.scheduling.cost import StepCost


def roomy(**settings):
    return Simulation(**{"slots": 16, "blocks": 10_000, "max_step_s": 0.0505} | settings)


def with_streams(simulation, count=1, **settings):
    streams = [simulation.add(1, 1000, **{"streamed": True} | settings) for _ in range(count)]
    simulation.step()
    return streams


@pytest.mark.parametrize(
    ("stream", "prompt_tokens"),
    [
        ({}, 39),
        ({"streamed": False}, 99),
        ({"streamed": False, "priority": -1}, 39),
        ({"gap_s": 0.025}, 11),
        ({"gap_s": 0.025, "streamed": False}, 11),
        ({"gap_s": 1}, 39),
        ({"gap_s": 0.014}, 1),
        ({"gap_s": 0.0115}, 39),
        ({"gap_s": 0.001}, 39),
        ({"gap_s": 0.001, "priority": -1}, 39),
    ],
    ids=str,
)
def test_prompt_gets_the_time_that_a_decode_leaves(stream, prompt_tokens):
    simulation = roomy()
    (live,) = with_streams(simulation, **stream)
    prompt = simulation.add(500)
    step = simulation.step()
    assert (step[live.id], step.get(prompt.id, 0)) == (1, prompt_tokens)


def test_prompt_keeps_a_fair_pace_where_decodes_alone_exceed_the_limit():
    simulation = roomy(max_step_s=0.005, machine=(0.0105, 0, 0.001, 0, 0))
    streams = with_streams(simulation, 3)
    prompt = simulation.add(500)
    assert simulation.step() == {each.id: 1 for each in streams} | {prompt.id: 10}


@pytest.mark.parametrize(("stream", "tokens"), [({}, 60), ({"priority": -1}, 39), ({"gap_s": 0.025}, 11)], ids=str)
def test_least_prompt_tokens_yield_only_to_a_better_priority_or_a_target(stream, tokens):
    simulation = roomy(least_prompt_tokens=60.5)  # clear of rounding
    with_streams(simulation, **stream)
    prompt = simulation.add(500)
    assert simulation.step()[prompt.id] == tokens


def test_decodes_are_not_held_up_by_an_older_prompt():
    simulation = roomy()
    (live,) = with_streams(simulation)
    older = simulation.add(500, arrival_s=-1)
    assert simulation.step() == {live.id: 1, older.id: 39}


@pytest.mark.parametrize(("others_priority", "others_in_the_step"), [(0, 15), (1, 7)])
def test_only_worse_decodes_give_way_to_a_target(others_priority, others_in_the_step):
    simulation = roomy()
    with_streams(simulation, 15, priority=others_priority)
    with_streams(simulation, gap_s=0.0205)
    simulation.step()
    assert len(simulation.step()) == 1 + others_in_the_step


@pytest.mark.parametrize(("gap_s", "others_in_the_step"), [(0.0125, 0), (0.011, 0), (0.007, 0), (0.001, 15)])
def test_target_with_no_room_to_spare_keeps_worse_work_out_unless_it_is_far_beyond_reach(gap_s, others_in_the_step):
    simulation = roomy()
    with_streams(simulation, 15, priority=1)
    with_streams(simulation, gap_s=gap_s)
    simulation.step()
    assert len(simulation.step()) == 1 + others_in_the_step


def test_worse_decodes_add_only_a_part_of_the_longest_step_to_a_better_one():
    simulation = roomy(slots=40)
    with_streams(simulation, 39, priority=1)
    with_streams(simulation)
    assert len(simulation.step()) == 1 + 19


@pytest.mark.parametrize(("mask_s", "others_in_the_step"), [(0, 15), (0.002, 4), (0.1, 0)])
def test_costly_sampling_counts_against_a_step_and_not_against_the_model(mask_s, others_in_the_step):
    simulation = roomy()
    others = with_streams(simulation, 15, priority=1)
    simulation.sampling_s = dict.fromkeys((each.id for each in others), mask_s)
    simulation.step()
    with_streams(simulation, gap_s=0.15)
    assert len(simulation.step()) == 1 + others_in_the_step
    assert simulation.cost.alone_s(0, 15, 100) == pytest.approx(0.025)


def test_scored_prompt_gets_shorter_chunks():
    simulation = roomy()
    with_streams(simulation)
    prompt = simulation.add(500)
    prompt.scored, prompt.sampling_s = True, 0.001
    assert simulation.step()[prompt.id] == 19


def test_lead_is_spent_on_full_steps_but_outlasts_one_that_is_held_up():
    simulation = roomy(step_tokens=200)
    (stream,) = with_streams(simulation, first_token_s=0.5, gap_s=0.1, paced=True)
    prompt = simulation.add(5000, priority=1)
    chunks = [simulation.step()[prompt.id] for _ in range(20)]
    assert (chunks[0], min(chunks) > 75) == (199, True)  # beside a live stream, it would get 39
    simulation.machine = tuple(1.5 * each for each in MACHINE)
    simulation.step()
    assert simulation.worst_gap_s(stream) < 0.1


def test_step_that_ends_a_prompt_is_no_longer_than_its_first_token_allows():
    simulation = roomy()
    hurried, other = simulation.add(5, first_token_s=0.035), simulation.add(500)
    assert simulation.step() == {hurried.id: 5, other.id: 16}


def test_first_gap_is_kept_when_steps_overlap():
    simulation = roomy(overlap=True)
    live = simulation.add(1, 30, gap_s=0.03)
    simulation.add(1000)
    simulation.drain()
    assert 0.02 < simulation.worst_gap_s(live) <= 0.03


def test_steps_follow_the_machine_as_it_slows_and_as_contexts_grow():
    simulation = roomy(machine=(0.005, 5e-4, 5e-4, 4e-6, 2e-7))
    simulation.machine = (0.008, 5e-4, 1e-3, 2e-6, 8e-7)
    for _ in range(3):
        simulation.add(400, 30)
    simulation.drain()
    (live,) = with_streams(simulation, gap_s=0.04)
    prompt = simulation.add(2000, 1)
    while prompt.id in simulation.live:
        simulation.step()
    assert 0.03 < simulation.worst_gap_s(live) <= 0.04


@pytest.mark.parametrize("scale", [0.001, 1, 100])
def test_cost_is_fitted_on_any_scale(scale):
    def seconds(work):
        return scale * sum(count * each for count, each in zip(work, (0.008, 5e-4, 1e-3, 2e-6, 8e-7), strict=True))

    works = [(1, 1, 1, 1, 0.5), (1, 8, 8, 8, 4), (1, 8, 8, 8200, 8196), (1, 1, 24, 24, 288), (1, 1, 24, 1048, 24864)]
    cost = StepCost.fitted_to([(work, seconds(work)) for work in works])
    assert cost.alone_s(2000, 40, 64) == pytest.approx(seconds((1, 1, 40, 2040, 80_800)), rel=0.15)


def test_one_stalled_step_hardly_moves_the_estimate():
    cost = StepCost(MACHINE)
    for seconds in [0.021, 0.019] * 25 + [30]:
        cost.learn((1, 1, 10, 10, 50), seconds)
    assert 0.02 < cost.alone_s(0, 10, 64) < 0.021


def test_order_is_earliest_feasible_target_then_arrival():
    simulation = roomy(slots=1)
    plain, hopeless, later, sooner = (simulation.add(10, 1, first_token_s=each) for each in (math.inf, 0.015, 9, 1))
    worse = simulation.add(10, 1, priority=1, first_token_s=0.5)
    simulation.drain()
    assert simulation.finished == [sooner, later, plain, hopeless, worse]


def test_fcfs_ignores_targets_in_its_order():
    simulation = roomy(slots=1, fcfs=True)
    sequences = [simulation.add(10, 1, first_token_s=each) for each in (math.inf, 9, 1)]
    simulation.drain()
    assert simulation.finished == sequences


@pytest.mark.parametrize(
    ("running", "takes_the_slot"),
    [
        ({}, True),
        ({"gap_s": 0.1}, False),
        ({"first_token_s": 1}, False),
        ({"gap_s": 0.001}, True),
        ({"priority": -1}, False),
    ],
)
def test_target_takes_a_slot_only_from_an_equal_without_one(running, takes_the_slot):
    simulation = roomy(slots=1)
    with_streams(simulation, **running)
    newcomer = simulation.add(first_token_s=0.2)
    assert (newcomer.id in simulation.step()) == takes_the_slot


def goodput(rate, seconds=60, **settings):
    rng = random.Random(0)
    simulation = roomy(slots=settings.pop("slots", 16), step_tokens=64)
    targets = {"first_token_s": 0.5, "gap_s": 0.1, "streamed": True} | settings
    arrival_s, sequences = 0, []
    while (arrival_s := arrival_s + rng.expovariate(rate)) < seconds:
        simulation.run_until(arrival_s)
        sequences.append(simulation.add(64, 32, arrival_s=arrival_s, **targets))
    simulation.drain()
    return sum(map(simulation.met_targets, sequences)) / seconds


@pytest.mark.parametrize("paced", [False, True])
def test_goodput_does_not_collapse_under_overload(paced):
    assert goodput(rate=25, seconds=30, paced=paced) > 7  # 96 tokens a request in full steps allow 9


def test_buffered_streams_are_not_overbooked():
    simulation = roomy(slots=32, step_tokens=64)
    streams = []
    for number in range(200):
        simulation.run_until(number / 8)
        streams.append(simulation.add(16, 200, first_token_s=1, gap_s=0.1, streamed=True, paced=True))
    simulation.drain()
    started_in_time = [each for each in streams if simulation.releases_s[each.id][0] <= each.arrival_s + 1]
    assert 80 < sum(map(simulation.met_targets, streams)) == len(started_in_time) < 200


def test_spending_leads_serves_more_streams_than_there_are_slots():
    def served(paced):
        simulation = roomy(slots=2, step_tokens=16)
        sequences = [simulation.add(4, 200, first_token_s=1, gap_s=0.1, streamed=True, paced=paced) for _ in range(10)]
        simulation.drain()
        assert simulation.outputs == simulation.expected
        return sum(map(simulation.met_targets, sequences))

    assert (served(paced=False), served(paced=True)) == (2, 10)


@pytest.mark.parametrize("overlap", [False, True])
def test_buffered_stream_runs_flat_out_alone_and_otherwise_only_as_needed(overlap):
    simulation = roomy(slots=1, step_tokens=32, overlap=overlap)
    (stream,) = with_streams(simulation, gap_s=0.1, paced=True)
    assert simulation.run_until(0.33)[stream.id] >= 29
    bulk = simulation.add(4000, 500, priority=10)
    assert stream.id not in simulation.run_until(2)
    tokens = simulation.run_until(10)
    assert tokens[stream.id] < 100 < 3000 < tokens[bulk.id]
    assert simulation.worst_gap_s(stream) < 0.1
