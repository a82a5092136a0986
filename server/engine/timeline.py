"""When recent requests waited, ran and were preempted."""

from collections import defaultdict

from headway.engine.board import Board, Phase, PhaseState, Track
from headway.engine.open_requests import OpenRequest

PHASES_KEPT = 32  # of one request, the latest
LABEL_CHARACTERS = 100


class Timeline:
    """Each track is on two boards, everyone's and its key's, so that reading one never means filtering."""

    def __init__(self) -> None:
        self._open: dict[int, Track] = {}
        self._boards: defaultdict[str | None, Board] = defaultdict(Board)
        self._tokens = 0

    def board(self, key: str | None) -> Board:
        """The requests of the key with that name, or with None, of all."""
        return self._boards[key]

    def tokens_generated(self) -> int:
        """Since the start. Counting on demand spares the path that each token takes."""
        for track in self.board(None).holding_slots():
            self._count_tokens(track)
        return self._tokens

    def begin(self, request: OpenRequest) -> None:
        submission = request.submission
        label = submission.label and submission.label[:LABEL_CHARACTERS]
        phases = [Phase("waiting", submission.arrival_s)]
        key, priority = submission.tenant.name, submission.priority
        track = Track(request.ticket.id, submission.name, label, key, priority, phases, choices=submission.choices)
        self._open[track.id] = track
        for board in self._boards_of(track):
            board.put(track)

    def update(self, request: OpenRequest, now_s: float) -> None:
        track = self._open[request.ticket.id]
        state = _state_of(request, track.state)
        if (state, request.ticket.priority) == (track.state, track.priority):
            return
        for board in self._boards_of(track):
            board.remove(track)
        track.priority = request.ticket.priority
        if state != track.state:
            track.builders = track.builders or [choice.builder for choice in request.choices.values()]
            self._count_tokens(track)
            track.was_preempted |= state != "running"
            track.phases.append(Phase(state, max(now_s, track.phases[-1].since_s)))
            del track.phases[:-PHASES_KEPT]
        for board in self._boards_of(track):
            board.put(track)

    def end(self, request: OpenRequest, outcome: str, now_s: float) -> None:
        track = self._open.pop(request.ticket.id)
        self._count_tokens(track)
        track.builders, track.ended_s, track.outcome = (), now_s, outcome
        for board in self._boards_of(track):
            board.end(track, now_s)

    def _boards_of(self, track: Track) -> tuple[Board, Board]:
        return self.board(None), self.board(track.key)

    def _count_tokens(self, track: Track) -> None:
        tokens = sum(builder.completion_tokens for builder in track.builders)
        self._tokens += tokens - track.tokens
        track.tokens = tokens


def _state_of(request: OpenRequest, before: PhaseState) -> PhaseState:
    if not request.running:
        return "waiting" if before == "waiting" else "preempted"
    has_victim = any(not each.has_slot and each.builder.completion_tokens for each in request.choices.values())
    return "partly_preempted" if has_victim else "running"
