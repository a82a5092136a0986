"""A trial, which is a stretch of open-loop traffic at one rate, and the search for the highest rate that passes."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from headway.bench.backlog import GRACE_S, MAX_GROWTH, BacklogTrend
from headway.bench.record import BenchRecord, BenchSummary, summarize
from headway.bench.settings import BenchError, RequestClass, Traffic

REQUIRED_PERCENT = 90
WATCH_INTERVAL_S = 0.05
TIMER_TICK_S = 0.001  # uvloop's timers count whole milliseconds, so they can fire early

Send = Callable[[BenchRecord, Callable[[], float]], Awaitable[None]]
# Why a rate fails: too many requests missed their targets, or the backlog grew.
Failure = Literal["targets", "backlog"]


@dataclass(frozen=True)
class TrialProgress:
    planned: int
    sent: int
    ended: int
    missed: int
    backlog_grew: bool

    @property
    def failures(self) -> list[Failure]:
        """Those that are certain by now."""
        failures: list[Failure] = []
        if 100 * (self.planned - self.missed) < REQUIRED_PERCENT * self.planned:
            failures.append("targets")
        if self.backlog_grew:
            failures.append("backlog")
        return failures


@dataclass(frozen=True)
class Trial:
    rate: float
    mix: Sequence[RequestClass]
    records: Sequence[BenchRecord]
    failures: Sequence[Failure]
    backlog_growth: float | None  # as a share of a half's tokens; unknown after a stop before the arrivals' end
    stopped_early: bool
    duration_s: float  # of the arrivals
    drain_s: float | None  # from the last arrival to the last end; unknown after an early stop
    client_lag_ms: float

    @property
    def passed(self) -> bool:
        return not self.failures

    def overall(self) -> BenchSummary:
        return summarize(self.records, self.duration_s)

    def by_class(self) -> dict[str, BenchSummary]:
        return {each.name: summarize(self.records_of(each), self.duration_s) for each in self.mix}

    def records_of(self, request_class: RequestClass) -> list[BenchRecord]:
        return [record for record in self.records if record.request_class == request_class]


class TrialRunner:
    """Runs one trial. It sends each request at its planned time, whatever has become of the earlier ones."""

    def __init__(self, send: Send, traffic: Traffic, rate: float, *, stop_on: Collection[Failure] = ()) -> None:
        self._send = send
        self._mix = traffic.mix
        self._rate = rate
        self._stop_on = set(stop_on)
        self._arrivals = traffic.arrivals(rate)
        self._planned_s = len(self._arrivals) / rate
        self._trend = BacklogTrend(self._arrivals, self._planned_s)
        self._backlog_growth: float | None = None
        self._backlog_grew = False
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
                sampler = group.create_task(self._measure_backlog())
                progress = await self._watch(on_progress)
                sender.cancel()
                sampler.cancel()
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

    async def _measure_backlog(self) -> None:
        for time_s in self._trend.sample_times_s:
            await asyncio.sleep(time_s - self._clock_s())
            self._trend.add(self._backlog_tokens())
        await asyncio.sleep(GRACE_S)
        if self._open:
            self._backlog_growth = self._trend.growth()
            self._backlog_grew |= self._backlog_growth > MAX_GROWTH

    def _backlog_tokens(self) -> int:
        return sum(self._records[index].tokens_left for index in self._open)

    async def _watch(self, on_progress: Callable[[TrialProgress], None]) -> TrialProgress:
        while True:
            await self._sleep_until(self._clock_s() + WATCH_INTERVAL_S)
            self._backlog_grew |= self._trend.has_run_away(self._backlog_tokens(), self._clock_s())
            progress = self._progress()
            on_progress(progress)
            if progress.ended == progress.planned or self._stop_on.intersection(progress.failures):
                return progress

    def _progress(self) -> TrialProgress:
        now_s, sent = self._clock_s(), len(self._records)
        late = sum(self._records[index].is_late(now_s) for index in self._open)
        ended, missed = sent - len(self._open), self._ended_misses + late
        return TrialProgress(len(self._arrivals), sent, ended, missed, self._backlog_grew)

    def _hang_up(self) -> None:
        for index, task in self._open.items():
            self._records[index].end(self._clock_s(), "abandoned")
            task.cancel()

    def _result(self, progress: TrialProgress) -> Trial:
        stopped_early = progress.ended < progress.planned
        left_nothing = not stopped_early and self._backlog_growth is None and not self._backlog_grew
        last_end_s = max(record.arrival_s + (record.total_ms or 0) / 1000 for record in self._records)
        return Trial(
            rate=self._rate,
            mix=self._mix,
            records=self._records,
            failures=progress.failures,
            backlog_growth=0.0 if left_nothing else self._backlog_growth,
            stopped_early=stopped_early,
            duration_s=min(self._planned_s, self._clock_s()) if stopped_early else self._planned_s,
            drain_s=None if stopped_early else last_end_s - self._arrivals[-1].at_s,
            client_lag_ms=1000 * self._lag_s,
        )

    async def _sleep_until(self, due_s: float) -> None:
        """Waking late shows that the client is short of CPU, and so reads tokens late too."""
        await asyncio.sleep(due_s - self._clock_s())
        if self._clock_s() < due_s:
            await asyncio.sleep(TIMER_TICK_S)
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
