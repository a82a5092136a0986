"""The limit on how many adapters run at once."""

import random

import pytest
from simulation import Simulation

from headway.scheduling.listing import list_queue


def test_urgent_request_displaces_the_adapter_that_only_the_worst_use():
    sim = Simulation(slots=8, blocks=1000, max_loras=2)
    shared = [sim.add(priority=priority, lora_id=1) for priority in (1, 9)]
    worst = [sim.add(priority=5, lora_id=2) for _ in range(2)]
    sim.run_until(0.1)
    urgent = sim.add(priority=0, lora_id=3, output_length=3)
    assert urgent.id in sim.step()
    assert [each.has_slot for each in shared + worst] == [True, True, False, False]
    sim.drain()
    assert sim.outputs == sim.expected


def test_others_go_past_a_request_that_waits_for_an_adapter_of_its_equals():
    sim = Simulation(slots=8, max_loras=1)
    first, blocked, base, same = (sim.add(lora_id=each) for each in (1, 2, 0, 1))
    assert sim.step().keys() == {first.id, base.id, same.id}
    assert list_queue(sim.scheduler, {blocked.id}, 0, 1)[0].reason == "lora"


def test_a_blocked_request_does_not_hide_an_urgent_one_behind_it():
    sim = Simulation(slots=2, max_loras=1)
    sim.add(lora_id=1), sim.add(priority=9)
    sim.run_until(0.1)
    _, base = sim.add(lora_id=2), sim.add()
    assert base.id in sim.step()


def test_a_stream_of_requests_for_the_resident_adapter_does_not_keep_another_out():
    sim = Simulation(slots=3, max_loras=1)
    sim.add(lora_id=1, output_length=5)
    blocked = sim.add(lora_id=2, output_length=5)
    for number in range(40):
        sim.add(lora_id=1, output_length=5 + number % 3)
    sim.drain()
    assert sim.finished.index(blocked) <= 4


@pytest.mark.parametrize("seed", range(20))
def test_limit_holds_and_every_request_finishes(seed):
    rng = random.Random(seed)
    limits = {"max_loras": rng.randint(1, 3), "max_starvation_s": rng.choice([0.05, 60]), "starvation_share": 0.3}
    sim = Simulation(slots=5, step_tokens=16, blocks=rng.choice([20, 200]), overlap=seed % 2, **limits)
    to_add, lora_ids = 100, set()
    while to_add or sim.live:
        for _ in range(min(to_add, rng.choice([0, 0, 1, 90 * (seed == 0)]))):
            sim.add(rng.randint(1, 20), rng.randint(1, 20), rng.randint(0, 3), lora_id=rng.randint(0, 6))
            to_add -= 1
        plan = sim.plan()
        running = {each.lora_id for each in sim.scheduler.ranking.running} - {0}
        lora_ids = {chunk.lora_id for chunk in plan.chunks} - {0}
        assert len(running) <= limits["max_loras"] >= len(lora_ids) - bool(plan.starved)
        assert sim.now_s < 100
        sim.finish(plan)
    assert sim.outputs == sim.expected
