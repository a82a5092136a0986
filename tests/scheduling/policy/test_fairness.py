"""Tenants' shares within a priority."""

import pytest
from simulation import Simulation

from headway.scheduling.sequence import Tenant

ALIKE, MOSTLY_PROMPT = (10, 60), (200, 2)  # the lengths of a prompt and its answer


def backlog(simulation, count, *lengths, **settings):
    return [simulation.add(*lengths, **settings) for _ in range(count)]


def total(tokens, sequences):
    return sum(tokens[sequence.id] for sequence in sequences)


@pytest.mark.parametrize(
    ("lengths", "slots", "weight"),
    [
        *((ALIKE, *each) for each in [(1, 1), (3, 3), (16, 0.1)]),
        *((MOSTLY_PROMPT, *each) for each in [(1, 3), (1, 0.1), (3, 1), (3, 0.1), (16, 1), (16, 3)]),
    ],
)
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
