"""Decides on whose time prefixes are copied to the host tier and back. Copies run before all of a step's tokens."""

import math

from headway.scheduling.cache.host_tier import CopyLimit
from headway.scheduling.cache.manager import KVCacheManager
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits
from headway.scheduling.plan import Chunk, StepPlan, Transfer
from headway.scheduling.policy.budget import StepBudget
from headway.scheduling.policy.ranking import Ranking
from headway.scheduling.sequence import Sequence

COPY_SHARE = 0.05  # of the time of better priorities' tokens in a step, that copying a worse one's KV may add
RESTORE_SHARE = 0.1  # of a full step, for restores while a better priority may arrive. No arrival cuts a copy short
NEGLIGIBLE_SHARE = 0.1  # of a step. With more copies than that, its time says little about its tokens


class CopyPolicy:
    """A prompt makes its copies in the time that the budget offers it. All others share `COPY_SHARE` of the step."""

    def __init__(self, ranking: Ranking, kv_cache: KVCacheManager, cost: StepCost, limits: Limits) -> None:
        self._ranking = ranking
        self._kv_cache = kv_cache
        self._tier = kv_cache.host_tier
        self._swap = kv_cache.swap
        self._cost = cost
        self._limits = limits

    def copy_for(self, sequence: Sequence, tokens: int, budget: StepBudget) -> bool:
        """Restores what the host has of a prompt that was offered `tokens`, and saves what it is about to overwrite.

        Returns False if there is more to restore than fits into this step.
        """
        if not self._tier.is_on or sequence.decoding or sequence in budget.grants:
            return True
        queued, size = self._swap.queued, self._limits.block_size
        if is_restored := self._restore(sequence, tokens, budget):
            written = sequence.blocks[sequence.computed // size : math.ceil((sequence.computed + tokens) / size)]
            self._tier.save_better(written, self._exempt_below(sequence.priority))
        budget.seconds += self._seconds_for(self._swap.queued - queued)
        return is_restored

    def copy_limit(self, budget: StepBudget) -> CopyLimit:
        """For the copies out that the whole step waits for."""
        return self._copy_limit_at(self._ranking.tiers.keys()[0], budget.seconds)

    def take_transfers(self, chunks: tuple[Chunk, ...], budget: StepBudget) -> tuple[Transfer, ...]:
        """A finished plan's copies. The last ones save what its chunks overwrite."""
        if self._tier.unsaved and chunks:
            size = self._limits.block_size
            begun = [
                number
                for chunk in chunks
                if chunk.start % size == 0 or len(chunk.token_ids) > 1
                for table in chunk.tables
                for number in table[chunk.start // size : (chunk.end - 1) // size + 1]
            ]
            begun += (number for chunk in chunks for _, state in chunk.saves for number in state)
            self._tier.before_overwriting(begun, self.copy_limit(budget))
        return self._swap.take_transfers()

    def are_negligible_in(self, plan: StepPlan) -> bool:
        if not (plan.transfers and plan.chunks):
            return not plan.transfers
        return self._seconds_for(len(plan.transfers)) <= NEGLIGIBLE_SHARE * plan.expected_s

    def _restore(self, sequence: Sequence, tokens: int, budget: StepBudget) -> bool:
        share = RESTORE_SHARE if self._kv_cache.reserve.expects_better_than(sequence.priority) else 1
        room_tokens = min(tokens, share * self._limits.step_tokens - self._swap.copy_tokens(self._swap.queued))
        # Each block that comes in may send another out.
        most = max(1, int(room_tokens / max(self._swap.copy_tokens(2), 1e-6)))
        prefix_cache = self._kv_cache.prefix_cache
        found = prefix_cache.on_host(sequence, prefix_cache.first_unwritten(sequence), most + 1)
        keys = [each.key for each in found[:most]]
        copy_limit = self._copy_limit_at(sequence.priority, budget.seconds + self._seconds_for(len(keys)))
        if keys and self._kv_cache.restore_prefix(sequence, keys, copy_limit) == most and len(found) > most:
            return False
        return not self._kv_cache.restore_checkpoint(sequence, copy_limit)  # it then needs blocks for its next chunk

    def _copy_limit_at(self, priority: float, step_s: float) -> CopyLimit:
        block_s = self._seconds_for(1)
        return CopyLimit(self._exempt_below(priority), COPY_SHARE * step_s / block_s if block_s else math.inf)

    def _exempt_below(self, priority: float) -> float:
        """Blocks of better priorities than the result are always saved, in the time of the prompt that overwrites them.

        That includes its own priority, unless worse ones are open, which shows that it is in a hurry.
        """
        worse_levels = self._ranking.tiers.irange(priority, math.inf, inclusive=(False, False))
        return priority + 1 if next(worse_levels, None) is None else priority

    def _seconds_for(self, blocks: int) -> float:
        speed = self._cost.speed(self._limits.slots, self._limits.step_tokens)
        return self._swap.copy_tokens(blocks) * speed.prompt_token_s
