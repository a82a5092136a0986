"""The one exception to priority: a small share of tokens for those that have had none for too long."""

import itertools
import math
from collections.abc import Iterator

from headway.scheduling.limits import Limits
from headway.scheduling.ranking import Ranking
from headway.scheduling.sequence import Sequence
from headway.scheduling.tiers import Tier


class StarvationGuard:
    """It watches whole tiers. A request that waits behind its own priority is in a queue that moves."""

    def __init__(self, ranking: Ranking, limits: Limits) -> None:
        self._ranking = ranking
        self._limits = limits
        self.credit = 0.0  # in tokens

    def starved(self, now_s: float) -> list[Sequence]:
        """The oldest few. One stays starved until its tier is served in its own right, so that it gets to finish."""
        since_s = now_s - self._limits.max_starvation_s
        if not (tier := self._longest_starved_tier(since_s, now_s)):
            self.credit = 0
            return []
        oldest_first: Iterator[Sequence] = itertools.takewhile(lambda each: each.arrival_s <= since_s, tier.by_arrival)
        return list(itertools.islice(oldest_first, min(self._limits.slots, max(1, int(self.credit)))))

    def level_just_above(self, sequence: Sequence) -> float:
        """The worst better level that was served last. One that only holds slots may be starving too."""
        tiers = self._ranking.tiers
        better = [tiers[level] for level in set(self._ranking.running_levels) if level < sequence.level]
        return max(better, key=lambda tier: (tier.served_s, tier.level)).level if better else tiers.keys()[0]

    def settle(self, *, starved_tokens: int, other_tokens: int) -> None:
        share = self._limits.starvation_share
        earned = other_tokens * share / (1 - share)
        # Credit that couldn't be used isn't saved up, or it would come out as a burst.
        self.credit = min(self.credit - starved_tokens, 1) + earned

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
