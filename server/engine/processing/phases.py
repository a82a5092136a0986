"""Where a request's time goes. At each moment it is in exactly one phase, so the phases add up to its total."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from headway.scheduling.plan import Preemption

EXACT_STRETCHES = 27  # with one more for each phase, a request has at most 32


class Phase(StrEnum):
    """What a request's reader is waiting for."""

    QUEUED = auto()  # its first slot
    PROMPT = auto()  # its first token
    GENERATING = auto()  # a later token
    PREEMPTED = auto()  # a slot that it has lost, or KV that is computed again
    PACED = auto()  # not the engine: an output is ready, and the pace or the reader itself holds it up


PRECEDENCE = (Phase.GENERATING, Phase.PROMPT, Phase.PREEMPTED, Phase.QUEUED)  # where a request's choices differ


@dataclass(frozen=True, slots=True)
class PhaseTimes:
    """The milliseconds that a request has spent in each phase."""

    queued: float
    prompt: float
    generating: float
    preempted: float
    paced: float

    @property
    def total(self) -> float:
        return self.queued + self.prompt + self.generating + self.preempted + self.paced

    def report(self) -> dict[str, float | dict[str, float]]:
        """The fields that replies, the log and the live view share. They add up after rounding too."""
        rounded = {phase.value: round(getattr(self, phase), 1) for phase in Phase}
        return {"total_ms": round(sum(rounded.values()), 1), "phases_ms": rounded}


class Stretch(NamedTuple):
    """A time that a request spent in one phase."""

    phase: Phase
    start_s: float
    end_s: float
    is_merged: bool = False  # it sums up several, so only its length is true


@dataclass(slots=True)
class _Choice:
    phase: Phase | None = Phase.QUEUED  # None when it has finished
    phase_in_slot: Phase = Phase.PROMPT
    has_slot: bool = False


class PhaseClock:
    """Times one request's phases, from what happens to its choices. An event costs the same however many there are.

    The engine's times arrive a step late. One that lies before what is counted already takes effect from there.
    """

    __slots__ = (
        *("_choices", "_counted_s", "_counts", "_end_s", "_held_until_s"),
        *("_is_unread", "_merged_s", "_phase", "_stretches"),
    )

    def __init__(self, arrival_s: float, choices: int) -> None:
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)  # by index
        self._counts = dict.fromkeys(PRECEDENCE, 0) | {Phase.QUEUED: choices}
        self._phase = Phase.QUEUED  # the one that the choices are in
        self._is_unread = False
        self._held_until_s = self._counted_s = arrival_s
        self._end_s = math.inf
        self._stretches: list[Stretch] = []
        self._merged_s: dict[Phase, float] = {}  # the time after the last of those

    def note_move(self, index: int, preemption: Preemption | None, at_s: float) -> None:
        """A choice has got a slot or, with a `preemption`, lost it."""
        choice = self._choices[index]
        choice.has_slot = not preemption
        if preemption == "recompute" and choice.phase_in_slot is Phase.GENERATING:
            choice.phase_in_slot = Phase.PREEMPTED
        if choice.has_slot:
            self._change(choice, choice.phase_in_slot, at_s)
        elif choice.phase is not Phase.QUEUED:
            self._change(choice, Phase.PREEMPTED, at_s)

    def note_token(self, index: int, now_s: float, *, is_last: bool) -> None:
        choice = self._choices[index]
        if is_last:
            self._change(choice, None, now_s)
        elif choice.phase is not Phase.GENERATING:
            if choice.has_slot or choice.phase_in_slot is Phase.PROMPT:
                choice.phase_in_slot = Phase.GENERATING
            if choice.has_slot:  # else the token is from a step that was in flight when it lost its slot
                self._change(choice, Phase.GENERATING, now_s)

    def hold(self, now_s: float, until_s: float) -> None:
        """Pacing holds an output back until then."""
        if now_s > self._held_until_s:
            self._count_up_to(now_s)
        self._held_until_s = max(self._held_until_s, until_s)

    def set_unread(self, is_unread: bool, now_s: float) -> None:
        """Says whether the request is waiting for a slow reader."""
        self._count_up_to(now_s)
        self._is_unread = is_unread

    def stop(self, now_s: float) -> None:
        """Ends the request's time, unless it has ended already."""
        self._end_s = min(self._end_s, now_s)
        self._choices.clear()

    def times(self, now_s: float) -> PhaseTimes:
        seconds = dict.fromkeys(Phase, 0.0) | self._merged_s
        for phase, start_s, end_s, _ in (*self._stretches, *self._uncounted(now_s)):
            seconds[phase] += end_s - start_s
        return PhaseTimes(*(1000 * each for each in seconds.values()))

    def stretches(self, now_s: float) -> list[Stretch]:
        """The phases in order, without gaps. Those after the first `EXACT_STRETCHES` are merged, one for each phase."""
        self._count_up_to(now_s)
        stretches = list(self._stretches)
        for phase, seconds in self._merged_s.items():
            stretches.append(Stretch(phase, stretches[-1].end_s, stretches[-1].end_s + seconds, is_merged=True))
        return stretches

    def _change(self, choice: _Choice, phase: Phase | None, at_s: float) -> None:
        if choice.phase is None:
            return
        self._counts[choice.phase] -= 1
        choice.phase = phase
        if phase:
            self._counts[phase] += 1
        leading = next((each for each in PRECEDENCE if self._counts[each]), self._phase)
        if leading is not self._phase:
            self._count_up_to(at_s)
            self._phase = leading

    def _uncounted(self, now_s: float) -> Iterator[Stretch]:
        start_s, end_s = self._counted_s, min(now_s, self._end_s)
        paced_until_s = end_s if self._is_unread else min(self._held_until_s, end_s)
        if start_s < paced_until_s:
            yield Stretch(Phase.PACED, start_s, paced_until_s)
            start_s = paced_until_s
        if start_s < end_s:
            yield Stretch(self._phase, start_s, end_s)

    def _count_up_to(self, now_s: float) -> None:
        for stretch in self._uncounted(now_s):
            phase, start_s, self._counted_s, _ = stretch
            if self._stretches and self._stretches[-1].phase is phase and not self._merged_s:
                self._stretches[-1] = Stretch(phase, self._stretches[-1].start_s, stretch.end_s)
            elif len(self._stretches) < EXACT_STRETCHES:
                self._stretches.append(stretch)
            else:
                self._merged_s[phase] = self._merged_s.get(phase, 0) + stretch.end_s - start_s
