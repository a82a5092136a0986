import itertools
import random
import subprocess
import sys
from pathlib import Path

import pytest
from simulation import Simulation

from headway.scheduling.admission.controller import Ticket
from headway.scheduling.admission.forecast import Demand, Forecast
from headway.scheduling.admission.prefixes import PIECE_TOKENS, pieces_of
from headway.scheduling.admission.routing import Replica, choose, ticket_to_move
from headway.scheduling.cache.tool_waits import TOOL_WAIT_S

PROMPT = pieces_of(range(20 * PIECE_TOKENS), b"scope")  # 0.64 s of work
numbers = itertools.count()


def ticket(priority=0, choices=1):
    number = next(numbers)
    return Ticket(number, priority, arrival_s=number, choices=choices)


class Engine(Replica):
    def __init__(self, *priorities, slots=4, cache_tokens=10_000, holds=()):
        super().__init__(slots, cache_tokens, self)
        idle = Simulation(slots=slots, step_tokens=1000, blocks=10_000)
        self.speed = idle.scheduler.load.speed
        self.forecast, self.forecasts, self.tickets = Forecast(idle.limits, idle.scheduler.load), 0, []
        self.drop(self.take(ticket(), holds))
        for priority in priorities:
            self.take(ticket(priority))

    def wait_s(self, priority, tenant):
        self.forecasts += 1
        return self.forecast.wait_s(priority, tenant)

    def take(self, new, pieces=(), prompt_tokens=10):
        self.admit(new)
        self.remember(pieces)
        self.forecast.put(Demand(new.id, new.priority, new.tenant, prompt_tokens, 100))
        self.tickets.append(new)
        return new

    def drop(self, old):
        self.release(old)
        self.forecast.discard(old.id)
        self.tickets.remove(old)


def test_request_goes_where_its_own_priority_waits_least():
    bulky, busy = Engine(*[1] * 50), Engine(*[0] * 5)
    assert choose([bulky, busy], ticket(0), []) is bulky
    assert choose([bulky, busy], ticket(1), []) is busy


def test_prefix_decides_only_while_waits_are_close():
    idle, holder = Engine(), Engine(0, holds=PROMPT)
    assert choose([idle, holder], ticket(), PROMPT) is holder
    holder.take(ticket(), prompt_tokens=1000)
    assert choose([idle, holder], ticket(), PROMPT) is idle


def test_replica_is_known_to_keep_a_prompt_that_waits_for_a_tool_through_a_flood_for_a_while():
    holder = Engine(cache_tokens=1000, holds=PROMPT)
    holder.expect_next_turn(PROMPT, now_s=holder.take(ticket()).arrival_s)
    holder.take(ticket(), pieces_of(range(2000), b"bulk"))
    next_turn = pieces_of([*range(20 * PIECE_TOKENS - 5), *[0] * 100], b"scope")
    assert choose([Engine(), holder], ticket(-1), next_turn) is holder
    holder.take(Ticket(next(numbers), 0, arrival_s=next(numbers) + TOOL_WAIT_S))
    assert holder.pieces_held(next_turn) == 0


def test_holder_of_a_prefix_is_found_among_many_with_few_forecasts():
    engines = [*(Engine() for _ in range(99)), Engine(0, holds=PROMPT)]
    assert choose(engines, ticket(), PROMPT) is engines[-1]
    assert sum(engine.forecasts for engine in engines) < 10


def test_burst_of_urgent_requests_is_spread_out():
    engines = [Engine(*[1] * count) for count in range(20)]
    for _ in engines:
        choose(engines, urgent := ticket(-1), []).take(urgent)
    assert [engine.rivals_of(-1) for engine in engines] == [1] * 20


def test_hot_prefix_spreads_before_anyone_waits_for_a_slot():
    engines = [Engine() for _ in range(10)]
    for _ in range(40):
        choose(engines, new := ticket(), PROMPT).take(new, PROMPT)
    assert [engine.sequences for engine in engines] == [4] * 10


def test_prefixes_match_only_from_the_start_and_within_a_scope():
    tokens = list(range(4 * PIECE_TOKENS))
    engine = Engine(holds=pieces_of(tokens, b"ours"))
    assert engine.pieces_held(pieces_of([*tokens[: 3 * PIECE_TOKENS - 1], -1, *tokens], b"ours")) == 2
    assert engine.pieces_held(pieces_of([-1, *tokens[1:]], b"ours")) == 0
    assert engine.pieces_held(pieces_of(tokens, b"theirs")) == 0
    assert pieces_of(tokens, None) == []


def test_full_cache_forgets_the_end_of_its_oldest_prompt():
    engine = Engine(cache_tokens=25 * PIECE_TOKENS, holds=PROMPT)
    engine.take(ticket(), other := pieces_of([7] * 12 * PIECE_TOKENS, b"scope"))
    assert (engine.pieces_held(PROMPT), engine.pieces_held(other)) == (13, 12)


def test_free_slot_takes_the_best_request_that_waits_and_has_not_started():
    first, second, idle = Engine(*[0] * 4, 2), Engine(*[0] * 4, 1), Engine()
    for engine in (first, second):
        for running in engine.tickets[:4]:
            engine.settle(running)
    assert ticket_to_move([first, second, idle], idle) is second.tickets[-1]
    second.settle(second.tickets[-1])
    assert ticket_to_move([first, second, idle], idle) is first.tickets[-1]
    assert ticket_to_move([first, second, full := Engine(*[0] * 4)], full) is None


def shuffled_engines(rng):
    engines = [Engine(slots=rng.choice([1, 2, 4])) for _ in range(rng.randint(2, 6))]
    for _ in range(rng.randint(1, 60)):
        engine = rng.choice(engines[: rng.randint(1, len(engines))])
        engine.take(ticket(rng.randint(-2, 2), rng.choice([1, 1, 1, 2, 9])))
        old = rng.choice(engine.tickets)
        match rng.randrange(8):
            case 0:
                engine.drop(old)
                continue
            case 1:
                old.priority = rng.randint(-2, 2)
            case 2:
                old.paused = not old.paused
            case 3:
                engine.settle(old)
                old.finished = old.choices // 2
        engine.recount(old)
    return engines


def test_counts_follow_every_change():
    for seed in range(100):
        for engine in shuffled_engines(random.Random(seed)):
            active = [each for each in engine.tickets if not each.paused]
            for priority in range(-3, 4):
                assert engine.rivals_of(priority) == sum(
                    each.unfinished for each in active if each.priority <= priority
                )
            assert engine.sequences == engine.rivals_of(3)


def test_moves_come_to_an_end_and_each_leads_to_a_slot():
    moves = 0
    for seed in range(300):
        engines = shuffled_engines(random.Random(seed))
        for _ in range(200):
            if not (move := next(((each, to) for to in engines if (each := ticket_to_move(engines, to))), None)):
                break
            moved, to = move
            (source,) = (engine for engine in engines if moved in engine.movable.places)
            assert to.rivals_of(moved.priority) < to.slots
            assert source.rivals_of(moved.priority) > source.slots
            assert not moved.paused
            source.drop(moved)
            to.take(moved)
            moves += 1
        else:
            pytest.fail(f"requests keep moving with seed {seed}")
    assert moves > 300


def test_policy_beats_round_robin_in_a_small_run_of_the_simulation():
    script = Path(__file__).parents[3] / "benchmarks/engine/routing.py"
    flags = ["--replicas=6", "--warm-up-s=4", "--seconds=8"]
    lines = subprocess.check_output([sys.executable, script, *flags], encoding="utf-8").splitlines()[2:]
    rows = {name: cells for name, *cells in (line.strip("| ").split(" | ") for line in lines)}
    theirs, ours = (int(cell.rstrip("%")) for cell in rows["Prefix hit rate"])
    assert ours > theirs
    theirs, ours = (int(cell.split(" / ")[0].replace(",", "")) for cell in rows["Interactive: first token, ms"])
    assert ours < theirs
