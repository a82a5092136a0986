"""The engines as the frontend sees them: which are up, and which requests each has. Mostly there is just one."""

import asyncio
import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from headway.engine.frontend.request_state import Observer, RequestState, SequenceState
from headway.engine.process import messages
from headway.engine.process.engine_process import EngineCrash
from headway.engine.process.messages import EngineInfo, StepReport, ToEngine
from headway.engine.processing.outputs import RequestOutput
from headway.engine.weights.peft import LoraWeights
from headway.scheduling.admission import routing
from headway.scheduling.admission.forecast import Demand, Forecast
from headway.scheduling.admission.prefixes import pieces_of
from headway.scheduling.cost import Speed
from headway.scheduling.listing import QueueEntry, State
from headway.scheduling.scheduler import Load
from headway.scheduling.sequence import Tenant

MAX_HASHED_TOKENS = 2**15  # of a request's further prompts, since hashing holds the event loop
REST_S = 0.001  # between two messages with a large request's sequences, for the event loop's other work
LISTING_S = 5  # a replica that takes longer is left out
STATES: dict[bool, State] = {False: "waiting", True: "preempted"}  # in a restart, by whether it had started
KnownPrompt = tuple[list[int], int]  # its pieces, and how many of its tokens will be cached
QueuePage = list[tuple[RequestState, QueueEntry]]


class WaitForecast(Observer):
    """Observes the requests on one replica, and keeps the scheduler's `Forecast` up to date with them."""

    def __init__(self, info: EngineInfo, *, fcfs: bool) -> None:
        self._fcfs = fcfs
        self._forecast = Forecast(info.limits, info.load)
        self._demands: dict[int, Demand] = {}  # by sequence

    @property
    def speed(self) -> Speed:
        return self._forecast.load.speed

    def wait_s(self, priority: int, tenant: Tenant) -> float:
        return self._forecast.wait_s(priority, Tenant() if self._fcfs else tenant)

    def note_load(self, load: Load) -> None:
        self._forecast.note_load(load)

    def follow(self, request: RequestState) -> None:
        request.observers.append(self)

    def add(self, request: RequestState, sequences: Iterable[tuple[SequenceState, KnownPrompt]]) -> None:
        """Counts sequences of a request that it follows."""
        tenant, targets = Tenant() if self._fcfs else request.tenant, request.submission.targets
        for sequence, (pieces, cached_tokens) in sequences:
            own = sequence.processor.request
            demand = self._demands[sequence.id] = Demand(
                sequence.id,
                request.priority,
                tenant,
                own.prompt_length,
                max_tokens=own.max_length - own.prompt_length,
                may_stop=bool(own.stop_token_ids),
                streamed=targets.streamed and not targets.paced,
                cached_tokens=cached_tokens,
                pieces=pieces,
                output_tokens=sequence.processor.completion_tokens,
            )
            self._recount(demand, sequence)

    def unfollow(self, request: RequestState) -> None:
        request.observers.remove(self)
        for sequence in request.sequences.values():
            self._forget(sequence)

    def on_reschedule(self, request: RequestState) -> None:
        for sequence in request.sequences.values():
            if demand := self._demands.get(sequence.id):
                self._forecast.discard(demand.id)
                demand.priority = request.priority
                self._recount(demand, sequence)

    def on_token(self, sequence: SequenceState, output: RequestOutput, now_s: float) -> None:
        if output.finish_reason:
            self._forget(sequence)
            return
        demand = self._demands[sequence.id]
        demand.output_tokens = sequence.processor.completion_tokens
        self._recount(demand, sequence)

    def _recount(self, demand: Demand, sequence: SequenceState) -> None:
        if sequence.request.paused or sequence.is_ahead:
            self._forecast.discard(demand.id)
        else:
            self._forecast.put(demand)

    def _forget(self, sequence: SequenceState) -> None:
        self._forecast.discard(sequence.id)
        self._demands.pop(sequence.id, None)


class ToolCallReporter(Observer):
    """Observes a request with tools, and tells a replica which of its choices wait for a tool's result."""

    def __init__(self, replica: "ReplicaClient") -> None:
        self._replica = replica

    def on_release(self, request: RequestState) -> None:
        calling = request.submission.calling_choices or ()
        for index in range(request.choices):
            if index not in calling:
                self._replica.end_tool_wait(request.id + index)
        if calling:
            self._replica.expect_next_turn(request.pieces, time.monotonic())


@dataclass(slots=True)
class Unsent:
    """The sequences of a request that its replica has yet to be sent. Each is looked up when it is taken."""

    count: int
    sequences: Iterator[tuple[SequenceState, KnownPrompt]]


class ReplicaClient(routing.Replica):
    """The connection to one engine process, with the requests that were sent there."""

    def __init__(self, number: int, send: Callable[[ToEngine], None], info: EngineInfo, *, fcfs: bool) -> None:
        self.number = number
        self.blocks = info.blocks
        self.load = info.load
        self.forecast = WaitForecast(info, fcfs=fcfs)
        self.requests: dict[int, RequestState] = {}
        self.sequence_states: dict[int, SequenceState] = {}  # those that it has been sent
        self.has_given_tokens = False
        self._send = send
        self._unsent: dict[RequestState, Unsent] = {}
        self._sending: asyncio.TimerHandle | None = None
        self._lora_ids: set[int] = set()  # that it has been sent
        self._answers: deque[asyncio.Future[list[QueueEntry]]] = deque()
        super().__init__(info.slots, info.cached_tokens, self.forecast)

    def submit(self, request: RequestState) -> None:
        request.replica, self.requests[request.id] = self.number, request
        self.admit(request)
        self.forecast.follow(request)  # first, so that the request can be withdrawn if sending fails
        if request.submission.calling_choices is not None:  # only the last replica to have it can have its answer
            request.observers = [each for each in request.observers if not isinstance(each, ToolCallReporter)]
            request.observers.append(ToolCallReporter(self))
        if lora := request.submission.lora:  # it may have been unloaded since the request chose it
            self.send_lora(lora.weights)
        sequences = list(request.sequences.values())
        self._unsent[request] = Unsent(len(sequences), self._with_prompts(request, sequences))
        self._send_some(request)

    def withdraw(self, request: RequestState) -> None:
        self._unsent.pop(request, None)
        self.forecast.unfollow(request)
        for sequence in self._in_safe_order(request, is_setback=True):
            self.drop(sequence, in_engine=True)
        self.release(request)
        del self.requests[request.id]
        request.replica = None

    def drop(self, sequence: SequenceState, *, in_engine: bool) -> None:
        del self.sequence_states[sequence.id]
        sequence.set_slot(False)
        if in_engine:
            self._send(messages.Abort(sequence.id))

    def end_tool_wait(self, sequence_id: int) -> None:
        self._send(messages.EndToolWait(sequence_id))

    def reprioritise(self, request: RequestState, *, is_demotion: bool) -> None:
        for sequence in self._in_safe_order(request, is_setback=is_demotion):
            self._send(messages.Reprioritise(sequence.id, request.priority))

    def set_paused(self, request: RequestState) -> None:
        for sequence in self._in_safe_order(request, is_setback=request.paused):
            self._send(messages.SetPaused(sequence.id, request.paused))

    def send_lora(self, weights: LoraWeights) -> None:
        if weights.id not in self._lora_ids:
            self._lora_ids.add(weights.id)
            self._send(messages.SetLora(weights.id, weights))

    def drop_lora(self, lora_id: int) -> None:
        if lora_id in self._lora_ids:
            self._lora_ids.remove(lora_id)
            self._send(messages.SetLora(lora_id, None))

    def note_step(self, report: StepReport) -> None:
        self.load = report.load
        self.forecast.note_load(report.load)
        self.has_given_tokens |= bool(report.tokens or report.pooled)

    def find_culprit(self, crash: EngineCrash) -> RequestState | None:
        """Notes the crash against the sequences that were being worked on. Returns a request proved to cause it."""
        alone, doubtful = len(crash.at_work) == 1, crash.was_killed and self.has_given_tokens
        for sequence in filter(None, map(self.sequence_states.get, crash.at_work)):
            if sequence.crash_record.add_crash(sequence.length, alone=alone, doubtful=doubtful):
                return sequence.request
        return None

    def ask(self, question: messages.Inspect) -> asyncio.Future[list[QueueEntry]]:
        """The engine answers between two steps."""
        while self._unsent:
            self._send_some(next(iter(self._unsent)))
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        self._send(question)
        return asyncio.shield(answer)

    def answer(self, entries: list[QueueEntry]) -> None:
        self._answers.popleft().set_result(entries)

    def with_requests(self, entries: list[QueueEntry]) -> QueuePage:
        states = self.sequence_states  # some may have ended since the engine answered
        return [(states[each.sequence_id].request, each) for each in entries if each.sequence_id in states]

    def disconnect(self) -> list[RequestState]:
        """Returns the requests that it had."""
        self._send = lambda message: None
        while self._answers:
            self.answer([])
        requests = list(self.requests.values())
        for request in requests:
            self.withdraw(request)
        return requests

    def _send_some(self, request: RequestState) -> None:
        """Sends the request's next sequences. Thousands at once would hold up the event loop, so the rest follow."""
        unsent = self._unsent[request]
        some = list(itertools.islice(unsent.sequences, request.submission.choices_in_a_message))
        unsent.count -= len(some)
        if not unsent.count:
            del self._unsent[request]
        self.forecast.add(request, some)
        self.sequence_states.update((sequence.id, sequence) for sequence, _ in some)
        self._send(messages.AddChoices.pack(*(sequence.remainder() for sequence, _ in some)))
        if request.paused:
            self.set_paused(request)
        self._send_more_later()

    def _send_more_later(self) -> None:
        if self._unsent and not self._sending:
            self._sending = asyncio.get_running_loop().call_later(REST_S, self._send_more)

    def _send_more(self) -> None:
        """The best priority goes first, and its requests take turns, so that the engine can choose among them."""
        self._sending = None
        if best := min(self._unsent, key=lambda request: request.priority, default=None):
            self._unsent[best] = self._unsent.pop(best)
            self._send_some(best)

    def _in_safe_order(self, request: RequestState, *, is_setback: bool) -> list[SequenceState]:
        """The order in which to tell the engine of a change to each choice that it has.

        It may take a step between any two messages, in which a waiting choice must not get the slot of a running one.
        """
        sent = filter(None, map(self.sequence_states.get, request.sequences))
        return sorted(sent, key=lambda each: (not each.has_slot, each.id), reverse=is_setback)

    def _with_prompts(
        self, request: RequestState, sequences: list[SequenceState]
    ) -> Iterator[tuple[SequenceState, KnownPrompt]]:
        """Looks up each sequence's prompt, and remembers it for later ones."""
        tokens, pieces = 0, request.pieces
        for number, sequence in enumerate(sequences):
            own = sequence.processor.request
            if number == 0 or sequence.processor.is_first_of_its_prompt:
                if number:
                    tokens += own.prompt_length
                    pieces = pieces_of(own.token_ids, own.cache_scope) if tokens <= MAX_HASHED_TOKENS else []
                yield sequence, (pieces, self.remember(pieces))
            else:
                yield sequence, (pieces, own.prompt_length)


class ReplicaPool:
    """The replicas that are up. It routes requests among them, and keeps them while there is none."""

    def __init__(self, infos: Sequence[EngineInfo], start_s: float) -> None:
        """There is an info for each engine that should be up. `start_s` is how long they took to load."""
        self.size = len(infos)
        self.full_slots = sum(info.slots for info in infos)  # with every engine up
        self.start_s = start_s
        self.replicas: dict[int, ReplicaClient] = {}  # by number
        self._first = infos[0]
        self._stranded: dict[int, RequestState] = {}

    @property
    def slots_to_wait_for(self) -> int:
        """The slots that are up, or else those of the first to come back: a restart should only delay requests."""
        return sum(each.slots for each in self.replicas.values()) or self._first.slots

    @property
    def speed(self) -> Speed:
        """The speed of one engine."""
        return next((each.load for each in self.replicas.values()), self._first.load).speed

    def replica_of(self, request: RequestState) -> ReplicaClient | None:
        return None if request.replica is None else self.replicas[request.replica]

    def wait_s(self, priority: int, tenant: Tenant) -> float:
        """A new request's expected wait. With no engine up it is a start's time, as 0 would attract traffic."""
        emptiest = heapq.nsmallest(routing.SHORTLIST, self.replicas.values(), key=lambda each: each.rivals_of(priority))
        return min((each.forecast.wait_s(priority, tenant) for each in emptiest), default=self.start_s)

    def join(self, replica: ReplicaClient) -> None:
        self.replicas[replica.number] = replica
        stranded, self._stranded = self._stranded, {}
        for request in _best_first(stranded.values()):
            self.place(request)
        self.top_up(replica)

    def leave(self, replica: ReplicaClient) -> None:
        """Takes a replica out of the pool, and places its requests elsewhere."""
        del self.replicas[replica.number]
        for request in _best_first(replica.disconnect()):
            request.note_engine_lost(time.monotonic())
            self.place(request)

    def place(self, request: RequestState) -> None:
        if replicas := list(self.replicas.values()):
            (routing.choose(replicas, request, request.pieces) if len(replicas) > 1 else replicas[0]).submit(request)
        else:
            self._stranded[request.id] = request

    def withdraw(self, request: RequestState) -> None:
        self._stranded.pop(request.id, None)
        if replica := self.replica_of(request):
            replica.withdraw(request)

    def top_up(self, replica: ReplicaClient) -> None:
        """Gives its free slots to requests that wait elsewhere."""
        while self.size > 1 and (ticket := routing.ticket_to_move(self.replicas.values(), replica)):
            assert isinstance(ticket, RequestState)
            self.withdraw(ticket)
            replica.submit(ticket)

    async def list_queue(self, sequence_ids: frozenset[int] | None, offset: int, limit: int) -> QueuePage:
        """A page of the order. Across replicas, that is by priority and then by the position on each."""
        if self.size == 1 and self.replicas:
            entries = await self.replicas[0].ask(messages.Inspect(sequence_ids, offset, limit))
            if self.replicas:
                return self.replicas[0].with_requests(entries)
        answers = {each: each.ask(messages.Inspect(sequence_ids, 0, offset + limit)) for each in self.replicas.values()}
        if answers:
            await asyncio.wait(answers.values(), timeout=LISTING_S)
        ranked = [
            (request, replace(entry, replica=replica.number))
            for replica, answer in answers.items()
            for request, entry in replica.with_requests(answer.result() if answer.done() else [])
        ]
        ranked.sort(key=lambda pair: (pair[0].priority, pair[1].position))
        stranded = (
            (request, QueueEntry(each.id, None, STATES[each.started], "restart", None, each.preemptions))
            for request in _best_first(self._stranded.values())
            for each in request.sequences.values()
            if sequence_ids is None or each.id in sequence_ids
        )
        return list(itertools.islice(itertools.chain(ranked, stranded), offset, offset + limit))


def _best_first(requests: Iterable[RequestState]) -> list[RequestState]:
    return sorted(requests, key=lambda request: (request.priority, request.id))
