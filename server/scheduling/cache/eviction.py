"""Which cached block goes first."""

import itertools
from collections import OrderedDict

from headway.scheduling.queue import Queue

STALE_S = 600  # without this, prefixes that a good priority has long forgotten would keep worse ones out for ever


class EvictionOrder:
    """Stale blocks, then the worst priority's, and among those the least recently used."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._added_s: OrderedDict[int, float] = OrderedDict()
        self._by_priority: Queue[int] = Queue()
        self._turns = itertools.count()

    def __contains__(self, block: int) -> bool:
        return block in self._added_s

    def add(self, block: int, priority: float) -> None:
        self._added_s[block] = self.now_s
        self._by_priority.put(block, (-priority, next(self._turns)))

    def remove(self, block: int) -> None:
        del self._added_s[block]
        self._by_priority.discard(block)

    def pop(self) -> int:
        oldest, added_s = next(iter(self._added_s.items()))
        block = oldest if self.now_s - added_s > STALE_S else self._by_priority.first()
        self.remove(block)
        return block
