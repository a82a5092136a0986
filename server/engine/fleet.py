"""The engines that are up, as one. Mostly there is just one. While there is none, requests wait here."""

import asyncio
import heapq
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import replace

from headway.engine.link import EngineLink
from headway.engine.messages import Inspect, Ready
from headway.engine.open_requests import Choice, OpenRequest
from headway.scheduling import routing
from headway.scheduling.cost import Speed
from headway.scheduling.listing import Standing
from headway.scheduling.sequence import Tenant

LISTING_S = 5  # a replica that takes longer is left out


class Fleet:
    def __init__(self, models: Sequence[Ready], start_s: float) -> None:
        """There is a model for each engine that should be up. `start_s` is how long they took to load."""
        self.size = len(models)
        self.full_slots = sum(model.slots for model in models)  # with every engine up
        self.links: list[EngineLink] = []
        self._models = models
        self._start_s = start_s
        self._stranded: dict[int, OpenRequest] = {}

    @property
    def slots(self) -> int:
        return sum(link.slots for link in self.links)

    @property
    def slots_to_wait_for(self) -> int:
        """With no engine up, those of the first to come back: a restart should only delay requests."""
        return self.slots or self._models[0].slots

    @property
    def blocks(self) -> int:
        return sum(link.blocks for link in self.links)

    @property
    def running(self) -> int:
        return sum(link.waits.load.running for link in self.links)

    @property
    def kv_usage(self) -> float:
        return statistics.fmean([link.waits.load.kv_usage for link in self.links] or [0])

    @property
    def prompt_tokens_per_s(self) -> float:
        return sum(1 / link.waits.speed.prompt_token_s for link in self.links)

    @property
    def output_tokens_per_s(self) -> float:
        return sum(link.slots / link.waits.speed.decode_step_s for link in self.links)

    @property
    def speed(self) -> Speed:
        """Of one engine."""
        return self.links[0].waits.speed if self.links else self._models[0].load.speed

    def wait_s(self, priority: int, tenant: Tenant) -> float:
        """With no engine up, it is a start's time: 0 would draw a balancer's traffic to us."""
        emptiest = heapq.nsmallest(routing.SHORTLIST, self.links, key=lambda link: link.rivals_of(priority))
        return min((link.waits.wait_s(priority, tenant) for link in emptiest), default=self._start_s)

    def join(self, link: EngineLink) -> None:
        self.links.append(link)
        stranded, self._stranded = self._stranded, {}
        self._place_all(list(stranded.values()))
        self.top_up(link)

    def leave(self, link: EngineLink) -> None:
        """Its requests go on elsewhere."""
        self.links.remove(link)
        self._place_all(link.cut())

    def place(self, request: OpenRequest) -> None:
        if self.links:
            pieces = self._pieces_of(request)
            link = routing.choose(self.links, request.ticket, pieces) if len(self.links) > 1 else self.links[0]
            link.submit(request, pieces)
        else:
            self._stranded[request.ticket.id] = request

    def withdraw(self, request: OpenRequest) -> None:
        self._stranded.pop(request.ticket.id, None)
        if request.link:
            request.link.withdraw(request)

    def top_up(self, link: EngineLink) -> None:
        """Give its free slots to requests that wait elsewhere."""
        while self.size > 1 and (ticket := routing.ticket_to_move(self.links, link)):
            request = next(each.requests[ticket.id] for each in self.links if ticket.id in each.requests)
            self.withdraw(request)
            link.submit(request, self._pieces_of(request))

    async def standings(self, choice_ids: frozenset[int] | None, offset: int, limit: int) -> list[Standing]:
        """A page of the order. Across replicas, that is by priority and then by the position on each."""
        if self.size == 1 and self.links:
            standings = await self.links[0].ask(Inspect(choice_ids, offset, limit))
            if self.links:
                return standings
        links, question = list(self.links), Inspect(choice_ids, 0, offset + limit)
        answers = [link.ask(question) for link in links]
        if answers:
            await asyncio.wait(answers, timeout=LISTING_S)
        entries = [
            (choice.request.ticket.priority, replace(standing, replica=link.number))
            for link, answer in zip(links, answers, strict=True)
            for standing in (answer.result() if answer.done() else ())
            if (choice := link.choices.get(standing.sequence_id))
        ]
        entries.sort(key=lambda entry: (entry[0], entry[1].position))
        stranded = (
            _standing_in_a_restart(choice)
            for request in sorted(self._stranded.values(), key=_order)
            for choice in request.choices.values()
            if choice_ids is None or choice.id in choice_ids
        )
        everyone = itertools.chain((standing for _, standing in entries), stranded)
        return list(itertools.islice(everyone, offset, offset + limit))

    def _place_all(self, requests: list[OpenRequest]) -> None:
        for request in sorted(requests, key=_order):
            self.place(request)

    def _pieces_of(self, request: OpenRequest) -> list[int]:
        first = next(iter(request.choices.values())).builder.request
        return routing.pieces_of(first.token_ids, first.cache_scope) if self.size > 1 else []


def _order(request: OpenRequest) -> tuple[int, int]:
    return request.ticket.priority, request.ticket.id


def _standing_in_a_restart(choice: Choice) -> Standing:
    return Standing(choice.id, None, "preempted" if choice.started else "waiting", "restart", None, choice.preemptions)
