"""Lets long work on a thread pause for better work, and stop when it is unwanted. `PriorityExecutor` gives the turns.

Code that may run long calls `give_way` every millisecond or so. Outside the executor's threads that does nothing, so
the same code serves synchronous callers.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

TURN_S = 0.001  # the event loop may have to wait this long for the GIL in each of its rounds
# A library's Python code never gives way, and by default keeps the GIL for 5 ms after each of the loop's system calls.
SWITCH_INTERVAL_S = TURN_S

T = TypeVar("T")


class Unwanted(BaseException):
    """Unwinds work that was cancelled. It is no `Exception`, so that nothing takes it for the work's own failure."""


class Worker(threading.Thread):
    """A thread that works in turns. `resume` begins each, the first too, and it calls `on_pause` at the end."""

    def __init__(self, work: Callable[[], None], on_pause: Callable[[], None]) -> None:
        super().__init__(target=work, name="turns", daemon=True)
        self._on_pause = on_pause
        self._resumed = threading.Semaphore(0)
        self.expected_s = 0.0  # in all, if the work has said so
        self._is_wanted = True
        self._turn_ends_s = 0.0

    def run(self) -> None:
        self._turn_ends_s = time.monotonic() + TURN_S
        super().run()
        del self._on_pause  # else a cycle keeps the work's result in memory

    def resume(self) -> None:
        if self.ident:
            self._resumed.release()
        else:
            self.start()

    def cancel(self) -> None:
        self._is_wanted = False
        self._resumed.release()
        if not self.ident:
            del self._on_pause  # as in `run`, which it never reaches

    def expect(self, seconds: float) -> None:
        self.expected_s, self._turn_ends_s = max(self.expected_s, seconds), 0
        self.give_way()

    def give_way(self) -> None:
        if self._is_wanted and time.monotonic() >= self._turn_ends_s:
            self._on_pause()
            self._resumed.acquire()
            self._turn_ends_s = time.monotonic() + TURN_S
        if not self._is_wanted:
            raise Unwanted


def is_taking_turns() -> bool:
    return isinstance(threading.current_thread(), Worker)


def give_way() -> None:
    """If this thread's turn is over, waits for its next. Hold no lock: the event loop might wait for it for ever."""
    if isinstance(thread := threading.current_thread(), Worker):
        thread.give_way()


def expect(seconds: float) -> None:
    """Says how long the work has turned out to be, and waits behind shorter and earlier work. Hold no lock."""
    if isinstance(thread := threading.current_thread(), Worker):
        thread.expect(seconds)


def slices(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """The items, so many at a time, giving way after each full slice. So a short list is safe under a lock."""
    rest = iter(items)
    while some := list(itertools.islice(rest, size)):
        yield some
        if len(some) == size:
            give_way()


def in_turns(items: Iterable[T], every: int = 256) -> Iterator[T]:
    """The items, for a loop that gives way after so many of them."""
    return itertools.chain.from_iterable(slices(items, every))
