"""The frontend's open requests, from arrival to their one outcome."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from headway.engine.builder import OutputBuilder
from headway.engine.config import EngineConfig
from headway.engine.gauges import Gauges
from headway.engine.line import Line
from headway.engine.link import EngineLink
from headway.engine.messages import (
    Abort,
    Fault,
    FromEngine,
    Listing,
    NewToken,
    Ready,
    Reprioritise,
    SetPaused,
    Started,
    StepReport,
    ToEngine,
)
from headway.engine.metrics import Metrics
from headway.engine.open_requests import Choice, OpenRequest
from headway.engine.outbox import Outbox
from headway.engine.process import EngineCrash
from headway.engine.requests import RequestFactory
from headway.engine.submission import Submission
from headway.engine.timeline import Timeline
from headway.engine.waits import ExpectedWaits
from headway.errors import (
    EngineUnavailableError,
    HeadwayError,
    InvalidRequestError,
    OverloadedError,
    RequestCancelledError,
    RequestFailedError,
)
from headway.sampling.grammar import blame
from headway.scheduling.plan import Move
from headway.scheduling.scheduler import Load
from headway.scheduling.waiting_room import QueueFull, Ticket, TooLarge, WaitingRoom

logger = logging.getLogger(__name__)

DEFAULT_QUEUED_REQUESTS = 32_768
DEFAULT_QUEUED_TOKENS = 2**24
LONGEST_RETRY_AFTER_S = 60  # OpenAI's client gives up above 120
OUTCOMES = {RequestCancelledError: "cancelled", RequestFailedError: "failed"}  # any other error is a refusal
INTERNAL_ERROR = "Internal error. The server's log has the details."


class Dispatcher:
    """A request is open until its last token has come from the engine, or it has failed. Its reader may take longer."""

    def __init__(self, config: EngineConfig, model: Ready, factory: RequestFactory, metrics: Metrics) -> None:
        self._metrics = metrics
        self._next_id = 0
        self._grammar_line = Line()  # apart, so that a slow grammar keeps no plain request from the tokenizer
        self._unfinished = 0  # choices, also of requests that haven't reached the engine
        self._has_had_tokens = False  # from the present engine process
        self.unavailable: str | None = None  # why no more requests are taken
        self.readers = 0
        self.tokenizer_line = Line()
        self.model = model
        self.factory = factory
        self.room = WaitingRoom(
            slots=model.slots,
            max_requests=DEFAULT_QUEUED_REQUESTS if config.max_num_queued_reqs is None else config.max_num_queued_reqs,
            max_tokens=config.max_num_queued_tokens or DEFAULT_QUEUED_TOKENS,
            fcfs=config.scheduling_policy == "fcfs",
        )
        self.requests: dict[int, OpenRequest] = {}
        self.choices: dict[int, Choice] = {}  # those that are tokenized
        self.link = EngineLink(self.choices)
        self.waits = ExpectedWaits(model, fcfs=self.room.fcfs)
        self.timeline = Timeline()

    @property
    def load(self) -> Load:
        return self.waits.load

    def check_ready(self) -> None:
        """Raises `EngineUnavailableError` unless a new request could start now."""
        if self.unavailable or not self.link.is_up:
            raise EngineUnavailableError(self.unavailable or "The engine is restarting.")

    def gauges(self) -> Gauges:
        return Gauges(self.load.running, max(0, self._unfinished - self.load.running), self.load.kv_usage)

    @contextmanager
    def opened(self, submission: Submission) -> Iterator[OpenRequest]:
        """The outcome comes out of its outbox, even a refusal. Leaving the block aborts the request."""
        if self.unavailable:
            raise EngineUnavailableError(self.unavailable)
        request = self._open(submission)
        self.readers += 1
        try:
            yield request
        finally:
            self.readers -= 1
            self._close(request, "abandoned")
            self._metrics.record_targets(request.ticket.priority, request.outbox.has_met_targets(time.monotonic()))

    def reprioritise(self, request: OpenRequest, priority: int) -> None:
        with self._changing(request) as ticket:
            ticket.priority = priority
        self.timeline.update(request, time.monotonic())
        for choice in request.choices.values():
            choice.builder.reprioritise(priority)
            self.waits.update(choice)
            self.link.send(Reprioritise(choice.id, priority))
        if not request.choices:
            self._start_tokenizing(request)  # from its new place in the line

    def fail(self, request: OpenRequest, error: HeadwayError) -> None:
        if self._close(request, OUTCOMES.get(type(error), "refused")):
            request.outbox.fail(error)

    def drain(self, reason: str) -> None:
        """Only the requests that have started may finish."""
        self.unavailable = reason
        for request in [each for each in self.requests.values() if not each.ticket.started]:
            self.fail(request, EngineUnavailableError(reason))

    def fail_all(self, reason: str) -> None:
        self.unavailable = reason
        self.link.disconnect()
        for request in list(self.requests.values()):
            self.fail(request, EngineUnavailableError(reason))

    def gain_engine(self, send: Callable[[ToEngine], None], model: Ready) -> None:
        self.waits.load, self._has_had_tokens = model.load, False
        self.link.connect(send, self.requests.values())

    def lose_engine(self, crash: EngineCrash, at_work: Collection[int]) -> bool:
        """Returns whether that engine got anywhere: it gave tokens, or showed who crashes it."""
        self.link.disconnect()
        self.waits.load = replace(self.load, running=0, kv_usage=0)
        for choice in self.choices.values():
            choice.set_slot(False)
        for request in self.requests.values():
            self.timeline.update(request, time.monotonic())
        if crash.was_killed and self._has_had_tokens:  # a kill comes from outside, so it is weak evidence
            return True
        for choice in list(filter(None, map(self.choices.get, at_work))):
            if len(at_work) == 1 and choice.record.suspect_until(choice.length):
                problem = f"The request crashed the engine, also when it ran alone. {crash}"
                self.fail(choice.request, RequestFailedError(problem, "engine_crashed"))
                return True
            choice.record.add_crash(choice.length)
        return self._has_had_tokens

    def receive(self, message: FromEngine) -> None:
        match message:
            case Started(request_ids):
                self._note_started(request_ids)
            case StepReport():
                self._note_step(message)
            case Listing(standings):
                self.link.answer(standings)
            case Fault(traceback, choice_id):
                logger.error("The engine raised an exception.\n%s", traceback.rstrip())
                if choice_id is not None and (choice := self.choices.get(choice_id)):
                    self.fail(choice.request, RequestFailedError(INTERNAL_ERROR))

    def _note_started(self, choice_ids: tuple[int, ...]) -> None:
        for choice in filter(None, map(self.choices.get, choice_ids)):
            if not choice.started:
                choice.started = True
                with self._changing(choice.request) as ticket:
                    ticket.started += 1
                    ticket.prompt_tokens -= choice.builder.request.prompt_length
            if choice.request.queue_timer:
                choice.request.queue_timer.cancel()

    def _note_step(self, report: StepReport) -> None:
        """A choice that it names may have been stopped or closed before it came."""
        self._metrics.record_step(self.load, report.load)
        self.waits.load = report.load
        self._has_had_tokens |= bool(report.tokens)
        for move in report.moves:
            self._note_move(move, report.planned_s)
        for choice_id, tokens in report.recomputed.items():
            if choice := self.choices.get(choice_id):
                self._metrics.record_recompute(choice.request.ticket.priority, tokens)
        for token in report.tokens:
            if choice := self.choices.get(token.request_id):
                with self._containing_errors_to(choice.request):
                    self._deliver(choice, token)
        for choice_id, problem in report.failures.items():
            if choice := self.choices.get(choice_id):
                self.fail(choice.request, blame(choice.request.submission.grammar_param, problem))

    def _note_move(self, move: Move, at_s: float) -> None:
        if choice := self.choices.get(move.sequence_id):
            choice.set_slot(not move.preemption)
            self.timeline.update(choice.request, at_s)
            if move.preemption:
                choice.preemptions += 1
                self._metrics.record_preemption(choice.request.ticket.priority, move.preemption)

    @contextmanager
    def _containing_errors_to(self, request: OpenRequest) -> Iterator[None]:
        try:
            yield
        except HeadwayError as error:
            self.fail(request, error)
        except Exception:
            logger.exception("Request %s failed", request.submission.name or request.ticket.id)
            self.fail(request, RequestFailedError(INTERNAL_ERROR))

    def _open(self, submission: Submission) -> OpenRequest:
        number, arrival_s, targets = self._next_id, submission.arrival_s, submission.targets
        self._next_id += submission.choices
        self._unfinished += submission.choices
        ticket = Ticket(number, submission.priority, arrival_s, submission.tenant, arrival_s + targets.first_token_s)
        ticket.choices = ticket.prompt_tokens = submission.choices
        outbox = Outbox(arrival_s, targets, partial(self._set_paused, number), submission.choices)
        request = self.requests[number] = OpenRequest(submission, ticket, outbox)
        self.room.add(ticket)
        self.timeline.begin(request)
        if self._find_room_for(request, displace=False):  # not before it has proved valid
            self._start_tokenizing(request)
            if targets.max_queue_s < math.inf:
                problem = f"The request didn't start within its max_queue_ms of {1000 * targets.max_queue_s:g}."
                delay_s = arrival_s + targets.max_queue_s - time.monotonic()
                refuse = partial(self._refuse, request, problem, "queue_timeout")
                request.queue_timer = asyncio.get_running_loop().call_later(delay_s, refuse)
        return request

    def _start_tokenizing(self, request: OpenRequest) -> None:
        if request.tokenizing:
            request.tokenizing.cancel()
        request.tokenizing = asyncio.create_task(self._tokenize_and_send(request))

    async def _tokenize_and_send(self, request: OpenRequest) -> None:
        with self._containing_errors_to(request):
            builders = await self._prepare(request)
            request.tokenizing = None
            self._queue(request, builders)

    def _queue(self, request: OpenRequest, builders: list[OutputBuilder]) -> None:
        with self._changing(request) as ticket:
            ticket.prompt_tokens = sum(builder.request.prompt_length for builder in builders)
            ticket.start_by_s -= builders[0].request.prompt_length * self.load.speed.prompt_token_s
        if self._find_room_for(request, displace=True):
            for builder in builders:
                self._add(Choice(request, builder))
            self.link.submit(request)

    async def _prepare(self, request: OpenRequest) -> list[OutputBuilder]:
        submission, priority = request.submission, request.ticket.priority
        create = partial(self.factory.create, request.ticket.id, submission)
        builders = await self.tokenizer_line.run(priority, create, submission.size)
        if submission.is_guided:
            await self._grammar_line.run(priority, partial(self.factory.constrain, builders, submission))
        return builders

    def _add(self, choice: Choice) -> None:
        self.choices[choice.id] = choice.request.choices[choice.id] = choice
        choice.builder.reprioritise(choice.request.ticket.priority)
        self.waits.update(choice)

    def _set_paused(self, request_id: int, paused: bool) -> None:
        if request := self.requests.get(request_id):
            with self._changing(request) as ticket:
                ticket.paused = paused
            for choice in request.choices.values():
                self.waits.update(choice)
                self.link.send(SetPaused(choice.id, paused))

    def _find_room_for(self, request: OpenRequest, *, displace: bool) -> bool:
        try:
            victims = self.room.victims_for(request.ticket, time.monotonic())
        except QueueFull as limit:
            self._refuse(request, f"The queue is at its limit of {limit}.")
            return False
        except TooLarge as limit:  # a 429 would have the client retry for ever
            problem = (
                f"The request's {request.ticket.choices} choices exceed the slots and the queue's limit of {limit}."
            )
            self.fail(request, InvalidRequestError(problem, "n" if request.submission.params.n > 1 else "prompt"))
            return False
        for victim in victims if displace else ():
            self._refuse(self.requests[victim.id], "The queue is full, and a better request displaced this one.")
        return True

    def _refuse(self, request: OpenRequest, problem: str, code: str = "queue_full") -> None:
        for choice in request.choices.values():
            self.waits.forget(choice)
        self._metrics.record_refusal(request.ticket.priority, code)
        wait_s = self.waits.wait_s(request.ticket.priority, request.ticket.tenant)
        retry_after_s = max(1, min(math.ceil(wait_s), LONGEST_RETRY_AFTER_S))
        self.fail(request, OverloadedError(problem, code, retry_after_s))

    def _deliver(self, choice: Choice, token: NewToken) -> None:
        request, output, now_s = choice.request, choice.builder.advance(token), time.monotonic()
        if choice.builder.completion_tokens == 1:
            choice.first_scheduled_s, choice.first_token_s = token.first_scheduled_s, now_s
        self._metrics.record_token(choice, output, now_s)
        choice.last_token_s = now_s
        request.outbox.put(output, now_s)
        if output.finish_reason:
            self._finish(choice, in_engine=not token.finish_reason)  # the core knows nothing of stop strings
        else:
            self.waits.note_token(choice, ahead=token.ahead)

    def _finish(self, choice: Choice, *, in_engine: bool) -> None:
        if choice.request.ticket.unfinished == 1:
            self._close(choice.request, "finished", in_engine=in_engine)
            return
        self._drop(choice, in_engine=in_engine)
        self._unfinished -= 1
        with self._changing(choice.request) as ticket:
            ticket.finished += 1

    def _close(self, request: OpenRequest, outcome: str, *, in_engine: bool = True) -> bool:
        """Returns whether it was still open."""
        if not self.requests.pop(request.ticket.id, None):
            return False
        self.room.remove(request.ticket)
        self.timeline.end(request, outcome, time.monotonic())
        self._unfinished -= request.ticket.unfinished
        for pending in (request.tokenizing, request.queue_timer):
            if pending:
                pending.cancel()
        for choice in reversed(list(request.choices.values())):  # or a waiting one might get the slot of another
            self._drop(choice, in_engine=in_engine)
        return True

    def _drop(self, choice: Choice, *, in_engine: bool) -> None:
        del self.choices[choice.id], choice.request.choices[choice.id]
        choice.set_slot(False)
        self.waits.forget(choice)
        if in_engine:
            self.link.send(Abort(choice.id))

    @contextmanager
    def _changing(self, request: OpenRequest) -> Iterator[Ticket]:
        self.room.remove(request.ticket)
        yield request.ticket
        self.room.add(request.ticket)
