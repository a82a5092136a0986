"""Waves of overload with every feature in play, under a fake clock. `--soak-requests 1000000` makes it a long one."""

import math
import random
from collections import Counter, defaultdict

import pytest
from simulation import Simulation

from headway.scheduling.admission.controller import AdmissionController, QueueFull, Ticket
from headway.scheduling.limits import SwapLimits
from headway.scheduling.sequence import Tenant
from headway.scheduling.sorted_queue import SortedQueue

TENANTS = [Tenant("a"), Tenant("b", 3), Tenant("c", 1, max_queued=10)]
URGENT, BULK = -1, 5
WAVE_S, CALM_RATE, STORM_RATE = 30, 20, 120  # it can serve about 50 requests a second
MAX_STARVATION_S = 3


class Soak:
    """Stands in for the frontend and its clients."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        guard = {"max_starvation_s": MAX_STARVATION_S, "starvation_share": 0.05}
        self.engine = Simulation(slots=8, step_tokens=32, blocks=48, swap=SwapLimits(16, 2), max_step_s=0.03, **guard)
        self.admission = AdmissionController(slots=8, max_requests=300, max_tokens=2500)
        self.tickets, self.timers, self.outcomes = {}, SortedQueue(), Counter()
        self.longest_wait_s = defaultdict(float)
        self.last_bulk_step_s = 0

    def arrive(self, arrival_s):
        rng, engine = self.rng, self.engine
        priority = rng.choices([URGENT, 0, BULK], [1, 90, 9])[0]
        targets = rng.choice([{}, {"first_token_s": 0.5}, {"first_token_s": 1, "gap_s": 0.2, "paced": True}])
        lengths = rng.randint(1, 16), rng.choice([1, 2, 4, 8, 20])
        tenant, targets = (Tenant(), {}) if priority == URGENT else (rng.choice(TENANTS), targets)
        sharing = {"prefix": [rng.randrange(5)] * rng.randrange(16), "scope": tenant.name.encode()}
        sequence = engine.add(*lengths, priority, arrival_s, tenant=tenant, streamed=True, **sharing, **targets)
        ticket = self.tickets[sequence.id] = Ticket(
            sequence.id, priority, arrival_s, tenant, sequence.due_s, lengths[0]
        )
        self.admission.add(ticket)
        try:
            for victim in self.admission.victims_for(ticket, engine.now_s):
                self.end(victim.id, "displaced")
        except QueueFull:
            self.end(ticket.id, "refused")
        if priority != URGENT and rng.random() < 0.1:
            action = rng.choice(["hang up", "give up waiting", "stall", "reprioritise"])
            self.timers.put((action, sequence.id), (engine.now_s + rng.expovariate(3), sequence.id))

    def act(self, action, number):
        scheduler, ticket = self.engine.scheduler, self.tickets[number]
        if action == "hang up" or (action == "give up waiting" and not ticket.started):
            self.end(number, action)
        elif action == "reprioritise":
            self.change(ticket, priority=0)
            scheduler.reprioritise(number, 0)
        elif action in ("stall", "read on") and ticket.started:
            scheduler.set_paused(number, action == "stall")
            if action == "stall":
                self.timers.put(("read on", number), (self.engine.now_s + 1, number))

    def step(self):
        engine = self.engine
        while timer := self.timers.first_due(engine.now_s):
            self.timers.discard(timer)
            if timer[1] in self.tickets:
                self.act(*timer)
        plan = engine.plan()
        for ticket in map(self.tickets.get, plan.started):
            self.change(ticket, started=True)
            self.note_wait(ticket.priority, ticket.arrival_s)
        if bulk := engine.scheduler.ranking.tiers.get(BULK):
            oldest_s = min(queue.by_arrival.first().arrival_s for queue in bulk.queues.values())
            self.note_wait("bulk as a whole", max(self.last_bulk_step_s, oldest_s))
        if any(self.tickets[chunk.sequence_id].priority == BULK for chunk in plan.chunks):
            self.last_bulk_step_s = engine.now_s
        engine.abandon() if plan and self.rng.random() < 0.01 else engine.finish(plan)
        engine.now_s += 0 if plan else 0.01
        while engine.finished:
            number = engine.finished.pop().id
            assert engine.outputs[number] == engine.expected[number]
            self.end(number, "finished")

    def change(self, ticket, **changes):
        self.admission.remove(ticket)
        for name, value in changes.items():
            setattr(ticket, name, value)
        self.admission.add(ticket)

    def note_wait(self, kind, since_s):
        self.longest_wait_s[kind] = max(self.longest_wait_s[kind], self.engine.now_s - since_s)

    def end(self, number, outcome):
        engine, ticket = self.engine, self.tickets.pop(number)  # a second outcome would raise
        self.note_wait("any outcome", ticket.arrival_s)
        self.outcomes[outcome] += 1
        self.admission.remove(ticket)
        if outcome != "finished":
            engine.abort(engine.live[number])
        del engine.outputs[number], engine.expected[number], engine.releases_s[number]


@pytest.mark.timeout(3600)
def test_every_request_has_one_outcome_in_bounded_time_and_nothing_leaks(pytestconfig):
    requests, soak, arrival_s = pytestconfig.getoption("--soak-requests"), Soak(seed=0), 0
    for _ in range(requests):
        arrival_s += soak.rng.expovariate(STORM_RATE if math.floor(arrival_s / WAVE_S) % 2 else CALM_RATE)
        while soak.engine.now_s < arrival_s:
            soak.step()
        soak.arrive(arrival_s)
    while soak.tickets:
        soak.step()
    scheduler, waits_s = soak.engine.scheduler, soak.longest_wait_s
    print(f"{soak.engine.now_s:.0f} s, {soak.outcomes}, {scheduler.load.preemptions} preemptions, {dict(waits_s)}")

    assert (soak.outcomes.total(), len(soak.outcomes)) == (requests, 5)
    assert waits_s[URGENT] < 0.25
    assert MAX_STARVATION_S < waits_s["bulk as a whole"] < MAX_STARVATION_S + 0.5
    assert waits_s["any outcome"] < 2 * WAVE_S
    ranking, memory = scheduler.ranking, scheduler._kv_cache
    assert (memory.pool.free, len(memory.swap._free), soak.admission.queued_tokens) == (48, 16, 0)
    leftovers = (
        scheduler.sequences,
        ranking.tiers,
        ranking.queue_of,
        ranking.fed,
        ranking.starved,
        ranking.with_kv_levels,
    )
    assert not any(
        [*leftovers, memory._holders, scheduler._deadlines._reviews, soak.admission, soak.admission._by_deadline]
    )
