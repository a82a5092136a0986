import pytest
from simulation import Simulation

from headway.scheduling.sequence import Sequence, Tenant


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


@pytest.mark.parametrize("fcfs", [False, True])
def test_an_earlier_arrival_alone_never_takes_a_slot(fcfs):
    simulation = Simulation(slots=1, fcfs=fcfs)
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


def test_small_sequence_does_not_overtake_a_large_one_that_waits_for_memory():
    simulation = Simulation(slots=9, blocks=6)
    running = simulation.add(prompt_length=13, output_length=5)
    simulation.add(prompt_length=12, output_length=1)
    simulation.add(prompt_length=1, output_length=1)
    assert simulation.step() == {running.id: 13}


def test_worse_work_fills_a_prompt_s_step_where_steps_are_cheap():
    simulation = Simulation(step_tokens=8, prompts_run_alone=False)
    urgent, bulk = simulation.add(), simulation.add(prompt_length=40, priority=1)
    assert simulation.step() == {urgent.id: 3, bulk.id: 5}


@pytest.mark.parametrize(("waited_s", "bulk_tokens"), [(0, 3), (0.02, 8), (1, 37)])
def test_worse_work_may_be_held_to_a_share_of_a_first_token_s_time(waited_s, bulk_tokens):
    simulation = Simulation(step_tokens=40, prompts_run_alone=False, first_token_delay=0.25)
    urgent, bulk = simulation.add(arrival_s=-waited_s), simulation.add(prompt_length=40, priority=1)
    assert simulation.step() == {urgent.id: 3, bulk.id: bulk_tokens}  # alone, the step would take 13 ms


@pytest.mark.parametrize("blocks", [40, 100_000], ids=["short of memory", "short of slots"])
@pytest.mark.parametrize("distinct_priorities", [False, True])
def test_step_does_not_visit_a_backlog(monkeypatch, blocks, distinct_priorities):
    def visits_with(backlog):
        simulation = Simulation(slots=4, blocks=blocks, max_starvation_s=60, starvation_share=0.05)
        for number in range(backlog):  # with enough memory, these end up preempted but keep their KV
            simulation.add(output_length=60, priority=-number * distinct_priorities)
            simulation.step() if distinct_priorities else None
        for number in range(backlog):
            simulation.add(priority=number * distinct_priorities, tenant=Tenant("ab"[number % 2]), first_token_s=999)
        simulation.run_until(simulation.now_s + 0.3)
        visited, look = set(), Sequence.__getattribute__
        with monkeypatch.context() as patch:
            patch.setattr(Sequence, "__getattribute__", lambda self, name: visited.add(self) or look(self, name))
            assert simulation.plan()
        return len(visited)

    assert visits_with(500) < 20


def test_sequence_that_cannot_grow_leaves_its_slot_to_the_older_one_whose_memory_it_needs():
    simulation = Simulation(slots=1, blocks=150)
    older = simulation.add(prompt_length=8, output_length=9)
    simulation.step()
    younger = simulation.add(prompt_length=4, output_length=595, stops=[99], first_token_s=1, gap_s=1)
    simulation.drain()
    assert (simulation.finished, older.preemptions) == ([older, younger], 1)
    assert simulation.outputs == simulation.expected


def test_reprioritised_sequences_change_places_whether_running_or_waiting():
    simulation = Simulation(slots=1)
    first, second, third = (simulation.add() for _ in range(3))
    simulation.step()
    simulation.scheduler.reprioritise(third.id, -1)
    assert simulation.step() == {third.id: 3}
    simulation.scheduler.reprioritise(third.id, 1)
    simulation.drain()
    assert simulation.finished == [first, second, third]


def test_paused_sequence_yields_its_slot_and_memory_even_to_a_worse_one():
    simulation = Simulation(slots=1, blocks=5)
    stalled = simulation.add(prompt_length=10, output_length=5, priority=-1)
    simulation.step()
    simulation.scheduler.set_paused(stalled.id, True)
    assert not simulation.scheduler.has_work
    bulk = simulation.add(prompt_length=15, output_length=2, priority=1)
    assert [simulation.step(), simulation.step(), simulation.step()] == [{bulk.id: 15}, {bulk.id: 1}, {}]
    simulation.scheduler.set_paused(stalled.id, False)
    simulation.drain()
    assert simulation.outputs == simulation.expected


def test_sequence_that_could_never_fit_is_refused():
    with pytest.raises(ValueError, match="longer than the KV cache"):
        Simulation(blocks=2).add(prompt_length=4, output_length=5)
