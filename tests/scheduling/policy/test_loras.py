"""The limit on how many adapters a step may use."""

import random

import pytest
from simulation import Simulation

from headway.scheduling.policy.loras import PATIENCE_S
from headway.scheduling.sequence import Tenant

PACED = {"first_token_s": 1, "gap_s": 0.05, "streamed": True, "paced": True}


def roomy(**limits):
    return Simulation(blocks=10_000, **limits)


def first_token_s(sim, sequence):
    return sim.releases_s[sequence.id][0] - sequence.arrival_s


def test_urgent_request_displaces_the_adapter_that_only_the_worst_use():
    sim = roomy(slots=8, max_loras=2)
    better, worse = sim.add(priority=1, lora_id=1), sim.add(priority=5, lora_id=2)
    sim.run_until(0.1)
    urgent = sim.add(priority=0, lora_id=3, output_length=50)
    assert urgent.id in sim.step()
    assert sim.run_until(0.5).keys() == {urgent.id, better.id}
    sim.drain()
    assert sim.outputs == sim.expected
    assert worse.preemptions == 0


def test_equals_take_turns_without_changing_adapters_in_every_step():
    sim = roomy(slots=8, max_loras=2)
    streams, changes, before = [sim.add(output_length=10_000, lora_id=each) for each in range(1, 5)], 0, None
    for _ in range(500):
        changes, before = changes + ((step := sim.step().keys()) != before), step
    assert max(map(sim.worst_gap_s, streams)) < PATIENCE_S + 0.04
    assert min(len(sim.outputs[each.id]) for each in streams) > 200
    assert changes < 70


@pytest.mark.parametrize("newcomer", [{"lora_id": 5}, {"lora_id": 1}, {}, {"lora_id": 5, "priority": -1}], ids=str)
def test_another_keys_request_starts_at_once_behind_a_backlog_of_other_adapters(newcomer):
    sim = roomy(slots=4, max_loras=4)
    for number in range(200):
        sim.add(output_length=1000, lora_id=1 + number % 4, tenant=Tenant("bulk"))
    sim.run_until(0.5)
    late = sim.add(tenant=Tenant("other"), **newcomer)
    sim.run_until(1)
    assert first_token_s(sim, late) < 0.05


def test_buffered_streams_keep_their_pace_with_more_adapters_than_a_step_takes():
    sim = roomy(slots=4, max_loras=2)
    streams = [sim.add(output_length=200, lora_id=each, **PACED) for each in (1, 2)]
    sim.run_until(0.5)
    streams.append(sim.add(output_length=200, lora_id=3, **PACED))
    for each in (4, 5):
        sim.add(output_length=1000, lora_id=each)
    sim.drain()
    assert all(map(sim.met_targets, streams))


@pytest.mark.parametrize("seed", range(20))
def test_limit_holds_and_every_request_finishes(seed):
    rng = random.Random(seed)
    limits = {"max_loras": rng.randint(1, 3), "max_starvation_s": rng.choice([0.05, 60]), "starvation_share": 0.3}
    sim = Simulation(slots=5, step_tokens=16, blocks=rng.choice([20, 200]), overlap=seed % 2, **limits)
    sim.checks_reads, to_add = not sim.overlap, 100
    while to_add or sim.live:
        for _ in range(min(to_add, rng.choice([0, 0, 1, 90 * (seed == 0)]))):
            lora_id, targets = rng.randint(0, 6), rng.choice([{}, {}, PACED])
            shared = {"prefix": range(8), "scope": bytes([lora_id]), "lora_id": lora_id}
            sim.add(rng.randint(1, 20), rng.randint(1, 20), rng.randint(0, 3), **shared, **targets)
            to_add -= 1
        plan = sim.plan()
        assert len({chunk.lora_id for chunk in plan.chunks} - {0}) <= limits["max_loras"] + bool(plan.starved)
        assert sim.now_s < 100
        sim.finish(plan)
    assert sim.outputs == sim.expected
