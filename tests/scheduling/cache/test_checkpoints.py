"""Caches with sliding windows and recurrent states. The simulation checks all that each chunk reads."""

import math
import random
from collections import Counter

import pytest
from random_traffic import random_traffic
from simulation import ECHO, Simulation

from headway.scheduling.limits import CacheCosts, SwapLimits

HYBRID = CacheCosts(state_blocks=3)
MIXED_WINDOWS = CacheCosts(windows=(8, 8))
ONLY_WINDOWS = CacheCosts(keeps_all=False, windows=(8,))
KINDS = {"hybrid": HYBRID, "mixed windows": MIXED_WINDOWS, "only windows": ONLY_WINDOWS}
ODD_KINDS = CacheCosts(windows=(1, 11), state_blocks=1), CacheCosts(keeps_all=False, windows=(3, 14))
TEXT = list(range(1000, 1400))
each_kind = pytest.mark.parametrize("cache", KINDS.values(), ids=KINDS)


def held_by(sequence):
    states = *sequence.states.at.values(), *sequence.states.spare
    windows = (table.blocks[table.first :] for table in sequence.windows)
    return [block for blocks in (sequence.blocks, *windows, *states) for block in blocks]


def run(simulation, prompt, output_length=6, **settings):
    sequence = simulation.add(len(prompt), output_length, prefix=prompt, scope=b"all", **settings)
    simulation.drain()
    assert simulation.outputs[sequence.id] == simulation.expected[sequence.id]
    return sequence


@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_gets_the_tokens_of_lone_runs_makes_progress_and_leaks_nothing(seed):
    def check(simulation, before, plan):
        memory, live = simulation.scheduler._kv_cache, simulation.live.values()
        pool, held = memory.pool, Counter(block for each in live for block in held_by(each))
        assert held == {number: block.holders for number, block in enumerate(pool.blocks) if block.holders}
        assert sorted([*held, *pool._draining, *pool._blank, *pool.cached]) == list(range(len(pool.blocks)))
        assert pool.free == pool.size - len(held) - pool.draining
        assert not any(pool.blocks[number].written for number in memory.host_tier.unsaved)
        assert plan or plan.moves or all(each.paused for each in live) or (simulation.overlap and simulation.in_flight)
        assert all(chunk.token_ids for chunk in plan.chunks)
        for chunk in plan.chunks:  # the runners rely on this
            first, earlier = tables.get(chunk.sequence_id, (None, ()))
            for table, then in zip(chunk.tables, earlier, strict=True) if first is chunk.blocks else ():
                assert table[: len(then)] == then
            tables[chunk.sequence_id] = chunk.blocks, list(map(list, chunk.tables))

    rng, tables = random.Random(seed), {}
    cache, size = [*KINDS.values(), *ODD_KINDS][seed // 2 % 5], rng.choice([1, 4])
    blocks = cache.least_blocks(rng.choice([6, 40]), size) + rng.choice([0, 3, 30, 200])
    simulation = random_traffic(seed, check, remembered=6, cache=cache, blocks=blocks, block_size=size)
    assert simulation.finished
    assert all(simulation.outputs[each.id] == simulation.expected[each.id] for each in simulation.finished)
    assert simulation.scheduler.load.kv_usage == 0


@each_kind
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("length", range(48, 53))
def test_next_turn_that_rewrites_the_generation_prompt_computes_only_from_the_block_where_it_differs(
    cache, overlap, length
):
    simulation = Simulation(cache=cache, overlap=overlap, step_tokens=13)
    run(simulation, TEXT[:length], output_length=30, generation_prompt_tokens=6)
    for same in (length - 6, length - 2):
        assert run(simulation, TEXT[:same] + [same] * 9).cached_tokens == same - same % 4


@each_kind
@pytest.mark.parametrize("draft_tokens", [0, 5])
def test_next_turn_that_repeats_the_answer_goes_on_from_its_last_block(cache, draft_tokens):
    simulation = Simulation(cache=cache, draft_tokens=draft_tokens)
    first = run(simulation, [ECHO, 1, 2, 3] * 5, output_length=42)
    assert run(simulation, [*first.token_ids, 7, 7, 7]).cached_tokens == 60
    assert (simulation.scheduler.load.accepted > 0) == bool(draft_tokens)


@each_kind
def test_prompts_that_begin_alike_share_that_beginning_from_the_third_on(cache):
    simulation = Simulation(cache=cache, blocks=300)
    hits = [run(simulation, TEXT[:42] + [number] * 30).cached_tokens for number in range(4)]
    assert hits == [0, 0 if cache.state_blocks else 40, 40, 40]


@each_kind
@pytest.mark.parametrize("overlap", [False, True])
def test_choices_compute_their_prompt_once(cache, overlap):
    simulation = Simulation(cache=cache, overlap=overlap, slots=4)
    for _ in range(4):
        simulation.add(50, 1, prefix=TEXT, scope=b"all")
    simulation.drain()
    assert simulation.tokens_computed == 50 + 3 * 2


@each_kind
def test_flood_of_a_worse_priority_leaves_a_conversations_checkpoint_cached(cache):
    simulation = Simulation(cache=cache, blocks=80, slots=4, step_tokens=16)
    run(simulation, TEXT[:50], output_length=40)
    for _ in range(20):
        simulation.add(40, 20, priority=5, scope=b"all")
    simulation.drain()
    assert run(simulation, TEXT[:60]).cached_tokens == 48


@each_kind
def test_long_answer_evicts_older_conversations_before_its_own_prompts_checkpoint(cache):
    simulation = Simulation(cache=cache, blocks=200)
    for chat in range(3):
        prompt = [5000 + chat] * 50
        run(simulation, prompt, output_length=400)
        assert run(simulation, prompt + [9] * 20, output_length=400).cached_tokens == 48


@each_kind
def test_checkpoint_comes_back_from_the_host_tier(cache):
    simulation = Simulation(cache=cache, blocks=40, swap=SwapLimits(500, 0, keeps_prefixes=True))
    run(simulation, TEXT[:50])
    for start in range(100, 400, 50):
        run(simulation, TEXT[start : start + 50])
    assert run(simulation, TEXT[:50] + [7] * 5).cached_tokens == 48


@each_kind
@pytest.mark.parametrize("swap_blocks", [0, 100])
def test_victim_comes_back_from_swap_or_is_computed_again(cache, swap_blocks):
    simulation = Simulation(cache=cache, blocks=cache.least_blocks(60, 4), swap=SwapLimits(swap_blocks))
    victim = simulation.add(40, 20, priority=5)
    while len(simulation.outputs[victim.id]) < 9:
        simulation.step()
    simulation.add(40, 20)
    simulation.drain()
    assert victim.preemptions
    assert simulation.outputs[victim.id] == simulation.expected[victim.id]
    assert simulation.tokens_computed == 2 * 59 + (0 if swap_blocks else 48)


@pytest.mark.parametrize("overlap", [False, True])
def test_sequence_of_eight_windows_holds_one_block_more_than_its_window_and_finishes_in_that_much(overlap):
    cache, most = CacheCosts(keeps_all=False, windows=(64,)), 0
    for blocks in (1000, 5):
        simulation = Simulation(cache=cache, blocks=blocks, block_size=16, overlap=overlap)
        sequence = simulation.add(8 * 64, 100, scope=b"all")
        while simulation.live:
            simulation.step()
            most = max(most, len(held_by(sequence)) if sequence.released_s else 0)
        assert (sequence.preemptions, simulation.outputs[sequence.id]) == (0, simulation.expected[sequence.id])
    assert most == math.ceil(1.25 * 64 / 16)
