import itertools
import sys
from collections import Counter

import pytest

from headway.engine.observability.timeline import MAX_PRIORITIES, MAX_TRACKS, StatusChange, TimelineIndex, Track
from headway.engine.processing.phases import PhaseClock

NUMBERS = itertools.count()


def add(index, priority, state="waiting", ended_s=None, was_preempted=False):
    was_preempted |= state == "preempted"
    track = Track(
        next(NUMBERS), "", None, "", priority, [StatusChange(state, 0)], PhaseClock(0, 1), was_preempted=was_preempted
    )
    index.put(track)
    if ended_s is not None:
        track.ended_s = ended_s
        index.end(track, ended_s)
    return track


def lines_run_by(function):
    lines = itertools.count()

    def trace(*_):
        next(lines)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return next(lines)


def test_a_flood_hides_no_other_kind_of_request():
    index = TimelineIndex()
    early = [add(index, 1, "running", ended_s=90, was_preempted=True), add(index, -1, "running", ended_s=90)]
    flood = [add(index, 1) for _ in range(30_000)]
    for _ in range(2000):
        add(index, 1, ended_s=95)
        add(index, 1, "running", ended_s=95)
    late = [add(index, 1, "running"), add(index, 1, "preempted"), add(index, 0), add(index, 5)]
    tracks, left_out = index.select(since_s=70)
    assert {*early, *late, flood[0], flood[-1]} <= set(tracks)
    assert len(tracks) <= MAX_TRACKS
    assert len(tracks) + left_out == 34_006
    assert index.counts_at(1) == {"waiting": 30_000, "running": 1, "preempted": 1, "partly_preempted": 0}


def test_a_victim_that_has_resumed_stays_among_hundreds_that_run():
    index = TimelineIndex()
    tracks = [add(index, 1, "running", was_preempted=number == 128) for number in range(256)]
    assert {tracks[0], tracks[128], tracks[-1]} <= set(index.select(since_s=0).tracks)
    assert index.counts_at(1)["running"] == 256


def test_the_limit_is_shared_out_among_priorities():
    index = TimelineIndex()
    for priority, state, _ in itertools.product(range(10), ("running", "preempted"), range(100)):
        add(index, priority, state)
    tracks, left_out = index.select(since_s=0)
    assert set(Counter((track.priority, track.state) for track in tracks).values()) == {MAX_TRACKS // 20}
    assert left_out == 2000 - MAX_TRACKS


def test_among_thousands_of_priorities_it_shows_the_best_and_those_at_work():
    index = TimelineIndex()
    for priority in range(5000):
        add(index, priority)
        add(index, -priority, ended_s=1)
    victim = add(index, 9999, "preempted")
    tracks, left_out = index.select(since_s=0)
    priorities = {track.priority for track in tracks}
    assert len(priorities) == MAX_PRIORITIES
    assert {0, victim.priority, -4999} <= priorities
    assert len(tracks) + left_out == 10_001


@pytest.mark.parametrize("priority_of", [lambda number: number % 3, lambda number: number], ids=["few", "distinct"])
def test_selecting_costs_the_same_for_any_backlog(priority_of):
    def cost(waiting):
        index = TimelineIndex()
        for number in range(waiting):
            add(index, priority_of(number))
        return lines_run_by(lambda: index.select(since_s=0))

    assert cost(10_000) < 2 * cost(100)


def test_what_ended_before_the_window_is_neither_shown_nor_counted():
    index = TimelineIndex()
    add(index, 0, "running", ended_s=10)
    recent = add(index, 0, "running", ended_s=50)
    assert index.select(since_s=40) == ([recent], 0)
