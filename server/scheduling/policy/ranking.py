"""The one order of running and waiting sequences: by priority, by their tenants' shares, and by deadline."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter

from sortedcontainers import SortedDict, SortedList

from headway.scheduling.sequence import NEXT_TOKEN_DUE, Sequence
from headway.scheduling.sorted_queue import SortedQueue

SLOT_TOKENS = 64
"""A slot counts as this many tokens received, so tenants settle on steady numbers of slots instead of taking turns."""

rank_of = attrgetter("rank")


class TenantQueue:
    """One tenant's sequences in one tier."""

    def __init__(self, tier: "Tier", number: int, paid_until: float, paid_s: float) -> None:
        self.tier = tier
        self.number = number  # breaks ties
        self.weight = 1.0
        self.served = 0.0  # tokens over weight
        self.by_arrival: SortedQueue[Sequence] = SortedQueue()
        # For the starvation guard. With a share of 5%, each token that the queue gets in order adds 20 to `paid_until`.
        # It is owed tokens while that is below `Ranking.tokens_served`.
        self.paid_until = paid_until
        self.paid_s = paid_s  # when it was last owed none
        self.running: dict[Sequence, None] = {}  # unsorted, since their deadlines move with every token
        self.with_kv: SortedQueue[Sequence] = SortedQueue()
        self.without_kv: SortedQueue[Sequence] = SortedQueue()

    @property
    def has_waiting(self) -> bool:
        return bool(self.with_kv or self.without_kv)

    def position(self, more_slots: int = 0) -> float:
        """Its place among its tier's queues, if it had so many more slots. The lowest goes first."""
        return self.served + (len(self.running) + more_slots) * SLOT_TOKENS / self.weight


class Tier:
    """The sequences of one level, which is their priority, in a queue for each tenant."""

    def __init__(self, level: float) -> None:
        self.level = level
        self.queues: dict[str, TenantQueue] = {}

    def running(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(queue.running for queue in self.queues.values())

    def catch_up(self, queue: TenantQueue) -> None:
        """Denies a queue that begins to wait any credit for the time in which it had all that it wanted."""
        rivals = [other.served for other in self.queues.values() if other.has_waiting]
        queue.served = max(queue.served, min(rivals) if rivals else max(other.served for other in self.queues.values()))


class Ranking:
    """Holds every sequence that may run: in a `Tier` by its level, and there in its tenant's queue by its rank."""

    def __init__(self) -> None:
        self.tiers: SortedDict[float, Tier] = SortedDict()
        self.tokens_served = 0
        self._queue_numbers = itertools.count()
        # Each queue is in one of these two. The starvation guard moves it, and keeps its place up to date.
        self.fed: SortedQueue[TenantQueue] = SortedQueue()
        self.starved: SortedQueue[TenantQueue] = SortedQueue()
        self.queue_of: dict[Sequence, TenantQueue] = {}
        self.running: dict[Sequence, None] = {}
        # One entry for each sequence, so that a plan can skip the tiers that have nothing for it.
        self.running_levels: SortedList[float] = SortedList()
        self.with_kv_levels: SortedList[float] = SortedList()

    def file(self, sequence: Sequence) -> None:
        """Add a sequence, or move it to where it now belongs. While it waits, call this after any change to it."""
        old, queue = self.queue_of.get(sequence), self._queue_for(sequence)
        if not (sequence.has_slot or queue.has_waiting):
            queue.tier.catch_up(queue)
        if old:
            self._take_out(sequence, old)
        self.queue_of[sequence] = queue
        if sequence.has_slot:
            queue.running[sequence] = self.running[sequence] = None
            self.running_levels.add(sequence.level)
        elif sequence.holds_blocks:
            queue.with_kv.put(sequence, sequence.rank)
            self.with_kv_levels.add(sequence.level)
        else:
            queue.without_kv.put(sequence, sequence.rank)
        if queue is not old:
            queue.by_arrival.put(sequence, (sequence.arrival_s, sequence.id))
            if old:
                self._leave(sequence, old)

    def discard(self, sequence: Sequence) -> None:
        if queue := self.queue_of.pop(sequence, None):
            self._take_out(sequence, queue)
            self._leave(sequence, queue)

    def charge(self, served: Mapping[Sequence, int]) -> None:
        """Counts these tokens against the sequences' tenants."""
        for queue, sequences in itertools.groupby(served, self.queue_of.get):
            tokens = sum(map(served.__getitem__, sequences))
            self.tokens_served += tokens
            if queue:
                queue.served += tokens / queue.weight

    def has_worse_than(self, priority: int) -> bool:
        return bool(self.tiers) and self.tiers.keys()[-1] > priority

    def find_queue(self, sequence: Sequence) -> TenantQueue | None:
        """The queue where it belongs, even if it has just left."""
        tier = self.tiers.get(sequence.level)
        return tier.queues.get(sequence.tenant.name) if tier else None

    def slot_victim_for(self, sequence: Sequence, margin_s: float) -> Sequence | None:
        """The running sequence that must yield, if any. Each rule leaves room, so that none is undone a step later."""
        queue, worst_tier = self.queue_of[sequence], self.tiers[self.running_levels[-1]]
        if worst_tier.level < sequence.level:
            return None
        richest = max((each for each in worst_tier.queues.values() if each.running), key=lambda each: each.position(-1))
        if worst_tier.level > sequence.level or queue.position(+1) < richest.position(-1):
            return max(richest.running, key=rank_of)
        if not (sequence.on_target and queue.running):  # arrival alone never takes a slot
            return None
        victim = max(queue.running, key=rank_of)
        if victim.rank[0] == NEXT_TOKEN_DUE == sequence.rank[0]:
            can_wait = victim.targets.paced or victim.due_s == math.inf
            return victim if can_wait and victim.due_s > sequence.due_s + margin_s / 2 else None
        return victim if sequence.rank[:2] < victim.rank[:2] else None

    def in_order(self) -> Iterator[Sequence]:
        """The order as it stands: in each tier those that run, then the others as they would get slots."""

        def turns(queue: TenantQueue) -> Iterator[tuple[float, int, Sequence]]:
            for ahead, sequence in enumerate(heapq.merge(queue.with_kv, queue.without_kv, key=rank_of)):
                yield queue.position(ahead), sequence.id, sequence

        for tier in self.tiers.values():
            yield from sorted(tier.running(), key=rank_of)
            yield from (sequence for *_, sequence in heapq.merge(*map(turns, tier.queues.values())))

    def _queue_for(self, sequence: Sequence) -> TenantQueue:
        if not (tier := self.tiers.get(sequence.level)):
            tier = self.tiers[sequence.level] = Tier(sequence.level)
        if not (queue := tier.queues.get(sequence.tenant.name)):
            queue = TenantQueue(tier, next(self._queue_numbers), self.tokens_served, sequence.released_s or -math.inf)
            tier.queues[sequence.tenant.name] = queue
            self.fed.put(queue, (sequence.arrival_s, queue.number))
        if self.queue_of.get(sequence) is not queue:
            queue.weight = sequence.tenant.weight
        return queue

    def _take_out(self, sequence: Sequence, queue: TenantQueue) -> None:
        if sequence in queue.running:
            del queue.running[sequence], self.running[sequence]
            self.running_levels.remove(queue.tier.level)
        elif sequence in queue.with_kv.places:
            queue.with_kv.discard(sequence)
            self.with_kv_levels.remove(queue.tier.level)
        else:
            queue.without_kv.discard(sequence)

    def _leave(self, sequence: Sequence, queue: TenantQueue) -> None:
        tier = queue.tier
        queue.by_arrival.discard(sequence)
        if not queue.by_arrival:
            del tier.queues[sequence.tenant.name]
            self.fed.discard(queue)
            self.starved.discard(queue)
        if not tier.queues:
            del self.tiers[tier.level]


class Candidates:
    """One plan's walk through the ranking. It looks only at the heads of queues, which may change on the way.

    Level by level come the running decodes, and then prompts and waiting sequences, best first. Each comes once.
    """

    def __init__(
        self, ranking: Ranking, admit_below: float | None, serve_together: Callable[[list[Sequence]], bool]
    ) -> None:
        """From the level `admit_below` on, memory is being kept for someone else.

        `serve_together` gets each level's decodes first. They are yielded one by one only if it returns false.
        """
        self._serve_together = serve_together
        self._admit_below = admit_below
        self._ranking = ranking
        self._seen: set[Sequence] = set()
        self._denied_queues: set[TenantQueue] = set()
        self.slots_end_at: float | None = None  # the level at which a sequence found none
        self.memory_is_short = False

    def __iter__(self) -> Iterator[Sequence]:
        level: float | None = -math.inf
        while self._has_unseen and (level := self._level_after(level)) is not None:
            self.memory_is_short |= self._admit_below is not None and level >= self._admit_below
            yield from self._walk(self._ranking.tiers[level])

    def found_no_slot(self, sequence: Sequence) -> None:
        """Skip those behind it that need a slot too, unless they can take one from their own tenant."""
        self.slots_end_at = sequence.level
        self._denied_queues.add(self._ranking.queue_of[sequence])

    def found_no_memory(self) -> None:
        """Go on only with those that hold KV. Admitting a smaller request instead would starve the large ones."""
        self.memory_is_short = True

    @property
    def _has_unseen(self) -> bool:
        return len(self._seen) < len(self._ranking.queue_of)

    def _level_after(self, level: float | None) -> float | None:
        ranking = self._ranking
        if self.slots_end_at is None and not self.memory_is_short:
            return next(ranking.tiers.irange(level, inclusive=(False, True)), None)
        sources = [ranking.running_levels] + [ranking.with_kv_levels] * (self.slots_end_at is None)
        firsts = (next(levels.irange(level, inclusive=(False, True)), None) for levels in sources)
        return min((first for first in firsts if first is not None), default=None)

    def _walk(self, tier: Tier) -> Iterator[Sequence]:
        decodes = [sequence for sequence in tier.running() if sequence.decoding]
        if decodes and self._serve_together(decodes):
            self._seen.update(decodes)
        else:
            for sequence in sorted(decodes, key=rank_of):
                if sequence.has_slot:
                    self._seen.add(sequence)
                    yield sequence
        queues = sorted((queue.position(), number, queue) for number, queue in enumerate(tier.queues.values()))
        while queues and self._has_unseen:
            _, number, queue = heapq.heappop(queues)
            if head := self._head_of(queue):
                self._seen.add(head)
                yield head
                heapq.heappush(queues, (queue.position(), number, queue))

    def _head_of(self, queue: TenantQueue) -> Sequence | None:
        heads = list(queue.running.keys() - self._seen)
        may_swap_within = self.slots_end_at == queue.tier.level and queue.running and queue not in self._denied_queues
        if self.slots_end_at is None or may_swap_within:
            for waiting in (queue.with_kv,) if self.memory_is_short else (queue.with_kv, queue.without_kv):
                if waiting and (head := next((each for each in waiting if each not in self._seen), None)):
                    heads.append(head)
        return min(heads, key=rank_of, default=None)
