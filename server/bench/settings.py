"""Where the load goes and where the results go. Both are checked before any load is sent."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from headway.bench.bodies import Dialect
from headway.bench.errors import BenchError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Endpoint:
    url: str  # ends in /v1
    model: str | None
    api_key: str | None = field(repr=False)
    dialect: Dialect
    timeout_s: float

    def __post_init__(self) -> None:
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise BenchError("The API key must be printable ASCII. Does it end in a line break?")


@dataclass(frozen=True)
class Outputs:
    json: Path | None
    plot: Path | None

    def __post_init__(self) -> None:
        if self.plot and self.plot.suffix.lower() not in PLOT_SUFFIXES:
            raise BenchError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}, and {self.plot} doesn't.")
        for path in filter(None, (self.json, self.plot)):
            _check_writable(path)
        if self.json and self.plot and self.json.resolve() == self.plot.resolve():
            raise BenchError("--json and --plot name the same file.")


def api_root(url: str) -> str:
    """The URL up to and including /v1, whether or not it was given so."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment:
        raise BenchError(f"The URL must be like http://127.0.0.1:8000, not {url!r}.")
    if "@" in parts.netloc:
        raise BenchError("The URL must hold no user or password, as it is saved with the results. Use --api-key.")
    return url.rstrip("/").removesuffix("/v1") + "/v1"


def cannot_write(path: Path, error: OSError) -> BenchError:
    return BenchError(f"Can't write {path}: {error.strerror}.")


def _check_writable(path: Path) -> None:
    """Leaves an earlier result as it is, in case this run fails."""
    try:
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.resolve().unlink()
    except OSError as error:
        raise cannot_write(path, error) from None
