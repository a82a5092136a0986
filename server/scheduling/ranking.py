"""Running and waiting sequences in one order."""

from collections.abc import Iterator
from operator import attrgetter

from sortedcontainers import SortedKeyList

from headway.scheduling.sequence import Rank, Sequence

rank_of = attrgetter("rank")


class Queue:
    """Sequences by rank. Every operation is logarithmic, so a long backlog doesn't slow a step."""

    def __init__(self) -> None:
        self._sequences: SortedKeyList[Sequence, Rank] = SortedKeyList(key=rank_of)

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._sequences

    def add(self, sequence: Sequence) -> None:
        self._sequences.add(sequence)

    def discard(self, sequence: Sequence) -> None:
        self._sequences.discard(sequence)

    def worst(self) -> Sequence:
        return self._sequences[-1]

    def next_after(self, rank: Rank | None) -> Sequence | None:
        return next(self._sequences.irange_key(rank, inclusive=(False, False)), None)

    def worst_first_after(self, rank: Rank) -> Iterator[Sequence]:
        return self._sequences.irange_key(rank, inclusive=(False, False), reverse=True)


class Candidates:
    """Walks several queues as one, best first. It remembers only a rank, so the queues may change on the way."""

    def __init__(self, *queues: Queue) -> None:
        self._queues = queues
        self._rank: Rank | None = None

    def pop(self) -> Sequence | None:
        heads = [head for queue in self._queues if (head := queue.next_after(self._rank))]
        if not heads:
            return None
        best = min(heads, key=rank_of)
        self._rank = best.rank
        return best

    def keep_only(self, queue: Queue) -> None:
        self._queues = (queue,)
