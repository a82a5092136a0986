"""Prefix caching for layers that don't keep every token: those with a sliding window, or with a recurrent state.

A sequence can go on only from a *checkpoint*, which is the end of a block for which all such layers' blocks are still
cached. Each sequence leaves a few, where later ones are likely to branch off.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.host_tier import CopyLimit, HostTier
from headway.scheduling.cache.prefix_cache import PrefixCache
from headway.scheduling.sequence import Sequence

MAX_IN_A_PROMPT = 3  # checkpoints, from before its generation prompt to its end


class CheckpointKeys(Protocol):
    """How one kind of cache names its blocks. The position is the end of a block whose own key has been made."""

    def keys_at(self, sequence: Sequence, position: int) -> Iterator[bytes]:
        """The keys of the blocks that it takes to go on from there."""

    def may_be_cached(self, sequence: Sequence, position: int, has_key: Callable[[bytes], bool]) -> bool:
        """A quick look at a few of those keys."""


class Checkpoints:
    """Chooses a sequence's checkpoints, keeps them cached, and finds the last one that another can go on from."""

    def __init__(
        self,
        caches: Iterable[CheckpointKeys],
        pool: BlockPool,
        prefix_cache: PrefixCache,
        tier: HostTier,
        block_size: int,
    ) -> None:
        self._caches = list(caches)
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._tier = tier
        self._size = block_size

    def choose(self, sequence: Sequence, shared_tokens: int) -> None:
        """Sets where a sequence without blocks will leave checkpoints. Its first `shared_tokens` are cached."""
        if sequence.cache_scope is None:
            return
        # A template may write a past turn otherwise than its generation prompt began it.
        last = (sequence.prompt_length - 1) // self._size
        first = min(last, max(0, sequence.prompt_length - sequence.generation_prompt_tokens) // self._size)
        blocks = [*range(first, min(last, first + MAX_IN_A_PROMPT - 1)), last]
        positions = [each * self._size for each in blocks]
        if shared_tokens < positions[0]:
            positions.append(shared_tokens)  # last, since it is the first to go without if memory is short
        sequence.checkpoints = list(filter(None, positions))

    def find(self, sequence: Sequence, *, on_host_too: bool = False) -> int:
        """The position of its last cached checkpoint, or where it stands if that is further."""
        has_key = self._is_in_either_tier if on_host_too else self._is_on_device
        for blocks in range(self._prefix_cache.count_written(sequence), sequence.computed // self._size, -1):
            position = blocks * self._size
            is_likely = all(each.may_be_cached(sequence, position, has_key) for each in self._caches)
            if is_likely and all(map(has_key, self._keys_at(sequence, position))):
                return position
        return sequence.computed

    def blocks_at(self, sequence: Sequence, position: int) -> list[int]:
        """As far as the device has them."""
        by_key = self._pool.by_key
        return [by_key[key] for key in self._keys_at(sequence, position) if self._is_on_device(key)]

    def left_by(self, sequence: Sequence) -> list[int]:
        """Those that it leaves on its release: also the end of its last block. The first to be evicted comes first."""
        positions = {*sequence.checkpoints, sequence.computed - sequence.computed % self._size}
        return sorted(positions, reverse=True)  # the earliest is evicted last: more sequences begin so

    def keys_left_by(self, sequence: Sequence) -> Iterator[bytes]:
        end = self._prefix_cache.make_keys(sequence, sequence.computed // self._size) * self._size
        return (key for each in self.left_by(sequence) if 0 < each <= end for key in self._keys_at(sequence, each))

    def keep(self, sequence: Sequence, position: int, *, reused: bool = False) -> None:
        """Has a checkpoint evicted no sooner than the sequence's other blocks."""
        if position and self._prefix_cache.make_keys(sequence, position // self._size) == position // self._size:
            blocks = self.blocks_at(sequence, position)
            self._pool.share(blocks)
            for block in map(self._pool.blocks.__getitem__, blocks):
                block.reused, block.awaited = block.reused or reused, sequence.holds_blocks
            self._pool.release(sequence.id, sequence.priority, blocks)

    def restore(self, sequence: Sequence, copy_limit: CopyLimit) -> None:
        """Brings its last checkpoint from the host tier into the device's cache, if there are free blocks for that."""
        if (position := self.find(sequence, on_host_too=True)) == sequence.computed:
            return
        keys = [key for key in self._keys_at(sequence, position) if not self._is_on_device(key)]
        present = self.blocks_at(sequence, position)
        if len(keys) + sum(number in self._pool.cached for number in present) > self._pool.free:
            return
        self._pool.share(present)
        taken = self._pool.take(len(keys))
        for number, evicted in zip(taken, self._tier.restore(keys, taken, copy_limit), strict=False):
            self._pool.publish(number, evicted.key)
            self._pool.blocks[number].reused = True
        self._pool.release(sequence.id, sequence.priority, present + taken)

    def _keys_at(self, sequence: Sequence, position: int) -> Iterator[bytes]:
        return (key for cache in self._caches for key in cache.keys_at(sequence, position))

    def _is_on_device(self, key: bytes) -> bool:
        return key in self._pool.by_key and self._pool.blocks[self._pool.by_key[key]].written

    def _is_in_either_tier(self, key: bytes) -> bool:
        return self._is_on_device(key) or self._tier.find(key) is not None
