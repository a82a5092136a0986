"""The line for the tokenizer. A plain thread pool would be a first-come queue in front of the scheduler."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator

from sortedcontainers import SortedList


class Line:
    def __init__(self) -> None:
        self._tickets: SortedList[tuple[int, int, asyncio.Event]] = SortedList()
        self._numbers = itertools.count()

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
