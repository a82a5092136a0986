"""The figures of a set of requests."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from headway.bench.record import Record


@dataclass(frozen=True)
class Summary:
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


def summarize(records: Sequence[Record], duration_s: float) -> Summary:
    statuses = Counter(record.status for record in records)
    verdicts = Counter(record.met for record in records)
    met, missed = verdicts[True], verdicts[False]
    ttfts_ms = sorted(record.ttft_ms for record in records if record.ttft_ms is not None)
    return Summary(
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
    """By nearest rank, so that it is a value that some request saw."""
    return ascending[math.ceil(len(ascending) * percent / 100) - 1] if ascending else None
