"""When recent requests waited, ran and were preempted."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from headway.engine.open_requests import OpenRequest
from headway.scheduling.listing import State

ENDED_KEPT = 1000
PHASES_KEPT = 64  # of one request, the latest


class Phase(NamedTuple):
    state: State
    since_s: float


@dataclass(slots=True)
class Track:
    """It holds no prompt and no output."""

    name: str
    label: str | None
    key: str
    priority: int
    phases: deque[Phase] = field(default_factory=lambda: deque(maxlen=PHASES_KEPT))
    ended_s: float | None = None
    outcome: str | None = None


class Timeline:
    def __init__(self) -> None:
        self.open: dict[int, Track] = {}
        self.ended: deque[Track] = deque(maxlen=ENDED_KEPT)

    def begin(self, request: OpenRequest) -> None:
        submission = request.submission
        track = Track(submission.name, submission.label, submission.tenant.name, submission.priority)
        track.phases.append(Phase("waiting", submission.arrival_s))
        self.open[request.ticket.id] = track

    def update(self, request: OpenRequest, now_s: float) -> None:
        """A request runs while any of its choices does."""
        track = self.open[request.ticket.id]
        track.priority, last = request.ticket.priority, track.phases[-1]
        state: State = "running" if request.running else "waiting" if last.state == "waiting" else "preempted"
        if state != last.state:
            track.phases.append(Phase(state, max(now_s, last.since_s)))

    def end(self, request: OpenRequest, outcome: str, now_s: float) -> None:
        track = self.open.pop(request.ticket.id)
        track.ended_s, track.outcome = now_s, outcome
        self.ended.append(track)
