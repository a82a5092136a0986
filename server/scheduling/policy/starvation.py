"""The one exception to priority: a small share of tokens for those that have had none for too long."""

import itertools
import math
from collections.abc import Iterator

from headway.scheduling.cache.manager import KVCacheManager
from headway.scheduling.plan import Limits
from headway.scheduling.policy.budget import StepBudget
from headway.scheduling.policy.placement import Placement
from headway.scheduling.policy.ranking import Ranking, Tier
from headway.scheduling.sequence import Sequence


class StarvationGuard:
    """Serves the longest-starved tier. A request that waits behind its own priority is in a queue that moves."""

    def __init__(self, ranking: Ranking, kv_cache: KVCacheManager, placement: Placement, limits: Limits) -> None:
        self._ranking = ranking
        self._kv_cache = kv_cache
        self._placement = placement
        self._limits = limits
        self._credit = 0.0  # in tokens

    def starved(self, now_s: float) -> list[Sequence]:
        """The oldest few of a starved tier. They count until it is served in its own right, so they get to finish."""
        since_s = now_s - self._limits.max_starvation_s
        if not (tier := self._longest_starved_tier(since_s, now_s)):
            self._credit = 0
            return []
        oldest_first: Iterator[Sequence] = itertools.takewhile(lambda each: each.arrival_s <= since_s, tier.by_arrival)
        return list(itertools.islice(oldest_first, min(self._limits.slots, max(1, int(self._credit)))))

    def serve(self, starved: list[Sequence], budget: StepBudget) -> float | None:
        """Reserve tokens for the starved. They borrow a running sequence's row for this step, and take no slot.

        If the oldest doesn't fit, this returns the priority that must stop starting requests until it does.
        """
        oldest = starved[0]
        just_above = self._level_just_above(oldest)
        for sequence in starved:
            if (most := int(min(self._credit, self._limits.step_tokens)) - budget.tokens) < 1:
                break
            if not self._placement.find_memory_for(sequence, budget):
                return just_above if sequence is oldest else None
            if sequence is oldest:  # else they would evict it as fast as it is served
                oldest.kv_priority = min(oldest.kv_priority, just_above - 0.5)
                self._kv_cache.refresh_claim(oldest)
            self._ranking.file(sequence)
            budget.reserve(sequence, min(sequence.uncomputed, most))
        return None

    def settle(self, budget: StepBudget) -> None:
        """Once the others have their grants: the worst give up the borrowed rows, and the rest earn the next share."""
        others = sorted(budget.grants.keys() - budget.reserved, key=lambda each: (each.level, each.rank))
        while len(budget.grants) > self._limits.slots:
            budget.revoke(others.pop())
        other_tokens, share = sum(budget.grants[sequence] for sequence in others), self._limits.starvation_share
        spent, earned = budget.tokens - other_tokens, other_tokens * share / (1 - share)
        # Credit that couldn't be used isn't saved up, or it would come out as a burst.
        self._credit = min(self._credit - spent, 1) + earned

    def _level_just_above(self, sequence: Sequence) -> float:
        """The worst better level that was served last. One that only holds slots may be starving too."""
        tiers = self._ranking.tiers
        better = [tiers[level] for level in set(self._ranking.running_levels) if level < sequence.level]
        return max(better, key=lambda tier: (tier.served_s, tier.level)).level if better else tiers.keys()[0]

    def _longest_starved_tier(self, since_s: float, now_s: float) -> Tier | None:
        tiers = self._ranking.least_served
        while tier := tiers.first_due(since_s):
            if tier.level in (self._ranking.tiers.keys()[0], math.inf):  # no better priority holds these back
                tier.served_s = now_s
            place = max(tier.served_s, tier.by_arrival.first().arrival_s), tier.level
            if place == tiers.places[tier]:
                return tier
            tiers.put(tier, place)
        return None
