"""Allocates KV blocks to sequences. When there are too few, it chooses who gives them up, and may swap those out."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.bounded import BoundedCaches
from headway.scheduling.cache.growth import Growth
from headway.scheduling.cache.host_tier import CopyLimit, HostTier
from headway.scheduling.cache.prefix_cache import PrefixCache
from headway.scheduling.cache.reserve import Reserve, eviction_bar
from headway.scheduling.cache.swap_space import SwapSpace
from headway.scheduling.cache.tool_waits import ToolWaits
from headway.scheduling.limits import Limits
from headway.scheduling.sequence import Sequence
from headway.scheduling.sorted_queue import SortedQueue


class Start(NamedTuple):
    """Where a sequence would go on, and the cached blocks that it would take for that."""

    position: int
    prefix: list[int]
    checkpoint: list[int]

    @property
    def shared(self) -> list[int]:
        return self.prefix + self.checkpoint if self.checkpoint else self.prefix


class KVCacheManager:
    """Gives sequences their KV blocks, from the prefix cache, from swap or new, and takes them back.

    It looks after the table that keeps every token. Windows and recurrent states are left to `bounded`.
    """

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self.pool = BlockPool(limits.blocks, limits.cache_allowance)
        self.swap = SwapSpace(limits.swap)
        self.host_tier = HostTier(self.pool, self.swap, limits.swap)
        self.prefix_cache = PrefixCache(self.pool, self.host_tier, limits)
        self._costs = limits.cache
        self.bounded = BoundedCaches(self.pool, self.prefix_cache, self.host_tier, limits)
        self._checkpoints = self.bounded.checkpoints
        self._holders: SortedQueue[Sequence] = SortedQueue()
        self.reserve = Reserve(self.pool, self._holders)
        self.growth = Growth(self.pool, self._holders, self.bounded, limits)
        self.tool_waits = ToolWaits(self.pool, self.host_tier, limits.block_size)
        self._next_turns: set[Sequence] = set()  # of conversations, which are likely to come back again

    def missing_blocks(self, sequence: Sequence, position: int) -> int:
        """How many it lacks for a step from there. A table that keeps all tokens gets all its blocks at once."""
        missing = self._blocks_for(len(sequence.token_ids)) - len(sequence.blocks)
        return missing + self.bounded.missing(sequence, position)

    def room_for_tokens(self, sequence: Sequence) -> int:
        """The longest chunk that it has the blocks for."""
        if not sequence.windows:
            return sequence.uncomputed
        return sequence.chunk_within(len(sequence.windows[0].blocks) * self._block_size - sequence.computed)

    def expected_start(self, sequence: Sequence) -> int:
        """Computing it from this position would take as long as it needs with the caches' help."""
        return self._checkpoints.find(sequence) if self.bounded else self.prefix_cache.expected_start(sequence)

    def skip_cached(self, holder: Sequence) -> None:
        """Moves it on past what others have computed meanwhile. After that, it may lack blocks."""
        if self.bounded:
            self.bounded.skip_to_checkpoint(holder)
        else:
            holder.computed = self.prefix_cache.first_unwritten(holder)

    def victims_for(self, sequence: Sequence) -> list[Sequence] | None:
        """The worst holders whose eviction makes it fit, and spares the protected prefixes. None if it has to wait."""
        start = self._start_of(sequence)
        shared = start.shared
        held_already = {number for number in shared if self.pool.blocks[number].holders}
        needed = self.missing_blocks(sequence, start.position) - len(held_already) - self.pool.draining
        bar, reserve = eviction_bar(sequence), self._reserve_for(sequence, start)
        victims, let_go = [], Counter[int]()
        for victim in reversed(self._holders):
            is_short = needed + max(reserve, self.reserve.for_holder(victim, shared)) > self.pool.free
            # Growth is for those that run: nothing limits how many readers stall.
            stalls = victim.paused and needed > self.pool.free_without_growth
            # A stream that is ahead has time to wait. It only clears its way if it holds KV and the victim is idle too.
            is_idle = victim.paused or (sequence.holds_blocks and (victim.ahead or not victim.has_slot))
            if victim.claim <= bar or not (is_short or stalls) or (sequence.ahead and not is_idle):
                break
            victims.append(victim)
            needed -= self._freed_by(victim, let_go, keeping=held_already)
        if needed + reserve > self.pool.free:
            return None
        return victims if sequence.holds_blocks or self.growth.would_last(sequence, start.prefix, reserve) else None

    def try_to_allocate(self, sequence: Sequence, copy_limit: CopyLimit) -> bool:
        """Give it its missing blocks. That can fail even after evictions: a step in flight still names theirs.

        The `copy_limit` is for the evicted prefixes that its KV overwrites, if that comes back from swap.
        """
        start = self._start_of(sequence)
        shared = start.shared
        missing = self.missing_blocks(sequence, start.position) - len(shared)
        left = self.pool.free - missing - sum(number in self.pool.cached for number in shared)
        if left < 0 or (self.pool.draining and self.reserve.needs_draining_blocks(sequence, shared, left)):
            return False
        if sequence.holds_blocks:
            self._grow(sequence)
        else:
            self._admit(sequence, start, copy_limit)
        return True

    def try_to_grow(self, decodes: list[Sequence]) -> bool:
        """Give each decode the block that it may lack, if there are so many that nobody has to make room.

        It may say no where `victims_for` would name nobody, but never the reverse.
        """
        size = self._block_size
        if self.bounded:
            growing = {each: count for each in decodes if (count := self.missing_blocks(each, each.computed))}
        else:
            growing = {each: 1 for each in decodes if each.computed == len(each.blocks) * size}
        if not growing:
            return True
        first, last = next(iter(growing)), self._holders.last()
        worst = max(first.priority, last.priority, self.pool.worst_draining)
        if last.paused or sum(growing.values()) + self.pool.cached.protected_from(worst) > self.pool.free:
            return False
        protected = self.pool.cached.protected_from(first.priority, with_peers=True)
        for sequence in growing:
            self._grow_by(sequence, partial(self.pool.take, protected=protected))
        return True

    def blocks_for_guess(self, position: int) -> int:
        """How many a drafted token borrows."""
        return self._costs.state_blocks + (self._costs.tables if position % self._block_size == 0 else 0)

    def lend(self, sequence: Sequence, draft_tokens: int) -> None:
        """Lend it free blocks for a draft, until its step ends."""
        self._grow_by(sequence, self.pool.take, draft_tokens)

    def take_back_loan(self, sequence: Sequence) -> None:
        needed = self._blocks_for(len(sequence.token_ids))
        if loan := sequence.blocks[needed:]:
            self.pool.release(sequence.id, sequence.priority, loan)
            sequence.blocks = sequence.blocks[:needed]
        self.bounded.take_back_loan(sequence)

    def restore_prefix(self, sequence: Sequence, keys: list[bytes], copy_limit: CopyLimit) -> int:
        """Fills its next blocks from the host tier, and moves it on past them. Returns how many there were."""
        first = self.prefix_cache.first_unwritten(sequence) // self._block_size
        is_hit = sequence.first_scheduled_s is None
        numbers = sequence.blocks[first : first + len(keys)]
        restored = self.host_tier.restore(keys, numbers, copy_limit)
        for number, earlier in zip(numbers, restored, strict=False):
            block = self.pool.blocks[number]
            block.written, block.priority = True, min(block.priority, earlier.priority)
            block.reused |= earlier.reused or is_hit
            block.ends_a_prompt |= earlier.ends_a_prompt
            if is_hit and earlier.ends_a_prompt:
                self._next_turns.add(sequence)
        if not self.bounded:
            self.skip_cached(sequence)
        return len(restored)

    def restore_checkpoint(self, sequence: Sequence, copy_limit: CopyLimit) -> bool:
        """Returns whether it has moved on, with the host tier's help. It may then lack blocks."""
        if not self.bounded:
            return False
        before = sequence.computed
        self._checkpoints.restore(sequence, copy_limit)
        self.skip_cached(sequence)
        return sequence.computed > before

    def refresh_claim(self, sequence: Sequence) -> None:
        if sequence.holds_blocks:
            self._holders.put(sequence, sequence.claim)

    def evict(self, victim: Sequence, most_copy_tokens: float) -> bool:
        """Returns whether its KV was swapped out. The copy may take as long as computing `most_copy_tokens`."""
        blocks = victim.blocks[: self._blocks_for(victim.computed)] + self.bounded.current(victim)
        saved = self.swap.copy_tokens(len(blocks)) <= most_copy_tokens and self._try_to_swap_out(victim, blocks)
        self._release_blocks(victim)
        if not saved:
            victim.computed, victim.once_computed = 0, max(victim.once_computed, victim.computed)
        return saved

    def release(self, sequence: Sequence) -> None:
        if is_next_turn := sequence in self._next_turns:
            self._next_turns.remove(sequence)
            for number in sequence.blocks:
                self.pool.blocks[number].reused = True
        if sequence.holds_blocks and sequence.computed >= sequence.prompt_length:
            if sequence.may_call_tools:
                self.tool_waits.begin(sequence, self._keys_left_by(sequence))
            self.tool_waits.end_earlier_turns(sequence)
        self.swap.release(sequence)
        self._release_blocks(sequence, reused=is_next_turn)

    def _keys_left_by(self, sequence: Sequence) -> list[bytes]:
        self.prefix_cache.leave_behind(sequence)
        keys = (self.pool.blocks[number].key for number in reversed(sequence.blocks))
        return [*filter(None, keys), *self._checkpoints.keys_left_by(sequence)]

    def _blocks_for(self, tokens: int) -> int:
        """In the table that keeps every token."""
        return math.ceil(tokens / self._block_size) if self._costs.keeps_all else 0

    def _start_of(self, sequence: Sequence) -> Start:
        """A newcomer chooses its checkpoints here, since each may need blocks."""
        if sequence.holds_blocks:
            return Start(sequence.computed, [], [])
        prefix = self.prefix_cache.match(sequence)
        if not self.bounded or sequence.host_blocks:
            return Start(sequence.computed, prefix, [])
        position = self._checkpoints.find(sequence)
        self._checkpoints.choose(sequence, max(position, len(prefix) * self._block_size))
        return Start(position, prefix, self._checkpoints.blocks_at(sequence, position) if position else [])

    def _admit(self, sequence: Sequence, start: Start, copy_limit: CopyLimit) -> None:
        hits = self.prefix_cache.hits(sequence, start.shared)
        if self.prefix_cache.is_next_turn(hits):
            self._next_turns.add(sequence)
        for number in hits:
            self.pool.blocks[number].reused = True
        self.reserve.note_start(sequence)
        self._holders.put(sequence, sequence.claim)
        self.pool.share(start.shared)
        count = self._blocks_for(len(sequence.token_ids)) - len(start.prefix)
        sequence.computed, sequence.blocks = start.position, start.prefix + self._take(sequence, count)
        if sequence.host_blocks:
            self._swap_in(sequence, len(start.prefix), copy_limit)
        else:
            self.bounded.go_on_from(sequence, start.checkpoint, are_shared=True)
        self.prefix_cache.publish(sequence)
        if self.bounded:
            self._grow(sequence)
        else:
            self.skip_cached(sequence)

    def _grow(self, holder: Sequence) -> None:
        self._grow_by(holder, partial(self._take, holder))

    def _grow_by(self, holder: Sequence, take: Callable[[int], list[int]], draft_tokens: int = 0) -> None:
        holder.blocks += take(self._blocks_for(len(holder.token_ids) + draft_tokens) - len(holder.blocks))
        self.bounded.grow(holder, take, draft_tokens)

    def _try_to_swap_out(self, victim: Sequence, blocks: list[int]) -> bool:
        """Copies these to swap, if they fit and a round trip beats computing what nobody else holds."""
        count = len(blocks)
        own = [block for block in map(self.pool.blocks.__getitem__, victim.blocks) if block.holders == 1]
        tokens_at_stake = victim.computed - (len(victim.blocks) - len(own)) * self._block_size
        if self.swap.copy_tokens(2 * count) >= tokens_at_stake or not self.host_tier.make_room(count, victim.priority):
            return False
        victim.host_blocks = [self.swap.copy_out(number) for number in blocks]
        for block in own:
            block.in_swap = not block.reused  # others may come back for a reused one
        return True

    def _swap_in(self, sequence: Sequence, first: int, copy_limit: CopyLimit) -> None:
        """Copies its KV back into its new blocks. Those before `first` have theirs already."""
        end = self._blocks_for(sequence.computed)
        current = self._take(sequence, len(sequence.host_blocks) - end)
        numbers = sequence.blocks[first:end] + current
        self.host_tier.before_overwriting(numbers, copy_limit)
        self.swap.copy_in(numbers, sequence.host_blocks[min(first, end) :])
        self.swap.release(sequence)
        self.bounded.go_on_from(sequence, current, are_shared=False)

    def _take(self, sequence: Sequence, count: int) -> list[int]:
        return self.pool.take(count, self.pool.cached.protected_from(sequence.priority, with_peers=True))

    def _reserve_for(self, sequence: Sequence, start: Start) -> int:
        shared = start.shared
        if sequence.holds_blocks:
            return self.reserve.for_holder(sequence, shared)
        is_next_turn = self.prefix_cache.is_next_turn(self.prefix_cache.hits(sequence, shared))
        on_host = self.prefix_cache.on_host(sequence, len(start.prefix) * self._block_size)
        is_next_turn |= sequence.first_scheduled_s is None and any(each.ends_a_prompt for each in on_host)
        cached = start.position // self._block_size if self.bounded else len(shared) + len(on_host)
        is_mostly_cached = 2 * cached >= math.ceil(len(sequence.token_ids) / self._block_size)
        return self.reserve.for_newcomer(sequence, shared, is_one_off=not (is_next_turn or is_mostly_cached))

    def _freed_by(self, victim: Sequence, let_go: Counter[int], keeping: set[int]) -> int:
        """How many blocks its eviction would free. `let_go` counts the shared ones that earlier victims give up."""
        blocks, held = self.pool.blocks, victim.blocks + self.bounded.held(victim)
        shared = [number for number in held if blocks[number].holders > 1 or number in keeping]
        let_go.update(shared)
        return len(held) - sum(number in keeping or let_go[number] < blocks[number].holders for number in shared)

    def _release_blocks(self, sequence: Sequence, *, reused: bool = False) -> None:
        if not sequence.holds_blocks:
            return
        self._holders.discard(sequence)
        self.prefix_cache.leave_behind(sequence)
        self.pool.release(sequence.id, sequence.priority, sequence.blocks)
        sequence.blocks = []
        self.bounded.release(sequence, reused=reused)
