"""Drives a `Simulation` with random traffic on random, mostly tiny, limits."""

import math
import random
from collections import namedtuple

from simulation import ECHO, Simulation

from headway.scheduling.limits import SwapLimits
from headway.scheduling.sequence import Tenant

Before = namedtuple("Before", ["preemptions", "awaits_last_token", "held_kv", "had_slot"])
TENANTS = [Tenant("a"), Tenant("b", 0.2), Tenant("c", 30)]
SCOPES = [None, b"rare", *[b"common"] * 4]


def random_traffic(seed, check, *, plain=False, remembered=3, **limits):
    """Calls check(simulation, before, plan) after each plan is made. `before` maps ids to their earlier state.

    Plain traffic has priorities and aborts alone, or with `fcfs` given, not even priorities. In other traffic, a prompt
    begins like one of the last few sequences, of which so many are `remembered`.
    """
    rng = random.Random(seed)
    has_priorities = "fcfs" not in limits and seed % 5 != 4
    drawn = dict(
        slots=rng.randint(1, 6),
        step_tokens=rng.choice([1, 3, 8, 50]),
        blocks=rng.choice([2, 5, 12, 60]),
        block_size=rng.choice([1, 4]),
        overlap=seed % 2 == 1,
        prompts_run_alone=(kind := rng.random()) < 0.5,
        first_token_delay=0.25 if kind < 0.75 else math.inf,
        swap=SwapLimits(rng.choice([0, 3, 100]), rng.choice([0, 0.9, 2]), keeps_prefixes=seed % 3 > 0),
        cache_allowance=rng.choice([0, 2, math.inf]),
        draft_tokens=rng.choice([0, 2, 8]),
        max_step_s=rng.choice([0.001, 0.025, 1]),
        fcfs=not has_priorities,
        **({} if plain else {"max_starvation_s": 0.2, "starvation_share": rng.choice([0.05, 0.6])}),
    )
    simulation = Simulation(**drawn | limits)
    simulation.checks_reads = True
    capacity = max(length for length in range(41) if simulation.limits.spare_blocks(length) >= 0)
    prefixes = [[ECHO, *(rng.randrange(3) for _ in range(capacity))]]
    for _ in range(250):
        while rng.random() < 0.25:
            prompt_length = rng.randint(1, capacity - 1)
            output_length = rng.randint(1, capacity - prompt_length)
            arrival_s = simulation.now_s - rng.choice([0, 0, 0, 0.05])
            extras = {"streamed": rng.random() < 0.5} | ({} if plain else random_extras(rng))
            if not plain:
                extras |= {
                    "prefix": rng.choice(prefixes[-remembered:])[: rng.randint(1, 60)],
                    "scope": rng.choice(SCOPES),
                }
            priority, stops = rng.randint(-2, 2) * has_priorities, rng.sample(range(50), 2)
            sequence = simulation.add(prompt_length, output_length, priority, arrival_s, stops, **extras)
            sequence.may_call_tools = sequence.id % 3 == 0
            if sequence.id % 2:
                simulation.scheduler.end_tool_wait(sequence.id - 9)
            prefixes.append(sequence.token_ids + simulation.expected[sequence.id])
        if simulation.live and rng.random() < 0.1:
            simulation.abort(rng.choice(list(simulation.live.values())))
        if simulation.live and not plain:
            meddle(simulation, rng, has_priorities)
        before = {
            each.id: Before(each.preemptions, each.awaits_last_token, each.holds_blocks, each.has_slot)
            for each in simulation.live.values()
        }
        plan = simulation.plan()
        check(simulation, before, plan)
        if plan and not (plain or simulation.overlap) and rng.random() < 0.1:
            simulation.abandon()
        elif plan and simulation.limits.cache.needs_checkpoints and rng.random() < 0.1:
            simulation.finish(plan, leaving=1)  # as a GPU's step in pieces does
            simulation.abandon()
        else:
            simulation.finish(plan)
    for number in simulation.live:
        simulation.scheduler.set_paused(number, False)
    simulation.drain()
    return simulation


def random_extras(rng):
    first_token_s, gap_s = (rng.choice([math.inf, math.inf, 0.001, 0.015, 0.1, 2, 500]) for _ in range(2))
    return {"tenant": rng.choice(TENANTS), "first_token_s": first_token_s, "gap_s": gap_s, "paced": rng.random() < 0.4}


def meddle(simulation, rng, has_priorities):
    number = rng.choice(list(simulation.live))
    if rng.random() < 0.3:
        simulation.scheduler.set_paused(number, rng.random() < 0.2)
    elif has_priorities and rng.random() < 0.1:
        simulation.scheduler.reprioritise(number, rng.randint(-2, 2))
