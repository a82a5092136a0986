"""Allocates KV blocks to sequences, and chooses who gives them up when there are too few."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.prefix_cache import PrefixCache
from headway.scheduling.cache.swap import SwapSpace
from headway.scheduling.plan import Limits
from headway.scheduling.sequence import Sequence
from headway.scheduling.sorted_queue import SortedQueue

MEMORY = 0.98  # of the past, at each answer that ends


class AnswerLengths:
    """It takes an answer to be as likely to end at one token as at any other."""

    def __init__(self) -> None:
        self._tokens, self._endings = 256.0, 1.0

    @property
    def typical(self) -> int:
        return math.ceil(self._tokens / self._endings)

    def learn(self, tokens: int, *, cut_off: bool) -> None:
        """From an answer that could have ended by itself. One that was cut off shows that they run longer."""
        self._tokens = MEMORY * self._tokens + tokens
        self._endings = max(MEMORY * self._endings + (not cut_off), 0.01)


class KVCacheManager:
    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self.pool = BlockPool(limits.blocks, limits.cache_allowance)
        self.prefixes = PrefixCache(self.pool, limits.block_size)
        self.swap = SwapSpace(limits.swap, limits.block_size)
        self.answers = AnswerLengths()
        self._holders: SortedQueue[Sequence] = SortedQueue()

    def missing_blocks(self, sequence: Sequence) -> int:
        """A sequence takes blocks for all its tokens at once, so a prompt never stalls half-computed."""
        return math.ceil(len(sequence.token_ids) / self._block_size) - len(sequence.blocks)

    def victims_for(self, sequence: Sequence) -> list[Sequence] | None:
        """The worst holders whose eviction makes it fit. None if it has to wait."""
        # Only growth evicts within a priority. If admission did, tenants and targets would undo each other's choices.
        bar = sequence.claim if sequence.blocks else (sequence.claim[0], math.inf, 0)
        shared = [] if sequence.blocks else self.prefixes.match(sequence)
        held_already = {number for number in shared if self.pool.blocks[number].holders}
        needed = self.missing_blocks(sequence) - len(held_already) - self.pool.draining
        victims, worst_first = [], self._worst_first(keeping=held_already)
        while needed > self.pool.free_without_growth:
            victim, freed = next(worst_first, (None, 0))
            if needed <= self.pool.free and not (victim and victim.paused):
                break  # growth is for those that run: nothing limits how many readers stall
            if not victim or victim.claim <= bar:
                return None
            # A stream that is ahead has time to wait. It only clears its way if it holds KV and the victim is idle too.
            if sequence.ahead and not (victim.paused or (sequence.blocks and (victim.ahead or not victim.has_slot))):
                return None
            victims.append(victim)
            needed -= freed
        return victims if sequence.blocks or self._would_last(sequence, shared) else None

    def try_to_allocate(self, sequence: Sequence) -> bool:
        """It can fail even after the evictions, since blocks that a step in flight names come free a step later."""
        shared = [] if sequence.blocks else self.prefixes.match(sequence)
        missing = self.missing_blocks(sequence) - len(shared)
        if missing + sum(number in self.pool.cached for number in shared) > self.pool.free:
            return False
        if sequence.blocks:
            sequence.blocks += self.pool.take(missing)
            return True
        self._holders.put(sequence, sequence.claim)
        self.pool.share(shared)
        sequence.blocks = shared + self.pool.take(missing)
        if sequence.host_blocks:
            self.swap.restore(sequence, first=len(shared))
        self.prefixes.publish(sequence)
        return True

    def lend(self, sequence: Sequence, draft_tokens: int) -> None:
        """Free blocks for a draft, until its step ends."""
        blocks = math.ceil((len(sequence.token_ids) + draft_tokens) / self._block_size)
        sequence.blocks += self.pool.take(blocks - len(sequence.blocks))

    def take_back_loan(self, sequence: Sequence) -> None:
        needed = math.ceil(len(sequence.token_ids) / self._block_size)
        self.pool.release(sequence.id, sequence.priority, sequence.blocks[needed:])
        del sequence.blocks[needed:]

    def refresh_claim(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._holders.put(sequence, sequence.claim)

    def evict(self, victim: Sequence) -> bool:
        """Returns whether its KV was swapped out."""
        shared = sum(self.pool.blocks[number].holders > 1 for number in victim.blocks)
        saved = self.swap.try_to_save(victim, tokens_at_stake=victim.computed - shared * self._block_size)
        self._release_blocks(victim)
        if not saved:
            victim.computed, victim.once_computed = 0, max(victim.once_computed, victim.computed)
        return saved

    def release(self, sequence: Sequence) -> None:
        self.swap.release(sequence)
        self._release_blocks(sequence)

    def _worst_first(self, keeping: set[int]) -> Iterator[tuple[Sequence, int]]:
        """Each holder, with the blocks that its eviction would free once those before it are evicted too."""
        let_go = Counter[int]()
        for holder in reversed(self._holders):
            numbers = set(holder.blocks) - keeping
            let_go.update(numbers)
            yield holder, sum(let_go[number] == self.pool.blocks[number].holders for number in numbers)

    def _release_blocks(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._holders.discard(sequence)
            self.prefixes.leave_behind(sequence)
            self.pool.release(sequence.id, sequence.priority, sequence.blocks)
            sequence.blocks = []

    def _would_last(self, newcomer: Sequence, shared: list[int]) -> bool:
        """Whether it can grow beside the holders that it can't evict. Admitting it only to evict it would thrash."""
        horizon = self._expected_growth(newcomer)
        most_growth = (len(self._holders) + 1) * (horizon + self._block_size)
        if len(newcomer.token_ids) + most_growth <= self.pool.free * self._block_size:
            return True
        priority = newcomer.claim[0]
        rivals = list(itertools.takewhile(lambda holder: holder.claim[0] <= priority, self._holders))
        growths = {each: min(self._expected_growth(each), horizon) for each in (newcomer, *rivals)}
        longest_lived = sorted(growths, key=growths.__getitem__, reverse=True)
        # Use peaks just before one of them ends. Those that outlive it have then grown as much as it has.
        tokens_now = self._tokens_so_far((each, each.blocks or shared) for each in longest_lived)
        peak = max(
            tokens + count * (growths[each] + (self._block_size - 1) / 2)
            for count, (each, tokens) in enumerate(zip(longest_lived, tokens_now, strict=True), start=1)
        )
        return not rivals or peak <= self.pool.size * self._block_size

    def _tokens_so_far(self, holdings: Iterable[tuple[Sequence, list[int]]]) -> Iterator[int]:
        """A running total of the sequences' tokens, in which a shared block counts once."""
        tokens, seen = 0, set[int]()
        for sequence, blocks in holdings:
            tokens += len(sequence.token_ids) - len(seen.intersection(blocks)) * self._block_size
            seen.update(blocks)
            yield tokens

    def _expected_growth(self, sequence: Sequence) -> int:
        most = sequence.max_length - 1 - len(sequence.token_ids)  # the last token needs no KV
        so_far = len(sequence.token_ids) - sequence.prompt_length  # an answer that has run long is likely to run on
        return min(most, max(self.answers.typical, so_far)) if sequence.stop_token_ids else most
