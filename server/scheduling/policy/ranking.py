"""Running and waiting sequences in one order: by level, by their tenants' shares, and by rank."""

import heapq
import math
from collections.abc import Iterator
from operator import attrgetter

from sortedcontainers import SortedDict, SortedList

from headway.scheduling.policy.tiers import Lane, Tier
from headway.scheduling.queue import Queue
from headway.scheduling.sequence import NEXT_TOKEN_DUE, Sequence

rank_of = attrgetter("rank")


class Ranking:
    def __init__(self) -> None:
        self.tiers: SortedDict[float, Tier] = SortedDict()
        self.least_served: Queue[Tier] = Queue()  # the starvation guard keeps these places up to date
        self.lanes: dict[Sequence, Lane] = {}
        self.running: dict[Sequence, None] = {}
        # One entry for each sequence, so that a plan can skip the tiers that have nothing for it.
        self.running_levels: SortedList[float] = SortedList()
        self.with_kv_levels: SortedList[float] = SortedList()

    def file(self, sequence: Sequence) -> None:
        """Add a sequence, or move it to where it now belongs. While it waits, call this after any change to it."""
        old, lane = self.lanes.get(sequence), self._lane_for(sequence)
        if not (sequence.has_slot or lane.has_waiting):
            lane.tier.catch_up(lane)
        if old:
            self._take_out(sequence, old)
        self.lanes[sequence] = lane
        if sequence.has_slot:
            lane.running[sequence] = self.running[sequence] = None
            self.running_levels.add(sequence.level)
        elif sequence.blocks:
            lane.with_kv.put(sequence, sequence.rank)
            self.with_kv_levels.add(sequence.level)
        else:
            lane.without_kv.put(sequence, sequence.rank)
        if lane is not old:
            lane.tier.by_arrival.put(sequence, (sequence.arrival_s, sequence.id))
            if old:
                self._leave(sequence, old)

    def discard(self, sequence: Sequence) -> None:
        if lane := self.lanes.pop(sequence, None):
            self._take_out(sequence, lane)
            self._leave(sequence, lane)

    def charge(self, sequence: Sequence, tokens: int) -> None:
        if lane := self.lanes.get(sequence):
            lane.served += tokens / lane.weight

    def slot_victim_for(self, sequence: Sequence, margin_s: float) -> Sequence | None:
        """The running sequence that must yield, if any. Each rule leaves room, so that none is undone a step later."""
        lane, worst_tier = self.lanes[sequence], self.tiers[self.running_levels[-1]]
        if worst_tier.level < sequence.level:
            return None
        richest = max((each for each in worst_tier.lanes.values() if each.running), key=lambda each: each.position(-1))
        if worst_tier.level > sequence.level or lane.position(+1) < richest.position(-1):
            return max(richest.running, key=rank_of)
        if not (sequence.on_target and lane.running):  # arrival alone never takes a slot
            return None
        victim = max(lane.running, key=rank_of)
        if victim.rank[0] == NEXT_TOKEN_DUE == sequence.rank[0]:
            can_wait = victim.targets.paced or victim.due_s == math.inf
            return victim if can_wait and victim.due_s > sequence.due_s + margin_s / 2 else None
        return victim if sequence.rank[:2] < victim.rank[:2] else None

    def in_order(self) -> Iterator[Sequence]:
        """The order as it stands: in each tier those that run, then the others as they would get slots."""

        def turns(lane: Lane) -> Iterator[tuple[float, int, Sequence]]:
            for ahead, sequence in enumerate(heapq.merge(lane.with_kv, lane.without_kv, key=rank_of)):
                yield lane.position(ahead), sequence.id, sequence

        for tier in self.tiers.values():
            yield from sorted(tier.running(), key=rank_of)
            yield from (sequence for *_, sequence in heapq.merge(*map(turns, tier.lanes.values())))

    def _lane_for(self, sequence: Sequence) -> Lane:
        if not (tier := self.tiers.get(sequence.level)):
            tier = self.tiers[sequence.level] = Tier(sequence.level, sequence.released_s or -math.inf)
            self.least_served.put(tier, (sequence.arrival_s, tier.level))
        if not (lane := tier.lanes.get(sequence.tenant.name)):
            lane = tier.lanes[sequence.tenant.name] = Lane(tier)
        if self.lanes.get(sequence) is not lane:
            lane.weight = sequence.tenant.weight
        return lane

    def _take_out(self, sequence: Sequence, lane: Lane) -> None:
        if sequence in lane.running:
            del lane.running[sequence], self.running[sequence]
            self.running_levels.remove(lane.tier.level)
        elif sequence in lane.with_kv.places:
            lane.with_kv.discard(sequence)
            self.with_kv_levels.remove(lane.tier.level)
        else:
            lane.without_kv.discard(sequence)

    def _leave(self, sequence: Sequence, lane: Lane) -> None:
        tier = lane.tier
        tier.by_arrival.discard(sequence)
        if not (lane.running or lane.has_waiting):
            del tier.lanes[sequence.tenant.name]
        if not tier.lanes:
            del self.tiers[tier.level]
            self.least_served.discard(tier)
