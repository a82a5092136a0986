"""What holds under random traffic."""

import math
from collections import Counter

import pytest
from random_traffic import random_traffic

from headway.scheduling.cache.host_tier import HostTier
from headway.scheduling.limits import SwapLimits
from headway.scheduling.listing import list_queue
from headway.scheduling.sequence import PLACEHOLDER


def running(simulation):
    return [each for each in simulation.live.values() if each.has_slot]


seeds = pytest.mark.parametrize("seed", range(40))


def check_blocks_are_shared_only_within_a_scope_and_prefix_and_none_leaks(simulation, before, plan):
    pool, swap = simulation.scheduler._kv_cache.pool, simulation.scheduler._kv_cache.swap
    held = Counter(block for sequence in simulation.live.values() for block in sequence.blocks)
    assert held == {number: block.holders for number, block in enumerate(pool.blocks) if block.holders}
    free = [*pool._blank, *pool.cached]
    assert sorted([*held, *pool._draining, *free]) == list(range(len(pool.blocks)))
    assert all(pool.blocks[block].key and pool.blocks[block].written for block in pool.cached)
    assert pool.free == pool.size - len(held) - pool.draining
    assert len(pool.blocks) <= min(pool.size, pool._most_in_use + simulation.limits.cache_allowance)
    assert pool.by_key == {block.key: number for number, block in enumerate(pool.blocks) if block.key}
    assert set(free).isdisjoint(block for each in simulation.in_flight for c in each.chunks for block in c.blocks)
    swapped = [block for sequence in simulation.live.values() for block in sequence.host_blocks]
    prefixes = simulation.scheduler._kv_cache.host_tier.contents
    assert sorted([*swapped, *prefixes, *swap._free]) == list(range(simulation.limits.swap.blocks))
    contents, size = {}, simulation.limits.block_size
    for each in simulation.live.values():
        assert len(each.block_keys) * size <= len(each.token_ids) - each.token_ids.count(PLACEHOLDER)
        for count, block in enumerate(each.blocks, start=1):
            content = each.cache_scope or each.id, each.token_ids[: count * size]
            assert contents.setdefault(block, content) == content


def check_step_makes_progress_within_its_limits(simulation, before, plan):
    # With overlap, the best sequence may have to wait for the step in flight.
    assert (
        plan or all(each.paused for each in simulation.live.values()) or (simulation.overlap and simulation.in_flight)
    )
    assert all(chunk.token_ids for chunk in plan.chunks)
    assert sum(len(chunk.token_ids) for chunk in plan.chunks) <= simulation.limits.step_tokens
    assert max(len(plan.chunks), len(running(simulation))) <= simulation.limits.slots
    assert len(running(simulation)) == simulation.scheduler.load.running
    assert not any(simulation.live[chunk.sequence_id].paused for chunk in plan.chunks)
    if any(chunk.drafted for chunk in plan.chunks):
        assert (list(simulation.in_flight), plan.may_overlap) == ([plan], False)
        assert all(len(chunk.token_ids) == 1 + chunk.drafted for chunk in plan.chunks)
        assert len(plan.chunks) == len(running(simulation))


def check_no_better_sequence_waits_behind_a_worse_one(simulation, before, plan):
    planned = [simulation.live[chunk.sequence_id] for chunk in plan.chunks]
    assert planned == sorted(planned, key=lambda each: each.priority)
    could_run = [
        each for each in simulation.live.values() if each not in planned and not before[each.id].awaits_last_token
    ]
    best = min(could_run, key=lambda each: each.claim, default=None)
    # Within a priority, those that had a slot go on.
    overtakers = [
        each
        for each in planned
        if best and each.claim > best.claim and (each.priority > best.priority or not before[each.id].had_slot)
    ]
    if overtakers:  # the only excuse is memory, and then no worse one may be admitted
        assert simulation.scheduler.memory_was_short
        assert all(before[each.id].held_kv for each in overtakers)
        pool = simulation.scheduler._kv_cache.pool
        rivals = [each for each in simulation.live.values() if each.blocks and each.priority <= best.priority]
        most_needed = sum(math.ceil(each.max_length / simulation.limits.block_size) for each in {*rivals, best})
        assert most_needed + len(rivals) >= pool.size or pool.draining


def check_victims_are_the_worst_and_yield_only_to_better_ones(simulation, before, plan):
    live = simulation.live.values()
    for victim in (each for each in live if each.preemptions > before[each.id].preemptions):
        assert any(each.claim < victim.claim for each in live)
        if not victim.blocks:
            assert all(each.claim < victim.claim for each in live if each.blocks and before[each.id].held_kv)
        elif not simulation.scheduler.memory_was_short:
            assert all(each.priority <= victim.priority for each in running(simulation))


@seeds
def test_every_step_is_sound_and_every_sequence_gets_the_tokens_of_a_lone_run(seed):
    def check(*step):
        check_blocks_are_shared_only_within_a_scope_and_prefix_and_none_leaks(*step)
        check_step_makes_progress_within_its_limits(*step)

    simulation = random_traffic(seed, check)
    load = simulation.scheduler.load
    assert (load.running, load.waiting, load.kv_usage) == (0, 0, 0)
    assert simulation.finished
    finished = {sequence.id for sequence in simulation.finished}
    for number, tokens in simulation.outputs.items():
        expected = simulation.expected[number]
        assert tokens == (expected if number in finished else expected[: len(tokens)])


@seeds
def test_better_sequences_run_first_and_yield_last(seed):
    def check(*step):
        check_no_better_sequence_waits_behind_a_worse_one(*step)
        check_victims_are_the_worst_and_yield_only_to_better_ones(*step)

    random_traffic(seed, check, plain=True)


@pytest.mark.parametrize("seed", range(12))
def test_host_tier_gives_back_the_right_kv_and_leaks_nothing(monkeypatch, seed):
    """The simulation compares every block that a chunk reads with its sequence's tokens."""
    host_blocks, restored, restore, scopes = [8, 15, 200][seed % 3], [], HostTier.restore, {}

    def restoring(tier, keys, *rest):
        restored.extend(found := restore(tier, keys, *rest))
        return found

    def check(simulation, before, plan):
        memory, live = simulation.scheduler._kv_cache, simulation.live.values()
        tier, swapped = memory.host_tier, [block for each in live for block in each.host_blocks]
        assert sorted([*swapped, *tier.cached, *memory.swap._free]) == list(range(host_blocks))
        assert tier._by_key == {tier.contents[number].key: number for number in tier.cached}
        assert len(tier.contents) == len(tier.cached)
        assert tier._unsaved_by_key == {each.key: number for number, each in tier.unsaved.items()}
        assert not any(memory.pool.blocks[number].written for number in tier.unsaved)
        assert all(
            scopes.setdefault(key, each.cache_scope) == each.cache_scope for each in live for key in each.block_keys
        )
        for each in live:  # the device's block tables rely on this
            blocks, earlier = tables.get(each.id, (None, []))
            assert each.blocks is not blocks or each.blocks[: len(earlier)] == earlier
            tables[each.id] = each.blocks, list(each.blocks)

    monkeypatch.setattr(HostTier, "restore", restoring)
    swap, tables = SwapLimits(host_blocks, [0, 0.3, 1.5, 3][seed // 3], keeps_prefixes=True), {}
    simulation = random_traffic(seed, check, remembered=12, swap=swap, blocks=12, block_size=4)
    assert restored
    assert all(simulation.outputs[each.id] == simulation.expected[each.id] for each in simulation.finished)
    memory = simulation.scheduler._kv_cache
    assert (memory.pool.free, memory.swap.free + len(memory.host_tier.cached)) == (12, host_blocks)


@seeds
def test_no_worse_priority_runs_while_a_better_one_could(seed):
    def check(simulation, before, plan):
        planned = {simulation.live[chunk.sequence_id] for chunk in plan.chunks}
        written = {chunk.blocks[chunk.start // simulation.limits.block_size] for chunk in plan.chunks}
        unplanned = simulation.scheduler.ranking.queue_of.keys() - planned
        left_out = [each for each in unplanned if written.isdisjoint(each.blocks)]  # else its prefix is under way
        booked_up = any(map(simulation.scheduler._deadlines.is_booked_up_for, left_out))
        if planned and left_out and not (simulation.scheduler.memory_was_short or booked_up):
            assert max(each.level for each in planned) <= min(each.level for each in left_out)

    random_traffic(seed, check, max_starvation_s=math.inf)


@seeds
def test_without_priorities_and_targets_both_policies_make_the_same_plans(seed):
    def plans(fcfs):
        made = []
        guard = {"max_starvation_s": 0.01, "starvation_share": 0.5}
        random_traffic(seed, lambda *arguments: made.append(arguments[-1]), plain=True, fcfs=fcfs, **guard)
        return made

    assert any(under_fcfs := plans(fcfs=True))
    assert plans(fcfs=False) == under_fcfs


@pytest.mark.parametrize("seed", range(10))
def test_listing_shows_everyone_once_and_by_level(seed):
    def check(simulation, before, plan):
        listed = [simulation.live[each.sequence_id] for each in list_queue(simulation.scheduler, None, 0, 1000)]
        assert len(set(listed)) == len(listed)
        assert set(listed) >= {each for each in simulation.live.values() if not each.awaits_last_token}
        assert listed == sorted(listed, key=lambda each: (each.paused, 0 if each.paused else each.level))

    random_traffic(seed, check)
