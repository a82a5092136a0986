"""The block tables of layers with a sliding window. A block is let go once no later token can see it."""

import math
from collections.abc import Callable, Iterator

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.prefix_cache import PrefixCache
from headway.scheduling.limits import Limits
from headway.scheduling.sequence import Sequence, WindowTable

UNUSED_BLOCK = 0  # fills a table up to the first block that its sequence has had


class SlidingWindows:
    """A `BoundedCache`. A sequence holds its windows, and blocks for its next chunk."""

    def __init__(self, pool: BlockPool, prefix_cache: PrefixCache, limits: Limits) -> None:
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._limits = limits
        self._windows = limits.cache.windows
        self._size = limits.block_size
        self._chunk_blocks = math.ceil(limits.step_tokens / limits.block_size) + 1

    def count_at(self, position: int) -> int:
        return sum(math.ceil(position / self._size) - self._first(window, position) for window in self._windows)

    def keys_at(self, sequence: Sequence, position: int) -> Iterator[bytes]:
        for number, window in enumerate(self._windows):
            for key in sequence.block_keys[self._first(window, position) : position // self._size]:
                yield _key_in(number, key)

    def may_be_cached(self, sequence: Sequence, position: int, has_key: Callable[[bytes], bool]) -> bool:
        keys, first, end = sequence.block_keys, self._first(self._windows[0], position), position // self._size
        return first == end or (has_key(_key_in(0, keys[end - 1])) and has_key(_key_in(0, keys[first])))

    def held(self, sequence: Sequence) -> list[int]:
        return [number for table in sequence.windows for number in table.blocks[table.first :]]

    def current(self, sequence: Sequence) -> list[int]:
        position, tables = sequence.computed, zip(self._windows, sequence.windows, strict=True)
        end = math.ceil(position / self._size)
        return [number for window, table in tables for number in table.blocks[self._first(window, position) : end]]

    def missing(self, sequence: Sequence, position: int) -> int:
        end = self._end(sequence, position)
        if sequence.windows:
            return max(0, end - len(sequence.windows[0].blocks)) * len(self._windows)
        return sum(end - self._first(window, position) for window in self._windows)

    def peak(self, sequence: Sequence, growth: int) -> int:
        whole = math.ceil((len(sequence.token_ids) + growth) / self._size)
        ahead = max(1, self._end(sequence, sequence.computed) - sequence.computed // self._size)
        return sum(min(whole, math.ceil((window - 1) / self._size) + ahead) for window in self._windows)

    def go_on_from(self, sequence: Sequence, blocks: list[int], *, are_shared: bool) -> None:
        self._pool.release(sequence.id, math.inf, self.held(sequence))
        sequence.windows, end = [], math.ceil(sequence.computed / self._size)
        for window in self._windows:
            first = self._first(window, sequence.computed)
            own, blocks = blocks[: end - first], blocks[end - first :]
            sequence.windows.append(WindowTable([UNUSED_BLOCK] * first + own, first, published=first))

    def grow(self, sequence: Sequence, take: Callable[[int], list[int]], draft_tokens: int) -> None:
        end = self._end(sequence, sequence.computed)
        if draft_tokens:
            end = math.ceil((len(sequence.token_ids) + draft_tokens) / self._size)
        if (count := end - len(sequence.windows[0].blocks)) > 0:
            for table in sequence.windows:
                table.blocks += take(count)

    def take_back_loan(self, sequence: Sequence) -> None:
        end = math.ceil(len(sequence.token_ids) / self._size)
        for table in sequence.windows:
            if loan := table.blocks[end:]:
                self._pool.release(sequence.id, math.inf, loan)
                table.blocks, sequence.blocks = table.blocks[:end], list(sequence.blocks)

    def settle(self, sequence: Sequence) -> None:
        written = sequence.computed // self._size
        if sequence.windows[0].published == written:
            return
        keys, with_keys = sequence.block_keys, self._prefix_cache.make_keys(sequence, written)
        for number, (window, table) in enumerate(zip(self._windows, sequence.windows, strict=True)):
            for index in range(table.published, with_keys):
                self._pool.publish(table.blocks[index], _key_in(number, keys[index]))
            first = self._first(window, sequence.computed)
            self._pool.release(sequence.id, math.inf, table.blocks[table.first : first])
            table.first, table.published = first, written

    def release(self, sequence: Sequence) -> None:
        self.settle(sequence)
        self._pool.release(sequence.id, math.inf, self.held(sequence))
        sequence.windows = []

    def _first(self, window: int, position: int) -> int:
        """The index of the first block to hold. It goes by the start of the position's block, where a hit may begin."""
        return max(0, position - position % self._size + 1 - window) // self._size

    def _end(self, sequence: Sequence, position: int) -> int:
        """The index up to which it takes blocks: for a full step, or as far as the cache allows it when alone."""
        whole, begun = math.ceil(len(sequence.token_ids) / self._size), position // self._size + 1
        if begun >= whole:
            return whole
        spare = self._limits.spare_blocks(len(sequence.token_ids)) // len(self._windows)
        least = math.ceil((position + sequence.least_chunk(position)) / self._size)
        return min(whole, max(least, begun + min(self._chunk_blocks - 1, spare)))


def _key_in(table: int, key: bytes) -> bytes:
    return b"%bw%d" % (key, table)
