"""The KV cache's blocks: which are held, which are about to be free, and which are cached."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from headway.scheduling.cache.eviction import EvictionOrder


@dataclass(slots=True)
class Block:
    holders: int = 0
    key: bytes | None = None  # of the prefix that it ends, if others can find it by that
    written: bool = False  # all its KV is there once the steps that are planned have run
    priority: float = math.inf  # the best of those who have let go of it
    reused: bool = False  # a later request has come back for it, or it belongs to a conversation that goes on
    awaited: bool = False  # it belongs to a checkpoint of a running sequence, and ranks as reused until that ends
    ends_a_prompt: bool = False  # as its last shareable block
    last_step: int = -1  # the latest that names it, as far as those who have let go of it know
    in_swap: bool = False  # its last holder has a copy there, so the host tier needs none


class Evicted(NamedTuple):
    """What a block was when it left the cache."""

    key: bytes
    priority: float  # infinite if it was stale
    reused: bool
    ends_a_prompt: bool


class BlockPool:
    """Counts each block's holders. One is free if it has none and no step in flight names it, but may stay cached."""

    def __init__(self, size: int, cache_allowance: float) -> None:
        self.size = size
        self.free = size
        self.blocks: list[Block] = []  # those that were ever used. The rest of the cache hasn't become resident
        self.by_key: dict[bytes, int] = {}
        self.expected_keys: Counter[bytes] = Counter()  # each with the number of `ToolWaits` that it is part of
        self.cached = EvictionOrder(min(size, cache_allowance))
        self.on_eviction: Callable[[int, Evicted], None] | None = None
        self._cache_allowance = cache_allowance
        self._most_in_use = 0
        self._blank: list[int] = []
        self._draining: dict[int, None] = {}
        self.worst_draining = -math.inf  # of those blocks' priorities
        self._steps: deque[frozenset[int]] = deque()  # the sequences in each step in flight
        self._steps_ended = 0

    @property
    def draining(self) -> int:
        return len(self._draining)

    @property
    def free_without_growth(self) -> float:
        """How many can be taken before `_vacate_one` lets more of the cache become resident."""
        if not self._cache_allowance:
            return self.free  # with no prefixes to come back to, an eviction costs too much
        return min(self.free, max(self._most_in_use, self._cache_allowance / 2) - (self.size - self.free))

    def take(self, count: int, protected: int = 0) -> list[int]:
        """Blocks without contents. More of the cache becomes resident before fewer than `protected` stay cached."""
        self.free -= count
        self._most_in_use = max(self._most_in_use, self.size - self.free)
        numbers = [self._vacate_one(protected) for _ in range(count)]
        for number in numbers:
            self.blocks[number] = Block(holders=1)
        return numbers

    def share(self, numbers: Iterable[int]) -> None:
        """Hold blocks that were found by their keys."""
        for number in numbers:
            self.blocks[number].holders += 1
            self.blocks[number].in_swap = False
            self._draining.pop(number, None)
            if number in self.cached:
                self.cached.remove(number)
                self.free -= 1

    def set_key(self, number: int, key: bytes) -> None:
        """Gives a block a key, even an older block's, so that a chain's head is never staler than its tail."""
        block, older = self.blocks[number], self.by_key.get(key, number)
        if older != number:
            block.priority = min(block.priority, self.blocks[older].priority)
            block.reused |= self.blocks[older].reused
            self._drop_key(older)
            if older in self.cached:
                self.cached.remove(older)
                self._blank.append(older)
        block.key, self.by_key[key] = key, number

    def publish(self, number: int, key: bytes) -> None:
        """Lets others find a block that has been written."""
        self.blocks[number].written = True
        self.set_key(number, key)

    def release(self, owner: int, priority: float, numbers: list[int]) -> None:
        steps = enumerate(self._steps, start=self._steps_ended)
        last_step = max((step for step, owners in steps if owner in owners), default=-1)
        for number in reversed(numbers):  # so the tail is evicted first: it is of no use without the head
            block = self.blocks[number]
            block.holders -= 1
            block.priority, block.last_step = min(block.priority, priority), max(block.last_step, last_step)
            if not block.holders:
                self._free_or_drain(number)

    def stop_expecting(self, key: bytes) -> None:
        if (number := self.by_key.get(key)) is not None:
            self.cached.stop_expecting(number, reused=self.blocks[number].reused or self.blocks[number].awaited)

    def begin_step(self, owners: frozenset[int]) -> None:
        self._steps.append(owners)

    def end_oldest_step(self) -> None:
        self._steps.popleft()
        self._steps_ended += 1
        draining, self._draining = self._draining, {}
        self.worst_draining = -math.inf
        for number in draining:
            self._free_or_drain(number)

    def _free_or_drain(self, number: int) -> None:
        block = self.blocks[number]
        if block.last_step >= self._steps_ended:
            self._draining[number] = None
            self.worst_draining = max(self.worst_draining, block.priority)
            return
        self.free += 1
        if block.key and block.written:
            is_expected = block.key in self.expected_keys
            self.cached.add(number, block.priority, reused=block.reused or block.awaited, expected=is_expected)
        else:
            self._drop_key(number)
            self._blank.append(number)

    def _vacate_one(self, protected: int) -> int:
        if self._blank:
            return self._blank.pop()
        # The first half of the allowance absorbs peaks of use, so that ordinary ones leave resident memory as it is.
        allowed = max(self._cache_allowance, self._most_in_use + self._cache_allowance / 2)
        if len(self.blocks) < self.size and (len(self.blocks) < allowed or len(self.cached) <= protected):
            self.blocks.append(Block())
            return len(self.blocks) - 1
        return self._evict_one()

    def _evict_one(self) -> int:
        priority = self.cached.next_priority() if self.on_eviction else math.inf
        block = self.blocks[number := self.cached.pop()]
        if self.on_eviction and block.key and not block.in_swap:
            self.on_eviction(number, Evicted(block.key, priority, block.reused, block.ends_a_prompt))
        self._drop_key(number)
        return number

    def _drop_key(self, number: int) -> None:
        block = self.blocks[number]
        if block.key:
            del self.by_key[block.key]
            block.key = None
