"""Admission control: bounds the queue. It works on tickets, so a request can be refused before it is tokenized."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sortedcontainers import SortedDict

from headway.scheduling.sequence import Tenant
from headway.scheduling.sorted_queue import SortedQueue

MAX_IMAGE_BYTES = 1 << 30  # of the files of queued requests' images


@dataclass(eq=False, slots=True)
class Ticket:
    """What admission and routing know of a request. It takes a place for each of its choices that hasn't finished."""

    id: int
    priority: int
    arrival_s: float
    tenant: Tenant = Tenant()
    start_by_s: float = math.inf  # to meet its first-token target
    prompt_tokens: int = 1  # summed over unstarted choices; the least possible, until it has been tokenized
    choices: int = 1
    started: int = 0  # how many of the choices, finished ones included
    finished: int = 0
    paused: bool = False  # for a slow reader, who must not take up anyone's place
    image_bytes: int = 0

    @property
    def unfinished(self) -> int:
        return self.choices - self.finished


class QueueFull(Exception):
    """The queue has no place for the request now. The text names the limit."""


class TooLarge(Exception):
    """Not even an empty queue could take the request. Its text names the limit."""


class AdmissionController:
    """Holds a ticket for every open request. Only those of which no choice has started can be turned away."""

    def __init__(self, *, slots: int, max_requests: int, max_tokens: int, fcfs: bool = False) -> None:
        self.slots = slots  # lower it while a replica is down
        self._full_slots = slots
        self.max_requests = max_requests
        self._max_tokens = max_tokens
        self.fcfs = fcfs
        self._places: SortedDict[int, int] = SortedDict()  # how many are taken, by priority
        self._taken = 0
        self._started = 0
        self._unstarted: Counter[str] = Counter()  # choices, by tenant
        self._queued: defaultdict[str, SortedQueue[Ticket]] = defaultdict(SortedQueue)  # by tenant
        self._with_images: defaultdict[str, SortedQueue[Ticket]] = defaultdict(SortedQueue)  # those of them
        self._by_deadline: SortedQueue[Ticket] = SortedQueue()
        self.queued_tokens = 0
        self._image_bytes = 0

    def __len__(self) -> int:
        return self._taken

    def add(self, ticket: Ticket) -> None:
        """Remove a ticket before changing it, and then add it again."""
        if ticket.paused:
            return
        self._count(ticket, +1)
        if ticket.started:
            return
        due_s = math.inf if self.fcfs else ticket.start_by_s
        for queues in self._queues_for(ticket):
            queues[ticket.tenant.name].put(ticket, (ticket.priority, due_s, ticket.arrival_s, ticket.id))
        if due_s < math.inf:
            self._by_deadline.put(ticket, (due_s, ticket.id))

    def remove(self, ticket: Ticket) -> None:
        if ticket.paused:
            return
        self._count(ticket, -1)
        if ticket.started:
            return
        self._by_deadline.discard(ticket)
        for queues in self._queues_for(ticket):
            queues[ticket.tenant.name].discard(ticket)
            if not queues[ticket.tenant.name]:
                del queues[ticket.tenant.name]

    def victims_for(self, newcomer: Ticket, now_s: float) -> list[Ticket]:
        """Who must go so that the newcomer, already added, can stay. Raises `QueueFull` if it must go itself."""
        waiting = newcomer.choices - self._full_slots
        if waiting > 0 and (limit := self._limit_below(newcomer.tenant, waiting, waiting, newcomer.prompt_tokens)):
            raise TooLarge(limit)
        self._step_back_the_late(now_s)
        # Those who were let in for a lost replica's slots may stay: the newcomer displaces only as many as it needs.
        overhang = len(self) - newcomer.unfinished - self.slots - self.max_requests
        overhang = max(0, min(overhang, self._full_slots - self.slots))
        victims: list[Ticket] = []
        try:
            while excess := self._excess(newcomer, overhang):
                limit, worst = excess
                if self._has_slots_down_to(worst.priority):  # it isn't going to wait
                    break
                if worst is newcomer:
                    raise QueueFull(limit)
                self.remove(worst)
                victims.append(worst)
        finally:
            for victim in victims:
                self.add(victim)
        return victims

    def _queues_for(self, ticket: Ticket) -> list[defaultdict[str, SortedQueue[Ticket]]]:
        return [self._queued, self._with_images] if ticket.image_bytes else [self._queued]

    def _count(self, ticket: Ticket, sign: int) -> None:
        self._places[ticket.priority] = self._places.get(ticket.priority, 0) + sign * ticket.unfinished
        if not self._places[ticket.priority]:
            del self._places[ticket.priority]
        self._taken += sign * ticket.unfinished
        self._started += sign * (ticket.started - ticket.finished)
        if unstarted := ticket.choices - ticket.started:
            self._unstarted[ticket.tenant.name] += sign * unstarted
            self.queued_tokens += sign * ticket.prompt_tokens
            self._image_bytes += sign * ticket.image_bytes

    def _has_slots_down_to(self, priority: int) -> bool:
        totals = itertools.accumulate(self._places[each] for each in self._places.irange(maximum=priority))
        return all(total <= self.slots for total in totals)

    def _step_back_the_late(self, now_s: float) -> None:
        while ticket := self._by_deadline.first_due(now_s):
            self.remove(ticket)
            ticket.start_by_s = math.inf
            self.add(ticket)

    def _excess(self, newcomer: Ticket, overhang: int) -> tuple[str, Ticket] | None:
        """A limit that is exceeded, and the worst request under it."""
        tenant = newcomer.tenant
        own = self._unstarted[tenant.name] - max(0, self.slots - self._started)
        if limit := self._limit_below(tenant, own, len(self) - self.slots - overhang, self.queued_tokens):
            queues = [self._queued[tenant.name]] if own > tenant.max_queued else self._queued.values()
            return limit, self._worst(queues)
        if newcomer.image_bytes and self._image_bytes > MAX_IMAGE_BYTES:
            return f"{MAX_IMAGE_BYTES >> 20:,} MiB of images", self._worst(self._with_images.values())
        return None

    def _limit_below(self, tenant: Tenant, own_waiting: int, all_waiting: int, tokens: int) -> str | None:
        if own_waiting > tenant.max_queued:
            return f"this API key's {tenant.max_queued:,.0f} requests"
        if all_waiting > self.max_requests:
            return f"{self.max_requests:,} requests (--max-num-queued-reqs)"
        if tokens > self._max_tokens:
            return f"{self._max_tokens:,} prompt tokens (--max-num-queued-tokens)"
        return None

    def _worst(self, queues: Iterable[SortedQueue[Ticket]]) -> Ticket:
        """Within a priority, it is the last of the tenant that has queued the most for its weight."""

        def badness(queue: SortedQueue[Ticket]) -> tuple[float, ...]:
            last = queue.last()
            share = 0 if self.fcfs else self._unstarted[last.tenant.name] / last.tenant.weight
            return last.priority, share, *queue.places[last]

        return max(queues, key=badness).last()
