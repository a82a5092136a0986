"""Prefixes that move to host memory and back. A block has 4 tokens here, and takes half a token's time to copy."""

import pytest
from simulation import Simulation

from headway.scheduling.cache.eviction import STALE_S
from headway.scheduling.limits import SwapLimits
from headway.scheduling.policy.copies import COPY_SHARE, RESTORE_SHARE

BLOCKS, BULK, BLOCK_S = 50, 10, 0.0005


def with_tier(host_blocks=1000, **limits):
    return Simulation(**{"blocks": BLOCKS, "swap": SwapLimits(host_blocks, 1, keeps_prefixes=True)} | limits)


def add(simulation, topic, length=197, priority=0, output_length=1, scope=b"", **targets):
    """By default, its prompt fills the device."""
    prefix = range(1000 * topic, 1000 * topic + length)
    return simulation.add(length, output_length, priority, prefix=prefix, scope=scope, **targets)


def run(simulation, *arguments, **settings):
    """Runs one more sequence to its end, and returns how many of its tokens were cached."""
    sequence = add(simulation, *arguments, **settings)
    while sequence.id in simulation.live:
        simulation.step()
    assert simulation.outputs[sequence.id] == simulation.expected[sequence.id]
    return sequence.cached_tokens


def plans_until_done(simulation, sequence):
    plans = []
    while sequence.id in simulation.live:
        plans.append(simulation.plan())
        simulation.finish(plans[-1])
    return plans


def copies(plan, *, to_host):
    return sum(each.to_host == to_host for each in plan.transfers)


@pytest.mark.parametrize("overlap", [False, True])
def test_evicted_prefixes_come_back_and_count_as_cached(overlap):
    simulation = with_tier(overlap=overlap)
    assert [run(simulation, topic) for topic in (1, 2, 3, 1, 2, 3)] == [0, 0, 0, 196, 196, 196]
    assert simulation.tokens_computed == 3 * 197 + 3


def test_scopes_stay_apart_on_the_host():
    simulation = with_tier()
    assert [run(simulation, 1, scope=scope) for scope in (b"a", b"b", None, b"c", b"a")] == [0, 0, 0, 0, 196]


def test_prefix_that_is_partly_on_the_device_gets_only_the_rest_from_the_host():
    simulation = with_tier()
    run(simulation, 1), run(simulation, 2, 80, scope=None)
    again = add(simulation, 1)
    (plan,) = plans_until_done(simulation, again)
    assert (again.cached_tokens, copies(plan, to_host=False)) == (196, 19)


def test_block_that_the_host_still_has_is_not_copied_again():
    simulation = with_tier()
    for topic in (1, 2, 1):
        run(simulation, topic)
    (plan,) = plans_until_done(simulation, add(simulation, 2))
    assert (copies(plan, to_host=False), copies(plan, to_host=True)) == (49, 0)


def test_long_prompt_spreads_its_copies_over_its_steps():
    simulation = with_tier(step_tokens=20)
    run(simulation, 1)
    copied = [copies(plan, to_host=True) for plan in plans_until_done(simulation, add(simulation, 2))]
    assert (sum(copied), max(copied)) == (49, 5)


def test_prefix_is_found_between_its_eviction_and_its_copy():
    simulation = with_tier(step_tokens=60)
    run(simulation, 1)
    add(simulation, 2, priority=BULK)
    simulation.step()
    assert run(simulation, 1) == 196


def test_full_host_gives_up_the_ends_of_its_oldest_prefix():
    simulation = with_tier(host_blocks=60)
    run(simulation, 1), run(simulation, 2), run(simulation, 3, scope=None)
    assert run(simulation, 1) == 4 * (60 - 49)


@pytest.mark.parametrize("evicted_priority", [0, BULK], ids=["its own priority's", "bulk work's"])
def test_urgent_request_pays_little_for_copying_out_the_blocks_of_others(evicted_priority):
    simulation = with_tier()
    run(simulation, 1, priority=evicted_priority)
    add(simulation, 2, priority=BULK)
    for plan in plans_until_done(simulation, add(simulation, 3)):
        assert 0 < copies(plan, to_host=True) * BLOCK_S <= COPY_SHARE * simulation.seconds_for(plan)


def test_step_that_cannot_copy_all_keeps_the_start_of_a_prefix():
    simulation = with_tier(step_tokens=200)
    run(simulation, 1, priority=BULK), run(simulation, 2)
    assert run(simulation, 1, priority=BULK) == pytest.approx(4 * COPY_SHARE * 0.2 / BLOCK_S, abs=5)


def test_bulk_prompt_saves_a_better_prefix_in_the_time_that_a_stream_leaves_it():
    simulation = with_tier(blocks=BLOCKS + 10, max_step_s=0.05)
    run(simulation, 1)
    add(simulation, 2, 3, output_length=30, streamed=True)
    for plan in plans_until_done(simulation, add(simulation, 3, priority=BULK)):
        assert simulation.seconds_for(plan) + len(plan.transfers) * BLOCK_S <= 0.05 * (1 + COPY_SHARE)
    simulation.drain()
    assert run(simulation, 1) == 196


def test_bulk_restore_keeps_to_the_time_that_a_stream_leaves_it():
    simulation = with_tier(blocks=BLOCKS + 10, step_tokens=1000, max_step_s=0.025)
    run(simulation, 1, priority=BULK), run(simulation, 2, 237, priority=BULK)
    add(simulation, 3, 3, output_length=30, streamed=True)
    plans = plans_until_done(simulation, bulk := add(simulation, 1, priority=BULK))
    assert bulk.cached_tokens == 196
    assert max(simulation.seconds_for(plan) + len(plan.transfers) * BLOCK_S for plan in plans) <= 0.025 * 1.05


def test_bulk_restore_comes_in_small_parts_while_a_better_priority_may_arrive():
    simulation = with_tier()
    run(simulation, 1), run(simulation, 2, priority=BULK), run(simulation, 3, priority=BULK)
    plans = plans_until_done(simulation, bulk := add(simulation, 2, priority=BULK))
    assert (bulk.cached_tokens, max(copies(plan, to_host=False) for plan in plans)) == (196, RESTORE_SHARE * 100)


def test_bulk_restore_stays_out_of_an_urgent_prompt_s_step():
    simulation = with_tier(blocks=BLOCKS + 10)
    run(simulation, 1, priority=BULK), run(simulation, 2, 237, priority=BULK)
    add(simulation, 1, priority=BULK)
    (plan,) = plans_until_done(simulation, add(simulation, 3, 20))
    assert copies(plan, to_host=False) == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("priorities", [[BULK] * 20, range(BULK, BULK + 20)], ids=["one priority", "many"])
def test_conversation_outlasts_a_flood_on_the_host(overlap, priorities):
    simulation = with_tier(host_blocks=60, overlap=overlap)
    run(simulation, 1)
    for topic, priority in enumerate(priorities, start=2):
        add(simulation, topic, priority=priority)
    simulation.drain()
    assert run(simulation, 1) == 196


def test_conversation_that_has_come_back_outlasts_a_flood_of_its_own_priority():
    simulation = with_tier(host_blocks=100)
    for topic in (1, 2, 1, *range(3, 12)):
        run(simulation, topic)
    assert run(simulation, 1) == 196


@pytest.mark.parametrize(("idle_s", "cached"), [(STALE_S - 10, 0), (STALE_S + 1, 196)])
def test_good_priority_keeps_worse_ones_off_the_host_only_for_a_while(idle_s, cached):
    simulation = with_tier(host_blocks=49)
    run(simulation, 1), run(simulation, 2, scope=None)
    simulation.run_until(simulation.now_s + idle_s)
    run(simulation, 3, priority=BULK), run(simulation, 4, priority=BULK, scope=None)
    assert run(simulation, 3, priority=BULK) == cached


@pytest.mark.parametrize(("prefix_priority", "is_swapped"), [(BULK, True), (0, False)])
def test_swapped_sequence_takes_the_place_of_prefixes_but_for_protected_ones(prefix_priority, is_swapped):
    simulation = with_tier(host_blocks=50, step_tokens=200)
    run(simulation, 1, priority=prefix_priority)
    victim = add(simulation, 2, 190, BULK, output_length=5, scope=None)
    simulation.step()
    simulation.scheduler.set_paused(victim.id, True)
    run(simulation, 3, priority=BULK, scope=None)
    assert bool(victim.host_blocks) == is_swapped
    assert (run(simulation, 1, priority=prefix_priority) == 196) != is_swapped


def test_swapped_sequence_s_blocks_are_not_copied_a_second_time():
    simulation = with_tier(step_tokens=200)
    victim = add(simulation, 1, 190, output_length=5)
    simulation.step()
    simulation.scheduler.set_paused(victim.id, True)
    (plan,) = plans_until_done(simulation, add(simulation, 2))
    assert copies(plan, to_host=True) == len(victim.host_blocks) == 48


def test_target_that_only_the_host_tier_brings_within_reach_is_not_hopeless():
    simulation = with_tier(slots=1, blocks=BLOCKS + 10)
    run(simulation, 1), run(simulation, 2, 237)
    add(simulation, 3, 3, output_length=30)
    hurried = add(simulation, 1, first_token_s=0.1)
    assert simulation.step() == {hurried.id: 1}


def test_cost_model_goes_on_learning_from_steps_with_a_few_copies():
    simulation = with_tier(swap=SwapLimits(1000, 0.2, keeps_prefixes=True), step_tokens=200)
    run(simulation, 1)
    before, simulation.machine = simulation.cost.weights, (0.020, 0.0, 0.002, 0.0, 0.0)
    (plan,) = plans_until_done(simulation, add(simulation, 2))
    assert (bool(plan.transfers), simulation.cost.weights != before) == (True, True)
