"""Allocates KV blocks to sequences. When there are too few, it chooses who gives them up, and may swap those out."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.host_tier import CopyLimit, HostTier
from headway.scheduling.cache.prefix_cache import PrefixCache
from headway.scheduling.cache.reserve import Reserve, eviction_bar
from headway.scheduling.cache.swap_space import SwapSpace
from headway.scheduling.plan import Limits
from headway.scheduling.sequence import Sequence
from headway.scheduling.sorted_queue import SortedQueue

DECAY = 0.98  # the weight that earlier answers' lengths keep when another ends


class KVCacheManager:
    """Gives sequences their KV blocks, from the prefix cache, from swap or new, and takes them back."""

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self.pool = BlockPool(limits.blocks, limits.cache_allowance)
        self.swap = SwapSpace(limits.swap)
        self.host_tier = HostTier(self.pool, self.swap, limits.swap)
        self.prefix_cache = PrefixCache(self.pool, self.host_tier, limits)
        self.answer_lengths = AnswerLengths()
        self._holders: SortedQueue[Sequence] = SortedQueue()
        self.reserve = Reserve(self.pool, self._holders)
        self._next_turns: set[Sequence] = set()  # of conversations, which are likely to come back again

    def missing_blocks(self, sequence: Sequence) -> int:
        """How many it lacks. It takes blocks for all its tokens at once, so a prompt never stalls half-computed."""
        return math.ceil(len(sequence.token_ids) / self._block_size) - len(sequence.blocks)

    def victims_for(self, sequence: Sequence) -> list[Sequence] | None:
        """The worst holders whose eviction makes it fit, and spares the protected prefixes. None if it has to wait."""
        shared = [] if sequence.blocks else self.prefix_cache.match(sequence)
        held_already = {number for number in shared if self.pool.blocks[number].holders}
        needed = self.missing_blocks(sequence) - len(held_already) - self.pool.draining
        bar, reserve = eviction_bar(sequence), self._reserve_for(sequence, shared)
        victims, let_go = [], Counter[int]()
        for victim in reversed(self._holders):
            is_short = needed + max(reserve, self.reserve.for_holder(victim, shared)) > self.pool.free
            # Growth is for those that run: nothing limits how many readers stall.
            stalls = victim.paused and needed > self.pool.free_without_growth
            # A stream that is ahead has time to wait. It only clears its way if it holds KV and the victim is idle too.
            is_idle = victim.paused or (sequence.blocks and (victim.ahead or not victim.has_slot))
            if victim.claim <= bar or not (is_short or stalls) or (sequence.ahead and not is_idle):
                break
            victims.append(victim)
            needed -= self._freed_by(victim, let_go, keeping=held_already)
        if needed + reserve > self.pool.free:
            return None
        return victims if sequence.blocks or self._would_last(sequence, shared, reserve) else None

    def try_to_allocate(self, sequence: Sequence, copy_limit: CopyLimit) -> bool:
        """Give it its missing blocks. That can fail even after evictions: a step in flight still names theirs.

        The `copy_limit` is for the evicted prefixes that its KV overwrites, if that comes back from swap.
        """
        shared = [] if sequence.blocks else self.prefix_cache.match(sequence)
        missing = self.missing_blocks(sequence) - len(shared)
        left = self.pool.free - missing - sum(number in self.pool.cached for number in shared)
        if left < 0 or (self.pool.draining and self.reserve.needs_draining_blocks(sequence, shared, left)):
            return False
        if sequence.blocks:
            sequence.blocks += self._take(sequence, missing)
            return True
        hits = self.prefix_cache.hits(sequence, shared)
        if self.prefix_cache.is_next_turn(hits):
            self._next_turns.add(sequence)
        for number in hits:
            self.pool.blocks[number].reused = True
        self.reserve.note_start(sequence)
        self._holders.put(sequence, sequence.claim)
        self.pool.share(shared)
        sequence.blocks = shared + self._take(sequence, missing)
        if sequence.host_blocks:
            self._swap_in(sequence, len(shared), copy_limit)
        self.prefix_cache.publish(sequence)
        return True

    def try_to_grow(self, decodes: list[Sequence]) -> bool:
        """Give each decode the block that it may lack, if there are so many that nobody has to make room.

        It may say no where `victims_for` would name nobody, but never the reverse.
        """
        size = self._block_size
        if not (growing := [each for each in decodes if each.computed == len(each.blocks) * size]):
            return True
        last = self._holders.last()
        worst = max(growing[0].priority, last.priority, self.pool.worst_draining)
        if last.paused or len(growing) + self.pool.cached.protected_from(worst) > self.pool.free:
            return False
        for sequence, number in zip(growing, self._take(growing[0], len(growing)), strict=True):
            sequence.blocks.append(number)
        return True

    def lend(self, sequence: Sequence, draft_tokens: int) -> None:
        """Lend it free blocks for a draft, until its step ends."""
        blocks = math.ceil((len(sequence.token_ids) + draft_tokens) / self._block_size)
        sequence.blocks += self.pool.take(blocks - len(sequence.blocks))

    def take_back_loan(self, sequence: Sequence) -> None:
        needed = math.ceil(len(sequence.token_ids) / self._block_size)
        if loan := sequence.blocks[needed:]:
            self.pool.release(sequence.id, sequence.priority, loan)
            sequence.blocks = sequence.blocks[:needed]

    def restore_prefix(self, sequence: Sequence, keys: list[bytes], copy_limit: CopyLimit) -> int:
        """Fills its next blocks from the host tier, and moves it on past them. Returns how many there were."""
        first, is_hit = sequence.computed // self._block_size, sequence.first_scheduled_s is None
        numbers = sequence.blocks[first : first + len(keys)]
        restored = self.host_tier.restore(keys, numbers, copy_limit)
        for number, earlier in zip(numbers, restored, strict=False):
            block = self.pool.blocks[number]
            block.written, block.priority = True, min(block.priority, earlier.priority)
            block.reused |= earlier.reused or is_hit
            block.ends_a_prompt |= earlier.ends_a_prompt
            if is_hit and earlier.ends_a_prompt:
                self._next_turns.add(sequence)
        sequence.computed = self.prefix_cache.first_unwritten(sequence)
        return len(restored)

    def refresh_claim(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._holders.put(sequence, sequence.claim)

    def evict(self, victim: Sequence, most_copy_tokens: float) -> bool:
        """Returns whether its KV was swapped out. The copy may take as long as computing `most_copy_tokens`."""
        count = math.ceil(victim.computed / self._block_size)
        saved = self.swap.copy_tokens(count) <= most_copy_tokens and self._try_to_swap_out(victim, count)
        self._release_blocks(victim)
        if not saved:
            victim.computed, victim.once_computed = 0, max(victim.once_computed, victim.computed)
        return saved

    def release(self, sequence: Sequence) -> None:
        if sequence in self._next_turns:
            self._next_turns.remove(sequence)
            for number in sequence.blocks:
                self.pool.blocks[number].reused = True
        self.swap.release(sequence)
        self._release_blocks(sequence)

    def _try_to_swap_out(self, victim: Sequence, count: int) -> bool:
        """Copies its first blocks to swap, if they fit and a round trip beats computing what nobody else holds."""
        own = [block for block in map(self.pool.blocks.__getitem__, victim.blocks) if block.holders == 1]
        tokens_at_stake = victim.computed - (len(victim.blocks) - len(own)) * self._block_size
        if self.swap.copy_tokens(2 * count) >= tokens_at_stake or not self.host_tier.make_room(count, victim.priority):
            return False
        victim.host_blocks = [self.swap.copy_out(number) for number in victim.blocks[:count]]
        for block in own:
            block.in_swap = not block.reused  # others may come back for a reused one
        return True

    def _swap_in(self, sequence: Sequence, first: int, copy_limit: CopyLimit) -> None:
        """Copies its KV back into its new blocks. Those before `first` have theirs already."""
        numbers = sequence.blocks[first : len(sequence.host_blocks)]
        self.host_tier.before_overwriting(numbers, copy_limit)
        self.swap.copy_in(numbers, sequence.host_blocks[first:])
        self.swap.release(sequence)

    def _take(self, sequence: Sequence, count: int) -> list[int]:
        return self.pool.take(count, self.pool.cached.protected_from(sequence.priority, with_peers=True))

    def _reserve_for(self, sequence: Sequence, shared: list[int]) -> int:
        if sequence.blocks:
            return self.reserve.for_holder(sequence, shared)
        is_next_turn = self.prefix_cache.is_next_turn(self.prefix_cache.hits(sequence, shared))
        on_host = self.prefix_cache.on_host(sequence, len(shared) * self._block_size)
        is_next_turn |= sequence.first_scheduled_s is None and any(each.ends_a_prompt for each in on_host)
        is_mostly_cached = 2 * (len(shared) + len(on_host)) >= self.missing_blocks(sequence)
        return self.reserve.for_newcomer(sequence, shared, is_one_off=not (is_next_turn or is_mostly_cached))

    def _freed_by(self, victim: Sequence, let_go: Counter[int], keeping: set[int]) -> int:
        """How many blocks its eviction would free. `let_go` counts the shared ones that earlier victims give up."""
        blocks = self.pool.blocks
        shared = [number for number in victim.blocks if blocks[number].holders > 1 or number in keeping]
        let_go.update(shared)
        return len(victim.blocks) - sum(
            number in keeping or let_go[number] < blocks[number].holders for number in shared
        )

    def _release_blocks(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._holders.discard(sequence)
            self.prefix_cache.leave_behind(sequence)
            self.pool.release(sequence.id, sequence.priority, sequence.blocks)
            sequence.blocks = []

    def _would_last(self, newcomer: Sequence, shared: list[int], reserve: int) -> bool:
        """Whether it can grow beside the holders that it can't evict. Admitting it only to evict it would thrash."""
        horizon = self._expected_growth(newcomer)
        most_growth = (len(self._holders) + 1) * (horizon + self._block_size)
        if len(newcomer.token_ids) + most_growth <= (self.pool.free - reserve) * self._block_size:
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
        return not rivals or peak <= (self.pool.size - reserve) * self._block_size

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
        return min(most, max(self.answer_lengths.typical, so_far)) if sequence.stop_token_ids else most


class AnswerLengths:
    """Learns how long answers run, as if they could end at any token alike. `max_tokens` is often far too high."""

    def __init__(self) -> None:
        self._tokens, self._endings = 256.0, 1.0

    @property
    def typical(self) -> int:
        return math.ceil(self._tokens / self._endings)

    def learn(self, tokens: int, *, cut_off: bool) -> None:
        """Learns from an answer that could have ended by itself. One that was cut off shows that they run longer."""
        self._tokens = DECAY * self._tokens + tokens
        self._endings = max(DECAY * self._endings + (not cut_off), 0.01)
