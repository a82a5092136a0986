"""One plan's walk through the ranking. It looks only at the heads of queues, which may change on the way."""

import heapq
import math
from collections.abc import Iterator

from headway.scheduling.policy.ranking import Ranking, rank_of
from headway.scheduling.policy.tiers import Lane, Tier
from headway.scheduling.sequence import Sequence


class Candidates:
    """Level by level: first every running decode, then prompts and waiting sequences, best first. Each comes once."""

    def __init__(self, ranking: Ranking, admit_below: float | None) -> None:
        """From the level `admit_below` on, memory is being kept for someone else."""
        self._admit_below = admit_below
        self._ranking = ranking
        self._seen: set[Sequence] = set()
        self._denied_lanes: set[Lane] = set()
        self.slots_end_at: float | None = None  # the level at which a sequence found none
        self.memory_is_short = False

    def __iter__(self) -> Iterator[Sequence]:
        level: float | None = -math.inf
        while self._has_unseen and (level := self._level_after(level)) is not None:
            self.memory_is_short |= self._admit_below is not None and level >= self._admit_below
            yield from self._walk(self._ranking.tiers[level])

    def found_no_slot(self, sequence: Sequence) -> None:
        """Then none behind it will, unless it can take one from its own tenant."""
        self.slots_end_at = sequence.level
        self._denied_lanes.add(self._ranking.lanes[sequence])

    def found_no_memory(self) -> None:
        """Then only those that hold KV go on. Admitting a smaller request instead would starve the large ones."""
        self.memory_is_short = True

    @property
    def _has_unseen(self) -> bool:
        return len(self._seen) < len(self._ranking.lanes)

    def _level_after(self, level: float | None) -> float | None:
        ranking = self._ranking
        if self.slots_end_at is None and not self.memory_is_short:
            return next(ranking.tiers.irange(level, inclusive=(False, True)), None)
        sources = [ranking.running_levels] + [ranking.with_kv_levels] * (self.slots_end_at is None)
        firsts = (next(levels.irange(level, inclusive=(False, True)), None) for levels in sources)
        return min((first for first in firsts if first is not None), default=None)

    def _walk(self, tier: Tier) -> Iterator[Sequence]:
        for sequence in sorted(tier.running(), key=rank_of):
            if sequence.has_slot and sequence.decoding:
                self._seen.add(sequence)
                yield sequence
        lanes = sorted((lane.position(), number, lane) for number, lane in enumerate(tier.lanes.values()))
        while lanes and self._has_unseen:
            _, number, lane = heapq.heappop(lanes)
            if head := self._head_of(lane):
                self._seen.add(head)
                yield head
                heapq.heappush(lanes, (lane.position(), number, lane))

    def _head_of(self, lane: Lane) -> Sequence | None:
        heads = list(lane.running.keys() - self._seen)
        may_swap_within = self.slots_end_at == lane.tier.level and lane.running and lane not in self._denied_lanes
        if self.slots_end_at is None or may_swap_within:
            for queue in (lane.with_kv,) if self.memory_is_short else (lane.with_kv, lane.without_kv):
                if queue and (head := next((each for each in queue if each not in self._seen), None)):
                    heads.append(head)
        return min(heads, key=rank_of, default=None)
