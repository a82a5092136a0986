"""The frontend's line to one engine, for one life of it, with the requests that were sent there."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from headway.engine.messages import Abort, AddChoices, Inspect, Ready, Reprioritise, SetPaused, ToEngine
from headway.engine.open_requests import Choice, OpenRequest
from headway.engine.waits import ExpectedWaits
from headway.scheduling.listing import Standing
from headway.scheduling.routing import Replica


class EngineLink(Replica):
    def __init__(self, number: int, send: Callable[[ToEngine], None], model: Ready, *, fcfs: bool) -> None:
        self.number = number
        self.blocks = model.blocks
        self.waits = ExpectedWaits(model, fcfs=fcfs)
        self.requests: dict[int, OpenRequest] = {}
        self.choices: dict[int, Choice] = {}
        self._send = send
        self._answers: deque[asyncio.Future[list[Standing]]] = deque()
        super().__init__(model.slots, model.cached_tokens, self.waits)

    def submit(self, request: OpenRequest, pieces: Sequence[int]) -> None:
        request.link, self.requests[request.ticket.id] = self, request
        self.choices |= request.choices
        self.admit(request.ticket, pieces)
        self._send(AddChoices.pack(*(choice.remainder() for choice in request.choices.values())))
        for choice in request.choices.values():
            self.waits.update(choice)
        if request.ticket.paused:
            self.set_paused(request)

    def withdraw(self, request: OpenRequest) -> None:
        for choice in _in_safe_order(request, is_setback=True):
            self.drop(choice, in_engine=True)
        self.release(request.ticket)
        del self.requests[request.ticket.id]
        request.link = None

    def drop(self, choice: Choice, *, in_engine: bool) -> None:
        del self.choices[choice.id]
        choice.set_slot(False)
        self.waits.forget(choice)
        if in_engine:
            self._send(Abort(choice.id))

    def reprioritise(self, request: OpenRequest, *, is_demotion: bool) -> None:
        for choice in _in_safe_order(request, is_setback=is_demotion):
            self.waits.update(choice)
            self._send(Reprioritise(choice.id, request.ticket.priority))

    def set_paused(self, request: OpenRequest) -> None:
        for choice in _in_safe_order(request, is_setback=request.ticket.paused):
            self.waits.update(choice)
            self._send(SetPaused(choice.id, request.ticket.paused))

    def ask(self, question: Inspect) -> asyncio.Future[list[Standing]]:
        """The engine answers between two steps."""
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        self._send(question)
        return asyncio.shield(answer)

    def answer(self, standings: list[Standing]) -> None:
        self._answers.popleft().set_result(standings)

    def cut(self) -> list[OpenRequest]:
        """Returns the requests that it had."""
        self._send = lambda message: None
        while self._answers:
            self.answer([])
        requests = list(self.requests.values())
        for request in requests:
            self.withdraw(request)
        return requests


def _in_safe_order(request: OpenRequest, *, is_setback: bool) -> list[Choice]:
    """The order in which to tell the engine of a change to each choice.

    It may take a step between any two messages, in which a waiting choice must not get the slot of a running one.
    """
    return sorted(request.choices.values(), key=lambda choice: (not choice.has_slot, choice.id), reverse=is_setback)
