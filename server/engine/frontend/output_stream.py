"""The queue of one request's outputs. It paces them to their targets, and pauses the request for a slow reader."""

import asyncio
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

from sortedcontainers import SortedList

from headway.engine.processing.outputs import RequestOutput, Stopwatch
from headway.scheduling.targets import Targets

PAUSE_AT, RESUME_AT = 256, 64  # outputs that are due but unread, for each choice
TIMER_SLOP_S = 0.002  # uvloop's timers count whole milliseconds, and sleeping again for the rest could take far longer
FIRST_LATENESS_S = 0.004  # a tick of the system's scheduler
LATENESS_DECAY = 0.999  # with each paced token
MAX_SLACK_S = 0.025  # past this, a stall is no reason to give up the pace
STREAMS_ON_A_BEAT = 32  # with more, the last one's token would wait too long behind the others'
BEAT_OUTLASTS_ARRIVALS_S = 5
SLACK_TOLERANCE = 1.25


class TimerLateness:
    """How late this process wakes for paced tokens: the worst of about the last thousand."""

    def __init__(self) -> None:
        self._worst_s = FIRST_LATENESS_S

    @property
    def slack_s(self) -> float:
        """What a paced gap has to spare. The client may wake as late as we do, and the token before may go early."""
        return min(2 * self._worst_s + TIMER_SLOP_S, MAX_SLACK_S)

    def note(self, late_s: float) -> None:
        self._worst_s = max(min(late_s, MAX_SLACK_S), LATENESS_DECAY * self._worst_s)


class Metronome:
    """Gives paced streams that arrive together one slack and one beat. Each wake-up stalls a CPU's step."""

    def __init__(self) -> None:
        self.lateness = TimerLateness()
        self._slack_s = self._beat_s = 0.0
        self._streams, self._last_arrival_s = 0, -math.inf

    def pace(self, targets: Targets, arrival_s: float) -> Targets:
        is_over = self._streams == STREAMS_ON_A_BEAT or arrival_s > self._last_arrival_s + BEAT_OUTLASTS_ARRIVALS_S
        if is_over or self.lateness.slack_s > SLACK_TOLERANCE * self._slack_s:
            self._streams, self._slack_s = 0, self.lateness.slack_s
            self._beat_s = replace(targets, slack_s=self._slack_s).release_s(arrival_s, None, arrival_s)
        self._streams, self._last_arrival_s = self._streams + 1, arrival_s
        return replace(targets, slack_s=self._slack_s, beat_s=self._beat_s)


class OutputStream:
    """A request's unread outputs. Each choice is paced on its own, but they share a reader and so pause as one."""

    def __init__(
        self,
        arrival_s: float,
        targets: Targets,
        set_paused: Callable[[bool], None],
        choices: int = 1,
        lateness: TimerLateness | None = None,
    ) -> None:
        self._lateness = lateness
        self._arrival_s = arrival_s
        self._targets = targets
        self._set_paused = set_paused
        self._choices = self._unfinished = choices
        self._stopwatches: defaultdict[int, Stopwatch] = defaultdict(partial(Stopwatch, arrival_s, targets))
        self.last_releases_s: list[float | None] = [None] * choices
        self._outputs: SortedList[tuple[float, int, RequestOutput]] = SortedList()  # by the time of their release
        self._numbers = itertools.count()
        self._paused = False
        self._ended = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def put(self, output: RequestOutput, now_s: float) -> None:
        release_s = self._targets.release_s(self._arrival_s, self.last_releases_s[output.index], now_s)
        self.last_releases_s[output.index] = release_s
        self._outputs.add((release_s, next(self._numbers), output))
        if output.finish_reason:
            self._unfinished -= 1
            self._ended = not self._unfinished
        if self._ended or self._outputs[0][-1] is output:
            self._changed.set()
        elif not self._paused and self._has_overdue(PAUSE_AT * self._choices, now_s):
            self._paused = True
            self._set_paused(True)

    def fail(self, error: Exception) -> None:
        """The reader gets what was generated, and then the error."""
        self._error, self._ended = error, True
        self._changed.set()

    @property
    def has_due(self) -> bool:
        """Whether the reader would get an output without waiting."""
        return bool(self._outputs) and (self._ended or self._outputs[0][0] <= time.monotonic() + TIMER_SLOP_S)

    def has_met_targets(self, now_s: float) -> bool | None:
        """Whether it met its targets. None without any, or if it was cut short before it missed one."""
        if not self._targets.any:
            return None
        is_one_late = len(self._stopwatches) < self._choices and now_s - self._arrival_s > self._targets.first_token_s
        if is_one_late or any(stopwatch.has_missed for stopwatch in self._stopwatches.values()):
            return False
        return None if self._unfinished or self._outputs else True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        while not self.has_due:
            if self._ended:
                raise self._error or StopAsyncIteration
            await self._wait()
        _, _, output = self._outputs.pop(0)
        now_s = time.monotonic()
        if self._paused and not self._has_overdue(RESUME_AT * self._choices, now_s):
            self._paused = False
            self._set_paused(False)
        return self._stopwatches[output.index].stamp(output, now_s)

    def _has_overdue(self, count: int, now_s: float) -> bool:
        return len(self._outputs) >= count and self._outputs[count - 1][0] <= now_s

    async def _wait(self) -> None:
        """Waits until the first output is due, or something has changed."""
        self._changed.clear()
        timer, due_s = None, self._outputs[0][0] if self._outputs else math.inf
        if self._outputs:
            timer = asyncio.get_running_loop().call_later(due_s - time.monotonic(), self._changed.set)
        try:
            await self._changed.wait()
        finally:
            if timer:
                timer.cancel()
        if timer and self._lateness:
            self._lateness.note(time.monotonic() - due_s)
