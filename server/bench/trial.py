"""One stretch of open-loop traffic at one rate."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from headway.bench.arrivals import Traffic
from headway.bench.classes import RequestClass
from headway.bench.errors import BenchError
from headway.bench.record import Record
from headway.bench.summary import Summary, summarize

REQUIRED_PERCENT = 90
WATCH_INTERVAL_S = 0.05

Send = Callable[[Record, Callable[[], float]], Awaitable[None]]


@dataclass(frozen=True)
class Tally:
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
    records: Sequence[Record]
    passed: bool
    stopped_early: bool
    duration_s: float  # of the arrivals
    drain_s: float | None  # from the last arrival to the last end; unknown after an early stop
    client_lag_ms: float

    def overall(self) -> Summary:
        return summarize(self.records, self.duration_s)

    def by_class(self) -> dict[str, Summary]:
        return {each.name: summarize(self.records_of(each), self.duration_s) for each in self.mix}

    def records_of(self, request_class: RequestClass) -> list[Record]:
        return [record for record in self.records if record.request_class == request_class]


class TrialRunner:
    """Sends each request at its planned time, whatever has become of the earlier ones. Runs once."""

    def __init__(self, send: Send, traffic: Traffic, rate: float, *, stop_when_lost: bool) -> None:
        self._send = send
        self._mix = traffic.mix
        self._rate = rate
        self._stop_when_lost = stop_when_lost
        self._arrivals = traffic.arrivals(rate)
        self._records: list[Record] = []
        self._open: dict[int, asyncio.Task[None]] = {}  # by index in the records
        self._ended_misses = 0
        self._lag_s = 0.0
        self._start_s = time.perf_counter()

    async def run(self, on_progress: Callable[[Tally], None]) -> Trial:
        self._start_s = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                sender = group.create_task(self._send_on_time(group))
                tally = await self._watch(on_progress)
                sender.cancel()
                self._hang_up()
        except* BenchError as errors:
            raise errors.exceptions[0] from None
        return self._result(tally)

    async def _send_on_time(self, group: asyncio.TaskGroup) -> None:
        for index, arrival in enumerate(self._arrivals):
            await self._sleep_until(arrival.at_s)
            self._records.append(Record(arrival.request_class, arrival.at_s))
            self._open[index] = group.create_task(self._request(index))

    async def _request(self, index: int) -> None:
        record = self._records[index]
        await self._send(record, self._clock_s)
        del self._open[index]
        self._ended_misses += not record.met

    async def _watch(self, on_progress: Callable[[Tally], None]) -> Tally:
        while True:
            await self._sleep_until(self._clock_s() + WATCH_INTERVAL_S)
            tally = self._tally()
            on_progress(tally)
            if tally.ended == tally.planned or (self._stop_when_lost and tally.is_lost):
                return tally

    def _tally(self) -> Tally:
        now_s, sent = self._clock_s(), len(self._records)
        late = sum(self._records[index].is_late(now_s) for index in self._open)
        return Tally(len(self._arrivals), sent, ended=sent - len(self._open), missed=self._ended_misses + late)

    def _hang_up(self) -> None:
        for index, task in self._open.items():
            self._records[index].end(self._clock_s(), "abandoned")
            task.cancel()

    def _result(self, tally: Tally) -> Trial:
        stopped_early = tally.ended < tally.planned
        planned_s = tally.planned / self._rate
        last_end_s = max(record.arrival_s + (record.total_ms or 0) / 1000 for record in self._records)
        return Trial(
            rate=self._rate,
            mix=self._mix,
            records=self._records,
            passed=not tally.is_lost,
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
