"""Keeps requests' tracks so that picking a few to show costs the same however many are open."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from sortedcontainers import SortedDict

from headway.engine.builder import OutputBuilder

PhaseState = Literal["preempted", "partly_preempted", "running", "waiting"]
Kind = tuple[PhaseState, bool]  # and whether it was ever preempted
T = TypeVar("T")

KINDS: tuple[Kind, ...] = (  # the most telling first
    ("preempted", True),
    ("partly_preempted", True),
    ("running", True),
    ("running", False),
    ("waiting", False),
)
LONGEST_WINDOW_S = 300
MOST_PRIORITIES = 12
MOST_TRACKS = 200
STARTED_SHOWN, WAITING_SHOWN = 32, 5  # from one shelf
ENDED_KEPT, UNSTARTED_KEPT = 24, 8  # on one shelf
ENDED_SHELVES = 3 * MOST_PRIORITIES


class Phase(NamedTuple):
    state: PhaseState
    since_s: float


@dataclass(eq=False, slots=True)
class Track:
    """Once it has ended, it holds no prompt and no output."""

    id: int
    name: str
    label: str | None
    key: str
    priority: int
    phases: list[Phase]
    builders: Sequence[OutputBuilder] = ()
    tokens: int = 0
    was_preempted: bool = False
    ended_s: float | None = None
    outcome: str | None = None
    choices: int = 1

    @property
    def state(self) -> PhaseState:
        return self.phases[-1].state

    @property
    def kind(self) -> Kind:
        return self.state, self.was_preempted


class Selection(NamedTuple):
    tracks: list[Track]
    left_out: int


class Board:
    """A shelf holds tracks that are alike, so a flood of one kind can't push out another."""

    def __init__(self) -> None:
        self._open: dict[Kind, SortedDict[int, dict[int, Track]]] = {kind: SortedDict() for kind in KINDS}
        self._open_count = 0
        self._ended: dict[tuple[int, bool, bool], deque[Track]] = {}  # the shelf that was used last comes last
        self._ends_by_second: Counter[int] = Counter()

    def put(self, track: Track) -> None:
        """Remove a track before changing its kind or priority, and then put it back."""
        self._open[track.kind].setdefault(track.priority, {})[track.id] = track
        self._open_count += 1

    def remove(self, track: Track) -> None:
        shelves = self._open[track.kind]
        del shelves[track.priority][track.id]
        if not shelves[track.priority]:
            del shelves[track.priority]
        self._open_count -= 1

    def end(self, track: Track, now_s: float) -> None:
        self.remove(track)
        has_started = track.state != "waiting"
        place = track.priority, has_started, track.was_preempted
        shelf = self._ended.pop(place, None) or deque(maxlen=ENDED_KEPT if has_started else UNSTARTED_KEPT)
        shelf.appendleft(track)
        self._ended[place] = shelf
        self._ends_by_second[int(now_s)] += 1
        _drop_oldest(self._ended, ENDED_SHELVES)
        _drop_oldest(self._ends_by_second, LONGEST_WINDOW_S + 1)

    def holding_slots(self) -> Iterator[Track]:
        for (state, _), shelves in self._open.items():
            if state in ("running", "partly_preempted"):
                for shelf in shelves.values():
                    yield from shelf.values()

    def counts_at(self, priority: int) -> dict[PhaseState, int]:
        counts = {state: 0 for state, _ in KINDS}
        for (state, _), shelves in self._open.items():
            counts[state] += len(shelves.get(priority, ()))
        return counts

    def select(self, since_s: float) -> Selection:
        """From the requests that are open, or ended in that second or later. Every shelf gets its turn."""
        ended = [
            recent
            for shelf in reversed(self._ended.values())
            if (recent := [track for track in shelf if int(track.ended_s or 0) >= int(since_s)])
        ]
        by_kind = (shelves.keys()[:MOST_PRIORITIES] for shelves in self._open.values())
        in_use = _in_turns([*by_kind, (shelf[0].priority for shelf in ended)])
        priorities = list(dict.fromkeys(in_use))[:MOST_PRIORITIES]
        candidates = [self._sample(kind, priority) for kind in KINDS for priority in priorities]
        candidates += [shelf for shelf in ended if shelf[0].priority in priorities]
        tracks = list(itertools.islice(_in_turns(candidates), MOST_TRACKS))
        ends = sum(count for second, count in self._ends_by_second.items() if second >= int(since_s))
        return Selection(sorted(tracks, key=lambda track: track.id), self._open_count + ends - len(tracks))

    def _sample(self, kind: Kind, priority: int) -> list[Track]:
        """The oldest and the newest."""
        shelf = self._open[kind].get(priority, {}).values()
        most = WAITING_SHOWN if kind[0] == "waiting" else STARTED_SHOWN
        return list(itertools.islice(_in_turns([shelf, reversed(shelf)]), min(most, len(shelf))))


def _in_turns(groups: Iterable[Iterable[T]]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return (item for turn in itertools.zip_longest(*groups) for item in turn if item is not None)


def _drop_oldest(entries: dict[T, Any], most: int) -> None:
    if len(entries) > most:
        del entries[next(iter(entries))]
