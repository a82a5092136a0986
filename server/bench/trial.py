"""A trial, which is a stretch of open-loop traffic at one rate, and the search for the highest rate that passes."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from headway.bench.record import BenchRecord, BenchSummary, summarize
from headway.bench.settings import BenchError, RequestClass, Traffic

REQUIRED_PERCENT = 90
WATCH_INTERVAL_S = 0.05

Send = Callable[[BenchRecord, Callable[[], float]], Awaitable[None]]


@dataclass(frozen=True)
class TrialProgress:
    planned: int
    sent: int
    ended: int
    missed: int

    @property
    def is_lost(self) -> bool:
        return 100 * (self.planned - self.missed) < REQUIRED_PERCENT * self.planned


@dataclass(frozen=True)
class Trial:
    rate: float
    mix: Sequence[RequestClass]
    records: Sequence[BenchRecord]
    passed: bool
    stopped_early: bool
    duration_s: float  # of the arrivals
    drain_s: float | None  # from the last arrival to the last end; unknown after an early stop
    client_lag_ms: float

    def overall(self) -> BenchSummary:
        return summarize(self.records, self.duration_s)

    def by_class(self) -> dict[str, BenchSummary]:
        return {each.name: summarize(self.records_of(each), self.duration_s) for each in self.mix}

    def records_of(self, request_class: RequestClass) -> list[BenchRecord]:
        return [record for record in self.records if record.request_class == request_class]


class TrialRunner:
    """Runs one trial. It sends each request at its planned time, whatever has become of the earlier ones."""

    def __init__(self, send: Send, traffic: Traffic, rate: float, *, stop_when_lost: bool) -> None:
        self._send = send
        self._mix = traffic.mix
        self._rate = rate
        self._stop_when_lost = stop_when_lost
        self._arrivals = traffic.arrivals(rate)
        self._records: list[BenchRecord] = []
        self._open: dict[int, asyncio.Task[None]] = {}  # by index in the records
        self._ended_misses = 0
        self._lag_s = 0.0
        self._start_s = time.perf_counter()

    async def run(self, on_progress: Callable[[TrialProgress], None]) -> Trial:
        self._start_s = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                sender = group.create_task(self._send_on_time(group))
                progress = await self._watch(on_progress)
                sender.cancel()
                self._hang_up()
        except* BenchError as errors:
            raise errors.exceptions[0] from None
        return self._result(progress)

    async def _send_on_time(self, group: asyncio.TaskGroup) -> None:
        for index, arrival in enumerate(self._arrivals):
            await self._sleep_until(arrival.at_s)
            self._records.append(BenchRecord(arrival.request_class, arrival.at_s))
            self._open[index] = group.create_task(self._request(index))

    async def _request(self, index: int) -> None:
        record = self._records[index]
        await self._send(record, self._clock_s)
        del self._open[index]
        self._ended_misses += not record.met

    async def _watch(self, on_progress: Callable[[TrialProgress], None]) -> TrialProgress:
        while True:
            await self._sleep_until(self._clock_s() + WATCH_INTERVAL_S)
            progress = self._progress()
            on_progress(progress)
            if progress.ended == progress.planned or (self._stop_when_lost and progress.is_lost):
                return progress

    def _progress(self) -> TrialProgress:
        now_s, sent = self._clock_s(), len(self._records)
        late = sum(self._records[index].is_late(now_s) for index in self._open)
        return TrialProgress(len(self._arrivals), sent, ended=sent - len(self._open), missed=self._ended_misses + late)

    def _hang_up(self) -> None:
        for index, task in self._open.items():
            self._records[index].end(self._clock_s(), "abandoned")
            task.cancel()

    def _result(self, progress: TrialProgress) -> Trial:
        stopped_early = progress.ended < progress.planned
        planned_s = progress.planned / self._rate
        last_end_s = max(record.arrival_s + (record.total_ms or 0) / 1000 for record in self._records)
        return Trial(
            rate=self._rate,
            mix=self._mix,
            records=self._records,
            passed=not progress.is_lost,
            stopped_early=stopped_early,
            duration_s=min(planned_s, self._clock_s()) if stopped_early else planned_s,
            drain_s=None if stopped_early else last_end_s - self._arrivals[-1].at_s,
            client_lag_ms=1000 * self._lag_s,
        )

    async def _sleep_until(self, due_s: float) -> None:
        """Waking late shows that the client is short of CPU, and so reads tokens late too."""
        await asyncio.sleep(due_s - self._clock_s())
        self._lag_s = max(self._lag_s, self._clock_s() - due_s)

    def _clock_s(self) -> float:
        return time.perf_counter() - self._start_s


@dataclass
class Search:
    """The search for capacity. It doubles or halves the rate until one has passed and one failed, and then bisects."""

    first_rate: float
    min_rate: float
    precision: float
    max_trials: int
    trials: list[Trial] = field(default_factory=list)

    @property
    def best(self) -> Trial | None:
        """The trial that passed at the highest rate."""
        return max((trial for trial in self.trials if trial.passed), key=lambda trial: trial.rate, default=None)

    @property
    def lowest_failed_rate(self) -> float | None:
        return min((trial.rate for trial in self.trials if not trial.passed), default=None)

    @property
    def is_precise(self) -> bool:
        best, failed_rate = self.best, self.lowest_failed_rate
        return best is not None and failed_rate is not None and failed_rate <= best.rate * (1 + self.precision)

    def next_rate(self) -> float | None:
        """The rate to try next, or None when the search is over."""
        if self.is_precise or len(self.trials) >= self.max_trials:
            return None
        best, failed_rate = self.best, self.lowest_failed_rate
        if failed_rate is None:
            return 2 * best.rate if best else self.first_rate
        if best is None:
            # Each halving doubles a trial's length, and no rate helps a target that an idle server misses.
            return max(failed_rate / 2, self.min_rate) if failed_rate > self.min_rate else None
        return math.sqrt(best.rate * failed_rate)  # the precision is a ratio
