"""Runs the frontend's long work, such as parsing and tokenizing, in short turns and in the scheduler's order."""

import asyncio
import contextlib
import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from headway.scheduling.sequence import Tenant
from headway.scheduling.sorted_queue import SortedQueue
from headway.turns import Worker

INLINE_SIZE = 2000  # about a millisecond of tokenizing; more goes to a thread
SECONDS_PER_CHARACTER = 1e-6
SHORT_JOB_S = 0.01
REVIEW_S = 0.005  # how often the order is looked at during a long turn or a rest
OLDEST_EVERY = 8  # of a key's turns, so that short jobs can't keep a long one waiting for ever
# The share of the time that a job gets while the model needs the cores for a better request, or for an equal one.
SHARE_BESIDE_BETTER, SHARE_BESIDE_EQUAL = 0.1, 0.25
MAX_REST_S = 0.5
# Once better priorities have kept the oldest job waiting so long, it gets a turn at these intervals.
PATIENCE_S, RESERVED_TURN_EVERY_S = 1, 0.02

T = TypeVar("T")


class Owner(Protocol):
    """Whom a job is for. A `RequestState` is one."""

    @property
    def priority(self) -> int: ...

    @property
    def tenant(self) -> Tenant: ...


@dataclass(frozen=True)
class Standing:
    """The `Owner` of work that has no open request."""

    priority: int = 0
    tenant: Tenant = field(default_factory=Tenant)


@dataclass(eq=False)
class Job:
    owner: Owner
    number: int
    expected_s: float
    worker: Worker
    result: asyncio.Future[Any]
    priority: int = 0  # under which it is filed
    served_s: float = 0
    turn_began_s: float = 0

    @property
    def place(self) -> tuple[int, int]:
        """Shorter jobs go first, and those within a factor of two by arrival. A job that overruns falls back."""
        return int(max(self.expected_s, self.worker.expected_s, self.served_s) / SHORT_JOB_S).bit_length(), self.number


class TenantJobs:
    """One key's jobs at one priority."""

    def __init__(self, served_s: float) -> None:
        self.served_s = served_s  # divided by the key's weight
        self.turns = 0  # since the oldest was last given one
        self.by_place: SortedQueue[Job] = SortedQueue()
        self.by_arrival: dict[Job, None] = {}

    @property
    def oldest(self) -> Job:
        return next(iter(self.by_arrival))

    def count_turn_of(self, job: Job) -> None:
        self.turns = 0 if job is self.oldest else self.turns + 1


class PriorityExecutor:
    """Gives turns to the best priority, there to the key that has had the least time, and there to its shortest job.

    Each job has a thread, which ends its turns by calling `turns.give_way`. Only the event loop hands out the next,
    so it never competes for the GIL for long. The first job in the order doesn't wait for another's turn to end.
    """

    def __init__(self) -> None:
        self.at_the_model: SortedQueue[Owner] = SortedQueue()  # requests whose steps need the cores, best first
        self._tiers: dict[int, dict[str, TenantJobs]] = {}
        self._in_turn: dict[Job, float] = {}  # with the time up to which each was charged
        self._arrivals_s: dict[Job, float] = {}
        self._last_turn_s = self._last_turn_ended_s = self._reserved_turn_s = 0.0
        self._last_turn_priority = -math.inf
        self._numbers = itertools.count()
        self._review: asyncio.TimerHandle | None = None

    async def run(self, owner: Owner, work: Callable[[], T], size: int | None = None) -> T:
        """`size` is roughly in characters to tokenize, if that is known. Cancelling the call stops the work."""
        if size is not None and size <= INLINE_SIZE:
            return work()
        loop = asyncio.get_running_loop()
        result: asyncio.Future[T] = loop.create_future()

        def on_the_loop(callback: Callable[..., object], *arguments: Any) -> None:
            with contextlib.suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(lambda: result.done() or callback(*arguments))

        def work_and_report() -> None:
            try:
                on_the_loop(result.set_result, work())
            except BaseException as error:
                on_the_loop(result.set_exception, error)

        worker = Worker(work_and_report, on_pause=lambda: on_the_loop(self._pause, job))
        job = Job(owner, next(self._numbers), (size or 0) * SECONDS_PER_CHARACTER, worker, result)
        self._file(job)
        self._arrivals_s[job] = time.monotonic()
        try:
            self._give_turn()
            return await result
        finally:
            worker.cancel()
            self._end_turn(job)
            self._remove(job)
            del self._arrivals_s[job]
            self._give_turn()

    def move(self, owner: Owner, old_priority: int) -> None:
        """Files the jobs of an owner whose priority has changed anew. They keep what they have done."""
        if jobs := self._tiers.get(old_priority, {}).get(owner.tenant.name):
            for job in [each for each in jobs.by_arrival if each.owner is owner]:
                self._remove(job)
                self._file(job)
            self._give_turn()

    def best_at_the_model(self) -> float:
        """The best priority whose steps need the cores."""
        return self.at_the_model.first().priority if self.at_the_model else math.inf

    def _file(self, job: Job) -> None:
        job.priority, name = job.owner.priority, job.owner.tenant.name
        tier = self._tiers.setdefault(job.priority, {})
        if name not in tier:  # a key saves up no time while it is idle
            tier[name] = TenantJobs(min((each.served_s for each in tier.values()), default=0))
        tier[name].by_arrival[job] = None
        tier[name].by_place.put(job, job.place)

    def _remove(self, job: Job) -> None:
        jobs = self._jobs_around(job)
        del jobs.by_arrival[job]
        jobs.by_place.discard(job)
        if not jobs.by_arrival:
            del self._tiers[job.priority][job.owner.tenant.name]
        if not self._tiers[job.priority]:
            del self._tiers[job.priority]

    def _jobs_around(self, job: Job) -> TenantJobs:
        return self._tiers[job.priority][job.owner.tenant.name]

    def _charge(self) -> None:
        now_s = time.monotonic()
        for job, since_s in self._in_turn.items():
            jobs, spent_s = self._jobs_around(job), now_s - since_s
            jobs.served_s += spent_s / job.owner.tenant.weight
            job.served_s += spent_s
            jobs.by_place.put(job, job.place)
        self._in_turn = dict.fromkeys(self._in_turn, now_s)

    def _pause(self, job: Job) -> None:
        self._end_turn(job)
        self._give_turn()

    def _end_turn(self, job: Job) -> None:
        self._charge()
        if ended_s := self._in_turn.pop(job, None):
            self._last_turn_s, self._last_turn_ended_s = ended_s - job.turn_began_s, ended_s
            self._last_turn_priority = job.priority

    def _give_turn(self) -> None:
        if self._review:
            self._review.cancel()
            self._review = None
        if not self._tiers:
            return
        self._review = asyncio.get_running_loop().call_later(REVIEW_S, self._give_turn)
        self._charge()
        job = next((each for each in self._candidates() if each in self._in_turn or not self._must_rest(each)), None)
        if job:
            self._begin_turn(job)
        oldest, arrival_s = next(iter(self._arrivals_s.items()))
        is_due = time.monotonic() >= max(arrival_s + PATIENCE_S, self._reserved_turn_s + RESERVED_TURN_EVERY_S)
        if is_due and oldest.priority > min(self._tiers):
            self._reserved_turn_s = time.monotonic()
            self._begin_turn(oldest)

    def _begin_turn(self, job: Job) -> None:
        if job not in self._in_turn and not job.result.done():
            self._in_turn[job] = job.turn_began_s = time.monotonic()
            self._jobs_around(job).count_turn_of(job)
            try:
                job.worker.resume()
            except RuntimeError as error:  # no thread could be started
                job.result.set_exception(error)

    def _candidates(self) -> Iterator[Job]:
        for jobs in sorted(self._tiers[min(self._tiers)].values(), key=lambda jobs: jobs.served_s):
            if jobs.turns >= OLDEST_EVERY and jobs.oldest not in self._in_turn:
                yield jobs.oldest
            yield jobs.by_place.first()

    def _must_rest(self, job: Job) -> bool:
        """Whether to leave the cores to the model for now. A step uses them all, so any other thread slows it."""
        best = self.best_at_the_model()
        if best > job.priority or (best == job.priority and job.served_s < SHORT_JOB_S):
            return False
        if self._last_turn_priority > job.priority:  # it doesn't pay for worse work's time
            return False
        share = SHARE_BESIDE_BETTER if best < job.priority else SHARE_BESIDE_EQUAL
        return time.monotonic() < self._last_turn_ended_s + min(self._last_turn_s * (1 / share - 1), MAX_REST_S)


_executors: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, PriorityExecutor] = weakref.WeakKeyDictionary()


def executor() -> PriorityExecutor:
    """The running loop's one executor. All its work competes for one GIL, so all has to be in one order."""
    loop = asyncio.get_running_loop()
    return _executors.get(loop) or _executors.setdefault(loop, PriorityExecutor())
