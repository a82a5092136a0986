"""The sequences of one priority, and how tenants share them out."""

from collections.abc import Iterator

from headway.scheduling.queue import Queue
from headway.scheduling.sequence import Sequence

SLOT_TOKENS = 64
"""A slot counts as this many tokens received, so tenants settle on steady numbers of slots instead of taking turns."""


class Lane:
    """One tenant's sequences in one tier."""

    def __init__(self, tier: "Tier") -> None:
        self.tier = tier
        self.weight = 1.0
        self.served = 0.0  # tokens over weight
        self.running: dict[Sequence, None] = {}  # unsorted, since their deadlines move with every token
        self.with_kv: Queue[Sequence] = Queue()
        self.without_kv: Queue[Sequence] = Queue()

    @property
    def has_waiting(self) -> bool:
        return bool(self.with_kv or self.without_kv)

    def position(self, more_slots: int = 0) -> float:
        """The lane with the lowest goes first."""
        return self.served + (len(self.running) + more_slots) * SLOT_TOKENS / self.weight


class Tier:
    def __init__(self, level: float, served_s: float) -> None:
        self.level = level
        self.lanes: dict[str, Lane] = {}
        self.by_arrival: Queue[Sequence] = Queue()
        self.served_s = served_s  # when it last had a share of a step in its own right

    def running(self) -> Iterator[Sequence]:
        return (sequence for lane in self.lanes.values() for sequence in lane.running)

    def catch_up(self, lane: Lane) -> None:
        """Call it when a lane begins to wait: it gets no credit for the time in which it had all that it wanted."""
        rivals = [other.served for other in self.lanes.values() if other.has_waiting]
        lane.served = max(lane.served, min(rivals) if rivals else max(other.served for other in self.lanes.values()))
