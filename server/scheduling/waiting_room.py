"""The bounded queue. It works on tickets, not tokens, so that the frontend can refuse a request before tokenizing."""

import math
from collections import defaultdict
from dataclasses import dataclass

from sortedcontainers import SortedList

from headway.scheduling.queue import Queue
from headway.scheduling.sequence import Tenant


@dataclass(eq=False, slots=True)
class Ticket:
    id: int
    priority: int
    arrival_s: float
    tenant: Tenant = Tenant()
    start_by_s: float = math.inf  # to meet its first-token target
    prompt_tokens: int = 1  # the least possible, until it has been tokenized
    started: bool = False
    paused: bool = False  # for a slow reader, who must not take up anyone's place


class QueueFull(Exception):
    """Its text names the limit."""


class WaitingRoom:
    """Holds a ticket for every open request. Only those that haven't started can be turned away."""

    def __init__(self, *, slots: int, max_requests: int, max_tokens: int, fcfs: bool = False) -> None:
        self._slots = slots
        self.max_requests = max_requests
        self._max_tokens = max_tokens
        self.fcfs = fcfs
        self._priorities: SortedList[int] = SortedList()
        self._started = 0
        self._queued: defaultdict[str, Queue[Ticket]] = defaultdict(Queue)  # by tenant
        self._by_deadline: Queue[Ticket] = Queue()
        self.queued_tokens = 0

    def __len__(self) -> int:
        return len(self._priorities)

    def add(self, ticket: Ticket) -> None:
        """Remove a ticket before changing it, and then add it again."""
        if ticket.paused:
            return
        self._priorities.add(ticket.priority)
        if ticket.started:
            self._started += 1
            return
        self.queued_tokens += ticket.prompt_tokens
        due_s = math.inf if self.fcfs else ticket.start_by_s
        self._queued[ticket.tenant.name].put(ticket, (ticket.priority, due_s, ticket.arrival_s, ticket.id))
        if due_s < math.inf:
            self._by_deadline.put(ticket, (due_s, ticket.id))

    def remove(self, ticket: Ticket) -> None:
        if ticket.paused:
            return
        self._priorities.remove(ticket.priority)
        if ticket.started:
            self._started -= 1
            return
        self.queued_tokens -= ticket.prompt_tokens
        self._by_deadline.discard(ticket)
        self._queued[ticket.tenant.name].discard(ticket)
        if not self._queued[ticket.tenant.name]:
            del self._queued[ticket.tenant.name]

    def victims_for(self, newcomer: Ticket, now_s: float) -> list[Ticket]:
        """Who must go so that the newcomer, already added, can stay. Raises `QueueFull` if it must go itself."""
        self._step_back_the_late(now_s)
        victims: list[Ticket] = []
        try:
            while excess := self._excess(newcomer.tenant):
                limit, worst = excess
                if self._priorities.bisect_right(worst.priority) <= self._slots:  # it isn't going to wait
                    break
                if worst is newcomer:
                    raise QueueFull(limit)
                self.remove(worst)
                victims.append(worst)
        finally:
            for victim in victims:
                self.add(victim)
        return victims

    def _step_back_the_late(self, now_s: float) -> None:
        while ticket := self._by_deadline.first_due(now_s):
            self.remove(ticket)
            ticket.start_by_s = math.inf
            self.add(ticket)

    def _excess(self, tenant: Tenant) -> tuple[str, Ticket] | None:
        """A limit that is exceeded, and the worst request under it."""
        own = self._queued[tenant.name]
        if len(own) - max(0, self._slots - self._started) > tenant.max_queued:
            return f"this API key's {tenant.max_queued:,.0f} requests", own.last()
        if len(self) - self._slots > self.max_requests:
            return f"{self.max_requests:,} requests (--max-num-queued-reqs)", self._worst()
        if self.queued_tokens > self._max_tokens:
            return f"{self._max_tokens:,} prompt tokens (--max-num-queued-tokens)", self._worst()
        return None

    def _worst(self) -> Ticket:
        """Within a priority, it is the last of the tenant that has queued the most for its weight."""

        def badness(queue: Queue[Ticket]) -> tuple[float, ...]:
            last = queue.last()
            return last.priority, 0 if self.fcfs else len(queue) / last.tenant.weight, *queue.places[last]

        return max(self._queued.values(), key=badness).last()
