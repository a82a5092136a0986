"""What happened to one request, and whether that meets its targets."""

from dataclasses import dataclass
from typing import Literal

from headway.bench.classes import RequestClass

# `abandoned` is the client's doing: it hung up because the trial was already lost.
Status = Literal["open", "completed", "refused", "failed", "abandoned"]


@dataclass
class Record:
    """Latencies count from the planned arrival, so a client that sends late can't hide a slow server."""

    request_class: RequestClass
    arrival_s: float
    status: Status = "open"
    reason: str | None = None
    ttft_ms: float | None = None
    worst_gap_ms: float | None = None
    total_ms: float | None = None
    met: bool | None = None  # None while it could go either way
    _last_token_s: float | None = None

    def add_token(self, now_s: float) -> None:
        if self._last_token_s is None:
            self.ttft_ms = self._age_ms(now_s)
        else:
            self.worst_gap_ms = max(self.worst_gap_ms or 0, 1000 * (now_s - self._last_token_s))
        self._last_token_s = now_s

    def end(self, now_s: float, status: Status, reason: str | None = None) -> None:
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
