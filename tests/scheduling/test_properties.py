"""Random arrivals and aborts on random, mostly tiny, limits."""

import math
import random
from collections import namedtuple

import pytest
from simulation import Simulation

from headway.scheduling.swap import SwapLimits

Before = namedtuple("Before", ["preemptions", "awaits_last_token", "held_kv"])


def random_traffic(seed, check):
    """Calls check(simulation, before, plan) after each plan is made. `before` maps ids to their earlier state."""
    rng = random.Random(seed)
    is_fcfs = seed % 5 == 4
    simulation = Simulation(
        slots=rng.randint(1, 6),
        step_tokens=rng.choice([1, 3, 8, 50]),
        blocks=rng.choice([2, 5, 12, 60]),
        block_size=rng.choice([1, 4]),
        overlap=seed % 2 == 1,
        preempt_for_slots=not is_fcfs,
        prompts_run_alone=rng.random() < 0.5,
        swap=SwapLimits(rng.choice([0, 3, 100]), rng.choice([0, 0.9, 2])),
    )
    capacity = min(40, simulation.limits.blocks * simulation.limits.block_size)
    for step in range(250):
        while rng.random() < 0.25:
            prompt_length = rng.randint(1, capacity - 1)
            output_length = rng.randint(1, capacity - prompt_length)
            priority, arrival_s = (0, step) if is_fcfs else (rng.randint(-2, 2), step - rng.choice([0, 0, 0, 5]))
            simulation.add(prompt_length, output_length, priority, arrival_s, rng.sample(range(50), 2))
        if simulation.live and rng.random() < 0.1:
            simulation.abort(rng.choice(list(simulation.live.values())))
        before = {
            each.id: Before(each.preemptions, each.awaits_last_token, bool(each.blocks))
            for each in simulation.live.values()
        }
        plan = simulation.plan()
        check(simulation, before, plan)
        simulation.finish(plan)
    simulation.drain()
    return simulation


def running(simulation):
    return [each for each in simulation.live.values() if each in simulation.scheduler._running]


seeds = pytest.mark.parametrize("seed", range(80))


@seeds
def test_every_block_has_one_owner_and_none_leaks(seed):
    def check(simulation, before, plan):
        pool = simulation.scheduler._pool
        held = [block for sequence in simulation.live.values() for block in sequence.blocks]
        draining = [block for step in pool._steps for block in step.released]
        assert sorted(held + draining + pool._free) == list(range(pool.size))
        swapped = [block for sequence in simulation.live.values() for block in sequence.host_blocks]
        assert sorted(swapped + simulation.scheduler._swap._free) == list(range(simulation.limits.swap.blocks))
        users = {}
        for chunk in (chunk for each in simulation.in_flight for chunk in each.chunks):
            for block in chunk.blocks:
                assert users.setdefault(block, chunk.sequence_id) == chunk.sequence_id
                assert block not in pool._free

    load = random_traffic(seed, check).scheduler.load
    assert (load.running, load.waiting, load.kv_usage) == (0, 0, 0)


@seeds
def test_every_step_makes_progress_within_its_limits(seed):
    def check(simulation, before, plan):
        # With overlap, the best sequence may have to wait for the step in flight.
        assert plan or not simulation.live or (simulation.overlap and simulation.in_flight)
        assert all(chunk.token_ids for chunk in plan.chunks)
        assert sum(len(chunk.token_ids) for chunk in plan.chunks) <= simulation.limits.step_tokens
        assert len(plan.chunks) <= len(running(simulation)) <= simulation.limits.slots

    random_traffic(seed, check)


@seeds
def test_no_better_sequence_waits_behind_a_worse_one(seed):
    def check(simulation, before, plan):
        planned = [simulation.live[chunk.sequence_id] for chunk in plan.chunks]
        assert planned == sorted(planned, key=lambda each: each.rank)
        could_run = [
            each for each in simulation.live.values() if each not in planned and not before[each.id].awaits_last_token
        ]
        best = min(could_run, key=lambda each: each.rank, default=None)
        if not best or not (overtakers := [each for each in planned if each.rank > best.rank]):
            return
        # The only excuse: it lacks memory that evicting all worse ones wouldn't give, or that is about to be freed.
        limits, pool = simulation.limits, simulation.scheduler._pool
        held_by_better = sum(len(each.blocks) for each in simulation.live.values() if each.rank < best.rank)
        needed = math.ceil(len(best.token_ids) / limits.block_size)
        assert needed > limits.blocks - held_by_better or pool.draining
        assert all(before[each.id].held_kv for each in overtakers), "a worse one was admitted"

    random_traffic(seed, check)


@seeds
def test_victims_are_the_worst_and_yield_only_to_better_ones(seed):
    def check(simulation, before, plan):
        live = simulation.live.values()
        for victim in (each for each in live if each.preemptions > before[each.id].preemptions):
            assert any(each.rank < victim.rank for each in live)
            if victim.blocks:
                assert all(each.rank < victim.rank for each in running(simulation))
            else:
                assert all(each.rank < victim.rank for each in live if each.blocks and before[each.id].held_kv)

    random_traffic(seed, check)


@seeds
def test_every_sequence_gets_the_tokens_of_a_lone_run(seed):
    simulation = random_traffic(seed, lambda *_: None)
    assert simulation.finished
    finished = {sequence.id for sequence in simulation.finished}
    for number, tokens in simulation.outputs.items():
        expected = simulation.expected[number]
        assert tokens == (expected if number in finished else expected[: len(tokens)])
