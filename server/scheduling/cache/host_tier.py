"""The prefix cache's host tier: blocks that the device has evicted wait in swap until somebody comes back for them.

An evicted block isn't copied at once. Its KV stays where it is until its new holder writes there, so the copy waits
for that step. A long prompt takes all its blocks together, and this spreads their copies over all its steps.

A copy is "paid" if its time comes out of that holder's part of the step, and "unpaid" if it makes the step longer.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from headway.scheduling.cache.block_pool import BlockPool, Evicted
from headway.scheduling.cache.eviction import EvictionOrder
from headway.scheduling.cache.swap_space import SwapSpace
from headway.scheduling.limits import SwapLimits


class CopyLimit(NamedTuple):
    """Which evicted blocks a step may copy out before they are overwritten."""

    exempt_below: float  # all those of a better priority than this: whoever overwrites them pays
    blocks: float  # and others, until the step has so many unpaid copies


NO_COPIES = CopyLimit(-math.inf, 0)


class HostTier:
    """Keeps evicted blocks in the swap that no sequence needs, and evicts them from there by the device's rules."""

    def __init__(self, pool: BlockPool, swap: SwapSpace, limits: SwapLimits) -> None:
        self.is_on = limits.keeps_prefixes
        self.cached = EvictionOrder(limits.blocks)
        self.contents: dict[int, Evicted] = {}  # by host block
        self.unsaved: dict[int, Evicted] = {}  # by the device's block, which nothing has overwritten yet
        self._by_key: dict[bytes, int] = {}
        self._unsaved_by_key: dict[bytes, int] = {}
        self._pool = pool
        self._swap = swap
        if self.is_on:
            pool.on_eviction = self._note_eviction

    def find(self, key: bytes) -> Evicted | None:
        if key in self._by_key:
            return self.contents[self._by_key[key]]
        return self.unsaved[self._unsaved_by_key[key]] if key in self._unsaved_by_key else None

    def save_better(self, numbers: Iterable[int], priority: float) -> None:
        """Copies out what these blocks of the device still hold of better priorities."""
        self._read_clock()
        for number in filter(self.unsaved.__contains__, numbers):
            if self.unsaved[number].priority < priority:
                self._save(number, is_paid=True)

    def before_overwriting(self, numbers: Iterable[int], copy_limit: CopyLimit) -> None:
        """Copies out what the limit covers of these blocks' evicted KV. The rest is lost."""
        self._read_clock()
        due = {number: self.unsaved[number] for number in numbers if number in self.unsaved}
        exempt_below, room = copy_limit.exempt_below, copy_limit.blocks - self._swap.unpaid
        unpaid = [each for each in due if due[each].priority >= exempt_below and due[each].key not in self._by_key]
        lost = set[int]()
        if len(unpaid) > room:  # a prefix's start was evicted last, and the rest is of no use without it
            unpaid.reverse()
            lost.update(sorted(unpaid, key=lambda number: due[number].priority)[max(0, int(room)) :])
        for number, evicted in due.items():
            if number in lost:
                self._take_unsaved(number)
            else:
                self._save(number, is_paid=evicted.priority < exempt_below)

    def restore(self, keys: list[bytes], numbers: list[int], copy_limit: CopyLimit) -> list[Evicted]:
        """Copies a prefix's blocks into these of the device, as far as it has them, and returns what they were.

        The host keeps its copies, so that their next eviction costs nothing.
        """
        self._read_clock()
        host_blocks = []
        for key in keys:
            if key in self._unsaved_by_key:
                self._save(self._unsaved_by_key[key], is_paid=True)
            if key not in self._by_key:
                break
            host_blocks.append(self._by_key[key])
            self.cached.remove(host_blocks[-1])  # so that no copy out takes its place before it has been read
        targets = numbers[: len(host_blocks)]
        self.before_overwriting(targets, copy_limit)
        self._swap.copy_in(targets, host_blocks)
        for host_block in reversed(host_blocks):
            self._file(host_block, reused=True)
        return [self.contents[host_block] for host_block in host_blocks]

    def make_room(self, count: int, priority: float) -> bool:
        """Frees swap for a sequence, if it can. Only the prefixes that are protected from its priority come first."""
        if (missing := count - self._swap.free) <= 0:
            return True
        self._read_clock()
        if missing > len(self.cached) - self.cached.protected_from(priority):
            return False
        for _ in range(missing):
            self._evict_one()
        return True

    def stop_expecting(self, key: bytes) -> None:
        if (host_block := self._by_key.get(key)) is not None:
            self.cached.stop_expecting(host_block, reused=self.contents[host_block].reused)

    def _note_eviction(self, number: int, evicted: Evicted) -> None:
        if evicted.key in self._unsaved_by_key:  # it was computed again meanwhile
            self._take_unsaved(self._unsaved_by_key[evicted.key])
        self.unsaved[number], self._unsaved_by_key[evicted.key] = evicted, number

    def _take_unsaved(self, number: int) -> Evicted:
        evicted = self.unsaved.pop(number)
        del self._unsaved_by_key[evicted.key]
        return evicted

    def _save(self, number: int, *, is_paid: bool) -> None:
        """Moves a block to the host, unless that would displace a better priority's."""
        evicted = self._take_unsaved(number)
        if (host_block := self._by_key.get(evicted.key)) is None:
            if not self._swap.free:
                if self.cached.next_priority() < evicted.priority:
                    return
                self._evict_one()
            host_block = self._by_key[evicted.key] = self._swap.copy_out(number, is_paid=is_paid)
        elif host_block in self.cached:
            self.cached.remove(host_block)
        else:  # it is being restored
            return
        self.contents[host_block] = evicted
        self._file(host_block, reused=evicted.reused)

    def _file(self, host_block: int, *, reused: bool) -> None:
        evicted = self.contents[host_block]
        self.cached.add(host_block, evicted.priority, reused=reused, expected=evicted.key in self._pool.expected_keys)

    def _evict_one(self) -> None:
        host_block = self.cached.pop()
        del self._by_key[self.contents.pop(host_block).key]
        self._swap.give_back(host_block)

    def _read_clock(self) -> None:
        self.cached.now_s = self._pool.cached.now_s
