import pytest
from simulation import Simulation

from headway.scheduling.ranking import Candidates
from headway.scheduling.swap import SwapLimits


def test_waiting_sequences_start_by_priority_then_arrival():
    simulation = Simulation(slots=1)
    for priority in [5, 0, 5, -3, 0, 5, 0]:
        simulation.add(output_length=2, priority=priority)
    simulation.drain()
    assert [sequence.id for sequence in simulation.finished] == [3, 1, 4, 6, 0, 2, 5]


def test_order_follows_the_arrival_stamp_not_the_moment_of_adding():
    simulation = Simulation(slots=1)
    simulation.add(arrival_s=2)
    slow_to_tokenize = simulation.add(arrival_s=1)
    assert simulation.step() == {slow_to_tokenize.id: 3}


def test_urgent_sequence_takes_the_worst_slot_and_the_victim_keeps_its_kv():
    simulation = Simulation(slots=2)
    better, worse = simulation.add(priority=1), simulation.add(priority=1)
    simulation.step()
    urgent = simulation.add(output_length=1, priority=0)
    assert simulation.step() == {urgent.id: 3}
    assert (better.preemptions, worse.preemptions) == (0, 1)
    assert simulation.step() == {better.id: 1, worse.id: 1}


def test_preempted_sequence_counts_as_waiting():
    simulation = Simulation(slots=1)
    simulation.add(priority=1)
    simulation.step()
    simulation.add(priority=0)
    simulation.step()
    load = simulation.scheduler.load
    assert (load.running, load.waiting, load.preemptions) == (1, 1, 1)


def test_later_arrival_of_equal_priority_waits():
    simulation = Simulation(slots=1)
    first = simulation.add()
    simulation.step()
    simulation.add()
    assert simulation.step() == {first.id: 1}


def test_fcfs_never_takes_a_slot():
    simulation = Simulation(slots=1, preempt_for_slots=False)
    running = simulation.add(arrival_s=2)
    simulation.step()
    simulation.add(arrival_s=1)
    assert simulation.step() == {running.id: 1}


def test_urgent_prompt_takes_the_budget_and_sitting_out_is_no_preemption():
    simulation = Simulation(slots=4, step_tokens=8)
    simulation.add(prompt_length=40, priority=1)
    simulation.step()
    urgent = simulation.add(prompt_length=9, priority=0)
    assert [simulation.step(), simulation.step()] == [{urgent.id: 8}, {urgent.id: 1}]
    assert simulation.scheduler.load.preemptions == 0


def test_long_prompt_is_chunked_beside_decodes():
    simulation = Simulation(step_tokens=8)
    live = simulation.add()
    simulation.step()
    long = simulation.add(prompt_length=10)
    assert [simulation.step(), simulation.step()] == [{live.id: 1, long.id: 7}, {live.id: 1, long.id: 3}]


def test_urgent_sequence_evicts_only_as_many_as_it_needs_worst_first():
    simulation = Simulation(slots=9, blocks=6)
    bulk = [simulation.add(prompt_length=6, output_length=5, priority=1) for _ in range(3)]
    simulation.step()
    urgent = simulation.add(prompt_length=12, output_length=1)
    assert simulation.step() == {urgent.id: 12}
    assert [sequence.preemptions for sequence in bulk] == [0, 1, 1]


def test_nobody_is_evicted_for_a_sequence_that_still_would_not_fit():
    simulation = Simulation(slots=9, blocks=6)
    best = simulation.add(prompt_length=13, output_length=5, priority=-1)
    simulation.step()
    worst = simulation.add(prompt_length=2, output_length=5, priority=1)
    simulation.step()
    simulation.add(prompt_length=12, output_length=1)
    assert simulation.step() == {best.id: 1, worst.id: 1}
    assert simulation.scheduler.load.preemptions == 0


def test_small_sequence_does_not_overtake_a_large_one_that_waits_for_memory():
    simulation = Simulation(slots=9, blocks=6)
    running = simulation.add(prompt_length=13, output_length=5)
    simulation.add(prompt_length=12, output_length=1)
    simulation.add(prompt_length=1, output_length=1)
    assert simulation.step() == {running.id: 13}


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
    victim = simulation.add(prompt_length=6, output_length=2, priority=1)
    simulation.step()
    urgent = simulation.add(prompt_length=7, output_length=1)
    assert [simulation.step(), simulation.step()] == [{urgent.id: 7}, {victim.id: tokens_on_resuming}]
    assert simulation.outputs == simulation.expected


def test_worse_work_fills_a_prompt_s_step_where_steps_are_cheap():
    simulation = Simulation(step_tokens=8, prompts_run_alone=False)
    urgent, bulk = simulation.add(), simulation.add(prompt_length=40, priority=1)
    assert simulation.step() == {urgent.id: 3, bulk.id: 5}


def test_step_does_not_visit_a_backlog(monkeypatch):
    simulation = Simulation(slots=2, blocks=1000)
    for number in range(200):  # these end up paused, with their KV
        simulation.add(priority=-number)
        simulation.step()
    for _ in range(200):
        simulation.add()
    visits, pop = [], Candidates.pop
    monkeypatch.setattr(Candidates, "pop", lambda self: visits.append(1) or pop(self))
    assert len(simulation.step()) == 2
    assert len(visits) <= 4


def test_sequence_that_could_never_fit_is_refused():
    with pytest.raises(ValueError, match="longer than the KV cache"):
        Simulation(blocks=2).add(prompt_length=4, output_length=5)
