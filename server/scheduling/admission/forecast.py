"""Estimates how long a new request would wait for its first step."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import add, attrgetter, sub

from sortedcontainers import SortedDict

from headway.scheduling.admission.playback import Playback, WorkItem
from headway.scheduling.admission.prefixes import Prefix, common_prefixes
from headway.scheduling.cache.reserve import Reserved
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits
from headway.scheduling.scheduler import Load
from headway.scheduling.sequence import Tenant

# A forecast runs on the event loop, so only the head of the queue is played. The rest counts by its sums.
MAX_PLAYED = 32  # sequences beyond the free slots
MAX_EFFORT = 2000  # see `Playback.effort`
MAX_ANSWERS = 256
GOLDEN_RATIO = 0.618034  # its multiples spread evenly over an interval

Sums = tuple[int, ...]
"""Of sequences: their number, their prompts' tokens, those not cached, and their decodes."""

NO_SUMS: Sums = (0,) * 4


class PriorityTotals:
    """Amounts by priority. They are in plain lists, since summing a slice of thousands is far quicker than a loop."""

    def __init__(self) -> None:
        self._priorities: list[int] = []
        self._amounts: list[int] = []

    def add(self, priority: int, amount: int) -> None:
        at = bisect.bisect_left(self._priorities, priority)
        if self._priorities[at : at + 1] != [priority]:
            self._priorities.insert(at, priority)
            self._amounts.insert(at, 0)
        self._amounts[at] += amount
        if not self._amounts[at]:
            del self._priorities[at], self._amounts[at]

    def up_to(self, priority: int) -> int:
        """The total of that priority and the better ones."""
        return sum(self._amounts[: bisect.bisect_right(self._priorities, priority)])


@dataclass(eq=False, slots=True)
class Demand:
    """What the forecast knows of one sequence."""

    id: int
    priority: int
    tenant: Tenant
    prompt_tokens: int
    max_tokens: int
    may_stop: bool = False  # before `max_tokens`
    streamed: bool = False  # live, without pacing
    cached_tokens: int = 0  # once those before it have run
    pieces: list[int] = field(default_factory=list)  # of its prompt
    output_tokens: int = 0  # so far


@dataclass(slots=True)
class Backlog:
    """One tenant's sequences of one priority that have no output yet."""

    demands: dict[Demand, Sums] = field(default_factory=dict)
    sums: Sums = NO_SUMS


class Forecast:
    """Estimates waits by playing the open sequences through a `Playback`. It knows of no later arrivals or targets."""

    def __init__(self, limits: Limits, load: Load) -> None:
        self.load = load
        self._answers: dict[tuple[int, Tenant], float] = {}  # until anything changes, since refusals come in floods
        self._limits = limits
        self._demands: dict[int, Demand] = {}
        self._generating: dict[Demand, None] = {}
        self._backlogs: SortedDict[int, dict[Tenant, Backlog]] = SortedDict()  # by priority
        self._totals = [PriorityTotals() for _ in NO_SUMS]

    def note_load(self, load: Load) -> None:
        self.load = load
        self._answers.clear()

    def put(self, demand: Demand) -> None:
        """Counts a sequence that wants a slot. Discard it before you change its priority or tenant."""
        self.discard(demand.id)
        self._demands[demand.id] = demand
        if demand.output_tokens:
            self._generating[demand] = None
            return
        backlog = self._backlogs.setdefault(demand.priority, {}).setdefault(demand.tenant, Backlog())
        typical = self.load.typical_answer_tokens
        # The mean of an answer that may end at any token alike, and is cut off at its limit.
        answer = -typical * math.expm1(-demand.max_tokens / typical) if demand.may_stop else demand.max_tokens
        uncached = demand.prompt_tokens - demand.cached_tokens
        backlog.demands[demand] = sums = 1, demand.prompt_tokens, uncached, math.ceil(answer) - 1
        self._count(demand.priority, backlog, sums)

    def discard(self, sequence_id: int) -> None:
        self._answers.clear()
        if not (demand := self._demands.pop(sequence_id, None)):
            return
        if demand in self._generating:
            del self._generating[demand]
            return
        peers = self._backlogs[demand.priority]
        backlog = peers[demand.tenant]
        self._count(demand.priority, backlog, tuple(-each for each in backlog.demands.pop(demand)))
        if not backlog.demands:
            del peers[demand.tenant]
        if not peers:
            del self._backlogs[demand.priority]

    def wait_s(self, priority: int, tenant: Tenant) -> float:
        if (priority, tenant) not in self._answers:
            if len(self._answers) == MAX_ANSWERS:
                self._answers.clear()
            self._answers[priority, tenant] = self._shorter_wait_s(priority, tenant)
        return self._answers[priority, tenant]

    def _shorter_wait_s(self, priority: int, tenant: Tenant) -> float:
        """The shorter of two waits: behind all of its priority, or behind its own tenant within that one's share."""
        behind_all_s = self._wait_s(priority, rivals=set(), share=1)
        generating = (each.tenant for each in self._generating if each.priority == priority)
        present = *self._backlogs.get(priority, ()), *generating
        if not (rivals := {each for each in present if each.name != tenant.name}):
            return behind_all_s
        share = tenant.weight / (tenant.weight + sum(rival.weight for rival in rivals))
        return min(behind_all_s, self._wait_s(priority, rivals, share))

    def _wait_s(self, priority: int, rivals: set[Tenant], share: float) -> float:
        """The wait behind all of that priority or better, but for those of the `rivals` at that priority."""
        generating = [each for each in self._generating if (each.priority, each.tenant in rivals) <= (priority, False)]
        most = max(0, self._limits.slots - len(generating)) + MAX_PLAYED
        queued = dict(itertools.islice(self._queued(priority, rivals), most))
        if not (ahead := sorted([*generating, *queued], key=attrgetter("priority"))):
            return 0
        reserved = self.load.reserved if priority >= self.load.reserved.priority else Reserved(priority, 0, 0)
        playback = Playback(self._limits, StepCost(self.load.cost_weights), reserved, share)
        items = {each: self._item_of(each, priority, (0.5 + at * GOLDEN_RATIO) % 1) for at, each in enumerate(ahead)}
        if playback.may_run_short(items.values()):
            for item, prefix in zip(items.values(), common_prefixes([each.pieces for each in ahead]), strict=True):
                item.prefix = prefix
        played = []
        for demand, item in items.items():
            if item.has_started or playback.effort < MAX_EFFORT:
                playback.play(item)
                played.append(queued.get(demand))

        count, *sums = self._sums_behind(filter(None, played), priority, rivals)
        if count:
            length, uncached, decodes = (each / count for each in sums)
            shared = min(length - uncached, sum(items[each].prefix.tokens for each in queued) / len(queued))
            playback.skip(count, WorkItem(length, uncached, decodes, prefix=Prefix(tokens=int(shared))))
        peers = {demand: item.prefix for demand, item in items.items() if demand.priority == priority}
        return playback.start_s(self._typical_newcomer(peers))

    def _sums_behind(self, played: Iterable[Sums], priority: int, rivals: set[Tenant]) -> Sums:
        rest, peers = tuple(totals.up_to(priority) for totals in self._totals), self._backlogs.get(priority, {})
        for sums in (*played, *(peers[rival].sums for rival in rivals & peers.keys())):
            rest = tuple(map(sub, rest, sums))
        return rest

    def _queued(self, priority: int, rivals: set[Tenant]) -> Iterator[tuple[Demand, Sums]]:
        for level in self._backlogs.irange(maximum=priority):
            peers = self._backlogs[level].items()
            backlogs = (each.demands.items() for tenant, each in peers if level < priority or tenant not in rivals)
            yield from heapq.merge(*backlogs, key=lambda pair: pair[0].id)

    def _item_of(self, demand: Demand, priority: int, quantile: float) -> WorkItem:
        """An answer that may stop gets the length at a `quantile`: the first of many ends well before the mean."""
        tokens: float = demand.max_tokens - demand.output_tokens
        if demand.may_stop:
            tokens = min(tokens, math.ceil(-self.load.typical_answer_tokens * math.log1p(-quantile)))
        shortens_steps = demand.streamed or demand.priority < priority
        if demand.output_tokens:
            return WorkItem(demand.prompt_tokens + demand.output_tokens, 0, tokens, shortens_steps, True)
        computed = self.load.prompts_computed.get(demand.id)
        uncomputed = max(1, demand.prompt_tokens - (demand.cached_tokens if computed is None else computed))
        return WorkItem(demand.prompt_tokens, uncomputed, tokens - 1, shortens_steps, computed is not None)

    def _typical_newcomer(self, peers: dict[Demand, Prefix]) -> WorkItem:
        """Its size isn't known yet, so it is taken to need as much memory as the median of its priority."""
        if not peers:
            return WorkItem(1, 1, 0)
        median = sorted(peers, key=lambda each: each.prompt_tokens - peers[each].tokens)[len(peers) // 2]
        tokens = min(median.max_tokens, self.load.typical_answer_tokens) if median.may_stop else median.max_tokens
        return WorkItem(
            median.prompt_tokens, median.prompt_tokens - median.cached_tokens, tokens - 1, prefix=peers[median]
        )

    def _count(self, priority: int, backlog: Backlog, sums: Sums) -> None:
        backlog.sums = tuple(map(add, backlog.sums, sums))
        for totals, amount in zip(self._totals, sums, strict=True):
            totals.add(priority, amount)
