"""Slows down bulk work that can't take turns in the `PriorityExecutor`, such as reading a socket or a database.

A step on the CPU uses every core, so such work comes in small pieces, and rests after each as the executor's jobs do.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable
from typing import TypeVar

from headway.priority_executor import Owner, executor

T = TypeVar("T")


async def throttle(owner: Owner, piece: Awaitable[T]) -> T:
    began_s = time.process_time()
    result = await piece
    await _rest(owner, began_s)
    return result


async def throttled(owner: Owner, pieces: AsyncIterable[T]) -> AsyncGenerator[T, None]:
    """What the caller does with each piece counts too."""
    began_s = time.process_time()
    async for piece in pieces:
        yield piece
        await _rest(owner, began_s)
        began_s = time.process_time()


async def _rest(owner: Owner, began_s: float) -> None:
    await asyncio.sleep(executor().rest_s(owner.priority, time.process_time() - began_s))
