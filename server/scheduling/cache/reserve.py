"""The free blocks that a sequence may not take: live prefixes of better priorities, and headroom for their requests."""

import math
from typing import NamedTuple

from headway.scheduling.cache.block_pool import BlockPool
from headway.scheduling.cache.eviction import STALE_S
from headway.scheduling.sequence import Claim, Sequence
from headway.scheduling.sorted_queue import SortedQueue

HEADROOM_SHARE = 1 / 64  # of the cache. Worse priorities start nothing in it, so a better one seldom has to evict


class Reserved(NamedTuple):
    """How many blocks a priority has to leave free, and how many if the newcomer is a one-off."""

    priority: float
    blocks: int
    blocks_for_one_off: int


def eviction_bar(sequence: Sequence) -> Claim:
    """It may evict the holders whose claims are worse than this.

    Only growth evicts within a priority. If admission did, tenants and targets would undo each other's choices.
    """
    return sequence.claim if sequence.holds_blocks else (sequence.claim[0], math.inf, 0)


class Reserve:
    """Says how many blocks a sequence has to leave free. `shared` are always the blocks that a newcomer would share.

    It only holds back a sequence that has others of its kind ahead of it, which will end. So none waits for ever.
    """

    def __init__(self, pool: BlockPool, holders: SortedQueue[Sequence]) -> None:
        self._pool = pool
        self._cached = pool.cached
        self._holders = holders
        self._best_priority, self._best_started_s = math.inf, 0.0  # of those that have started lately

    def note_start(self, sequence: Sequence) -> None:
        if sequence.priority <= self._best_priority or self._cached.now_s - self._best_started_s > STALE_S:
            self._best_priority, self._best_started_s = sequence.priority, self._cached.now_s

    def expects_better_than(self, priority: float) -> bool:
        return self._best_priority < priority and self._cached.now_s - self._best_started_s <= STALE_S

    def for_the_worst(self) -> Reserved:
        """For the worst priority that holds blocks."""
        worst = self._worst_priority
        return Reserved(worst, *(self._for_priority(worst, [], with_peers=each) for each in (False, True)))

    def for_newcomer(self, newcomer: Sequence, shared: list[int], *, is_one_off: bool) -> int:
        """A one-off without a target also leaves the reused prefixes of its own priority alone."""
        if not self._is_behind_its_kind(newcomer):
            return 0
        return self._for_priority(newcomer.priority, shared, with_peers=is_one_off and not newcomer.on_target)

    def for_holder(self, holder: Sequence, shared: list[int]) -> int:
        """It loses its KV before fewer than this are free, whoever needs the blocks."""
        if self._cached.has_better_than(holder.priority) and (holder.paused or self._is_behind_its_kind(holder)):
            return self._cached.protected_from(holder.priority, sharing=shared)
        return 0

    def needs_draining_blocks(self, sequence: Sequence, shared: list[int], left: int) -> bool:
        """Whether leaving so few would evict protected prefixes now, and none once the step in flight has ended."""
        worst = max(sequence.priority, self._worst_priority, self._pool.worst_draining)
        return left < self._cached.protected_from(worst, sharing=shared) <= left + self._pool.draining

    @property
    def _worst_priority(self) -> float:
        return self._holders.last().priority if self._holders else -math.inf

    def _for_priority(self, priority: float, shared: list[int], *, with_peers: bool) -> int:
        headroom = int(HEADROOM_SHARE * self._pool.size) if self.expects_better_than(priority) else 0
        return headroom + self._cached.protected_from(priority, with_peers=with_peers, sharing=shared)

    def _is_behind_its_kind(self, sequence: Sequence) -> bool:
        """Whether the nearest holder that it can't evict has its priority, or is also worse than cached prefixes."""
        if not (ahead := self._holders.last_before(eviction_bar(sequence))):
            return False
        return ahead.priority >= sequence.priority or self._cached.has_better_than(ahead.priority)
