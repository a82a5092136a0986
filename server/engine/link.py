"""The frontend's line to whichever engine process there is. While there is none, requests just wait."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterable

from headway.engine.messages import AddChoices, Inspect, SetPaused, ToEngine
from headway.engine.open_requests import Choice, OpenRequest
from headway.scheduling.listing import Standing


class EngineLink:
    def __init__(self, choices: dict[int, Choice]) -> None:
        self._choices = choices
        self._send: Callable[[ToEngine], None] | None = None
        self._questions: deque[tuple[Inspect, asyncio.Future[list[Standing]]]] = deque()

    @property
    def is_up(self) -> bool:
        return self._send is not None

    def connect(self, send: Callable[[ToEngine], None], requests: Iterable[OpenRequest]) -> None:
        self._send = send
        for request in sorted(requests, key=lambda request: request.ticket.priority):
            self.submit(request)

    def disconnect(self) -> None:
        self._send = None
        while self._questions:
            self.answer(self._standings_in_a_restart(self._questions[0][0]))

    def send(self, message: ToEngine) -> None:
        if self._send:
            self._send(message)

    def submit(self, request: OpenRequest) -> None:
        if self._send and request.choices:
            self._send(AddChoices.pack(*(choice.remainder() for choice in request.choices.values())))
            for choice_id in request.choices if request.ticket.paused else ():
                self._send(SetPaused(choice_id, True))

    async def standings(self, choice_ids: frozenset[int] | None, offset: int, limit: int) -> list[Standing]:
        """A page of the engine's order, as it stands between two steps."""
        question = Inspect(choice_ids, offset, limit)
        if not self._send:
            return self._standings_in_a_restart(question)
        answer: asyncio.Future[list[Standing]] = asyncio.get_running_loop().create_future()
        self._questions.append((question, answer))
        self._send(question)
        return await asyncio.shield(answer)

    def answer(self, standings: list[Standing]) -> None:
        self._questions.popleft()[1].set_result(standings)

    def _standings_in_a_restart(self, question: Inspect) -> list[Standing]:
        wanted = question.request_ids
        choices = [choice for choice in self._choices.values() if wanted is None or choice.id in wanted]
        choices.sort(key=lambda choice: (choice.request.ticket.priority, choice.id))
        return [
            Standing(each.id, None, "preempted" if each.started else "waiting", "restart", None, each.preemptions)
            for each in itertools.islice(choices, question.offset, question.offset + question.limit)
        ]
