"""Simulates many replicas, with the real scheduler and routing policy, beside round-robin. Only the model is fake."""

import argparse
import gc
import heapq
import itertools
import math
import time
from collections import deque
from dataclasses import dataclass
from operator import mul

import numpy as np
from routing_traffic import BULK, INTERACTIVE, MAX_TOKENS, STOP, URGENT, Arrival, Traffic

from headway.scheduling.admission import routing
from headway.scheduling.admission.controller import Ticket
from headway.scheduling.admission.forecast import Demand, Forecast
from headway.scheduling.admission.prefixes import pieces_of
from headway.scheduling.cost import Speed, StepCost, work_of
from headway.scheduling.limits import Limits
from headway.scheduling.plan import StepPlan
from headway.scheduling.scheduler import Scheduler
from headway.scheduling.sequence import Sequence, Tenant
from headway.scheduling.targets import Targets

# Assumed, not measured: 8 billion weights on a mid-range GPU. Seconds for a step, a chunk, a token, a key and a pair.
MACHINE = (25e-3, 2e-5, 2e-4, 2e-7, 5e-9)
LIMITS = Limits(
    slots=32,
    step_tokens=2048,
    blocks=6144,
    block_size=16,
    prompts_run_alone=False,
    max_step_s=0.05,
    max_starvation_s=60,
    starvation_share=0.05,
)
SCOPE, TENANT = b"everyone", Tenant()
CLASSES = {"Urgent": URGENT, "Interactive": INTERACTIVE, "Bulk": BULK}


@dataclass(eq=False, slots=True)
class Request:
    arrival: Arrival
    ticket: Ticket
    tokens: int = 0
    cached_tokens: int = 0
    first_token_s: float = math.nan
    last_token_s: float = math.nan


class Engine(routing.Replica):
    """A scheduler, and the frontend's view of it."""

    def __init__(self) -> None:
        self.scheduler = Scheduler(LIMITS, StepCost(MACHINE))
        self.forecast = Forecast(LIMITS, self.scheduler.load)
        self.demands: dict[int, Demand] = {}
        self.requests: dict[int, Request] = {}
        self.steps: deque[StepPlan] = deque()  # in flight: as on a GPU, the next is planned while one runs
        super().__init__(LIMITS.slots, LIMITS.blocks * LIMITS.block_size, self)

    @property
    def speed(self) -> Speed:
        return self.forecast.load.speed

    def wait_s(self, priority: int, tenant: Tenant) -> float:
        return self.forecast.wait_s(priority, tenant)

    def submit(self, request: Request, pieces: list[int]) -> None:
        ticket, prompt = request.ticket, request.arrival.prompt
        self.requests[ticket.id] = request
        self.admit(ticket)
        traits = True, ticket.priority != BULK, self.remember(pieces), pieces  # no answer's length is known
        self.demands[ticket.id] = Demand(ticket.id, ticket.priority, TENANT, len(prompt), MAX_TOKENS, *traits)
        self.forecast.put(self.demands[ticket.id])
        lengths, targets = (len(prompt), len(prompt) + MAX_TOKENS), Targets(streamed=ticket.priority != BULK)
        settings = frozenset([STOP]), targets, TENANT, SCOPE
        self.scheduler.add(Sequence(ticket.id, ticket.priority, ticket.arrival_s, list(prompt), *lengths, *settings))

    def withdraw(self, ticket: Ticket) -> Request:
        self.scheduler.remove(ticket.id)
        self.forecast.discard(self.demands.pop(ticket.id).id)
        self.release(ticket)
        return self.requests.pop(ticket.id)

    def plan(self, now_s: float) -> None:
        while len(self.steps) < 2 and (plan := self.scheduler.schedule(now_s)):
            self.steps.append(plan)
            for sequence_id in (*plan.started, *(move.sequence_id for move in plan.moves)):
                self.settle(self.requests[sequence_id].ticket)

    def finish_step(self, now_s: float) -> None:
        ids = (chunk.sequence_id for chunk in self.steps.popleft().chunks if chunk.samples)
        requests = filter(None, map(self.requests.get, ids))
        sampled = {request.ticket.id: [request.arrival.answer[request.tokens]] for request in requests}
        for sequence, _, finish_reason in self.scheduler.commit(sampled, now_s):
            request = self.requests[sequence.id]
            request.tokens += 1
            if request.tokens == 1:
                request.first_token_s, request.cached_tokens = now_s, sequence.cached_tokens
            self.demands[sequence.id].output_tokens = request.tokens
            self.forecast.put(self.demands[sequence.id])
            if finish_reason:
                request.last_token_s = now_s
                self.withdraw(request.ticket)
        self.forecast.note_load(self.scheduler.load)


class Cluster:
    """Deals requests out in turn."""

    name = "Round-robin"

    def __init__(self, replicas: int) -> None:
        self.engines = [Engine() for _ in range(replicas)]
        self.now_s = 0.0
        self.work: list[tuple[float, float]] = []  # when each step began, and its time had all steps been full
        self.choices_s: list[float] = []  # this and the next are the policy's real processor time
        self.looks_s: list[float] = []
        self.moves = 0
        self._step_ends: list[tuple[float, int, Engine]] = []

    def serve(self, arrivals: list[Arrival]) -> list[Request]:
        requests = [Request(each, Ticket(number, each.priority, each.at_s)) for number, each in enumerate(arrivals)]
        for request in requests:
            self._run_until(request.arrival.at_s)
            self.now_s = request.arrival.at_s
            self.place(request)
        self._run_until(math.inf)
        return requests

    def place(self, request: Request) -> None:
        self.send(request, [], self.engines[request.ticket.id % len(self.engines)])

    def top_up(self, engine: Engine) -> None:
        """A request stays where it was sent."""

    def send(self, request: Request, pieces: list[int], engine: Engine) -> None:
        engine.submit(request, pieces)
        if not engine.steps:
            self._begin_step(engine)

    def _run_until(self, time_s: float) -> None:
        while self._step_ends and self._step_ends[0][0] <= time_s:
            self.now_s, _, engine = heapq.heappop(self._step_ends)
            sequences = engine.sequences
            engine.finish_step(self.now_s)
            self._begin_step(engine)
            if engine.sequences < max(sequences, engine.slots):
                self.top_up(engine)

    def _begin_step(self, engine: Engine) -> None:
        engine.plan(self.now_s)
        if engine.steps:
            chunks = engine.steps[0].chunks
            seconds = sum(map(mul, work_of(StepPlan(tuple(chunks))), MACHINE))
            heapq.heappush(self._step_ends, (self.now_s + seconds, len(self.work), engine))
            self.work.append((self.now_s, seconds - MACHINE[0] * (1 - len(chunks) / LIMITS.slots)))


class RoutedCluster(Cluster):
    """Drives the policy as the frontend's `ReplicaPool` does."""

    name = "Headway"

    def place(self, request: Request) -> None:
        began_s = time.thread_time()
        pieces = pieces_of(request.arrival.prompt, SCOPE)
        engine = routing.choose(self.engines, request.ticket, pieces)
        self.choices_s.append(time.thread_time() - began_s)
        self.send(request, pieces, engine)

    def top_up(self, engine: Engine) -> None:
        while ticket := self._look_for_move(engine):
            request = next(each for each in self.engines if ticket.id in each.requests).withdraw(ticket)
            self.send(request, pieces_of(request.arrival.prompt, SCOPE), engine)
            self.moves += 1

    def _look_for_move(self, engine: Engine) -> Ticket | None:
        began_s = time.thread_time()
        ticket = routing.ticket_to_move(self.engines, engine)
        self.looks_s.append(time.thread_time() - began_s)
        return ticket


def measure(cluster: Cluster, arrivals: list[Arrival], from_s: float, to_s: float) -> dict[str, str]:
    everyone = cluster.serve(arrivals)
    requests = [request for request in everyone if request.arrival.at_s >= from_s]
    work_s = sum(seconds for at_s, seconds in cluster.work if from_s <= at_s < to_s)
    hits = sum(each.cached_tokens for each in requests) / sum(len(each.arrival.prompt) for each in requests)
    figures = {
        "Requests a second": f"{len(requests) / (to_s - from_s):.0f}",
        "Load": f"{work_s / (to_s - from_s) / len(cluster.engines):.0%}",
        "Prefix hit rate": f"{hits:.0%}",
    }
    for name, priority in CLASSES.items():
        own = [request for request in requests if request.ticket.priority == priority]
        figures[f"{name}: first token, ms"] = spread([each.first_token_s - each.arrival.at_s for each in own])
        gaps_s = [(each.last_token_s - each.first_token_s) / (each.tokens - 1) for each in own]
        figures[f"{name}: mean gap, ms"] = spread(gaps_s)
    return figures | {
        "Requests moved": f"{cluster.moves / len(everyone):.1%}",
        "Choosing a replica, µs": spread(cluster.choices_s, 1e6),
        "Looking for a move, µs": spread(cluster.looks_s, 1e6),
        "Share of a core for both": f"{sum(itertools.chain(cluster.choices_s, cluster.looks_s)) / to_s:.0%}",
    }


def spread(seconds: list[float], scale: float = 1e3) -> str:
    """The median and the 99th percentile."""
    return " / ".join(f"{scale * each:,.0f}" for each in np.percentile(seconds, [50, 99])) if seconds else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--replicas", type=int, default=100, help="how many")
    parser.add_argument("--rate", type=float, default=2.8, help="sessions a second, for each replica")
    parser.add_argument("--warm-up-s", type=float, default=30, help="simulated time that isn't measured")
    parser.add_argument("--seconds", type=float, default=40, help="simulated time that is")
    parser.add_argument("--seed", type=int, default=1, help="of the arrivals")
    args = parser.parse_args()

    gc.disable()  # or a collection of all the schedulers' objects would count as the policy's time
    end_s, kinds = args.warm_up_s + args.seconds, (Cluster, RoutedCluster)
    arrivals = Traffic(args.seed).arrivals(args.rate * args.replicas, end_s)
    columns = [measure(kind(args.replicas), arrivals, args.warm_up_s, end_s) for kind in kinds]
    print("| Median / 99th percentile |", " | ".join(kind.name for kind in kinds), "|\n|---|---|---|")
    for row in columns[0]:
        print("|", row, "|", " | ".join(column[row] for column in columns), "|")


if __name__ == "__main__":
    main()
