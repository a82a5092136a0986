"""How many requests a run keeps open at a server whose queue is full."""

import asyncio
import heapq
import itertools
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

WIDEN_S = 1  # after so long without a refusal, the queue may have more room


@dataclass
class Place:
    retry_after_s: float | None = None  # set it if the queue was full


class Window:
    """Flow control: it narrows to the number of requests that the server holds, and widens while none is refused.

    `Retry-After` is the time until the whole queue has drained, but each answer frees a place in it. So the next line
    goes with the next answer, and the header counts only when no answer is to come.
    """

    def __init__(self) -> None:
        self._size = math.inf
        self._open = 0
        self._answers = 0
        self._waiting: list[tuple[int, int, asyncio.Event]] = []
        self._numbers = itertools.count()
        self._widening: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def place(self, priority: int) -> AsyncIterator[Place]:
        """Around one request. Places go by priority, and then by turns: a line too large to fit blocks no other."""
        heapq.heappush(self._waiting, (priority, next(self._numbers), admitted := asyncio.Event()))
        self._admit()
        await admitted.wait()
        place, answers_before = Place(), self._answers
        try:
            yield place
        finally:
            self._open -= 1
            if place.retry_after_s is None:
                self._answers += 1
            else:
                self._narrow(place.retry_after_s, is_stale=self._answers > answers_before)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._open < self._size:
            self._open += 1
            heapq.heappop(self._waiting)[-1].set()

    def _narrow(self, retry_after_s: float, *, is_stale: bool) -> None:
        """A refusal is stale if an answer has overtaken it."""
        self._size = max(self._open, 1 if is_stale else 0)
        if self._size:
            self._widen_later(WIDEN_S, by=1)
        else:
            self._widen_later(retry_after_s, by=math.inf)

    def _widen_later(self, delay_s: float, by: float) -> None:
        if self._widening:
            self._widening.cancel()
        self._widening = asyncio.get_running_loop().call_later(delay_s, self._widen, by)

    def _widen(self, by: float) -> None:
        self._size += by
        self._admit()
        if self._waiting:
            self._widen_later(WIDEN_S, by=2 * by)
        else:
            self._size = math.inf
