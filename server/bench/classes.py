"""The classes of request in a traffic mix, and the notation of `--class`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headway.bench.errors import BenchError

DEFAULT_MIX = (
    "interactive:share=0.8,in=64,out=32,ttft_ms=500,tpot_ms=100",
    "bulk:share=0.2,in=768,out=128,priority=10,total_ms=120000",
)
KEYS = ("share", "in", "out", "priority", "ttft_ms", "tpot_ms", "total_ms")
MAX_TOKENS = 10_000_000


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
    def has_pace(self) -> bool:
        """Whether there is a target that a server could pace the stream by."""
        return self.ttft_ms is not None or self.tpot_ms is not None


def parse_mix(specs: Sequence[str]) -> list[RequestClass]:
    """The classes that `specs` describe, with their shares scaled to add up to 1."""
    mix = [_parse_class(spec) for spec in specs]
    names = [each.name for each in mix]
    for name in names:
        if names.count(name) > 1:
            raise BenchError(f"Two classes are named {name!r}.")
    total = sum(each.share for each in mix)
    return [replace(each, share=each.share / total) for each in mix]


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
