"""Keeps requests' tracks so that picking a few to show costs the same however many are open."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from sortedcontainers import SortedDict

from headway.engine.builder import OutputBuilder

PhaseState = Literal["preempted", "partly_preempted", "running", "waiting"]  # the most telling first
T = TypeVar("T")

LONGEST_WINDOW_S = 300
MOST_PRIORITIES = 12
MOST_TRACKS = 200
MOST_IN_A_STATE = 32  # at one priority
OLDEST_WAITING, NEWEST_WAITING = 3, 2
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

    @property
    def state(self) -> PhaseState:
        return self.phases[-1].state


class Selection(NamedTuple):
    tracks: list[Track]
    left_out: int


class Board:
    """A shelf holds tracks that are alike, so a flood of one kind can't push out another."""

    def __init__(self) -> None:
        self._open: dict[PhaseState, SortedDict[int, dict[int, Track]]] = {
            state: SortedDict() for state in get_args(PhaseState)
        }
        self._open_count = 0
        self._ended: dict[tuple[int, bool, bool], deque[Track]] = {}  # the shelf that was used last comes last
        self._ends_by_second: Counter[int] = Counter()

    def put(self, track: Track) -> None:
        """Remove a track before changing its state or priority, and then put it back."""
        self._open[track.state].setdefault(track.priority, {})[track.id] = track
        self._open_count += 1

    def remove(self, track: Track) -> None:
        shelves = self._open[track.state]
        del shelves[track.priority][track.id]
        if not shelves[track.priority]:
            del shelves[track.priority]
        self._open_count -= 1

    def end(self, track: Track, now_s: float) -> None:
        self.remove(track)
        has_started = track.state != "waiting"
        kind = track.priority, has_started, track.was_preempted
        shelf = self._ended.pop(kind, None) or deque(maxlen=ENDED_KEPT if has_started else UNSTARTED_KEPT)
        shelf.appendleft(track)
        self._ended[kind] = shelf
        self._ends_by_second[int(now_s)] += 1
        _drop_oldest(self._ended, ENDED_SHELVES)
        _drop_oldest(self._ends_by_second, LONGEST_WINDOW_S + 1)

    def holding_slots(self) -> Iterator[Track]:
        for shelves in (self._open["running"], self._open["partly_preempted"]):
            for shelf in shelves.values():
                yield from shelf.values()

    def counts_at(self, priority: int) -> dict[PhaseState, int]:
        return {state: len(shelves.get(priority, ())) for state, shelves in self._open.items()}

    def select(self, since_s: float) -> Selection:
        """From the requests that are open, or ended in that second or later. Every shelf gets its turn."""
        ended = [
            recent
            for shelf in reversed(self._ended.values())
            if (recent := [track for track in shelf if int(track.ended_s or 0) >= int(since_s)])
        ]
        by_state = (shelves.keys()[:MOST_PRIORITIES] for shelves in self._open.values())
        in_use = _in_turns([*by_state, (shelf[0].priority for shelf in ended)])
        priorities = list(dict.fromkeys(in_use))[:MOST_PRIORITIES]
        candidates = [self._sample(state, priority) for state in self._open for priority in priorities]
        candidates += [shelf for shelf in ended if shelf[0].priority in priorities]
        tracks = list(itertools.islice(_in_turns(candidates), MOST_TRACKS))
        ends = sum(count for second, count in self._ends_by_second.items() if second >= int(since_s))
        return Selection(sorted(tracks, key=lambda track: track.id), self._open_count + ends - len(tracks))

    def _sample(self, state: PhaseState, priority: int) -> list[Track]:
        shelf = self._open[state].get(priority, {}).values()
        if state != "waiting":
            return list(itertools.islice(shelf, MOST_IN_A_STATE))
        ends = *itertools.islice(shelf, OLDEST_WAITING), *itertools.islice(reversed(shelf), NEWEST_WAITING)
        return list(dict.fromkeys(ends))


def _in_turns(groups: Iterable[Iterable[T]]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return (item for turn in itertools.zip_longest(*groups) for item in turn if item is not None)


def _drop_oldest(entries: dict[T, Any], most: int) -> None:
    if len(entries) > most:
        del entries[next(iter(entries))]
