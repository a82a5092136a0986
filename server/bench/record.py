"""What happened to one request and whether that met its targets, and the figures of many such records."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from headway.bench.settings import RequestClass

# `abandoned` is the client's doing: it hung up because the trial was already lost.
BenchStatus = Literal["open", "completed", "refused", "failed", "abandoned"]


@dataclass
class BenchRecord:
    """One request's fate. Latencies count from its planned arrival, so a late client can't hide a slow server."""

    request_class: RequestClass
    arrival_s: float
    status: BenchStatus = "open"
    reason: str | None = None
    ttft_ms: float | None = None
    worst_gap_ms: float | None = None
    total_ms: float | None = None
    met: bool | None = None  # None while it could go either way
    _tokens_seen: int = 0
    _last_token_s: float | None = None

    @property
    def tokens_left(self) -> int:
        """What an open request adds to the backlog. The first token shows that the prompt is done."""
        if not self._tokens_seen:
            return self.request_class.tokens
        return max(0, self.request_class.tokens_out - self._tokens_seen)

    def add_token(self, now_s: float) -> None:
        if self._last_token_s is None:
            self.ttft_ms = self._age_ms(now_s)
        else:
            self.worst_gap_ms = max(self.worst_gap_ms or 0, 1000 * (now_s - self._last_token_s))
        self._last_token_s = now_s
        self._tokens_seen += 1

    def end(self, now_s: float, status: BenchStatus, reason: str | None = None) -> None:
        self.status, self.reason, self.total_ms = status, reason, self._age_ms(now_s)
        if status in ("refused", "failed") or self.is_late(now_s):
            self.met = False
        elif status == "completed":
            self.met = True

    def is_late(self, now_s: float) -> bool:
        """Whether a request that was open until now has missed a target, whatever comes next."""
        age_ms, targets = self._age_ms(now_s), self.request_class
        # A silence is no gap until a token ends it: the last token may have come already.
        return (
            _exceeds(age_ms if self.ttft_ms is None else self.ttft_ms, targets.ttft_ms)
            or _exceeds(self.worst_gap_ms or 0, targets.tpot_ms)
            or _exceeds(age_ms, targets.total_ms)
        )

    def _age_ms(self, now_s: float) -> float:
        return 1000 * (now_s - self.arrival_s)


def _exceeds(value_ms: float, target_ms: float | None) -> bool:
    return target_ms is not None and value_ms > target_ms


@dataclass(frozen=True)
class BenchSummary:
    sent: int
    completed: int
    refused: int
    failed: int
    abandoned: int
    ttft_p50_ms: float | None
    ttft_p90_ms: float | None
    ttft_p99_ms: float | None
    worst_gap_ms: float | None
    met: int
    missed: int
    met_share: float | None
    goodput_per_s: float


def summarize(records: Sequence[BenchRecord], duration_s: float) -> BenchSummary:
    statuses = Counter(record.status for record in records)
    verdicts = Counter(record.met for record in records)
    met, missed = verdicts[True], verdicts[False]
    ttfts_ms = sorted(record.ttft_ms for record in records if record.ttft_ms is not None)
    return BenchSummary(
        sent=len(records),
        completed=statuses["completed"],
        refused=statuses["refused"],
        failed=statuses["failed"],
        abandoned=statuses["abandoned"],
        ttft_p50_ms=_percentile(ttfts_ms, 50),
        ttft_p90_ms=_percentile(ttfts_ms, 90),
        ttft_p99_ms=_percentile(ttfts_ms, 99),
        worst_gap_ms=max((record.worst_gap_ms for record in records if record.worst_gap_ms is not None), default=None),
        met=met,
        missed=missed,
        met_share=met / (met + missed) if met + missed else None,
        goodput_per_s=met / duration_s,
    )


def _percentile(ascending: Sequence[float], percent: int) -> float | None:
    """A percentile by nearest rank, so that it is a value that some request saw."""
    return ascending[math.ceil(len(ascending) * percent / 100) - 1] if ascending else None
