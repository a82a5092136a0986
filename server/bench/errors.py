"""What ends a benchmark, as opposed to what counts as a miss."""

from headway.errors import HeadwayError


class BenchError(HeadwayError):
    """The options or the server don't allow a measurement."""
