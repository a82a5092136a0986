"""The cached blocks that nobody holds: which is evicted first, and how many a priority has to leave alone."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sortedcontainers import SortedDict

STALE_S = 600  # without this, prefixes that a good priority has long forgotten would keep worse ones out for ever
MAX_EXPIRIES = 256  # at a time, so that the first request after a long pause doesn't wait for them all

# The most that is protected, as shares of the prefix cache. Running sequences can always have the rest.
BETTER_REUSED_SHARE = 3 / 4
BETTER_SHARE = 1 / 2
PEER_SHARE = 1 / 3
# Past this share, reused blocks lose their advantage. Otherwise no new prefix would last until its first hit.
REUSED_SHARE = 1 / 2
EXPECTED_SHARE = 3 / 4  # the same for expected blocks, since some clients never send a tool's result

Blocks = OrderedDict[int, None]  # the least recently used first


@dataclass(slots=True)
class PriorityBlocks:
    """One priority's cached blocks that aren't stale."""

    priority: float
    used_once: Blocks = field(default_factory=OrderedDict)
    reused: Blocks = field(default_factory=OrderedDict)
    expected: Blocks = field(default_factory=OrderedDict)  # by a conversation that waits for a tool's result


class EvictionOrder:
    """Stale blocks go first, then the worst priority's: used once, then reused, then expected, and the oldest first."""

    def __init__(self, capacity: float) -> None:
        self.now_s = 0.0
        self._capacity = capacity
        self._stale: Blocks = OrderedDict()
        self._fresh: OrderedDict[int, tuple[float, PriorityBlocks]] = OrderedDict()  # each with its time of adding
        self._by_priority: SortedDict[float, PriorityBlocks] = SortedDict()

    def __contains__(self, block: int) -> bool:
        return block in self._fresh or block in self._stale

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(self._stale, self._fresh)

    def __len__(self) -> int:
        return len(self._stale) + len(self._fresh)

    def add(self, block: int, priority: float, *, reused: bool, expected: bool = False) -> None:
        if not (own := self._by_priority.get(priority)):
            own = self._by_priority[priority] = PriorityBlocks(priority)
        (own.expected if expected else own.reused if reused else own.used_once)[block] = None
        self._fresh[block] = self.now_s, own

    def stop_expecting(self, block: int, *, reused: bool) -> None:
        """Files it as the latest of its kind. It goes stale no later for that."""
        if block in self._fresh and block in (own := self._fresh[block][1]).expected:
            del own.expected[block]
            (own.reused if reused else own.used_once)[block] = None

    def remove(self, block: int) -> None:
        if block in self._stale:
            del self._stale[block]
            return
        _, own = self._fresh.pop(block)
        del (own.used_once if block in own.used_once else own.reused if block in own.reused else own.expected)[block]
        if not (own.used_once or own.reused or own.expected):
            del self._by_priority[own.priority]

    def pop(self) -> int:
        self._expire(1)
        block = next(iter(self._stale or self._worst_blocks()))
        self.remove(block)
        return block

    def next_priority(self) -> float:
        """That of the block that `pop` would give. A stale block is worse than any, and no block at all is better."""
        self._expire(1)
        if self._stale:
            return math.inf
        return self._by_priority.peekitem(-1)[0] if self._fresh else -math.inf

    def has_better_than(self, priority: float) -> bool:
        return bool(self._by_priority) and self._by_priority.peekitem(0)[0] < priority

    def protected_from(self, priority: float, *, with_peers: bool = False, sharing: Iterable[int] = ()) -> int:
        """How many blocks a priority should leave cached: those of better ones and, `with_peers`, its own reused ones.

        Expected blocks count as reused. Those that the asker is `sharing` don't count, since it keeps them alive.
        """
        self._expire(MAX_EXPIRIES)
        used_once = reused = peers = 0
        for own in map(self._by_priority.__getitem__, self._by_priority.irange(maximum=priority)):
            if own.priority < priority:
                used_once, reused = used_once + len(own.used_once), reused + len(own.reused) + len(own.expected)
            elif with_peers:
                peers = len(own.reused) + len(own.expected)
        for block in filter(self._fresh.__contains__, sharing if used_once or reused or peers else ()):
            _, own = self._fresh[block]
            if own.priority < priority:
                used_once, reused = used_once - (block in own.used_once), reused - (block not in own.used_once)
            elif with_peers and own.priority == priority:
                peers -= block not in own.used_once
        everything = used_once + reused + min(peers, PEER_SHARE * self._capacity)
        return int(
            max(min(reused, BETTER_REUSED_SHARE * self._capacity), min(everything, BETTER_SHARE * self._capacity))
        )

    def _worst_blocks(self) -> Blocks:
        worst: PriorityBlocks = self._by_priority.peekitem(-1)[1]
        finished = self._first_to_go(worst.used_once, worst.reused, REUSED_SHARE)
        return self._first_to_go(finished, worst.expected, EXPECTED_SHARE)

    def _first_to_go(self, plain: Blocks, favoured: Blocks, share: float) -> Blocks:
        if plain and len(favoured) > share * self._capacity:
            return min(plain, favoured, key=lambda blocks: self._fresh[next(iter(blocks))][0])
        return plain or favoured

    def _expire(self, most: int) -> None:
        for _ in range(min(most, len(self._fresh))):
            oldest = next(iter(self._fresh))
            if self.now_s - self._fresh[oldest][0] <= STALE_S:
                return
            self.remove(oldest)
            self._stale[oldest] = None
