"""A request's life in the frontend: its status, its choices, and the events that observers get."""

import asyncio
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, Self

import msgspec

from headway.engine.frontend.output_stream import OutputStream
from headway.engine.process.messages import EngineCoreRequest, NewToken, Past, Pooled
from headway.engine.processing.output_processor import SequenceProcessor
from headway.engine.processing.outputs import Endings, RequestOutput, RequestSummary
from headway.engine.processing.phases import PhaseClock
from headway.engine.processing.submission import Submission
from headway.errors import HeadwayError
from headway.scheduling.admission.controller import Ticket
from headway.scheduling.plan import Preemption
from headway.scheduling.scheduler import Load

CRASHES_TO_SUSPECT = 2
PROGRESS_TOKENS = 4  # one wouldn't do: each recompute gives a token, even to a sequence that crashes every decode
KILLS_ALONE = 10  # the kernel kills for lack of memory, but an operator's kills mustn't cost a request


class Status(StrEnum):
    """Where a request stands. It is open in the first five, and the others are its outcomes."""

    TOKENIZING = auto()
    WAITING = auto()  # for its first slot
    RUNNING = auto()
    PARTLY_PREEMPTED = auto()  # some of its choices lost their slots, and others run
    PREEMPTED = auto()
    FINISHED = auto()
    REFUSED = auto()  # as invalid, for a full queue, or because the engine is stopping
    CANCELLED = auto()
    FAILED = auto()
    ABANDONED = auto()  # by its reader


STARTED = {Status.RUNNING, Status.PARTLY_PREEMPTED, Status.PREEMPTED}
CUT_SHORT = {Status.REFUSED, Status.CANCELLED, Status.FAILED, Status.ABANDONED}
TRANSITIONS = {
    Status.TOKENIZING: {Status.WAITING, *CUT_SHORT},
    Status.WAITING: {Status.RUNNING, Status.PARTLY_PREEMPTED, Status.FINISHED, *CUT_SHORT},
    **{status: {*STARTED - {status}, Status.FINISHED, *CUT_SHORT} for status in STARTED},
}


class Observer:
    """Gets the events of requests. Override the methods that you need. They must neither raise nor change one."""

    def on_status(self, request: "RequestState") -> None:
        """The request has arrived, or its status has changed."""

    def on_reschedule(self, request: "RequestState") -> None:
        """The request's priority has changed, or it was paused or resumed for a slow reader."""

    def on_token(self, sequence: "SequenceState", output: RequestOutput, now_s: float) -> None:
        """An output has come: a token, or an input's numbers. `sequence.last_token_s` is still the last one's."""

    def on_preemption(self, request: "RequestState", kind: Preemption) -> None: ...

    def on_recompute(self, request: "RequestState", tokens: int) -> None: ...

    def on_delivered(self, request: "RequestState") -> None:
        """The reader has taken the last output, so the request has a `summary`."""

    def on_release(self, request: "RequestState") -> None:
        """The reader has left. This is a request's last event, whatever its outcome."""

    def on_step(self, tokens: int, before: Load, after: Load) -> None:
        """An engine has run a step. Only observers of all requests get this event and the next."""

    def on_restart(self) -> None: ...


class RequestState(Ticket):
    """One request, from its arrival to its outcome. Iterate over it for its outputs, or its error.

    Its priority and arrival time are those of the `Ticket`, by which it is admitted and routed.
    """

    def __init__(self, id: int, submission: Submission, stream: OutputStream, observers: Iterable[Observer]) -> None:
        arrival_s, choices = submission.arrival_s, submission.choices
        start_by_s = arrival_s + submission.targets.first_token_s
        super().__init__(id, submission.priority, arrival_s, submission.tenant, start_by_s, choices, choices)
        self.submission = submission
        self.stream = stream
        self.observers = list(observers)
        self.status, self.status_since_s = Status.TOKENIZING, arrival_s
        self.clock = PhaseClock(arrival_s, choices)
        self.error: HeadwayError | None = None
        self.summary: RequestSummary | None = None
        self.sequences: dict[int, SequenceState] = {}  # its unfinished choices, once it is tokenized
        self.pieces: list[int] = []  # of its first prompt, by which it is routed
        self.running = 0  # how many of them have a slot
        self.answering: set[SequenceState] = set()  # those of them that have a token
        self.completion_tokens = 0  # so far, of all its choices
        self.replica: int | None = None  # the number of the one that has it
        self.tokenizing: asyncio.Task[None] | None = None
        self.queue_timer: asyncio.TimerHandle | None = None
        self._endings = Endings(submission.params.n)
        self._reader_is_waiting = False
        for observer in self.observers:
            observer.on_status(self)

    @property
    def is_open(self) -> bool:
        return self.status in TRANSITIONS

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        self._reader_is_waiting = True
        output = await anext(self.stream)
        self._reader_is_waiting = False
        if output.finish_reason:
            now_s = time.monotonic()
            self._endings.add(output)
            if not output.pooled:  # nobody sees an input's output, and there are thousands
                output = replace(output, phases_ms=self.clock.times(now_s))
            if self._endings.count == self.choices:
                self.clock.stop(now_s)
                self.summary = self._endings.summary(output, self.clock.times(now_s))
                for observer in self.observers:
                    observer.on_delivered(self)
        return output

    def enqueue(self, sequences: dict[int, "SequenceState"]) -> None:
        """Moves a tokenized and admitted request to WAITING, with a sequence for each choice."""
        self.sequences = sequences
        self._become(Status.WAITING, time.monotonic())

    def update_status(self, at_s: float) -> None:
        """Derives the status from its choices' slots. Call it when one is given a slot or preempted."""
        if self.running:
            has_victim = any(not each.has_slot for each in self.answering)
            self._become(Status.PARTLY_PREEMPTED if has_victim else Status.RUNNING, at_s)
        elif self.status in STARTED:
            self._become(Status.PREEMPTED, at_s)

    def reschedule(self, *, priority: int, paused: bool) -> None:
        if paused != self.paused:
            self.clock.set_unread(paused, time.monotonic())
        self.priority, self.paused = priority, paused
        for observer in self.observers:
            observer.on_reschedule(self)

    def note_engine_lost(self, now_s: float) -> None:
        """Notes that its engine has gone, and with it the slots and the KV of its choices."""
        for sequence in self.sequences.values():
            self.clock.note_move(sequence.processor.index, "recompute", now_s)
        self.update_status(now_s)

    def note_recompute(self, tokens: int) -> None:
        for observer in self.observers:
            observer.on_recompute(self, tokens)

    def end(self, outcome: Status, error: HeadwayError | None = None) -> None:
        self.error, now_s = error, time.monotonic()
        if outcome is not Status.FINISHED:
            self.clock.stop(now_s)
        elif not self._reader_is_waiting:
            self.clock.set_unread(True, now_s)
        self._become(outcome, now_s)
        self.sequences, self.answering = {}, set()
        for pending in (self.tokenizing, self.queue_timer):
            if pending:
                pending.cancel()
        if error:
            self.stream.fail(error)

    def release(self) -> None:
        self.clock.stop(time.monotonic())
        for observer in self.observers:
            observer.on_release(self)

    def _become(self, status: Status, at_s: float) -> None:
        if status is not self.status:
            assert status in TRANSITIONS[self.status], f"{self.status} can't become {status}"
            self.status, self.status_since_s = status, at_s
            for observer in self.observers:
                observer.on_status(self)


@dataclass(slots=True)
class CrashRecord:
    """The crashes that a sequence took part in since it last made progress. `length` counts prompt and output."""

    crashes: int = 0
    kills_alone: int = 0
    cleared_at: int = 0

    def add_crash(self, length: int, *, alone: bool, doubtful: bool) -> bool:
        """Returns whether it is proved to be the cause. A `doubtful` crash may have come from outside."""
        if alone and self.suspect_until(length):
            self.kills_alone += 1
            return not doubtful or self.kills_alone >= KILLS_ALONE
        if length >= self.cleared_at:
            self.crashes, self.kills_alone, self.cleared_at = 0, 0, length + PROGRESS_TOKENS
        self.crashes += 1
        return False

    def suspect_until(self, length: int) -> int:
        """The length up to which it has to run alone, or 0 if it is no suspect."""
        return self.cleared_at if self.crashes >= CRASHES_TO_SUSPECT and length < self.cleared_at else 0


@dataclass(eq=False, slots=True)
class SequenceState:
    """One of a request's choices. It holds all that a new engine needs to go on where another stopped."""

    request: RequestState
    processor: SequenceProcessor[Any]
    started: bool = False
    has_slot: bool = False
    is_ahead: bool = False  # of a paced reader, so that it can do without its slot
    preemptions: int = 0
    first_scheduled_s: float | None = None
    first_token_s: float = math.inf
    last_token_s: float = 0.0
    crash_record: CrashRecord = field(default_factory=CrashRecord)

    @property
    def id(self) -> int:
        return self.processor.request.request_id

    @property
    def length(self) -> int:
        return self.processor.request.prompt_length + self.processor.completion_tokens

    def begins_prompt(self, output: RequestOutput) -> bool:
        """Whether that output is the one with which its prompt is counted, since several choices share it."""
        return output.completion_tokens <= 1 and self.processor.is_first_of_its_prompt

    def set_slot(self, has_slot: bool) -> None:
        self.request.running += has_slot - self.has_slot
        self.has_slot = has_slot

    def note_move(self, preemption: Preemption | None, at_s: float) -> None:
        """Notes that it has got a slot or, with a `preemption`, lost it."""
        self.set_slot(not preemption)
        self.request.clock.note_move(self.processor.index, preemption, at_s)
        self.request.update_status(at_s)
        if preemption:
            self.preemptions += 1
            for observer in self.request.observers:
                observer.on_preemption(self.request, preemption)

    def advance(self, result: NewToken | Pooled) -> RequestOutput:
        """Makes the result's output, and puts it into the request's stream."""
        output, now_s = self.processor.advance(result, self.request.priority), time.monotonic()
        self.request.completion_tokens += len(output.token_ids)
        if self.first_scheduled_s is None:
            self.first_scheduled_s, self.first_token_s = result.first_scheduled_s, now_s
            self.request.answering.add(self)
        if output.finish_reason:
            self.request.answering.remove(self)
        for observer in self.request.observers:
            observer.on_token(self, output, now_s)
        self.last_token_s = now_s
        self.request.stream.put(output, now_s)
        self.request.clock.note_token(output.index, now_s, is_last=bool(output.finish_reason))
        if self.request.submission.targets.paced:
            self.request.clock.hold(now_s, until_s=self.request.stream.last_releases_s[output.index] or now_s)
        return output

    def remainder(self) -> EngineCoreRequest:
        """What to send to an engine: the prompt, and any output so far."""
        targets, waited_s = self.request.submission.targets, self.first_token_s - self.request.arrival_s
        past = Past(
            first_scheduled_s=self.first_scheduled_s,
            released_s=self.request.stream.last_releases_s[self.processor.index],
            on_target=targets.any and waited_s < targets.first_token_s,
            preemptions=self.preemptions,
            suspect_until=self.crash_record.suspect_until(self.length),
        )
        return msgspec.structs.replace(self.processor.remainder(), priority=self.request.priority, past=past)
