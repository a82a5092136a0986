import msgspec
import pytest

from headway import SamplingParams
from headway.engine.core.inbox import Inbox
from headway.engine.process.messages import Abort, AddChoices, EngineCoreRequest, Inspect, Reprioritise, SetPaused
from headway.scheduling.targets import Targets

PARAMS = SamplingParams(logit_bias={1: 2.0})


def choices(ids, length=8000, priority=5):
    return [
        EngineCoreRequest(each, [1000] * length, length, 9999, frozenset([2]), PARAMS, 0, priority, 0) for each in ids
    ]


def inbox_with(*messages):
    inbox = Inbox()
    for message in messages:
        inbox.put(msgspec.msgpack.encode(message))
    return inbox


def added(messages):
    return [choice for each in messages if isinstance(each, AddChoices) for choice in each.unpack()]


def turns_of(inbox):
    turns = []
    while inbox:
        turns.append(added(inbox.take()))
    return turns


def test_huge_requests_come_in_turns_by_priority_and_a_small_one_overtakes_them():
    bulk, better, small = choices(range(20)), choices(range(20, 40), priority=1), choices([40], length=3)
    inbox = inbox_with(*(AddChoices.pack(*each) for each in (bulk, better, small)))
    assert [inbox.has_arrival_better_than(priority, 0) for priority in (1, 2)] == [False, True]
    turns = turns_of(inbox)
    assert max(map(len, turns[1:])) == 3
    assert [each for turn in turns for each in turn] == [bulk[0], better[0], *small, *better[1:], *bulk[1:]]


def test_query_doesnt_wait_for_all_the_inputs_that_came_during_a_step():
    bulk, query = choices(range(2048), length=3), choices([2048], length=3, priority=0)
    parts = [AddChoices.pack(*bulk[start : start + 32]) for start in range(0, 2048, 32)]
    first, *later = turns_of(inbox_with(*parts, AddChoices.pack(*query)))
    assert (first[-1:], len(first) <= 2 * 64, {len(turn) for turn in later[:-1]}) == (query, True, {64})
    assert sorted(each.request_id for turn in (first, *later) for each in turn) == list(range(2049))


def test_aborted_choices_are_never_added():
    inbox = inbox_with(AddChoices.pack(*choices(range(20))), *map(Abort, range(1, 19)))
    assert [each.request_id for turn in turns_of(inbox) for each in turn] == [0, 19]


@pytest.mark.parametrize("message", [Reprioritise(19, 0), SetPaused(19, True), Inspect(None, 0, 9)])
def test_message_about_a_choice_comes_after_it(message):
    inbox = inbox_with(AddChoices.pack(*choices(range(20))), message)
    *before, last = inbox.take()
    assert (added(before), last, bool(inbox)) == (choices(range(20)), message, False)


@pytest.mark.parametrize(
    ("targets", "left_s", "interrupts"),
    [
        (Targets(1, paced=True), 0.1, False),
        (Targets(1, paced=True), 0.5, True),
        (Targets(1), 0.1, True),
        (Targets(gap_s=1, paced=True), 0.1, True),
    ],
)
def test_buffered_stream_lets_a_short_step_end(targets, left_s, interrupts):
    inbox, request = Inbox(), EngineCoreRequest(0, [1], 1, 9, frozenset(), SamplingParams(), 0, 0, 0, targets)
    inbox.put(msgspec.msgpack.encode(AddChoices.pack(request)))
    assert inbox.has_arrival_better_than(1, left_s) == interrupts
