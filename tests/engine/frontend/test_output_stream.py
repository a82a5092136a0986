"""Pacing and back-pressure, on a fake clock."""

import asyncio
import itertools
import math
import random
import time
from collections import Counter

import pytest
from fake_clock import fake_clock

from headway import EngineConfig, HeadwayError, RequestOutput, SchedulingParams
from headway.engine.frontend.output_stream import (
    MAX_SLACK_S,
    PAUSE_AT,
    RESUME_AT,
    STREAMS_ON_A_BEAT,
    Metronome,
    OutputStream,
    TimerLateness,
)
from headway.scheduling.targets import Targets


@pytest.fixture(autouse=True)
async def clock():
    with fake_clock():
        yield


def output(finish_reason=None, index=0):
    counts = dict.fromkeys(
        ["request_id", "prompt_tokens", "completion_tokens", "priority", "queue_ms", "preemptions"], 0
    )
    return RequestOutput(text="", token_ids=(), logprobs=(), finish_reason=finish_reason, index=index, **counts)


async def releases(targets, ready_s):
    stream, loop = OutputStream(0, targets, set_paused=None), asyncio.get_running_loop()
    for at_s in ready_s:
        loop.call_at(at_s, stream.put, output("stop" if at_s == ready_s[-1] else None), at_s)
    timed = [(await anext(stream), time.monotonic()) for _ in ready_s]
    return [at_s for _, at_s in timed], timed[-1][0]


@pytest.mark.parametrize(
    ("targets", "ready_s", "released_s", "slo_met"),
    [
        (Targets(), [0.1, 0.2, 9], [0.1, 0.2, 9], None),
        (Targets(1, 0.2), [0.1, 0.2, 0.3], [0.1, 0.2, 0.3], True),
        (Targets(1, 0.2), [0.1, 0.4, 0.5], [0.1, 0.4, 0.5], False),
        (Targets(1, 0.2, paced=True), [0.1, 0.4, 0.5, 0.6, 1.4], [0.95, 1.14, 1.33, 1.4, 1.4], True),
        (Targets(1, 0.2, paced=True), [0.1, 0.2], [0.2, 0.2], True),
        (Targets(1, 0.2, paced=True), [2, 2.01, 2.3], [2, 2.19, 2.3], False),
        (Targets(math.inf, 0.2, paced=True), [0.1, 1, 1.01, 1.3], [0.1, 1, 1.19, 1.3], False),
        (Targets(1, 0.2, paced=True, slack_s=0.02), [0.1, 0.4, 1.2], [0.95, 1.13, 1.2], True),
        (Targets(1, 0.02, paced=True, slack_s=0.02), [0.1, 0.4, 0.97], [0.95, 0.96, 0.97], True),
    ],
    ids=[
        "no targets",
        "met",
        "a gap missed",
        "paced",
        "ends early",
        "starts late",
        "runs dry",
        "slack",
        "half at most",
    ],
)
async def test_tokens_are_released_and_judged_as_the_targets_say(targets, ready_s, released_s, slo_met):
    actual_s, last = await releases(targets, ready_s)
    assert actual_s == pytest.approx(released_s, abs=0.002)
    assert (last.ttft_ms, last.slo_met) == (1000 * actual_s[0], slo_met)


@pytest.mark.parametrize(("late_s", "slack_s"), [(0, 0.010), (0.008, 0.018), (5, MAX_SLACK_S)])
async def test_slack_follows_how_late_the_timers_are(monkeypatch, late_s, slack_s):
    loop, lateness = asyncio.get_running_loop(), TimerLateness()
    call_later = loop.call_later
    monkeypatch.setattr(loop, "call_later", lambda delay_s, *rest: call_later(delay_s + late_s, *rest))
    stream = OutputStream(0, Targets(1, 1, paced=True), set_paused=None, lateness=lateness)
    stream.put(output(), 0)
    await anext(stream)
    assert lateness.slack_s == pytest.approx(slack_s, abs=0.001)
    for _ in range(5000):
        lateness.note(0)
    assert lateness.slack_s < 0.003


def release_times(metronome, targets, arrival_s, tokens):
    paced, times_s = metronome.pace(targets, arrival_s), [None]
    for _ in range(tokens):
        times_s.append(paced.release_s(arrival_s, times_s[-1], arrival_s + 0.03))
    return times_s[1:]


@pytest.mark.parametrize("first_token_s", [0.5, math.inf])
async def test_streams_fall_in_with_one_beat_and_still_keep_their_pace(first_token_s):
    metronome, rng, last_times = Metronome(), random.Random(0), Counter()
    for arrival_s in sorted(10**6 + rng.random() for _ in range(3 * STREAMS_ON_A_BEAT)):
        times_s = release_times(metronome, Targets(first_token_s, 0.1, paced=True), arrival_s, 100)
        assert first_token_s == math.inf or 0.424 < times_s[0] - arrival_s < 0.476
        assert all(0.0879 < later - earlier < 0.0901 for earlier, later in itertools.pairwise(times_s))
        last_times[round(next(each for each in times_s if each > 10**6 + 7), 5)] += 1
    assert list(last_times.values()) == [STREAMS_ON_A_BEAT] * 3


async def test_stream_begins_a_new_beat_after_a_lull_or_when_the_timers_have_got_later():
    metronome, targets = Metronome(), Targets(1, 0.1, paced=True)
    for arrival_s in (0, 60.03):
        assert release_times(metronome, targets, arrival_s, 2) == pytest.approx([arrival_s + 0.95, arrival_s + 1.04])
    metronome.lateness.note(0.009)
    assert release_times(metronome, targets, 60.05, 2) == pytest.approx([61, 61.08])


async def test_each_choice_keeps_its_own_pace_until_all_have_ended():
    stream = OutputStream(0, Targets(gap_s=1, paced=True), set_paused=None, choices=2)
    for early in (output(), output(), output(), output("stop")):
        stream.put(early, 0)
    for at_s, late in ((0.5, output(index=1)), (0.6, output(index=1)), (2, output("stop", index=1))):
        asyncio.get_running_loop().call_at(at_s, stream.put, late, at_s)
    timed = [(each.index, round(time.monotonic(), 2)) async for each in stream]
    assert timed == [(0, 0), (1, 0.5), (0, 0.95), (1, 1.45), (0, 1.9), (1, 2), (0, 2)]


async def test_error_releases_the_buffer_first():
    stream = OutputStream(0, Targets(100, 100, paced=True), set_paused=None)
    stream.put(output(), 0)
    asyncio.get_running_loop().call_at(1, stream.fail, HeadwayError("gone"))
    assert (await anext(stream)).ttft_ms == 1000
    with pytest.raises(HeadwayError, match="gone"):
        await anext(stream)


@pytest.mark.parametrize("paced", [False, True])
async def test_request_is_paused_while_too_many_outputs_are_due_but_unread(paced):
    calls = []
    stream = OutputStream(0, Targets(gap_s=1, paced=paced), calls.append)
    for _ in range(PAUSE_AT):
        stream.put(output(), 0)
    assert calls == ([] if paced else [True])
    await asyncio.sleep(1000)
    stream.put(output(), 1000)
    for _ in range(PAUSE_AT + 1 - RESUME_AT):
        await anext(stream)
    assert calls == [True]
    await anext(stream)
    assert calls == [True, False]


@pytest.mark.parametrize(
    ("buffer_all", "params", "streamed", "expected"),
    [
        (False, {}, True, Targets(streamed=True)),
        (False, {"buffer_response": True}, True, Targets(math.inf, 0.05, streamed=True, paced=True)),
        (False, {"buffer_response": True}, False, Targets()),
        (True, {}, True, Targets(1, 0.05, streamed=True, paced=True)),
        (True, {"ttft_slo_ms": 200, "tpot_slo_ms": 30}, True, Targets(0.2, 0.03, streamed=True, paced=True)),
        (True, {"buffer_response": False}, True, Targets(streamed=True)),
        (True, {"tpot_slo_ms": 30}, False, Targets(gap_s=0.03)),
    ],
)
async def test_flags_give_targets_only_to_buffered_streams(buffer_all, params, streamed, expected):
    config = EngineConfig(buffer_response=buffer_all)
    assert config.targets_for(SchedulingParams(**params), streamed=streamed) == expected
