"""An executor that runs work such as tokenizing by priority, where a thread pool would go by arrival."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sortedcontainers import SortedList

INLINE_SIZE = 2000  # about a millisecond of tokenizing; more goes to a thread

T = TypeVar("T")


class PriorityExecutor:
    def __init__(self) -> None:
        self._tickets: SortedList[tuple[int, int, asyncio.Event]] = SortedList()
        self._numbers = itertools.count()
        self._threads = ThreadPoolExecutor()  # its own, since work that was given up still runs to its end

    async def run(self, priority: int, work: Callable[[], T], size: int | None = None) -> T:
        """`size` is roughly in characters to tokenize, if that is known."""
        async with self.turn(priority):
            if size is not None and size <= INLINE_SIZE:
                return work()
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    @contextlib.asynccontextmanager
    async def turn(self, priority: int) -> AsyncIterator[None]:
        """Wait for all that are better or came earlier at this priority, but not for a worse one that has begun."""
        called = asyncio.Event()
        ticket = priority, next(self._numbers), called
        self._tickets.add(ticket)
        try:
            self._call_first()
            await called.wait()
            yield
        finally:
            self._tickets.remove(ticket)
            self._call_first()

    def _call_first(self) -> None:
        if self._tickets:
            self._tickets[0][2].set()
