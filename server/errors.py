"""The errors that Headway raises. Each message is written for the person who caused it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

INTERNAL_ERROR = "Internal error. The server's log has the details."
SIGNS_OF_NO_MEMORY = ("allocate memory", "failed to map segment", "out of memory")


class HeadwayError(Exception):
    """The base of all the others."""


class InvalidRequestError(HeadwayError, ValueError):
    """A request was refused before it reached the engine."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class NotFoundError(InvalidRequestError):
    """What a request names doesn't exist, or is another key's."""


class OverloadedError(HeadwayError):
    """A request was turned away before it started. It may be sent again."""

    def __init__(self, message: str, code: str, retry_after_s: int) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after_s = retry_after_s


class RequestCancelledError(HeadwayError):
    """Someone other than its own client ended a request."""


class RequestFailedError(HeadwayError):
    """A fault in Headway has ended this request, and no other. Sending it again would do the same."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class BatchError(HeadwayError):
    """The flags, the files or the server don't let a batch go on. One line's failure is a `Problem` instead."""


class StoreError(HeadwayError):
    """The database can't be reached or written just now."""


class StoreFullError(StoreError):
    """The store's disk is full, or it has reached its limit."""


class StartupError(HeadwayError):
    """The model, the settings or the machine don't allow a start."""


class EngineUnavailableError(HeadwayError):
    """The engine is still loading, is shutting down, or has died for good."""


def one_line(error: BaseException) -> str:
    """Another library's error, fit for quoting in one of ours."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")


def whereabouts(error: BaseException) -> str:
    """Where it was raised, innermost first. Not what it says, which may quote a prompt."""
    places = [
        f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return f"{type(error).__name__} at {' < '.join(reversed(places))}"


@contextmanager
def starting(action: str) -> Iterator[None]:
    """Turns any error into a `StartupError` that says what was being done. Damaged files raise all sorts."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        is_memory = isinstance(error, MemoryError) or any(sign in str(error) for sign in SIGNS_OF_NO_MEMORY)
        problem = "Too little memory to" if is_memory else "Can't"
        raise StartupError(f"{problem} {action}: {one_line(error)}.") from error
