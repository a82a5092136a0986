"""The states of recurrent layers. A state can't be rolled back, so a step reads one and writes others beside it."""

import math
from collections.abc import Callable, Iterator

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.prefix_cache import PrefixCache
from headway.scheduling.limits import WORKING_STATES, Limits, State
from headway.scheduling.plan import Chunk
from headway.scheduling.sequence import Sequence, SequenceStates


class RecurrentStates:
    """A `BoundedCache`. A sequence holds its present state, and room for those that its next steps save.

    These are the state at a chunk's end, one at each checkpoint, and one at the latest end of a block. That last is
    overwritten at the next block's end, so the cache gets only the one that the sequence leaves behind.
    """

    def __init__(self, pool: BlockPool, prefix_cache: PrefixCache, limits: Limits) -> None:
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._limits = limits
        self._size = limits.block_size
        self._blocks_each = limits.cache.state_blocks
        self._key_endings = [b"s%d" % part for part in range(self._blocks_each)]

    def count_at(self, position: int) -> int:
        return self._blocks_each if position else 0

    def keys_at(self, sequence: Sequence, position: int) -> Iterator[bytes]:
        return map(sequence.block_keys[position // self._size - 1].__add__, self._key_endings)

    def may_be_cached(self, sequence: Sequence, position: int, has_key: Callable[[bytes], bool]) -> bool:
        return has_key(sequence.block_keys[position // self._size - 1] + self._key_endings[-1])

    def held(self, sequence: Sequence) -> list[int]:
        own = sequence.states
        return [number for state in (*own.at.values(), *own.spare) for number in state]

    def current(self, sequence: Sequence) -> list[int]:
        return list(sequence.states.at.get(sequence.computed, ()))

    def missing(self, sequence: Sequence, position: int) -> int:
        return max(0, self._wanted(sequence, position) - len(sequence.states)) * self._blocks_each

    def peak(self, sequence: Sequence, growth: int) -> int:
        return self._wanted(sequence, sequence.computed) * self._blocks_each

    def go_on_from(self, sequence: Sequence, blocks: list[int], *, are_shared: bool) -> None:
        own = sequence.states
        for position in list(own.at):
            self._forget(sequence, position)
        if blocks:
            own.at[sequence.computed] = tuple(blocks)
            own.published = {sequence.computed} if are_shared else set()
        self.settle(sequence)

    def grow(self, sequence: Sequence, take: Callable[[int], list[int]], draft_tokens: int) -> None:
        count = self._wanted(sequence, sequence.computed) + draft_tokens - len(sequence.states)
        sequence.states.spare += (tuple(take(self._blocks_each)) for _ in range(count))

    def plan_saves(self, sequence: Sequence, chunk: Chunk) -> tuple[tuple[int, State], ...]:
        """The states that a chunk writes. Any of a draft's tokens may turn out to be the last that counts."""
        own, start, end = sequence.states, chunk.start, chunk.end - chunk.drafted
        positions = set(range(end, chunk.end + 1))
        if end - end % self._size > start:
            checkpoints, keeps_latest = self._snapshots(sequence, start)
            positions.update(each for each in checkpoints if each <= end)
            if keeps_latest:
                positions.add(end - end % self._size)
            for position in own.at.keys() - {start}:
                self._forget(sequence, position)
        saves = tuple([(position, own.spare.pop()) for position in sorted(positions)])
        own.at.update(saves)
        return saves

    def take_back_loan(self, sequence: Sequence) -> None:
        for position in [each for each in sequence.states.at if each > sequence.computed]:
            self._forget(sequence, position)

    def settle(self, sequence: Sequence) -> None:
        own, computed = sequence.states, sequence.computed
        for position in own.at.keys() & sequence.checkpoints:
            self._publish(sequence, position)
        latest = computed - computed % self._size
        keeps_latest = latest not in own.published and self._snapshots(sequence, computed)[1]
        for position in list(own.at):
            if position != computed and not (position == latest and keeps_latest):
                self._forget(sequence, position)
        while len(own) > self._wanted(sequence, computed):
            self._pool.release(sequence.id, math.inf, list(own.spare.pop()))

    def release(self, sequence: Sequence) -> None:
        latest = sequence.computed - sequence.computed % self._size
        for position in sequence.states.at.keys() & {*sequence.checkpoints, latest}:
            self._publish(sequence, position)
        self._pool.release(sequence.id, math.inf, self.held(sequence))
        sequence.states = SequenceStates()

    def _wanted(self, sequence: Sequence, position: int) -> int:
        checkpoints, keeps_latest = self._snapshots(sequence, position)
        return WORKING_STATES + len(checkpoints) + keeps_latest

    def _snapshots(self, sequence: Sequence, position: int) -> tuple[list[int], bool]:
        """The checkpoints ahead, and whether to keep the latest block's state: as far as it has room when alone."""
        if sequence.cache_scope is None:
            return [], False
        room = self._limits.spare_blocks(len(sequence.token_ids)) // self._blocks_each
        ahead = [each for each in sequence.checkpoints if each > position]
        return ahead[:room], len(ahead) < room

    def _publish(self, sequence: Sequence, position: int) -> None:
        own, blocks = sequence.states, position // self._size
        if position not in own.published and self._prefix_cache.make_keys(sequence, blocks) == blocks:
            own.published.add(position)
            for number, key in zip(own.at[position], self.keys_at(sequence, position), strict=True):
                self._pool.publish(number, key)

    def _forget(self, sequence: Sequence, position: int) -> None:
        """A published state is the cache's, and is never written again."""
        own = sequence.states
        if position in own.published:
            own.published.remove(position)
            self._pool.release(sequence.id, math.inf, list(own.at.pop(position)))
        else:
            own.spare.append(own.at.pop(position))
