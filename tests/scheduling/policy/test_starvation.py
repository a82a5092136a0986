"""The starvation guard: nobody waits for ever, whatever overtakes them. A step takes 10 ms, and 1 ms for each token."""

import math
import random

import pytest
from simulation import Simulation

from headway.scheduling.sequence import Tenant

GUARD = {"max_starvation_s": 2, "starvation_share": 0.05}


def backlog(simulation, count, *lengths, **settings):
    return [simulation.add(*lengths, **settings) for _ in range(count)]


def total(tokens, sequences):
    return sum(tokens[sequence.id] for sequence in sequences)


@pytest.mark.parametrize(
    "targets",
    [{"first_token_s": 5}, {"first_token_s": 5, "gap_s": 0.001}, {"first_token_s": 5, "gap_s": 0.1, "paced": True}],
    ids=["met", "hopeless gaps", "buffered"],
)
@pytest.mark.parametrize("own_targets", [{}, {"first_token_s": 0.001}, {"first_token_s": 500}], ids=str)
@pytest.mark.parametrize("settings", [{"slots": 4}, {"slots": 16}, {"slots": 16, "blocks": 80}], ids=str)
def test_request_behind_looping_clients_of_its_own_priority_gets_the_share(targets, own_targets, settings):
    simulation = Simulation(**{"blocks": 1000, "step_tokens": 32} | GUARD | settings)
    backlog(simulation, 10, 60, 4, **targets)
    overtaken = simulation.add(30, 5, **own_targets)
    while overtaken.id in simulation.live and simulation.now_s < 5:
        simulation.step()
        backlog(simulation, 11 - len(simulation.live), 60, 4, **targets)
    assert simulation.outputs[overtaken.id] == simulation.expected[overtaken.id]
    assert overtaken.first_scheduled_s < 2.5


@pytest.mark.parametrize("seed", range(12))
def test_under_lasting_overload_every_request_starts_within_its_bound(seed):
    """Once a request has waited for the limit, at most the work of older ones comes first, at the share's rate."""
    rng = random.Random(seed)
    share, limit_s, slots, step_tokens = rng.choice([0.05, 0.2]), rng.choice([0.5, 2]), rng.choice([1, 4, 16]), 32
    settings = {"overlap": seed % 2 == 1, "max_starvation_s": limit_s, "starvation_share": share}
    blocks, allowance = rng.choice([(10_000, 1), (40, 2)])  # where KV is short, they also wait for it, and recompute
    simulation = Simulation(slots=slots, step_tokens=step_tokens, blocks=blocks, **settings)
    kinds = [random_kind(rng) for _ in range(rng.randint(2, 5))]
    bounds, waiting = {}, []  # the bounds are counted in tokens, so they hold however long a step takes
    while simulation.now_s < 30 or simulation.tokens_computed < min(bounds.values()):  # until one has run out
        # Each kind keeps several requests open, and replaces one as soon as it ends.
        for kind, requests in kinds:
            requests[:] = [each for each in requests if each.id in simulation.live]
            while len(requests) < slots + 30 * limit_s:
                requests.append(simulation.add(rng.randint(1, 20), rng.randint(1, 6), **kind))
                waiting.append(requests[-1])
        waiting = [each for each in waiting if each.first_scheduled_s is None]
        for each in waiting:
            if each not in bounds and simulation.now_s >= each.arrival_s + limit_s:
                older = (other for other in simulation.live.values() if other.id < each.id)
                work_ahead = sum(other.max_length for other in older)
                bounds[each] = simulation.tokens_computed + allowance * (work_ahead + 1) / share + 4 * step_tokens
            assert simulation.tokens_computed <= bounds.get(each, math.inf)
        simulation.step()


def random_kind(rng):
    first_token_s, gap_s = (rng.choice([math.inf, 0.001, 0.3, 5, 500]) for _ in range(2))
    owner = {"priority": rng.choice([0, 0, 0, 1, -1]), "tenant": rng.choice([Tenant("a")] * 3 + [Tenant("b", 0.01)])}
    return owner | {"first_token_s": first_token_s, "gap_s": gap_s, "paced": rng.random() < 0.3}, []


def test_steps_that_are_abandoned_do_not_count_as_progress():
    simulation = Simulation(slots=4, step_tokens=32, blocks=10_000, **GUARD)
    bulk = simulation.add(30, 1, priority=1)
    while bulk.id in simulation.live and simulation.now_s < 10:
        simulation.plan()
        simulation.abandon()
        urgent = simulation.add(30, 1)
        while urgent.id in simulation.live:
            simulation.step()
    assert bulk in simulation.finished


@pytest.mark.parametrize(
    ("settings", "flood_lengths"),
    [
        ({"slots": 1}, (10, 60)),
        ({"slots": 8}, (10, 60)),
        ({"slots": 8}, (100, 1)),
        ({"slots": 8, "blocks": 40}, (10, 60)),
    ],
    ids=["one slot", "slots", "budget", "memory"],
)
def test_starved_requests_finish_oldest_first_on_their_share(settings, flood_lengths):
    simulation = Simulation(**{"blocks": 10_000, "step_tokens": 32} | GUARD | settings)
    backlog(simulation, 1500, *flood_lengths)
    starved = []
    for priority in (9, 5, 9):
        starved.append(simulation.add(30, 10, priority=priority))
        simulation.run_until(simulation.now_s + 0.1)
    assert not total(simulation.run_until(1.9), starved)
    while not simulation.outputs[starved[0].id]:
        simulation.step()
    tokens = simulation.run_until(simulation.now_s + 0.15)
    while any(each.id in simulation.live for each in starved):
        tokens.update(simulation.step())
    assert [each for each in simulation.finished if each in starved] == starved
    assert all(simulation.outputs[each.id] == simulation.expected[each.id] for each in starved)
    most = 0.15 if "blocks" in settings else 0.07  # there they also get the slots that memory leaves empty
    assert 0.04 < total(tokens, starved) / tokens.total() < most


def test_running_sequence_that_only_ever_sits_out_is_starved_too():
    simulation = Simulation(slots=4, step_tokens=32, blocks=10_000, **GUARD)
    bulk = simulation.add(3, 20, priority=1)
    simulation.step()
    backlog(simulation, 100, 100, 1)
    simulation.run_until(4)
    assert simulation.outputs[bulk.id] == simulation.expected[bulk.id]


def test_guard_is_off_without_a_limit():
    simulation = Simulation(starvation_share=0.05)
    backlog(simulation, 300)
    starved = simulation.add(priority=1)
    assert starved.id not in simulation.run_until(100)


def test_backlog_that_moves_does_not_use_up_the_share():
    simulation = Simulation(slots=4, blocks=10_000, **GUARD)
    simulation.add(3, 2000, priority=-1)
    moving = backlog(simulation, 100)
    starved = simulation.add(3, 5, priority=1)
    simulation.run_until(5)
    assert starved in simulation.finished
    assert not any(each.preemptions for each in moving)


@pytest.mark.parametrize("overlap", [False, True])
def test_starved_request_that_needs_most_of_the_cache_gets_it_by_holding_back_newcomers(overlap):
    simulation = Simulation(slots=4, step_tokens=32, blocks=100, overlap=overlap, **GUARD)
    better = backlog(simulation, 2, 60, 100, priority=1) + backlog(simulation, 400, 61, 3)
    large = simulation.add(300, 5, priority=5)
    while large.first_scheduled_s is None:
        simulation.step()
    assert not any(each.preemptions for each in better[2:])
    simulation.run_until(25)
    assert simulation.outputs[large.id] == simulation.expected[large.id]
    assert better[-1].first_scheduled_s is None
