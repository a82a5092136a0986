"""Blocks that sequences share, and those that stay cached after them. A block has 4 tokens here."""

import math

import pytest
from simulation import Simulation

from headway.scheduling.cache.eviction import STALE_S
from headway.scheduling.limits import SwapLimits
from headway.scheduling.sequence import Tenant

SYSTEM = {"prefix": range(1000, 1040), "scope": b""}


def topic(number):
    return {"prefix": range(1000 * number, 1000 * number + 999), "scope": b""}


def cached_tokens(simulation, prompt_length, priority=0, **settings):
    """Runs one more sequence, for a single token."""
    sequence = simulation.add(prompt_length, 1, priority, **settings)
    simulation.drain()
    assert simulation.outputs[sequence.id] == simulation.expected[sequence.id]
    return sequence.cached_tokens


@pytest.mark.parametrize(("prompt_length", "cached"), [(3, 0), (12, 8), (13, 12), (50, 40)])
def test_whole_blocks_of_a_common_prefix_are_reused_but_never_the_last_token(prompt_length, cached):
    simulation = Simulation()
    assert cached_tokens(simulation, 45, **SYSTEM) == 0
    assert cached_tokens(simulation, prompt_length, **SYSTEM) == cached
    assert simulation.tokens_computed == 45 + prompt_length - cached
    assert simulation.scheduler.load.kv_usage == 0


@pytest.mark.parametrize(("first", "second"), [(b"a", b"b"), (None, None), (b"", None), (None, b"")])
def test_nothing_is_shared_across_scopes_or_without_one(first, second):
    simulation = Simulation()
    assert [cached_tokens(simulation, 20, prefix=range(20), scope=scope) for scope in (first, second)] == [0, 0]


def test_equal_block_after_a_different_beginning_is_no_hit():
    simulation = Simulation()
    for prefix in ([1] * 4 + [2] * 4, [3] * 4 + [4] * 4):
        cached_tokens(simulation, 9, prefix=prefix, scope=b"")
    assert cached_tokens(simulation, 9, prefix=[1] * 4 + [4] * 4, scope=b"") == 4


@pytest.mark.parametrize("overlap", [False, True])
def test_next_turn_of_a_chat_reuses_the_answer(overlap):
    simulation = Simulation(overlap=overlap)
    turn = simulation.add(6, 15, scope=b"")
    simulation.drain()
    assert cached_tokens(simulation, 30, prefix=turn.token_ids, scope=b"") == 20


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("step_tokens", [7, 1000])
def test_sequences_that_arrive_together_compute_and_hold_their_prefix_once(overlap, step_tokens):
    simulation = Simulation(slots=8, step_tokens=step_tokens, blocks=10 + 8 * 3, overlap=overlap)
    sequences = [simulation.add(42, 10, **SYSTEM) for _ in range(8)]
    while not simulation.finished:
        simulation.step()
    assert all(simulation.outputs[each.id] for each in sequences[:7])
    simulation.drain()
    assert [each.cached_tokens for each in sequences] == [0] + [40] * 7
    assert (simulation.tokens_computed, simulation.outputs) == (40 + 8 * 11, simulation.expected)


def test_sequences_that_wait_for_their_prefix_leave_the_step_to_others():
    simulation = Simulation(slots=3)
    first, second, other = simulation.add(42, **SYSTEM), simulation.add(42, **SYSTEM), simulation.add(5)
    assert simulation.step() == {first.id: 42, other.id: 5}
    assert simulation.step() == {first.id: 1, other.id: 1, second.id: 2}


def test_tenants_take_turns_at_a_prefix_that_they_share():
    simulation = Simulation(step_tokens=8)
    for name in "ab":
        simulation.add(41, 1, tenant=Tenant(name, weight=100), **SYSTEM)
    simulation.drain()
    assert (simulation.tokens_computed, simulation.outputs) == (42, simulation.expected)


def test_next_sequence_goes_on_with_the_prefix_when_the_first_is_aborted():
    simulation = Simulation(step_tokens=10)
    first, second = (simulation.add(42, 1, **SYSTEM) for _ in range(2))
    simulation.step()
    simulation.abort(first)
    simulation.drain()
    assert (second.cached_tokens, simulation.outputs[second.id]) == (8, simulation.expected[second.id])


def test_better_priority_takes_over_a_prefix_instead_of_waiting_for_it():
    simulation = Simulation(step_tokens=20)
    bulk = simulation.add(42, priority=1, **SYSTEM)
    simulation.step()
    urgent = simulation.add(42, 1, **SYSTEM)
    assert [simulation.step() for _ in range(3)] == [{urgent.id: 20}, {urgent.id: 2}, {bulk.id: 2}]


def test_abandoned_step_leaves_nothing_in_the_cache():
    simulation = Simulation(step_tokens=20)
    bulk = simulation.add(42, **SYSTEM)
    simulation.step()
    simulation.plan()
    simulation.abandon()
    simulation.abort(bulk)
    assert cached_tokens(simulation, 42, **SYSTEM) == 20


def test_victim_gets_back_what_is_still_cached_and_reports_no_hit():
    simulation = Simulation(blocks=6)
    victim = simulation.add(19, 3, priority=1, scope=b"")
    simulation.step()
    urgent = simulation.add(12, 1)
    assert [simulation.step(), simulation.step()] == [{urgent.id: 12}, {victim.id: 8}]
    assert (victim.preemptions, victim.cached_tokens) == (1, 0)


def test_only_what_is_no_longer_cached_comes_back_from_swap():
    simulation = Simulation(blocks=6, swap=SwapLimits(10))
    simulation.add(19, 3, priority=1, scope=b"")
    simulation.step()
    simulation.add(12, 1)
    simulation.step()
    simulation.finish(plan := simulation.plan())
    assert (len(plan.transfers), len(plan.chunks[0].token_ids)) == (2, 1)


@pytest.mark.parametrize(("prompt_length", "preemptions"), [(5, [0, 0, 1]), (9, [0, 1, 1]), (13, [0, 0, 0])])
def test_eviction_counts_only_the_blocks_that_it_would_free(prompt_length, preemptions):
    simulation = Simulation(slots=9, blocks=14, prompts_run_alone=False)
    holders = [simulation.add(41, 3, priority, **SYSTEM) for priority in (-1, 1, 2)]
    simulation.step()
    simulation.add(prompt_length, 1)
    simulation.step()
    assert [each.preemptions for each in holders] == preemptions


def test_cache_gives_up_the_worst_priority_then_the_least_recently_used_and_tails_first():
    def cached_after_taking(blocks, number):
        simulation = Simulation(blocks=7)
        for each, priority in [(1, 0), (2, 0), (3, 5), (1, 9)]:
            cached_tokens(simulation, 9, priority, **topic(each))
        cached_tokens(simulation, 4 * (blocks + 1))
        return cached_tokens(simulation, 9, **topic(number))

    assert [cached_after_taking(1, number) for number in (1, 2, 3)] == [8, 8, 4]
    assert [cached_after_taking(3, number) for number in (1, 2, 3)] == [8, 4, 0]


@pytest.mark.parametrize(("idle_s", "cached"), [(STALE_S - 1, 0), (STALE_S + 1, 8)])
def test_good_priority_protects_a_block_only_for_a_while(idle_s, cached):
    simulation = Simulation(blocks=5)
    cached_tokens(simulation, 9, -1, **topic(1))
    simulation.run_until(idle_s)
    assert [cached_tokens(simulation, 9, **topic(number)) for number in (2, 3, 2)] == [0, 0, cached]


@pytest.mark.parametrize(("allowance", "resident", "oldest_kept"), [(4, 3 + 2, 8), (7, 7, 7)])
def test_cached_blocks_stay_within_their_allowance_or_half_of_it_beyond_the_peak(allowance, resident, oldest_kept):
    simulation = Simulation(cache_allowance=allowance)
    for number in range(1, 10):
        cached_tokens(simulation, 9, **topic(number))
    assert len(simulation.scheduler._kv_cache.pool.blocks) == resident
    assert [cached_tokens(simulation, 9, **topic(number)) for number in (oldest_kept, oldest_kept - 1)] == [8, 0]


@pytest.mark.parametrize(("allowance", "holders", "resident"), [(16, 2, 16), (math.inf, 12, 36), (0, 12, 36)])
def test_stalled_readers_lose_their_kv_before_the_cache_outgrows_its_allowance(allowance, holders, resident):
    simulation, stalled = Simulation(blocks=100, cache_allowance=allowance), []
    for number in range(1, 13):
        stalled.append(simulation.add(9, 3, **topic(number)))
        while not stalled[-1].decoding:
            simulation.step()
        simulation.scheduler.set_paused(stalled[-1].id, True)
    assert sum(bool(each.blocks) for each in stalled) == holders
    assert len(simulation.scheduler._kv_cache.pool.blocks) == resident
    for each in stalled:
        simulation.scheduler.set_paused(each.id, False)
    simulation.drain()
    assert simulation.outputs == simulation.expected


def test_target_that_only_the_cache_brings_within_reach_is_not_hopeless():
    simulation = Simulation(slots=1, blocks=1000)
    cached_tokens(simulation, 500, **topic(1))
    simulation.add()
    hurried = simulation.add(500, first_token_s=0.1, **topic(1))
    assert simulation.step() == {hurried.id: 4}
