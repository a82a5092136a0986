"""A clock for the running event loop that stands still while there is work, and then jumps to the next timer."""

import asyncio
import contextlib
import time
from unittest.mock import patch

THREAD_S = 0.001  # what any work on a thread takes


@contextlib.contextmanager
def fake_clock():
    """It starts at 0, and gives its `time.sleep`. Use Unix sockets: their data arrives before the clock can jump."""
    loop, now_s = asyncio.get_running_loop(), 0.0
    select = loop._selector.select

    def select_or_jump(timeout_s):
        if not (events := select(None if timeout_s is None else 0)):
            stall(timeout_s or 0)
        return events

    def stall(seconds):
        nonlocal now_s
        now_s += seconds

    async def work(function, arguments):
        await asyncio.sleep(THREAD_S)
        return function(*arguments)

    with (
        patch.multiple(time, monotonic=lambda: now_s, perf_counter=lambda: now_s),
        patch.object(loop._selector, "select", select_or_jump),
        patch.object(loop, "run_in_executor", lambda _, function, *rest: loop.create_task(work(function, rest))),
    ):
        yield stall
