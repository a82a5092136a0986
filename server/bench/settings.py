"""A benchmark's settings, all checked before any load is sent: its traffic, its server, and its output files."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from headway.errors import HeadwayError

DEFAULT_MIX = (
    "interactive:share=0.8,in=64,out=32,ttft_ms=500,tpot_ms=100",
    "bulk:share=0.2,in=768,out=128,priority=10,total_ms=120000",
)
KEYS = ("share", "in", "out", "priority", "ttft_ms", "tpot_ms", "total_ms")
MAX_TOKENS = 10_000_000
MAX_REQUESTS = 1_000_000
MAX_EXTRA_REQUESTS = 20  # in a half, to fit the mix's shares

Api = Literal["completions", "chat"]

# Above the special and byte tokens, and within the vocabulary, of the usual tokenizers.
TOKEN_IDS = range(1000, 30000)
# Common enough to be one token each.
WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work night point home water room mother area money story "
    "fact month book eye job word business side kind head house service friend father power hour game line end law car"
)

# Never seeded: a prompt that an earlier trial or run has sent would hit the server's prefix cache.
_prompt_rng = random.Random()

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class BenchError(HeadwayError):
    """The options or the server don't allow a measurement."""


@dataclass(frozen=True)
class RequestClass:
    name: str
    share: float
    tokens_in: int
    tokens_out: int
    priority: int = 0
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    total_ms: float | None = None

    @property
    def tokens(self) -> int:
        return self.tokens_in + self.tokens_out

    @property
    def has_pace(self) -> bool:
        """Whether there is a target that a server could pace the stream by."""
        return self.ttft_ms is not None or self.tpot_ms is not None


@dataclass(frozen=True)
class Arrival:
    at_s: float
    request_class: RequestClass


@dataclass(frozen=True)
class Traffic:
    """Everything about the load but its rate."""

    mix: Sequence[RequestClass]
    duration_s: float
    min_requests: int
    seed: int

    def arrivals(self, rate: float) -> list[Arrival]:
        """One pattern twice, so that the backlogs after the two halves can be compared."""
        half = self._pattern(self.count(rate) // 2, rate)
        return half + [replace(arrival, at_s=arrival.at_s + len(half) / rate) for arrival in half]

    def count(self, rate: float) -> int:
        """The number of requests in a trial."""
        wanted = max(self.min_requests, rate * self.duration_s)
        if wanted > MAX_REQUESTS:
            raise BenchError(f"A trial may have {MAX_REQUESTS:,} requests, and this one would have {wanted:,.0f}.")
        return 2 * self._fit_to_shares(math.ceil(round(wanted) / 2))

    def _pattern(self, total: int, rate: float) -> list[Arrival]:
        """A Poisson process for each class, given its exact count, so that chance moves neither rate nor shares."""
        arrivals = [
            Arrival(fraction * total / rate, request_class)
            for index, (request_class, count) in enumerate(zip(self.mix, self._counts(total), strict=True))
            for fraction in _poisson_fractions(count, random.Random(f"{self.seed}/{index}"))
        ]
        return sorted(arrivals, key=lambda arrival: arrival.at_s)

    def _fit_to_shares(self, least: int) -> int:
        """A count from `least` to a fifth more. Rounding a class of long requests would change the load by a tenth."""
        mean_tokens = sum(each.share * each.tokens for each in self.mix)

        def error_percent(total: int) -> int:
            tokens = sum(count * each.tokens for count, each in zip(self._counts(total), self.mix, strict=True))
            return round(100 * abs(tokens / total / mean_tokens - 1))

        return min(range(least, least + min(least // 5, MAX_EXTRA_REQUESTS) + 1), key=error_percent)

    def _counts(self, total: int) -> list[int]:
        # Rounding the running sum, and not each share, keeps the total.
        ends = [round(share * total) for share in accumulate(each.share for each in self.mix)]
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]


@dataclass(frozen=True)
class RequestFormat:
    """The route and the optional fields to use with a server."""

    api: Api = "completions"
    priorities: bool = True
    scheduling_fields: bool = True
    buffer_response: bool = False
    logit_bias: bool = True

    @property
    def route(self) -> str:
        return "chat/completions" if self.api == "chat" else "completions"

    def body(self, model: str, request_class: RequestClass) -> dict[str, Any]:
        return {
            "model": model,
            **self._prompt(request_class.tokens_in),
            "max_tokens": request_class.tokens_out,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **(self._scheduling(request_class) if self.scheduling_fields else {}),
        }

    def _prompt(self, length: int) -> dict[str, Any]:
        if self.api == "chat":
            words = " ".join(_prompt_rng.choices(WORDS.split(), k=length))
            return {"messages": [{"role": "user", "content": words}]}
        fields: dict[str, Any] = {"prompt": _prompt_rng.choices(TOKEN_IDS, k=length)}
        if self.logit_bias:
            # Whole characters only: a server holds back a part of one, which would look like a double gap.
            fields["logit_bias"] = {str(TOKEN_IDS.start): 100}
        return fields

    def _scheduling(self, request_class: RequestClass) -> dict[str, Any]:
        params = {
            "ttft_slo_ms": request_class.ttft_ms,
            "tpot_slo_ms": request_class.tpot_ms,
            "buffer_response": self.buffer_response and request_class.has_pace,
        }
        priority = request_class.priority if self.priorities else 0
        return _those_set({"priority": priority, "scheduling_params": _those_set(params)})


@dataclass(frozen=True)
class Endpoint:
    url: str  # ends in /v1
    model: str | None
    api_key: str | None = field(repr=False)
    request_format: RequestFormat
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


def parse_mix(specs: Sequence[str]) -> list[RequestClass]:
    """The classes that `specs` describe, with their shares scaled to add up to 1."""
    mix = [_parse_class(spec) for spec in specs]
    names = [each.name for each in mix]
    for name in names:
        if names.count(name) > 1:
            raise BenchError(f"Two classes are named {name!r}.")
    total = sum(each.share for each in mix)
    return [replace(each, share=each.share / total) for each in mix]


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


def _parse_class(spec: str) -> RequestClass:
    name, colon, pairs = spec.partition(":")
    try:
        if not (colon and name.strip() and name.isprintable()):
            raise ValueError("it must begin with a name and a colon, like chat:in=64,out=32")
        values = _parse_pairs(pairs)
        return RequestClass(
            name=name.strip(),
            share=_positive(values, "share") or 1,
            tokens_in=_token_count(values, "in"),
            tokens_out=_token_count(values, "out"),
            priority=_integer("priority", values.get("priority", "0")),
            ttft_ms=_positive(values, "ttft_ms"),
            tpot_ms=_positive(values, "tpot_ms"),
            total_ms=_positive(values, "total_ms"),
        )
    except ValueError as error:
        raise BenchError(f"--class {spec!r}: {error}.") from None


def _parse_pairs(text: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        if key not in KEYS:
            raise ValueError(f"{key!r} is not one of the keys {', '.join(KEYS)}")
        if key in values:
            raise ValueError(f"{key} is given twice")
        values[key] = value
    return values


def _positive(values: dict[str, str], key: str) -> float | None:
    if key not in values:
        return None
    try:
        number = float(values[key])
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{key} must be a number above 0, not {values[key]!r}")
    return number


def _token_count(values: dict[str, str], key: str) -> int:
    if key not in values:
        raise ValueError(f"{key} is missing")
    count = _integer(key, values[key])
    if not 1 <= count <= MAX_TOKENS:
        raise ValueError(f"{key} must be from 1 to {MAX_TOKENS:,} tokens, not {count}")
    return count


def _integer(key: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{key} must be an integer, not {text!r}") from None


def _poisson_fractions(count: int, rng: random.Random) -> list[float]:
    """Times from 0 to 1. A larger count extends the same pattern of gaps."""
    *times, end = accumulate(rng.expovariate(1) for _ in range(count + 1))
    return [time / end for time in times]


def _those_set(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _check_writable(path: Path) -> None:
    """Leaves an earlier result as it is, in case this run fails."""
    try:
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.resolve().unlink()
    except OSError as error:
        raise cannot_write(path, error) from None
