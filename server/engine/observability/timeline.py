"""The live view's data: when recent requests waited, ran and were preempted."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from sortedcontainers import SortedDict

from headway.engine.frontend.request_state import Observer, RequestState, Status
from headway.engine.processing.phases import PhaseClock

Kind = tuple[Status, bool]  # and whether it was ever preempted
T = TypeVar("T")

KINDS: tuple[Kind, ...] = (  # the most telling first
    (Status.PREEMPTED, True),
    (Status.PARTLY_PREEMPTED, True),
    (Status.RUNNING, True),
    (Status.RUNNING, False),
    (Status.WAITING, False),
)
MAX_WINDOW_S = 300
MAX_PRIORITIES = 12
MAX_TRACKS = 200
STARTED_SHOWN, WAITING_SHOWN = 32, 5  # from one shelf
ENDED_KEPT, UNSTARTED_KEPT = 24, 8  # on one shelf
ENDED_SHELVES = 3 * MAX_PRIORITIES
CHANGES_KEPT = 32  # of one request, the latest
LABEL_CHARACTERS = 100


class StatusChange(NamedTuple):
    state: Status
    since_s: float


@dataclass(eq=False, slots=True)
class Track:
    """One request's line in the view. It outlives the request, but then holds no prompt and no output."""

    id: int
    name: str
    label: str | None
    key: str
    priority: int
    history: list[StatusChange]
    clock: PhaseClock
    request: RequestState | None = None  # while it is open
    tokens: int = 0
    was_preempted: bool = False
    ended_s: float | None = None
    outcome: Status | None = None
    choices: int = 1

    @property
    def state(self) -> Status:
        return self.history[-1].state

    @property
    def kind(self) -> Kind:
        return self.state, self.was_preempted


class Selection(NamedTuple):
    tracks: list[Track]
    left_out: int


class TimelineIndex:
    """Tracks, filed so that picking a few to show costs the same however many are open.

    Tracks of one kind and priority share a shelf, so a flood of one kind can't push out another.
    """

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
        has_started = track.state != Status.WAITING
        place = track.priority, has_started, track.was_preempted
        shelf = self._ended.pop(place, None) or deque(maxlen=ENDED_KEPT if has_started else UNSTARTED_KEPT)
        shelf.appendleft(track)
        self._ended[place] = shelf
        self._ends_by_second[int(now_s)] += 1
        _drop_oldest(self._ended, ENDED_SHELVES)
        _drop_oldest(self._ends_by_second, MAX_WINDOW_S + 1)

    def holding_slots(self) -> Iterator[Track]:
        for (state, _), shelves in self._open.items():
            if state in (Status.RUNNING, Status.PARTLY_PREEMPTED):
                for shelf in shelves.values():
                    yield from shelf.values()

    def counts_at(self, priority: int) -> dict[Status, int]:
        counts = {state: 0 for state, _ in KINDS}
        for (state, _), shelves in self._open.items():
            counts[state] += len(shelves.get(priority, ()))
        return counts

    def select(self, since_s: float) -> Selection:
        """Picks tracks that are open, or ended in that second or later. Every shelf gets its turn."""
        ended = [
            recent
            for shelf in reversed(self._ended.values())
            if (recent := [track for track in shelf if int(track.ended_s or 0) >= int(since_s)])
        ]
        by_kind = (shelves.keys()[:MAX_PRIORITIES] for shelves in self._open.values())
        in_use = _in_turns([*by_kind, (shelf[0].priority for shelf in ended)])
        priorities = list(dict.fromkeys(in_use))[:MAX_PRIORITIES]
        candidates = [self._sample(kind, priority) for kind in KINDS for priority in priorities]
        candidates += [shelf for shelf in ended if shelf[0].priority in priorities]
        tracks = list(itertools.islice(_in_turns(candidates), MAX_TRACKS))
        ends = sum(count for second, count in self._ends_by_second.items() if second >= int(since_s))
        return Selection(sorted(tracks, key=lambda track: track.id), self._open_count + ends - len(tracks))

    def _sample(self, kind: Kind, priority: int) -> list[Track]:
        """The oldest and the newest tracks of one shelf."""
        shelf = self._open[kind].get(priority, {}).values()
        most = WAITING_SHOWN if kind[0] == Status.WAITING else STARTED_SHOWN
        return list(itertools.islice(_in_turns([shelf, reversed(shelf)]), min(most, len(shelf))))


class Timeline(Observer):
    """Keeps each request's track in two indexes, everyone's and its key's, so that reading never means filtering."""

    def __init__(self) -> None:
        self._open: dict[int, Track] = {}
        self._indexes: defaultdict[str | None, TimelineIndex] = defaultdict(TimelineIndex)
        self._tokens = 0

    def index(self, key: str | None) -> TimelineIndex:
        """The requests of the key with that name, or with None, of all."""
        return self._indexes[key]

    def tokens_generated(self) -> int:
        """The tokens generated since the start. Counting on demand spares the path that each token takes."""
        for track in self.index(None).holding_slots():
            self._count_tokens(track)
        return self._tokens

    def on_status(self, request: RequestState) -> None:
        if request.status is Status.TOKENIZING:  # the view shows that as waiting
            self._begin(request)
        elif not request.is_open:
            self._end(request)
        elif request.status is not Status.WAITING:
            with self._refiling(request) as track:
                self._count_tokens(track)
                track.was_preempted |= request.status is not Status.RUNNING
                since_s = max(request.status_since_s, track.history[-1].since_s)
                track.history.append(StatusChange(request.status, since_s))
                del track.history[:-CHANGES_KEPT]

    def on_reschedule(self, request: RequestState) -> None:
        if request.priority != self._open[request.id].priority:
            with self._refiling(request) as track:
                track.priority = request.priority

    def _begin(self, request: RequestState) -> None:
        name, label = request.submission.name, request.submission.label and request.submission.label[:LABEL_CHARACTERS]
        owner, history = request.tenant.name, [StatusChange(Status.WAITING, request.arrival_s)]
        track = Track(request.id, name, label, owner, request.priority, history, request.clock, choices=request.choices)
        track.request, self._open[track.id] = request, track
        for key in (None, track.key):
            self.index(key).put(track)

    def _end(self, request: RequestState) -> None:
        track = self._open.pop(request.id)
        self._count_tokens(track)
        track.request, track.ended_s, track.outcome = None, request.status_since_s, request.status
        for key in (None, track.key):
            self.index(key).end(track, request.status_since_s)

    @contextmanager
    def _refiling(self, request: RequestState) -> Iterator[Track]:
        track = self._open[request.id]
        for key in (None, track.key):
            self.index(key).remove(track)
        yield track
        for key in (None, track.key):
            self.index(key).put(track)

    def _count_tokens(self, track: Track) -> None:
        if track.request:
            self._tokens += track.request.completion_tokens - track.tokens
            track.tokens = track.request.completion_tokens


def _in_turns(groups: Iterable[Iterable[T]]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return (item for turn in itertools.zip_longest(*groups) for item in turn if item is not None)


def _drop_oldest(entries: dict[T, Any], most: int) -> None:
    if len(entries) > most:
        del entries[next(iter(entries))]
