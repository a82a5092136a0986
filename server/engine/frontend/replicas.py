"""The engines as the frontend sees them: which are up, and which requests each has. Mostly there is just one."""

import asyncio
import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from headway.engine.frontend.forecast import WaitForecast
from headway.engine.frontend.request_state import RequestState, SequenceState
from headway.engine.process.engine_process import EngineCrash
from headway.engine.process.messages import (
    Abort,
    AddChoices,
    EngineInfo,
    Inspect,
    Reprioritise,
    SetPaused,
    StepReport,
    ToEngine,
)
from headway.scheduling.admission import routing
from headway.scheduling.cost import Speed
from headway.scheduling.listing import QueueEntry
from headway.scheduling.sequence import Tenant

LISTING_S = 5  # a replica that takes longer is left out


class ReplicaClient(routing.Replica):
    """The connection to one engine process, with the requests that were sent there."""

    def __init__(self, number: int, send: Callable[[ToEngine], None], info: EngineInfo, *, fcfs: bool) -> None:
        self.number = number
        self.blocks = info.blocks
        self.load = info.load
        self.forecast = WaitForecast(info, fcfs=fcfs)
        self.requests: dict[int, RequestState] = {}
        self.sequence_states: dict[int, SequenceState] = {}
        self.has_given_tokens = False
        self._send = send
        self._answers: deque[asyncio.Future[list[QueueEntry]]] = deque()
        super().__init__(info.slots, info.cached_tokens, self.forecast)

    def submit(self, request: RequestState, pieces: Sequence[int]) -> None:
        request.replica, self.requests[request.id] = self.number, request
        self.sequence_states |= request.sequences
        self.admit(request, pieces)
        self._send(AddChoices.pack(*(sequence.remainder() for sequence in request.sequences.values())))
        self.forecast.follow(request)
        if request.paused:
            self.set_paused(request)

    def withdraw(self, request: RequestState) -> None:
        self.forecast.unfollow(request)
        for sequence in _in_safe_order(request, is_setback=True):
            self.drop(sequence, in_engine=True)
        self.release(request)
        del self.requests[request.id]
        request.replica = None

    def drop(self, sequence: SequenceState, *, in_engine: bool) -> None:
        del self.sequence_states[sequence.id]
        sequence.set_slot(False)
        if in_engine:
            self._send(Abort(sequence.id))

    def reprioritise(self, request: RequestState, *, is_demotion: bool) -> None:
        for sequence in _in_safe_order(request, is_setback=is_demotion):
            self._send(Reprioritise(sequence.id, request.priority))

    def set_paused(self, request: RequestState) -> None:
        for sequence in _in_safe_order(request, is_setback=request.paused):
            self._send(SetPaused(sequence.id, request.paused))

    def note_step(self, report: StepReport) -> None:
        self.load = self.forecast.load = report.load
        self.has_given_tokens |= bool(report.tokens)

    def find_culprit(self, crash: EngineCrash) -> RequestState | None:
        """Notes the crash against the sequences that were being worked on. Returns a request proved to cause it."""
        alone, doubtful = len(crash.at_work) == 1, crash.was_killed and self.has_given_tokens
        for sequence in filter(None, map(self.sequence_states.get, crash.at_work)):
            if sequence.crash_record.add_crash(sequence.length, alone=alone, doubtful=doubtful):
                return sequence.request
        return None

    def ask(self, question: Inspect) -> asyncio.Future[list[QueueEntry]]:
        """The engine answers between two steps."""
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        self._send(question)
        return asyncio.shield(answer)

    def answer(self, entries: list[QueueEntry]) -> None:
        self._answers.popleft().set_result(entries)

    def disconnect(self) -> list[RequestState]:
        """Returns the requests that it had."""
        self._send = lambda message: None
        while self._answers:
            self.answer([])
        requests = list(self.requests.values())
        for request in requests:
            self.withdraw(request)
        return requests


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
        """With no engine up, those of the first to come back: a restart should only delay requests."""
        return sum(each.slots for each in self.replicas.values()) or self._first.slots

    @property
    def speed(self) -> Speed:
        """Of one engine."""
        return next((each.load for each in self.replicas.values()), self._first.load).speed

    def replica_of(self, request: RequestState) -> ReplicaClient | None:
        return None if request.replica is None else self.replicas[request.replica]

    def wait_s(self, priority: int, tenant: Tenant) -> float:
        """With no engine up, it is a start's time: 0 would draw a balancer's traffic to us."""
        emptiest = heapq.nsmallest(routing.SHORTLIST, self.replicas.values(), key=lambda each: each.rivals_of(priority))
        return min((each.forecast.wait_s(priority, tenant) for each in emptiest), default=self.start_s)

    def join(self, replica: ReplicaClient) -> None:
        self.replicas[replica.number] = replica
        stranded, self._stranded = self._stranded, {}
        for request in _best_first(stranded.values()):
            self.place(request)
        self.top_up(replica)

    def leave(self, replica: ReplicaClient) -> None:
        """Its requests go on elsewhere."""
        del self.replicas[replica.number]
        for request in _best_first(replica.disconnect()):
            request.update_status(time.monotonic())
            self.place(request)

    def place(self, request: RequestState) -> None:
        if replicas := list(self.replicas.values()):
            pieces = self._pieces_of(request)
            (routing.choose(replicas, request, pieces) if len(replicas) > 1 else replicas[0]).submit(request, pieces)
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
            replica.submit(ticket, self._pieces_of(ticket))

    async def list_queue(self, sequence_ids: frozenset[int] | None, offset: int, limit: int) -> list[QueueEntry]:
        """A page of the order. Across replicas, that is by priority and then by the position on each."""
        if self.size == 1 and self.replicas:
            entries = await self.replicas[0].ask(Inspect(sequence_ids, offset, limit))
            if self.replicas:
                return entries
        answers = {each: each.ask(Inspect(sequence_ids, 0, offset + limit)) for each in self.replicas.values()}
        if answers:
            await asyncio.wait(answers.values(), timeout=LISTING_S)
        ranked = [
            (sequence.request.priority, replace(entry, replica=replica.number))
            for replica, answer in answers.items()
            for entry in (answer.result() if answer.done() else ())
            if (sequence := replica.sequence_states.get(entry.sequence_id))
        ]
        ranked.sort(key=lambda pair: (pair[0], pair[1].position))
        stranded = (
            QueueEntry(each.id, None, "preempted" if each.started else "waiting", "restart", None, each.preemptions)
            for request in _best_first(self._stranded.values())
            for each in request.sequences.values()
            if sequence_ids is None or each.id in sequence_ids
        )
        everyone = itertools.chain((entry for _, entry in ranked), stranded)
        return list(itertools.islice(everyone, offset, offset + limit))

    def _pieces_of(self, request: RequestState) -> list[int]:
        first = next(iter(request.sequences.values())).processor.request
        return routing.pieces_of(first.token_ids, first.cache_scope) if self.size > 1 else []


def _best_first(requests: Iterable[RequestState]) -> list[RequestState]:
    return sorted(requests, key=lambda request: (request.priority, request.id))


def _in_safe_order(request: RequestState, *, is_setback: bool) -> list[SequenceState]:
    """The order in which to tell the engine of a change to each choice.

    It may take a step between any two messages, in which a waiting choice must not get the slot of a running one.
    """
    return sorted(request.sequences.values(), key=lambda each: (not each.has_slot, each.id), reverse=is_setback)
