"""What ends a run, as opposed to what fails one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from headway.errors import HeadwayError


class BatchError(HeadwayError):
    """The flags, the files or the server don't let the run go on."""


@contextmanager
def file_access(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchError(f"Can't {action}: {error.strerror or error}.") from None
