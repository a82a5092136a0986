import pytest
from simulation import Simulation

from headway.scheduling.cache.growth import AnswerLengths
from headway.scheduling.limits import SwapLimits


def test_answers_that_were_cut_off_count_as_longer():
    answers = AnswerLengths()
    for number in range(400):
        answers.learn(10, cut_off=number % 2 == 0)
    assert answers.typical in (20, 21)


def test_urgent_sequence_evicts_only_as_many_as_it_needs_worst_first():
    simulation = Simulation(slots=9, blocks=6)
    bulk = [simulation.add(prompt_length=5, output_length=2, priority=1) for _ in range(3)]
    simulation.step()
    urgent = simulation.add(prompt_length=12, output_length=1)
    assert simulation.step() == {urgent.id: 12}
    assert [sequence.preemptions for sequence in bulk] == [0, 1, 1]


def test_nobody_is_evicted_for_a_sequence_that_still_would_not_fit():
    simulation = Simulation(slots=9, blocks=6)
    best = simulation.add(prompt_length=13, output_length=4, priority=-1)
    simulation.step()
    worst = simulation.add(prompt_length=2, output_length=3, priority=1)
    simulation.step()
    simulation.add(prompt_length=12, output_length=1)
    assert simulation.step() == {best.id: 1, worst.id: 1}
    assert simulation.scheduler.load.preemptions == 0


def test_blocks_of_a_step_in_flight_are_not_reused_until_it_ends():
    simulation = Simulation(blocks=2, overlap=True)
    victim = simulation.add(prompt_length=6, output_length=2, priority=1)
    simulation.step()
    urgent = simulation.add(prompt_length=6, output_length=2)
    assert simulation.step() == {}
    assert simulation.step() == {urgent.id: 6}
    assert victim.preemptions == 1


@pytest.mark.parametrize(
    ("swap", "tokens_on_resuming"),
    [(SwapLimits(2, 2.9), 1), (SwapLimits(2, 3), 7), (SwapLimits(1, 0), 7)],
    ids=["cheaper", "no cheaper", "no room"],
)
def test_victim_is_swapped_only_where_that_is_cheaper_and_fits(swap, tokens_on_resuming):
    simulation = Simulation(blocks=2, swap=swap)
    victim = simulation.add(prompt_length=6, output_length=2)
    simulation.step()
    simulation.scheduler.set_paused(victim.id, True)
    other = simulation.add(prompt_length=7, output_length=1)
    assert simulation.step() == {other.id: 7}
    simulation.scheduler.set_paused(victim.id, False)
    assert simulation.step() == {victim.id: tokens_on_resuming}
    assert simulation.outputs == simulation.expected


@pytest.mark.parametrize("stops", [(), (99,)], ids=["known lengths", "unknown lengths"])
def test_demand_of_twice_the_cache_does_not_thrash(stops):
    simulation = Simulation(slots=16, blocks=16 * 400 // 2 // 4)
    for _ in range(48):
        simulation.add(prompt_length=50, output_length=350, stops=stops)
    simulation.drain()
    assert simulation.outputs == simulation.expected
    assert simulation.tokens_computed < 1.1 * 48 * 400
    assert simulation.now_s < 1.25 * (48 * 400 * 0.001 + 48 * 350 / 8 * 0.010)  # so the cache wasn't left idle either
