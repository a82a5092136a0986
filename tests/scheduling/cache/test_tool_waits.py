"""Conversations that wait for a tool's result, among finished ones. A block has 4 tokens here."""

import pytest
from simulation import Simulation

from headway.scheduling.cache import tool_waits
from headway.scheduling.cache.tool_waits import TOOL_WAIT_S
from headway.scheduling.limits import CacheCosts, SwapLimits

SETUPS = {
    "full attention": {},
    "overlap": {"overlap": True},
    "hybrid": {"cache": CacheCosts(state_blocks=3)},
    "mixed windows": {"cache": CacheCosts(windows=(8, 8))},
    "only windows": {"cache": CacheCosts(keeps_all=False, windows=(24,))},
    "host tier": {"blocks": 40, "swap": SwapLimits(200, 1, keeps_prefixes=True)},
}
each_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


class Conversation:
    def __init__(self, simulation, *, calls, priority=0, opening=()):
        self.simulation, self.priority, self.history = simulation, priority, list(opening)
        self.take_turn(60, calls=calls)

    def take_turn(self, tokens=9, *, calls=False):
        """Returns whether all whole blocks of the earlier turns were cached."""
        simulation, length = self.simulation, len(self.history)
        self.turn = simulation.add(length + tokens, 6, self.priority, prefix=self.history, scope=b"")
        self.turn.may_call_tools = True
        simulation.drain()
        assert simulation.outputs[self.turn.id] == simulation.expected[self.turn.id]
        if not calls:
            simulation.scheduler.end_tool_wait(self.turn.id)
        self.history = self.turn.token_ids
        return self.turn.cached_tokens // 4 == (length - 1) // 4


def chat_a_lot(simulation, priority=0):
    """Conversations that come back and then finish, with more tokens than the cache holds."""
    for _ in range(20):
        Conversation(simulation, calls=False, priority=priority).take_turn()


def expected_keys(simulation):
    return simulation.scheduler._kv_cache.pool.expected_keys


@each_setup
def test_waiting_conversation_outlasts_later_ones_that_have_finished(setup):
    simulation = Simulation(**{"blocks": 200} | setup)
    waiting, finished = Conversation(simulation, calls=True), Conversation(simulation, calls=False)
    chat_a_lot(simulation)
    assert [waiting.take_turn(), finished.take_turn()] == [True, False]


@each_setup
@pytest.mark.parametrize("ending", ["an answer without calls", "time"])
def test_wait_ends_with(setup, ending):
    simulation = Simulation(**{"blocks": 200} | setup)
    conversation = Conversation(simulation, calls=True)
    if ending == "time":
        simulation.run_until(simulation.now_s + TOOL_WAIT_S + 1)
    else:
        assert [conversation.take_turn(calls=True), conversation.take_turn(calls=False)] == [True, True]
    chat_a_lot(simulation)
    assert not expected_keys(simulation)
    assert not conversation.take_turn()


def test_waiting_conversation_gives_way_to_a_better_priority():
    simulation = Simulation(blocks=200)
    waiting = Conversation(simulation, calls=True, priority=1)
    chat_a_lot(simulation)
    assert not waiting.take_turn()


def test_wait_survives_a_retry_and_another_conversation_with_the_same_opening():
    simulation, opening = Simulation(blocks=200), range(5000, 5080)
    waiting = Conversation(simulation, calls=True, opening=opening)
    Conversation(simulation, calls=True, opening=opening).take_turn()
    simulation.add(waiting.turn.prompt_length, 2, prefix=waiting.history, scope=b"")
    chat_a_lot(simulation)
    assert waiting.take_turn()


def test_requests_that_queue_for_its_memory_leave_its_first_turn_alone():
    simulation = Simulation(slots=8, blocks=200)
    first = simulation.add(200, 6, scope=b"")
    first.may_call_tools = True
    for _ in range(30):
        simulation.add(120, 30, scope=b"")
    simulation.drain()
    second = simulation.add(220, 1, prefix=first.token_ids, scope=b"")
    simulation.drain()
    assert second.cached_tokens == 204


def test_calls_that_are_never_answered_leave_room_for_a_new_conversation():
    simulation = Simulation(blocks=200)
    for _ in range(20):
        Conversation(simulation, calls=True)
    newcomer = Conversation(simulation, calls=False)
    Conversation(simulation, calls=False)
    assert newcomer.take_turn()


def test_too_many_waits_end_those_of_the_worst_priority(monkeypatch):
    monkeypatch.setattr(tool_waits, "MAX_TOOL_WAITS", 2)
    simulation = Simulation(blocks=200)
    turns = [Conversation(simulation, calls=True, priority=priority).turn for priority in (0, 5, 5, 5)]
    assert [turn.block_keys[0] in expected_keys(simulation) for turn in turns] == [True, False, False, True]
