"""The caches whose size for a sequence has a bound: sliding windows, and recurrent states.

Their blocks come from the same pool as all others. What a sequence lets go of is evicted before any other prefix,
unless it belongs to one of its `Checkpoints`.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec.structs import replace

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.checkpoints import CheckpointKeys, Checkpoints
from headway.scheduling.cache.host_tier import HostTier
from headway.scheduling.cache.prefix_cache import PrefixCache
from headway.scheduling.cache.states import RecurrentStates
from headway.scheduling.cache.windows import SlidingWindows
from headway.scheduling.limits import Limits
from headway.scheduling.plan import Chunk
from headway.scheduling.sequence import Sequence

REFRESH_TOKENS = 256  # so often, a running sequence's checkpoints count as used again


class BoundedCache(CheckpointKeys, Protocol):
    """One kind of cache with a bounded size for each sequence: `SlidingWindows` or `RecurrentStates`."""

    def count_at(self, position: int) -> int:
        """How many blocks it takes to go on from a position."""

    def current(self, sequence: Sequence) -> list[int]:
        """The blocks that the sequence goes on from."""

    def held(self, sequence: Sequence) -> list[int]:
        """Those, and all its others."""

    def missing(self, sequence: Sequence, position: int) -> int:
        """How many it lacks for a step from this position. If it holds none, those that it would share count too."""

    def peak(self, sequence: Sequence, growth: int) -> int:
        """The most that it will hold while it gains so many tokens."""

    def go_on_from(self, sequence: Sequence, blocks: list[int], *, are_shared: bool) -> None:
        """Make these blocks, which the sequence holds already, its `current` ones in place of any others."""

    def grow(self, sequence: Sequence, take: Callable[[int], list[int]], draft_tokens: int) -> None:
        """Take the missing blocks, and borrow those for a draft."""

    def take_back_loan(self, sequence: Sequence) -> None:
        """Undo what lies beyond its tokens, after a draft or an abandoned step."""

    def settle(self, sequence: Sequence) -> None:
        """Give keys to what its last step has written for others, and let go of what no later step reads."""

    def release(self, sequence: Sequence) -> None:
        """Let go of everything, with keys for what others can go on from."""


class BoundedCaches:
    """A model's windows and recurrent states, handled together. It is false for a model that has neither."""

    def __init__(self, pool: BlockPool, prefix_cache: PrefixCache, host_tier: HostTier, limits: Limits) -> None:
        self._pool = pool
        self._keeps_all = limits.cache.keeps_all
        self._states = RecurrentStates(pool, prefix_cache, limits) if limits.cache.state_blocks else None
        windows = SlidingWindows(pool, prefix_cache, limits) if limits.cache.windows else None
        self._caches: list[BoundedCache] = [each for each in (windows, self._states) if each]
        self.checkpoints = Checkpoints(self._caches, pool, prefix_cache, host_tier, limits.block_size)

    def __bool__(self) -> bool:
        return bool(self._caches)

    def current(self, sequence: Sequence) -> list[int]:
        return [number for cache in self._caches for number in cache.current(sequence)]

    def held(self, sequence: Sequence) -> list[int]:
        return [number for cache in self._caches for number in cache.held(sequence)]

    def missing(self, sequence: Sequence, position: int) -> int:
        return sum([cache.missing(sequence, position) for cache in self._caches])

    def peak(self, sequence: Sequence, growth: int) -> int:
        return sum([cache.peak(sequence, growth) for cache in self._caches])

    def go_on_from(self, sequence: Sequence, blocks: list[int], *, are_shared: bool) -> None:
        for cache in self._caches:
            count = cache.count_at(sequence.computed)
            cache.go_on_from(sequence, blocks[:count], are_shared=are_shared)
            blocks = blocks[count:]

    def skip_to_checkpoint(self, holder: Sequence) -> None:
        if (position := self.checkpoints.find(holder)) > holder.computed:
            self._pool.share(blocks := self.checkpoints.blocks_at(holder, position))
            holder.computed, holder.blocks = position, list(holder.blocks)  # a new list tells runners of new tables
            self.go_on_from(holder, blocks, are_shared=True)

    def grow(self, sequence: Sequence, take: Callable[[int], list[int]], draft_tokens: int) -> None:
        for cache in self._caches:
            cache.grow(sequence, take, draft_tokens)

    def take_back_loan(self, sequence: Sequence) -> None:
        for cache in self._caches if sequence.holds_blocks else ():
            cache.take_back_loan(sequence)
            cache.settle(sequence)

    def begin_step(self, sequences: Iterable[Sequence], chunks: tuple[Chunk, ...]) -> tuple[Chunk, ...]:
        """Returns the step's chunks with their windows and states."""
        return tuple(map(self._with_own_parts, sequences, chunks)) if self._caches else chunks

    def settle_step(self, sequences: Iterable[Sequence], chunks: Iterable[Chunk]) -> None:
        """Call it once a step can't be abandoned any more, and before its sequences have another."""
        for sequence, chunk in zip(sequences, chunks, strict=True) if self._caches else ():
            if sequence.holds_blocks:
                for cache in self._caches:
                    cache.settle(sequence)
                is_due = chunk.start // REFRESH_TOKENS < sequence.computed // REFRESH_TOKENS
                for position in sequence.checkpoints:
                    if (is_due or chunk.start < position) and position <= sequence.computed:
                        self.checkpoints.keep(sequence, position)

    def release(self, sequence: Sequence, *, reused: bool) -> None:
        if not self._caches:
            return
        for cache in self._caches:
            cache.release(sequence)
        for position in self.checkpoints.left_by(sequence):
            self.checkpoints.keep(sequence, position, reused=reused)

    def _with_own_parts(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        first, *others = [sequence.blocks] * self._keeps_all + [table.blocks for table in sequence.windows]
        state = sequence.states.at.get(chunk.start, ())
        saves = self._states.plan_saves(sequence, chunk) if self._states else ()
        return replace(chunk, blocks=first, other_tables=tuple(others), state=state, saves=saves)
