"""The errors that Headway raises. Each message is written for the person who caused it."""


class HeadwayError(Exception):
    """The base of all the others."""


class InvalidRequestError(HeadwayError, ValueError):
    """A request was refused before it reached the engine."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class StartupError(HeadwayError):
    """The model, the settings or the machine don't allow a start."""


class EngineUnavailableError(HeadwayError):
    """The engine is still loading, was closed, or has died."""


def one_line(error: BaseException) -> str:
    """Another library's error, fit for quoting in one of ours."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
