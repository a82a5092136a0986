"""The error that ends a whole run. One that fails a single line is a `Problem`."""

from headway.errors import HeadwayError


class BatchError(HeadwayError):
    """The flags, the files or the server don't let the run go on."""
