"""Tells whether a trial's backlog was steady: the tokens of prompts and replies that the server has yet to get through.

Both halves of a trial have the same arrivals. So a server that keeps up ends both with the same backlog, whatever
bursts they hold, and one that doesn't ends the second with what it left undone in both.
"""

from collections.abc import Sequence
from statistics import fmean

from headway.bench.settings import Arrival

MAX_GROWTH = 0.04  # of a half's tokens. A rate 10% above the server's limit gives 9%, and chance up to about 3%.
# A prompt leaves the backlog all at once, so the end of a half is taken as a mean over its last quarter.
SAMPLED_SHARE = 0.25
SAMPLES = 32
GRACE_S = 0.25  # a server that is idle this soon after the trial's end has no backlog, however short the trial
MIN_DURATION_IN_REQUESTS = 4  # in times of the slowest request, so that the server fills up before the first sample


class BacklogTrend:
    """The backlog toward the end of each half of a trial. Give `add` its size at each of `sample_times_s`."""

    def __init__(self, arrivals: Sequence[Arrival], duration_s: float) -> None:
        self._half_s = duration_s / 2
        self._half_tokens = sum(arrival.request_class.tokens for arrival in arrivals) / 2
        self._samples: list[int] = []

    @property
    def sample_times_s(self) -> list[float]:
        first = [self._half_s * (1 - SAMPLED_SHARE * index / SAMPLES) for index in reversed(range(SAMPLES))]
        return first + [self._half_s + time_s for time_s in first]

    def add(self, tokens: int) -> None:
        self._samples.append(tokens)

    def growth(self) -> float:
        """How much larger the backlog was after the second half than after the first, as a share of a half's tokens."""
        return (fmean(self._samples[SAMPLES:]) - fmean(self._samples[:SAMPLES])) / self._half_tokens

    def has_run_away(self, tokens: int, now_s: float) -> bool:
        """Whether the server is more than half a trial behind."""
        return tokens > self._half_tokens and now_s > self._half_s + GRACE_S
