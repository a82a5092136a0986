"""The frontend's open requests, from arrival to their one outcome."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from headway.engine.builder import OutputBuilder
from headway.engine.config import EngineConfig
from headway.engine.fleet import Fleet
from headway.engine.gauges import Gauges
from headway.engine.line import Line
from headway.engine.messages import Ready
from headway.engine.metrics import Metrics
from headway.engine.open_requests import Choice, OpenRequest
from headway.engine.outbox import Outbox
from headway.engine.requests import RequestFactory
from headway.engine.submission import Submission
from headway.engine.timeline import Timeline
from headway.errors import (
    EngineUnavailableError,
    HeadwayError,
    InvalidRequestError,
    OverloadedError,
    RequestCancelledError,
    RequestFailedError,
    whereabouts,
)
from headway.scheduling.waiting_room import QueueFull, Ticket, TooLarge, WaitingRoom

logger = logging.getLogger(__name__)

DEFAULT_QUEUED_REQUESTS = 32_768
DEFAULT_QUEUED_TOKENS = 2**24
LONGEST_RETRY_AFTER_S = 60  # OpenAI's client gives up above 120
OUTCOMES = {RequestCancelledError: "cancelled", RequestFailedError: "failed"}  # any other error is a refusal
INTERNAL_ERROR = "Internal error. The server's log has the details."


class Dispatcher:
    """A request is open until its last token has come from the engine, or it has failed. Its reader may take longer."""

    def __init__(
        self, config: EngineConfig, model: Ready, fleet: Fleet, factory: RequestFactory, metrics: Metrics
    ) -> None:
        self._metrics = metrics
        metrics.add_length_series(model.max_model_len)
        self._next_id = 0
        self._grammar_line = Line()  # apart, so that a slow grammar keeps no plain request from the tokenizer
        self._unfinished = 0  # choices, also of requests that haven't reached the engine
        self.unavailable: str | None = None  # why no more requests are taken
        self.readers = 0
        self.tokenizer_line = Line()
        self.model = model
        self.fleet = fleet
        self.factory = factory
        self.room = WaitingRoom(
            slots=fleet.full_slots,
            max_requests=DEFAULT_QUEUED_REQUESTS if config.max_num_queued_reqs is None else config.max_num_queued_reqs,
            max_tokens=config.max_num_queued_tokens or DEFAULT_QUEUED_TOKENS,
            fcfs=config.scheduling_policy == "fcfs",
        )
        self.requests: dict[int, OpenRequest] = {}
        self.choices: dict[int, Choice] = {}  # those that are tokenized
        self.timeline = Timeline()

    @property
    def why_not_ready(self) -> str | None:
        """None if a new request could start now."""
        return self.unavailable or (None if self.fleet.links else "The engine is restarting.")

    def gauges(self) -> Gauges:
        running = self.fleet.running
        return Gauges(running, max(0, self._unfinished - running), self.fleet.kv_usage)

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
        is_demotion = priority > request.ticket.priority
        with self._changing(request) as ticket:
            ticket.priority = priority
        self.timeline.update(request, time.monotonic())
        for choice in request.choices.values():
            choice.builder.reprioritise(priority)
        if request.link:
            request.link.reprioritise(request, is_demotion=is_demotion)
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
        for link in list(self.fleet.links):
            link.cut()
        for request in list(self.requests.values()):
            self.fail(request, EngineUnavailableError(reason))

    def note_started(self, choice: Choice) -> None:
        if not choice.started:
            choice.started = True
            with self._changing(choice.request) as ticket:
                ticket.started += 1
                ticket.prompt_tokens -= choice.builder.request.prompt_length
        if choice.request.queue_timer:
            choice.request.queue_timer.cancel()

    def note_finished(self, choice: Choice) -> None:
        del self.choices[choice.id], choice.request.choices[choice.id]
        self._unfinished -= 1
        with self._changing(choice.request) as ticket:
            ticket.finished += 1
        if not ticket.unfinished:
            self._close(choice.request, "finished")

    @contextmanager
    def containing_errors_to(self, request: OpenRequest) -> Iterator[None]:
        try:
            yield
        except HeadwayError as error:
            self.fail(request, error)
        except Exception as error:
            logger.error("A fault in handling a request: %s", whereabouts(error))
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
        with self.containing_errors_to(request):
            builders = await self._prepare(request)
            request.tokenizing = None
            self._queue(request, builders)

    def _queue(self, request: OpenRequest, builders: list[OutputBuilder]) -> None:
        with self._changing(request) as ticket:
            ticket.prompt_tokens = sum(builder.request.prompt_length for builder in builders)
            ticket.start_by_s -= builders[0].request.prompt_length * self.fleet.speed.prompt_token_s
        if self._find_room_for(request, displace=True):
            for builder in builders:
                builder.reprioritise(ticket.priority)
                choice = Choice(request, builder)
                self.choices[choice.id] = request.choices[choice.id] = choice
            self.fleet.place(request)

    async def _prepare(self, request: OpenRequest) -> list[OutputBuilder]:
        submission, priority = request.submission, request.ticket.priority
        create = partial(self.factory.create, request.ticket.id, submission)
        builders = await self.tokenizer_line.run(priority, create, submission.size)
        if submission.is_guided:
            await self._grammar_line.run(priority, partial(self.factory.constrain, builders, submission))
        return builders

    def _set_paused(self, request_id: int, paused: bool) -> None:
        if request := self.requests.get(request_id):
            with self._changing(request) as ticket:
                ticket.paused = paused
            if request.link:
                request.link.set_paused(request)

    def _find_room_for(self, request: OpenRequest, *, displace: bool) -> bool:
        self.room.slots = self.fleet.slots_to_wait_for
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
        self.fleet.withdraw(request)  # so that it doesn't count in its own wait
        self._metrics.record_refusal(request.ticket.priority, code)
        wait_s = self.fleet.wait_s(request.ticket.priority, request.ticket.tenant)
        retry_after_s = max(1, min(math.ceil(wait_s), LONGEST_RETRY_AFTER_S))
        self.fail(request, OverloadedError(problem, code, retry_after_s))

    def _close(self, request: OpenRequest, outcome: str) -> bool:
        """Returns whether it was still open."""
        if not self.requests.pop(request.ticket.id, None):
            return False
        self.room.remove(request.ticket)
        self.timeline.end(request, outcome, time.monotonic())
        self._unfinished -= request.ticket.unfinished
        for pending in (request.tokenizing, request.queue_timer):
            if pending:
                pending.cancel()
        self.fleet.withdraw(request)
        while request.choices:
            del self.choices[request.choices.popitem()[0]]
        return True

    @contextmanager
    def _changing(self, request: OpenRequest) -> Iterator[Ticket]:
        self.room.remove(request.ticket)
        yield request.ticket
        self.room.add(request.ticket)
        if request.link:
            request.link.recount(request.ticket)
