"""The one exception to the ranking: a small share of tokens for the oldest of those that others keep overtaking."""

import itertools
import math
from collections.abc import Iterator, Mapping

from headway.scheduling.cache.image_cache import ImageCache
from headway.scheduling.cache.manager import KVCacheManager
from headway.scheduling.limits import Limits
from headway.scheduling.policy.budget import StepBudget
from headway.scheduling.policy.placement import Placement
from headway.scheduling.policy.ranking import Ranking, TenantQueue
from headway.scheduling.sequence import Sequence


class StarvationGuard:
    """Reserves `starvation_share` of the tokens for the oldest sequences of starved queues.

    A queue is starved once its oldest sequences have had less than that share for `max_starvation_s`. Whatever
    overtook them, be it a better priority, another tenant or a target in their own queue, is all the same here.
    A backlog that moves in order of arrival gets its share anyway, and so leaves the reserve to others.
    """

    def __init__(
        self, ranking: Ranking, kv_cache: KVCacheManager, images: ImageCache, placement: Placement, limits: Limits
    ) -> None:
        self._images = images
        self._ranking = ranking
        self._kv_cache = kv_cache
        self._placement = placement
        self._limits = limits
        self._is_on = limits.max_starvation_s < math.inf and not limits.fcfs
        self._credit = 0.0  # in tokens
        self._unaided: Mapping[Sequence, int] = {}  # the tokens that the latest step gave by rank

    def starved(self, now_s: float) -> list[Sequence]:
        """The few that the reserve goes to now."""
        since_s = now_s - self._limits.max_starvation_s
        if not (self._is_on and (queue := self._oldest_starved_queue(since_s))):
            self._credit = 0
            return []
        return list(itertools.islice(self._overdue(queue, since_s), min(self._limits.slots, max(1, int(self._credit)))))

    def serve(self, starved: list[Sequence], budget: StepBudget) -> float | None:
        """Reserve tokens for the starved. They borrow a running sequence's row for this step, and take no slot.

        If the oldest doesn't fit, this returns the priority that must stop starting requests until it does.
        """
        oldest = starved[0]
        rivals = self._worst_level_served_before(oldest)
        for sequence in starved:
            if (most := int(min(self._credit, self._limits.step_tokens)) - budget.tokens) < 1:
                break
            if sequence.lora_id not in (0, oldest.lora_id):  # only one slot for adapters is kept for the starved
                continue
            if not self._placement.find_memory_for(sequence, budget):
                return rivals if sequence is oldest else None
            if sequence is oldest:  # else they would evict it as fast as it is served
                oldest.kv_priority = min(oldest.kv_priority, rivals - 0.5)
                self._kv_cache.refresh_claim(oldest)
            self._ranking.file(sequence)
            fitting = sequence.chunk_within(min(sequence.uncomputed, most, self._kv_cache.room_for_tokens(sequence)))
            tokens = fitting or sequence.least_chunk(sequence.computed)  # on credit, which later steps pay off
            if image := self._images.first_missing(sequence, tokens):
                budget.reserve_slice(sequence, image, most)
                break
            budget.reserve(sequence, tokens)
        return None

    def settle(self, budget: StepBudget) -> None:
        """Once the others have their grants: the worst give up the borrowed rows, and the rest earn the next share."""
        while len(budget.grants) > self._limits.slots:
            budget.revoke(max(budget.grants.keys() - budget.reserved, key=lambda each: (each.level, each.rank)))
        spent, share = sum(map(budget.grants.__getitem__, budget.reserved)), self._limits.starvation_share
        earned = budget.tokens - spent
        if budget.slice and budget.slice.is_reserved:
            spent += budget.slice.tokens
        elif budget.slice:
            earned += budget.slice.tokens
        # Credit that couldn't be used isn't saved up for long, or it would come out as a burst.
        kept = min(self._credit - spent, 1 + share * self._limits.step_tokens)
        self._credit = kept + earned * share / (1 - share)

    def note_served(self, unaided: Mapping[Sequence, int], now_s: float) -> None:
        """Take in the tokens that a finished step has given by rank."""
        self._unaided = unaided
        by_queue: dict[TenantQueue, list[Sequence]] = {}
        for filed_in, sequences in itertools.groupby(unaided if self._is_on else (), self._ranking.queue_of.get):
            if filed_in:
                by_queue.setdefault(filed_in, []).extend(sequences)
                continue
            for sequence in sequences:
                if queue := self._ranking.find_queue(sequence):
                    by_queue.setdefault(queue, []).append(sequence)
        for queue, served in by_queue.items():
            self._pay(queue, served, now_s)

    def _pay(self, queue: TenantQueue, served: list[Sequence], now_s: float) -> None:
        """Count a step's tokens toward a queue's share, but for those that went past its oldest for a target."""
        in_order = served
        if any(sequence.has_targets for sequence in served):
            in_order = list(itertools.takewhile(self._unaided.__contains__, queue.by_arrival))
        queue.paid_until += sum(map(self._unaided.__getitem__, in_order)) / self._limits.starvation_share
        if queue.paid_until >= self._ranking.tokens_served or len(in_order) == len(queue.by_arrival):
            queue.paid_until, queue.paid_s = self._ranking.tokens_served, now_s
        elif len(in_order) < len(served) and queue.paid_s > -math.inf:  # its overdue need no further proof
            queue.paid_s = -math.inf
            self._refile(queue, now_s - self._limits.max_starvation_s)

    def _worst_level_served_before(self, sequence: Sequence) -> float:
        """The worst level that runs and isn't worse than the sequence's. One that only holds slots may be starving."""
        levels = (each.level for each in self._unaided if each.level <= sequence.level)
        return max(levels, default=self._ranking.tiers.keys()[0])

    def _overdue(self, queue: TenantQueue, since_s: float) -> Iterator[Sequence]:
        old = itertools.takewhile(lambda each: each.arrival_s <= since_s, queue.by_arrival)
        return itertools.filterfalse(self._unaided.__contains__, old)

    def _oldest_starved_queue(self, since_s: float) -> TenantQueue | None:
        """Places are corrected only as they come to the front, so that a plan never goes through all queues."""
        fed, starved = self._ranking.fed, self._ranking.starved
        while queue := fed.first_due(since_s):
            self._refile(queue, since_s)
        while queue := starved.first_due(math.inf):
            place = starved.places[queue]
            self._refile(queue, since_s)
            if starved.places.get(queue) == place:
                return queue
        return None

    def _refile(self, queue: TenantQueue, since_s: float) -> None:
        """File a starved queue by its oldest overdue sequence, and any other by the time when it may next starve."""
        ranking, level = self._ranking, queue.tier.level
        ranking.fed.discard(queue)
        ranking.starved.discard(queue)
        if level == math.inf:  # streams that are ahead wait by choice
            return
        first = next(self._overdue(queue, since_s), None)
        if first and queue.paid_s <= since_s and queue.paid_until < ranking.tokens_served:
            ranking.starved.put(queue, (first.arrival_s, first.id, queue.number))
        else:
            soonest_s = max(queue.paid_s, queue.by_arrival.first().arrival_s, math.nextafter(since_s, math.inf))
            ranking.fed.put(queue, (soonest_s, queue.number))
