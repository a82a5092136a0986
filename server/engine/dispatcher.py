"""The frontend's open requests, from arrival to their one outcome."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from headway.engine.builder import OutputBuilder
from headway.engine.config import EngineConfig
from headway.engine.line import Line
from headway.engine.messages import (
    Abort,
    AddChoices,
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
from headway.engine.requests import RequestFactory
from headway.engine.submission import Submission
from headway.errors import EngineUnavailableError, InvalidRequestError, OverloadedError
from headway.sampling.grammar import blame
from headway.scheduling.forecast import Forecast, Group
from headway.scheduling.listing import Standing
from headway.scheduling.sequence import Tenant
from headway.scheduling.waiting_room import QueueFull, Ticket, TooLarge, WaitingRoom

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
    choices: dict[int, "Choice"] = field(default_factory=dict)  # those that are in the engine, by their ids there


@dataclass(eq=False, slots=True)
class Choice:
    request: OpenRequest
    builder: OutputBuilder
    started: bool = False
    last_token_s: float = 0.0

    @property
    def id(self) -> int:
        return self.builder.request.request_id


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
        self._send = send
        self._metrics = metrics
        self._next_id = 0
        self._grammar_line = Line()  # apart, so that a slow grammar keeps no plain request from the tokenizer
        self._forecast = Forecast(model.slots)
        self._unfinished = 0  # choices, also of requests that haven't reached the engine
        self._generating: dict[int, Choice] = {}  # those with output that want their slot
        self._listings: deque[asyncio.Future[list[Standing]]] = deque()
        self._unavailable: str | None = None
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
        self.choices: dict[int, Choice] = {}  # those that are in the engine
        self.load = model.load

    def gauges(self) -> Gauges:
        return Gauges(self.load.running, max(0, self._unfinished - self.load.running), self.load.kv_usage)

    def expected_wait_s(self, priority: int, tenant: Tenant) -> float:
        generating = [
            (self._group(ticket.priority, ticket.tenant), self._expected_output(choice.builder))
            for choice in self._generating.values()
            if not (ticket := choice.request.ticket).paused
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
        for choice in request.choices.values():
            choice.builder.reprioritise(priority)
            self._update_forecast(choice)
            self._send(Reprioritise(choice.id, priority))
        if not request.choices:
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
        self._metrics.record_step(self.load, report.load)
        self.load = report.load
        for token in report.tokens:
            if choice := self.choices.get(token.request_id):  # else it was stopped or closed before this came
                self._deliver(choice, token)
        for choice_id, problem in report.failures.items():
            if choice := self.choices.get(choice_id):
                self.fail(choice.request, blame(choice.request.submission.grammar_param, problem))

    def _open(self, submission: Submission) -> OpenRequest:
        number, arrival_s, targets = self._next_id, submission.arrival_s, submission.targets
        self._next_id += submission.choices
        self._unfinished += submission.choices
        ticket = Ticket(number, submission.priority, arrival_s, submission.tenant, arrival_s + targets.first_token_s)
        ticket.choices = ticket.prompt_tokens = submission.choices
        outbox = Outbox(arrival_s, targets, partial(self._set_paused, number), submission.choices)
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
        try:
            builders = await self._prepare(request)
        except Exception as error:
            request.tokenizing = None
            self.fail(request, error)
            return
        request.tokenizing = None
        with self._changing(request) as ticket:
            ticket.prompt_tokens = sum(builder.request.prompt_length for builder in builders)
            ticket.start_by_s -= builders[0].request.prompt_length * self.load.speed.prompt_token_s
        if self._find_room_for(request, displace=True):
            for builder in builders:
                self._add(Choice(request, builder))
            self._send(AddChoices.pack(*(builder.request for builder in builders)))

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
        self._update_forecast(choice)

    def _set_paused(self, request_id: int, paused: bool) -> None:
        if request := self.requests.get(request_id):
            with self._changing(request) as ticket:
                ticket.paused = paused
            for choice in request.choices.values():
                self._update_forecast(choice)
                self._send(SetPaused(choice.id, paused))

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
        for choice_id in request.choices:
            self._forecast.discard(choice_id)
        wait_s = self.expected_wait_s(request.ticket.priority, request.ticket.tenant)
        retry_after_s = max(1, min(math.ceil(wait_s), LONGEST_RETRY_AFTER_S))
        self.fail(request, OverloadedError(problem, code, retry_after_s))

    def _deliver(self, choice: Choice, token: NewToken) -> None:
        request, output, now_s = choice.request, choice.builder.advance(token), time.monotonic()
        if choice.builder.completion_tokens == 1:
            self._forecast.discard(token.request_id)
            if choice.builder.is_first_of_its_prompt:
                self._metrics.record_prompt(output)
        self._metrics.record_token(output, gap_s=now_s - choice.last_token_s, age_s=now_s - request.ticket.arrival_s)
        choice.last_token_s = now_s
        request.outbox.put(output, now_s)
        if output.finish_reason:
            self._finish(choice, in_engine=not token.finish_reason)  # the core knows nothing of stop strings
        elif token.ahead:
            self._generating.pop(token.request_id, None)
        else:
            self._generating[token.request_id] = choice

    def _finish(self, choice: Choice, *, in_engine: bool) -> None:
        if choice.request.ticket.unfinished == 1:
            self._close(choice.request, in_engine=in_engine)
            return
        self._drop(choice, in_engine=in_engine)
        self._unfinished -= 1
        with self._changing(choice.request) as ticket:
            ticket.finished += 1

    def _close(self, request: OpenRequest, *, in_engine: bool = True) -> bool:
        """Returns whether it was still open."""
        if not self.requests.pop(request.ticket.id, None):
            return False
        self.room.remove(request.ticket)
        self._unfinished -= request.ticket.unfinished
        for pending in (request.tokenizing, request.queue_timer):
            if pending:
                pending.cancel()
        for choice in reversed(list(request.choices.values())):  # or a waiting one might get the slot of another
            self._drop(choice, in_engine=in_engine)
        return True

    def _drop(self, choice: Choice, *, in_engine: bool) -> None:
        del self.choices[choice.id], choice.request.choices[choice.id]
        self._forecast.discard(choice.id)
        self._generating.pop(choice.id, None)
        if in_engine:
            self._send(Abort(choice.id))

    @contextmanager
    def _changing(self, request: OpenRequest) -> Iterator[Ticket]:
        self.room.remove(request.ticket)
        yield request.ticket
        self.room.add(request.ticket)

    def _update_forecast(self, choice: Choice) -> None:
        ticket, builder = choice.request.ticket, choice.builder
        if ticket.paused:
            self._forecast.discard(choice.id)
        elif not builder.completion_tokens:
            group = self._group(ticket.priority, ticket.tenant)
            prompt_tokens = builder.request.prompt_length if builder.is_first_of_its_prompt else 0
            self._forecast.put(choice.id, group, prompt_tokens, self._expected_output(builder))

    def _group(self, priority: int, tenant: Tenant) -> Group:
        return priority, Tenant() if self.room.fcfs else tenant

    def _expected_output(self, builder: OutputBuilder) -> int:
        may_stop = builder.request.stop_token_ids
        return min(builder.tokens_left, self.load.typical_answer_tokens) if may_stop else builder.tokens_left
