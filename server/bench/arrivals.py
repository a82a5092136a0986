"""When each request of a trial arrives."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from headway.bench.classes import RequestClass
from headway.bench.errors import BenchError

MAX_REQUESTS = 1_000_000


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
        """A Poisson process for each class, given its exact count, so that chance moves neither rate nor shares."""
        wanted = max(self.min_requests, rate * self.duration_s)
        if wanted > MAX_REQUESTS:
            raise BenchError(f"A trial may have {MAX_REQUESTS:,} requests, and this one would have {wanted:,.0f}.")
        total = round(wanted)
        arrivals = [
            Arrival(fraction * total / rate, request_class)
            for index, (request_class, count) in enumerate(zip(self.mix, self._counts(total), strict=True))
            for fraction in _poisson_fractions(count, random.Random(f"{self.seed}/{index}"))
        ]
        return sorted(arrivals, key=lambda arrival: arrival.at_s)

    def _counts(self, total: int) -> list[int]:
        # Rounding the running sum, and not each share, keeps the total.
        ends = [round(share * total) for share in accumulate(each.share for each in self.mix)]
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def _poisson_fractions(count: int, rng: random.Random) -> list[float]:
    """Times from 0 to 1. A larger count extends the same pattern of gaps."""
    *times, end = accumulate(rng.expovariate(1) for _ in range(count + 1))
    return [time / end for time in times]
