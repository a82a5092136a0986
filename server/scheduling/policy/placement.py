"""Gives sequences slots and KV, and preempts whatever stands in a better one's way."""

import math

from headway.scheduling.cache.host_tier import NO_COPIES
from headway.scheduling.cache.manager import KVCacheManager
from headway.scheduling.limits import Limits
from headway.scheduling.plan import Move, Preemption
from headway.scheduling.policy.budget import StepBudget
from headway.scheduling.policy.copies import COPY_SHARE, CopyPolicy
from headway.scheduling.policy.deadlines import Deadlines
from headway.scheduling.policy.ranking import Ranking
from headway.scheduling.sequence import Sequence


class Placement:
    """Starts and preempts sequences, and keeps the ranking, the KV cache and the deadlines in agreement about each."""

    def __init__(
        self, ranking: Ranking, kv_cache: KVCacheManager, deadlines: Deadlines, copies: CopyPolicy, limits: Limits
    ) -> None:
        self._ranking = ranking
        self._kv_cache = kv_cache
        self._deadlines = deadlines
        self._copies = copies
        self._limits = limits
        self._moves: list[Move] = []
        self.preemptions = 0

    @property
    def slots_are_full(self) -> bool:
        return len(self._ranking.running) == self._limits.slots

    def take_moves(self) -> tuple[Move, ...]:
        moves, self._moves = tuple(self._moves), []
        return moves

    def slot_victim_for(self, sequence: Sequence) -> Sequence | None:
        victim = self._ranking.slot_victim_for(sequence, self._deadlines.margin_s)
        borrows_a_lead = victim and victim.ahead and sequence.first_scheduled_s is None
        return None if borrows_a_lead and self._deadlines.is_booked_up_for(sequence) else victim

    def give_slot(self, sequence: Sequence, victim: Sequence | None, budget: StepBudget) -> None:
        if not sequence.has_slot:
            if victim and self.slots_are_full:  # else an eviction has just freed one
                self.preempt(victim, budget)
            sequence.has_slot = True
            self._moves.append(Move(sequence.id))
            self._ranking.file(sequence)

    def find_memory_for(self, sequence: Sequence, budget: StepBudget) -> bool:
        """Get it the KV blocks that it lacks, if possible. It skips whatever is cached already."""
        # A grant counts from where the sequence stood.
        if not (sequence.decoding or sequence in budget.grants) and sequence.holds_blocks:
            self._kv_cache.skip_cached(sequence)
        return not self._kv_cache.missing_blocks(sequence, sequence.computed) or self._allocate(sequence, budget)

    def preempt(self, victim: Sequence, budget: StepBudget | None = None, kind: Preemption = "slot") -> None:
        if budget:
            budget.revoke(victim)
        self._moves.append(Move(victim.id, kind))
        victim.has_slot = False
        victim.preemptions += 1
        self.preemptions += 1
        self.refile(victim)

    def refile(self, sequence: Sequence) -> None:
        self._kv_cache.refresh_claim(sequence)
        if sequence.paused or sequence.awaits_last_token:
            self._ranking.discard(sequence)
        else:
            self._ranking.file(sequence)
            if not self._limits.fcfs:
                self._deadlines.watch(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        sequence.has_slot = False
        self._ranking.discard(sequence)
        self._deadlines.forget(sequence)
        self._kv_cache.release(sequence)

    def _allocate(self, sequence: Sequence, budget: StepBudget) -> bool:
        if sequence.host_blocks and self._would_hold_up_a_prompt(sequence, budget):
            return False
        if (victims := self._kv_cache.victims_for(sequence)) is None:
            if sequence.has_slot:  # an older sequence may need that slot in order to finish and free some
                self.preempt(sequence, budget)
            return False
        for victim in victims:
            self._evict(victim, sequence, budget)
        copy_limit = self._copies.copy_limit(budget) if sequence.host_blocks else NO_COPIES
        return self._kv_cache.try_to_allocate(sequence, copy_limit)

    def _evict(self, victim: Sequence, for_whom: Sequence, budget: StepBudget) -> None:
        """Copies run before a step's tokens, so nobody is swapped out on a better priority's time."""
        grants = {**budget.grants, for_whom: min(for_whom.uncomputed, self._limits.step_tokens)}
        better_tokens = sum(tokens for each, tokens in grants.items() if each.priority < victim.priority)
        is_swapped = self._kv_cache.evict(victim, COPY_SHARE * better_tokens if better_tokens else math.inf)
        victim.kv_priority = math.inf
        self.preempt(victim, budget, "swap" if is_swapped else "recompute")

    def _would_hold_up_a_prompt(self, swapped: Sequence, budget: StepBudget) -> bool:
        """Whether copying its KV back in this step would delay a better priority's first token."""
        prompts = (each for each in budget.grants if each.level < swapped.level and each.released_s is None)
        tokens = sum(budget.grants[each] for each in prompts)
        return tokens > 0 and self._kv_cache.swap.copy_tokens(len(swapped.host_blocks)) > COPY_SHARE * tokens
