"""Tenants' shares within a priority, and the starvation guard across priorities."""

import pytest
from simulation import Simulation

from headway.scheduling.sequence import Tenant

GUARD = {"max_starvation_s": 2, "starvation_share": 0.05}


def backlog(simulation, count, *lengths, **settings):
    return [simulation.add(*lengths, **settings) for _ in range(count)]


def total(tokens, sequences):
    return sum(tokens[sequence.id] for sequence in sequences)


@pytest.mark.parametrize("slots", [1, 3, 16])
@pytest.mark.parametrize("weight", [1, 3, 0.1])
@pytest.mark.parametrize("lengths", [(10, 60), (200, 2)], ids=["alike", "prompts against decodes"])
def test_tenants_share_tokens_by_weight(slots, weight, lengths):
    simulation = Simulation(slots=slots, step_tokens=32, blocks=10_000)
    early = backlog(simulation, 500, 10, 60, tenant=Tenant("early"))
    simulation.run_until(3)
    late = backlog(simulation, 500, *lengths, tenant=Tenant("late", weight))
    simulation.run_until(8)
    tokens = simulation.run_until(38)
    assert total(tokens, late) / total(tokens, early) == pytest.approx(weight, rel=0.25)
    assert simulation.scheduler.load.preemptions < tokens.total() / 50
    for sequences in (early, late):
        starts_s = [each.first_scheduled_s for each in sequences if each.first_scheduled_s is not None]
        assert starts_s == sorted(starts_s)


def test_newcomer_gets_a_slot_at_once_from_a_tenant_that_has_them_all():
    simulation = Simulation(slots=4, blocks=1000)
    backlog(simulation, 20, tenant=Tenant("flood"))
    simulation.step()
    newcomer = simulation.add(tenant=Tenant("other"))
    assert newcomer.id in simulation.step()


def test_modest_tenant_saves_up_no_credit():
    simulation = Simulation(slots=8, blocks=10_000)
    heavy = backlog(simulation, 200, tenant=Tenant("heavy"))
    simulation.add(3, 2000, tenant=Tenant("modest"))
    simulation.run_until(20)
    backlog(simulation, 50, tenant=Tenant("modest"))
    tokens = simulation.run_until(22)
    assert total(tokens, heavy) > 0.3 * tokens.total()


@pytest.mark.parametrize(("settings", "priority"), [({}, 1), ({"fcfs": True}, 0)])
def test_weight_beats_neither_priority_nor_fcfs(settings, priority):
    simulation = Simulation(slots=1, **settings)
    light = backlog(simulation, 3, tenant=Tenant("light", 0.01))
    heavy = simulation.add(priority=priority, tenant=Tenant("heavy", 100))
    simulation.drain()
    assert simulation.finished == [*light, heavy]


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
