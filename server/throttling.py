"""Slows down the bulk work of files and batches, which reads sockets and databases and so can't take turns as a job.

A step on the CPU uses every core, and waits for as long as other work has one. So this work comes in pieces of a few
milliseconds, and rests after each while the model has a request that is at least as urgent.
"""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Iterator
from typing import IO, TypeVar

from headway.priority_executor import MAX_REST_S, executor

SHARE = 0.25  # of the time
SLICE_S = 0.003
EMPTIED_BYTES = 4 << 20

T = TypeVar("T")


async def throttle(priority: int, piece: Awaitable[T]) -> T:
    began_s = time.process_time()
    result = await piece
    await _rest(priority, began_s)
    return result


async def throttled(priority: int, pieces: AsyncIterable[T]) -> AsyncGenerator[T, None]:
    """What the caller does with each piece counts too."""
    began_s = time.process_time()
    async for piece in pieces:
        yield piece
        await _rest(priority, began_s)
        began_s = time.process_time()


async def computed_in_slices(priority: int, items: Iterator[T]) -> AsyncGenerator[T, None]:
    """The items of an iterator that takes work, which is done on a thread."""

    def compute_some() -> list[T]:
        some, end_s = [], time.thread_time() + SLICE_S
        for item in items:
            some.append(item)
            if time.thread_time() >= end_s:
                break
        return some

    while some := await throttle(priority, asyncio.to_thread(compute_some)):
        for item in some:
            yield item


async def empty(priority: int, file: IO[bytes]) -> None:
    """Frees a temporary file's pages. Closing it would free them all at once, which can take a tenth of a second."""
    for size_bytes in reversed(range(0, file.seek(0, os.SEEK_END), EMPTIED_BYTES)):
        await throttle(priority, asyncio.to_thread(file.truncate, size_bytes))


async def _rest(priority: int, began_s: float) -> None:
    if executor().best_at_the_model() <= priority:
        await asyncio.sleep(min((time.process_time() - began_s) * (1 / SHARE - 1), MAX_REST_S))
