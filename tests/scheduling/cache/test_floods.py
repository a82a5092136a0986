"""A flood of long prompts beside a conversation. A block has 4 tokens here, and the cache 200 blocks."""

import itertools
import math
import random

import pytest
from simulation import Simulation

from headway.scheduling.cache.eviction import STALE_S
from headway.scheduling.limits import SwapLimits

BLOCKS, BULK = 200, 10


class Conversation:
    def __init__(self, simulation, opening_tokens, priority=0):
        self.simulation, self.priority = simulation, priority
        self.history = []
        self.take_turn(opening_tokens)

    def take_turn(self, tokens=9):
        """Returns how many whole blocks of the earlier turns it had to compute again."""
        reusable = max(0, len(self.history) - 1) // 4
        turn = self.simulation.add(len(self.history) + tokens, 6, self.priority, prefix=self.history, scope=b"")
        while turn.id in self.simulation.live:
            self.simulation.step()
        self.history = turn.token_ids
        return reusable - turn.cached_tokens // 4


def flood(simulation, count, priority=BULK, seed=0, **settings):
    rng = random.Random(seed)
    priorities = itertools.count(BULK) if priority == "rising" else itertools.repeat(priority)
    return [
        simulation.add(rng.randint(60, 180), rng.randint(2, 60), next(priorities), scope=b"", **settings)
        for _ in range(count)
    ]


def most_running(simulation):
    most = 0
    while simulation.live:
        simulation.step()
        most = max(most, simulation.scheduler.load.running)
    return most


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("priority", [BULK, "rising"])
@pytest.mark.parametrize("size", [{"blocks": BLOCKS}, {"blocks": 5000, "cache_allowance": BLOCKS}], ids=str)
def test_conversations_keep_their_prefixes_through_a_flood(overlap, priority, size):
    simulation = Simulation(slots=8, overlap=overlap, prompts_run_alone=not overlap, **size)
    conversations = [Conversation(simulation, 120), Conversation(simulation, 200)]
    flood(simulation, 50, priority, stops=[99])
    for conversation in conversations * 4:
        simulation.run_until(simulation.now_s + 0.7)
        assert conversation.take_turn(20) == 0
    assert simulation.live
    simulation.drain()
    assert simulation.outputs == simulation.expected


def test_urgent_newcomer_takes_its_blocks_from_bulk_work_and_not_from_a_conversation():
    simulation = Simulation(slots=8, blocks=BLOCKS)
    conversation = Conversation(simulation, 300)
    bulk = [simulation.add(110, 10, BULK, scope=b"") for _ in range(4)]
    while not all(each.decoding for each in bulk):
        simulation.step()
    urgent = simulation.add(90, 1, -1)
    assert simulation.step() == {urgent.id: 90}
    assert ([each.preemptions for each in bulk], conversation.take_turn()) == ([0, 0, 0, 1], 0)


@pytest.mark.parametrize("system_prompt", [(), range(5000, 5040)], ids=["all different", "with a system prompt"])
def test_conversation_that_has_come_back_outlasts_a_flood_of_its_own_priority(system_prompt):
    simulation = Simulation(slots=8, blocks=BLOCKS)
    conversation = Conversation(simulation, 150)
    conversation.take_turn(70)
    flood(simulation, 30, priority=0, prefix=system_prompt)
    simulation.drain()
    assert conversation.take_turn() == 0


def test_old_conversations_leave_room_for_a_new_one():
    simulation = Simulation(blocks=BLOCKS)
    for _ in range(12):
        Conversation(simulation, 80).take_turn()
    newcomer = Conversation(simulation, 80)
    Conversation(simulation, 80)
    assert newcomer.take_turn() == 0


def test_prompt_that_fits_only_without_the_protected_prefixes_still_runs():
    simulation = Simulation(blocks=BLOCKS)
    Conversation(simulation, 300)
    simulation.add(output_length=40, priority=-1)
    large = [simulation.add(700, 2, BULK) for _ in range(2)]
    simulation.run_until(3)
    assert set(large) <= set(simulation.finished)


@pytest.mark.parametrize(("idle_s", "running"), [(STALE_S - 10, 4), (STALE_S + 1, 9)])
def test_better_priority_s_one_offs_keep_half_of_the_cache_at_most_and_only_for_a_while(idle_s, running):
    simulation = Simulation(slots=16, blocks=BLOCKS)
    flood(simulation, 20, priority=0)
    simulation.drain()
    simulation.run_until(simulation.now_s + idle_s)
    for _ in range(16):
        simulation.add(60, 30, BULK, scope=b"")
    assert most_running(simulation) == running


@pytest.mark.parametrize("cache_allowance", [math.inf, 0])
def test_flood_has_the_whole_cache_when_nothing_better_is_in_it(cache_allowance):
    simulation = Simulation(slots=16, blocks=BLOCKS, cache_allowance=cache_allowance)
    for _ in range(32):
        simulation.add(60, 30, BULK, scope=b"")
    assert most_running(simulation) == 9


def test_flood_leaves_headroom_for_a_priority_that_has_been_seen():
    simulation = Simulation(slots=999, step_tokens=999, blocks=640, overlap=True, prompts_run_alone=False)
    simulation.add(36, 1)
    simulation.drain()
    for _ in range(100):
        simulation.add(29, 4, BULK)
    simulation.step(), simulation.step(), simulation.step()
    urgent = simulation.add(36, 1)
    assert simulation.step()[urgent.id] == 36
    assert simulation.scheduler.load.preemptions == 0


def test_urgent_step_copies_nothing_to_swap():
    simulation = Simulation(blocks=BLOCKS, swap=SwapLimits(1000, 1))
    simulation.add(700, 50, BULK, scope=b"")
    simulation.run_until(0.9)
    urgent = simulation.add(100, 1)
    plan = simulation.plan()
    assert (plan.started, plan.transfers) == ((urgent.id,), ())
    simulation.finish(plan)
    simulation.drain()
    assert simulation.tokens_computed < 750 + 100 + 30  # the victim finds most of its KV in the cache


def test_swapped_sequence_does_not_come_back_in_an_urgent_prompt_s_step():
    simulation = Simulation(blocks=BLOCKS, swap=SwapLimits(1000, 1), prompts_run_alone=False)
    swapped = simulation.add(500, 50, BULK)
    simulation.run_until(0.7)
    simulation.scheduler.set_paused(swapped.id, True)
    simulation.add(500, 1, BULK)
    simulation.run_until(2)
    simulation.scheduler.set_paused(swapped.id, False)
    urgent = simulation.add(20, 1)
    assert [simulation.step(), simulation.step()] == [{urgent.id: 20}, {swapped.id: 1}]
