"""The frontend's open requests, from arrival to their one outcome."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from headway.engine.config import EngineConfig
from headway.engine.line import Line
from headway.engine.messages import (
    Abort,
    FromEngine,
    Inspect,
    Listing,
    NewToken,
    Ready,
    Reprioritise,
    SetPaused,
    Started,
    StepReport,
    ToEngine,
)
from headway.engine.metrics import Gauges, Metrics
from headway.engine.outbox import Outbox
from headway.engine.outputs import OutputBuilder
from headway.engine.requests import RequestFactory, Submission, prompt_size
from headway.errors import EngineUnavailableError, OverloadedError
from headway.scheduling.forecast import Forecast, Group
from headway.scheduling.listing import Standing
from headway.scheduling.sequence import Tenant
from headway.scheduling.waiting_room import QueueFull, Ticket, WaitingRoom

INLINE_PROMPT_SIZE = 2000  # about a millisecond of tokenizing; more goes to a thread
DEFAULT_QUEUED_REQUESTS = 32_768
DEFAULT_QUEUED_TOKENS = 2**24
LONGEST_RETRY_AFTER_S = 60  # OpenAI's client gives up above 120


@dataclass(eq=False, slots=True)
class OpenRequest:
    submission: Submission
    ticket: Ticket
    outbox: Outbox
    tokenizing: asyncio.Task[None] | None = None
    queue_timer: asyncio.TimerHandle | None = None
    builder: OutputBuilder | None = None  # set when it goes to the engine
    last_token_s: float = 0.0


class Dispatcher:
    """A request is open until its last token has come from the engine, or it has failed. Its reader may take longer."""

    def __init__(
        self,
        config: EngineConfig,
        model: Ready,
        factory: RequestFactory,
        send: Callable[[ToEngine], None],
        metrics: Metrics,
    ) -> None:
        self._factory = factory
        self._send = send
        self._metrics = metrics
        self._ids = itertools.count()
        self._line = Line()
        self._forecast = Forecast(model.slots)
        self._generating: dict[int, tuple[Ticket, OutputBuilder]] = {}  # those with output that want their slot
        self._listings: deque[asyncio.Future[list[Standing]]] = deque()
        self._unavailable: str | None = None
        self.model = model
        self.room = WaitingRoom(
            slots=model.slots,
            max_requests=DEFAULT_QUEUED_REQUESTS if config.max_num_queued_reqs is None else config.max_num_queued_reqs,
            max_tokens=config.max_num_queued_tokens or DEFAULT_QUEUED_TOKENS,
            fcfs=config.scheduling_policy == "fcfs",
        )
        self.requests: dict[int, OpenRequest] = {}
        self.load = model.load

    def gauges(self) -> Gauges:
        return Gauges(self.load.running, max(0, len(self.requests) - self.load.running), self.load.kv_usage)

    def expected_wait_s(self, priority: int, tenant: Tenant) -> float:
        generating = [
            (self._group(ticket.priority, ticket.tenant), self._expected_output(builder))
            for ticket, builder in self._generating.values()
            if not ticket.paused
        ]
        return self._forecast.wait_s(self._group(priority, tenant), generating, self.load.speed)

    @contextmanager
    def opened(self, submission: Submission) -> Iterator[OpenRequest]:
        """The outcome comes out of its outbox, even a refusal. Leaving the block aborts the request."""
        if self._unavailable:  # since the caller got hold of us
            raise EngineUnavailableError(self._unavailable)
        request = self._open(submission)
        try:
            yield request
        finally:
            self._close(request)

    async def standings(self, request_ids: frozenset[int] | None, offset: int, limit: int) -> list[Standing]:
        """A page of the engine's order, as it stands between two steps."""
        answer: asyncio.Future[list[Standing]] = asyncio.get_running_loop().create_future()
        self._listings.append(answer)
        self._send(Inspect(request_ids, offset, limit))
        return await asyncio.shield(answer)

    def reprioritise(self, request: OpenRequest, priority: int) -> None:
        with self._changing(request) as ticket:
            ticket.priority = priority
        if request.builder:
            request.builder.reprioritise(priority)
            self._send(Reprioritise(ticket.id, priority))
        else:
            self._start_tokenizing(request)  # from its new place in the line

    def fail(self, request: OpenRequest, error: Exception) -> None:
        if self._close(request):
            request.outbox.fail(error)

    def fail_all(self, reason: str) -> None:
        self._unavailable = reason
        for request in list(self.requests.values()):
            self._close(request, in_engine=False)
            request.outbox.fail(EngineUnavailableError(reason))
        while self._listings:
            self._listings.popleft().set_exception(EngineUnavailableError(reason))

    def receive(self, message: FromEngine) -> None:
        match message:
            case Started(request_ids):
                self._note_started(request_ids)
            case StepReport():
                self._note_step(message)
            case Listing(standings):
                self._listings.popleft().set_result(standings)

    def _note_started(self, request_ids: tuple[int, ...]) -> None:
        for request in filter(None, map(self.requests.get, request_ids)):
            with self._changing(request) as ticket:
                ticket.started = True
            if request.queue_timer:
                request.queue_timer.cancel()

    def _note_step(self, report: StepReport) -> None:
        self._metrics.count_preemptions(report.load.preemptions - self.load.preemptions)
        self.load = report.load
        for token in report.tokens:
            if request := self.requests.get(token.request_id):  # else it was closed while this was on its way
                self._deliver(request, token)

    def _open(self, submission: Submission) -> OpenRequest:
        number, arrival_s, targets = next(self._ids), submission.arrival_s, submission.targets
        ticket = Ticket(number, submission.priority, arrival_s, submission.tenant, arrival_s + targets.first_token_s)
        outbox = Outbox(arrival_s, targets, partial(self._set_paused, number))
        request = self.requests[number] = OpenRequest(submission, ticket, outbox)
        self.room.add(ticket)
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
        create = partial(self._factory.create, request.ticket.id, request.submission)
        try:
            async with self._line.turn(request.ticket.priority):
                is_short = prompt_size(request.submission.prompt) <= INLINE_PROMPT_SIZE
                builder = create() if is_short else await asyncio.to_thread(create)
        except Exception as error:
            request.tokenizing = None
            self.fail(request, error)
            return
        request.tokenizing = None
        with self._changing(request) as ticket:
            ticket.prompt_tokens = builder.request.prompt_length
            ticket.start_by_s -= ticket.prompt_tokens * self.load.speed.prompt_token_s
        if self._find_room_for(request, displace=True):
            builder.reprioritise(ticket.priority)
            request.builder = builder
            self._update_forecast(request)
            self._send(builder.request)

    def _set_paused(self, request_id: int, paused: bool) -> None:
        if request := self.requests.get(request_id):
            with self._changing(request) as ticket:
                ticket.paused = paused
            self._send(SetPaused(request_id, paused))

    def _find_room_for(self, request: OpenRequest, *, displace: bool) -> bool:
        try:
            victims = self.room.victims_for(request.ticket, time.monotonic())
        except QueueFull as limit:
            self._refuse(request, f"The queue is at its limit of {limit}.")
            return False
        for victim in victims if displace else ():
            self._refuse(self.requests[victim.id], "The queue is full, and a better request displaced this one.")
        return True

    def _refuse(self, request: OpenRequest, problem: str, code: str = "queue_full") -> None:
        self._forecast.discard(request.ticket.id)
        wait_s = self.expected_wait_s(request.ticket.priority, request.ticket.tenant)
        retry_after_s = max(1, min(math.ceil(wait_s), LONGEST_RETRY_AFTER_S))
        self.fail(request, OverloadedError(problem, code, retry_after_s))

    def _deliver(self, request: OpenRequest, token: NewToken) -> None:
        assert request.builder
        output, now_s = request.builder.advance(token), time.monotonic()
        self._metrics.record_token(output, gap_s=now_s - request.last_token_s, age_s=now_s - request.ticket.arrival_s)
        request.last_token_s = now_s
        self._forecast.discard(token.request_id)
        request.outbox.put(output, now_s)
        if output.finish_reason:
            self._close(request, in_engine=not token.finish_reason)  # the core knows nothing of stop strings
        elif token.ahead:
            self._generating.pop(token.request_id, None)
        else:
            self._generating[token.request_id] = request.ticket, request.builder

    def _close(self, request: OpenRequest, *, in_engine: bool = True) -> bool:
        """Returns whether it was still open."""
        number = request.ticket.id
        if not self.requests.pop(number, None):
            return False
        self.room.remove(request.ticket)
        self._forecast.discard(number)
        self._generating.pop(number, None)
        for pending in (request.tokenizing, request.queue_timer):
            if pending:
                pending.cancel()
        if request.builder and in_engine:
            self._send(Abort(number))
        return True

    @contextmanager
    def _changing(self, request: OpenRequest) -> Iterator[Ticket]:
        self.room.remove(request.ticket)
        yield request.ticket
        self.room.add(request.ticket)
        self._update_forecast(request)

    def _update_forecast(self, request: OpenRequest) -> None:
        ticket, builder = request.ticket, request.builder
        if builder and not builder.completion_tokens:
            group = self._group(ticket.priority, ticket.tenant)
            self._forecast.put(ticket.id, group, ticket.prompt_tokens, self._expected_output(builder))

    def _group(self, priority: int, tenant: Tenant) -> Group:
        return priority, Tenant() if self.room.fcfs else tenant

    def _expected_output(self, builder: OutputBuilder) -> int:
        may_stop = builder.request.stop_token_ids
        return min(builder.tokens_left, self.load.typical_answer_tokens) if may_stop else builder.tokens_left
