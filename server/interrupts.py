"""Puts off Ctrl-C until a piece of work is done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def ctrl_c_put_off(*, unless_repeated: bool = False) -> Iterator[None]:
    """The program's own handler gets the signal at the end of the block, or, if so asked, at a second press."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # no Ctrl-C raises here
        return
    is_pending = False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal is_pending
        is_pending = not (is_pending and unless_repeated)
        if not is_pending:
            signal.signal(signal.SIGINT, handler)  # now, since it may raise within `finally`
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, note)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_pending:
            handler(signal.SIGINT, None)
