"""Chooses a request's replica. It goes there at once, since a queue in front of them would know no priorities."""

import bisect
import heapq
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from headway.scheduling.admission.controller import Ticket
from headway.scheduling.admission.forecast import PriorityTotals
from headway.scheduling.admission.prefixes import PIECE_TOKENS
from headway.scheduling.cache.tool_waits import MAX_TOOL_WAITS, TOOL_WAIT_S
from headway.scheduling.cost import Speed
from headway.scheduling.sequence import Tenant
from headway.scheduling.sorted_queue import Place, SortedQueue

RIVAL_TOKENS = 16  # sharing steps with one more sequence is reckoned to cost as much as this many prompt tokens
SHORTLIST = 3  # a forecast takes time, so it is made only for so many of the emptiest, and of those with the prefix


class WaitEstimator(Protocol):
    @property
    def speed(self) -> Speed: ...

    def wait_s(self, priority: int, tenant: Tenant) -> float: ...


class Replica:
    """What the router knows of one engine. What it has cached is a guess, from the prompts that it was sent."""

    def __init__(self, slots: int, cache_tokens: int, estimator: WaitEstimator) -> None:
        self.slots = slots
        self.estimator = estimator
        self.sequences = 0
        self.movable: SortedQueue[Ticket] = SortedQueue()  # those that it hasn't worked on yet
        self._counted: dict[Ticket, tuple[int, int]] = {}
        self._by_priority = PriorityTotals()
        self._pieces: OrderedDict[int, None] = OrderedDict()
        self._max_pieces = cache_tokens // PIECE_TOKENS
        self._expected_until_s: OrderedDict[int, float] = OrderedDict()  # by a piece near the end of a prompt

    def admit(self, ticket: Ticket) -> None:
        expected = self._expected_until_s
        while expected and next(iter(expected.values())) < ticket.arrival_s:
            expected.popitem(last=False)
        self.movable.put(ticket, _place(ticket))
        self.recount(ticket)

    def remember(self, pieces: Sequence[int]) -> int:
        """Notes a prompt that it is sent. Returns how many of its tokens it had already."""
        held = self.pieces_held(pieces)
        for piece in reversed(pieces):  # as in the cache, a prefix's end goes before its start
            self._pieces[piece] = None
            self._pieces.move_to_end(piece)
        while len(self._pieces) > self._max_pieces:
            self._pieces.popitem(last=False)
        return held * PIECE_TOKENS

    def expect_next_turn(self, pieces: Sequence[int], now_s: float) -> None:
        """Notes that it keeps a prompt for a tool's result, however many others it is sent meanwhile."""
        for piece in pieces[-2:-1]:  # the last may hold a generation prompt, which the next turn lacks
            self._expected_until_s[piece] = now_s + TOOL_WAIT_S
            self._expected_until_s.move_to_end(piece)
        if len(self._expected_until_s) > MAX_TOOL_WAITS:
            self._expected_until_s.popitem(last=False)

    def recount(self, ticket: Ticket) -> None:
        """Counts a ticket's sequences anew. Call it after any change to the ticket."""
        self._uncount(ticket)
        self._counted[ticket] = counted = ticket.priority, 0 if ticket.paused else ticket.unfinished
        self._count(*counted)
        if ticket in self.movable.places:
            self.movable.put(ticket, _place(ticket))

    def settle(self, ticket: Ticket) -> None:
        """Keep the request here: it has had a step, so moving it would waste work."""
        self.movable.discard(ticket)

    def release(self, ticket: Ticket) -> None:
        self.movable.discard(ticket)
        self._uncount(ticket)

    def rivals_of(self, priority: int) -> int:
        """How many sequences have that priority or a better one."""
        return self._by_priority.up_to(priority)

    def pieces_held(self, pieces: Sequence[int]) -> int:
        recent = 0
        if pieces and pieces[0] in self._pieces:
            recent = bisect.bisect_left(pieces, True, key=lambda piece: piece not in self._pieces)
        counts = range(len(pieces), recent, -1) if self._expected_until_s else ()
        return next((count for count in counts if pieces[count - 1] in self._expected_until_s), recent)

    def _uncount(self, ticket: Ticket) -> None:
        if counted := self._counted.pop(ticket, None):
            self._count(counted[0], -counted[1])

    def _count(self, priority: int, sequences: int) -> None:
        self.sequences += sequences
        self._by_priority.add(priority, sequences)


AnyReplica = TypeVar("AnyReplica", bound=Replica)


def choose(replicas: Sequence[AnyReplica], ticket: Ticket, pieces: Sequence[int]) -> AnyReplica:
    """The replica where its priority waits least. Waits are close if they differ by less than a cached prefix saves."""
    rivals = {replica: replica.rivals_of(ticket.priority) for replica in replicas}
    held = {replica: replica.pieces_held(pieces) for replica in replicas}

    def extra_tokens(replica: AnyReplica) -> tuple[int, int]:
        return RIVAL_TOKENS * rivals[replica] + PIECE_TOKENS * (len(pieces) - held[replica]), replica.sequences

    def cost(replica: AnyReplica) -> tuple[float, int]:
        tokens, sequences = extra_tokens(replica)
        wait_s = replica.estimator.wait_s(ticket.priority, ticket.tenant)
        return wait_s + tokens * replica.estimator.speed.prompt_token_s, sequences

    emptiest = heapq.nsmallest(SHORTLIST, replicas, key=lambda replica: (rivals[replica], replica.sequences))
    return min(dict.fromkeys([*emptiest, *heapq.nsmallest(SHORTLIST, replicas, key=extra_tokens)]), key=cost)


def ticket_to_move(replicas: Iterable[Replica], to: Replica) -> Ticket | None:
    """The best request that waits for a slot elsewhere, if it would get one here at once. Forecasts are often wrong."""
    heads = [(each.movable.first(), each) for each in replicas if each.sequences > each.slots and each.movable]
    for ticket, replica in sorted(heads, key=lambda head: _place(head[0])):
        free = to.slots - to.rivals_of(ticket.priority)
        if free <= 0 or ticket.paused:
            break
        rivals = replica.rivals_of(ticket.priority)
        # The second condition keeps a request with many choices from going back and forth.
        if rivals > replica.slots and rivals - ticket.unfinished > to.slots - free:
            return ticket
    return None


def _place(ticket: Ticket) -> Place:
    return ticket.paused, ticket.priority, ticket.arrival_s, ticket.id
