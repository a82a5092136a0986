"""Plans each step, and preempts whatever stands in a better sequence's way."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from headway.scheduling.budget import StepBudget
from headway.scheduling.candidates import Candidates
from headway.scheduling.cost import Speed, StepCost, work_of
from headway.scheduling.deadlines import Deadlines
from headway.scheduling.limits import Limits
from headway.scheduling.memory import KvMemory
from headway.scheduling.plan import Chunk, StepPlan
from headway.scheduling.ranking import Ranking
from headway.scheduling.sequence import PLACEHOLDER, FinishReason, Sequence, Tenant
from headway.scheduling.starvation import StarvationGuard


@dataclass(frozen=True, slots=True)
class Load:
    running: int
    waiting: int
    kv_usage: float
    preemptions: int
    speed: Speed
    typical_answer_tokens: int


class Scheduler:
    """Call `schedule`, run the plan, and `commit` it. The next plan may be made before the last is committed.

    A call about a sequence that is already gone is no error, since such calls race with finishes.
    """

    def __init__(self, limits: Limits, cost: StepCost) -> None:
        self.limits = limits
        self.sequences: dict[int, Sequence] = {}
        self.ranking = Ranking()
        self.memory_was_short = False  # in the latest plan
        self._cost = cost
        self._memory = KvMemory(limits)
        self._deadlines = Deadlines(self.ranking, cost, limits)
        self._guard = StarvationGuard(self.ranking, limits)
        self._in_flight: deque[tuple[StepPlan, float]] = deque()  # each with the time of its planning
        self._last_commit_s = 0.0
        self._preemptions = 0

    @property
    def load(self) -> Load:
        running, pool = len(self.ranking.running), self._memory.pool
        speed = self._cost.speed(self.limits.slots, self.limits.step_tokens)
        waiting, kv_usage = len(self.sequences) - running, 1 - pool.free / pool.size
        return Load(running, waiting, kv_usage, self._preemptions, speed, self._memory.answers.typical)

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def has_work(self) -> bool:
        return bool(self.ranking.lanes or self._in_flight)

    def add(self, sequence: Sequence) -> None:
        """Accept only what could finish alone. The best sequence may evict all others, so then each one finishes."""
        if not 0 < len(sequence.token_ids) < sequence.max_length <= self.limits.blocks * self.limits.block_size:
            raise ValueError(f"Sequence {sequence.id} is empty, already complete, or longer than the KV cache.")
        if self.limits.fcfs:
            sequence.tenant = Tenant()
        self.sequences[sequence.id] = sequence
        self._refile(sequence)

    def remove(self, sequence_id: int) -> None:
        if sequence := self.sequences.pop(sequence_id, None):
            self._withdraw(sequence)
            if sequence.stop_token_ids and sequence.released_s is not None:
                tokens = len(sequence.token_ids) - sequence.prompt_length
                self._memory.answers.learn(tokens, cut_off=sequence.awaits_last_token)

    def reprioritise(self, sequence_id: int, priority: int) -> None:
        if sequence := self.sequences.get(sequence_id):
            sequence.priority, sequence.kv_priority = priority, math.inf
            self._refile(sequence)

    def set_paused(self, sequence_id: int, paused: bool) -> None:
        """A paused sequence has no slot and no place in the order, and anyone may take its KV."""
        if sequence := self.sequences.get(sequence_id):
            sequence.paused = paused
            if paused and sequence.has_slot:
                self._preempt(sequence)
            self._refile(sequence)

    def schedule(self, now_s: float) -> StepPlan:
        """The next step. An empty plan needs no commit, and means that nothing can run until the next one."""
        start_s = now_s
        if self._in_flight:
            plan, planned_s = self._in_flight[-1]
            start_s = max(now_s, max(planned_s, self._last_commit_s) + plan.expected_s)
            self._withdraw_those_on_their_last_token(plan)
        self._deadlines.review_due(start_s)
        budget, starved = StepBudget(self.limits, self._cost, start_s), self._guard.starved(now_s)
        admit_below = self._serve_starved(starved, budget) if starved else None
        self._serve_in_order(Candidates(self.ranking, admit_below), budget, now_s)
        if starved:
            self._settle_with_guard(budget)
        return self._begin_step(budget, now_s)

    def commit(self, sampled: Mapping[int, int], now_s: float) -> list[tuple[Sequence, FinishReason | None]]:
        """Take in the tokens of the oldest step in flight, by sequence id. Returns the sequences that got one."""
        plan, planned_s = self._in_flight.popleft()
        self._memory.pool.end_oldest_step()
        if not plan.transfers:
            self._cost.learn(work_of(plan.chunks), now_s - max(planned_s, self._last_commit_s))
        self._last_commit_s = now_s
        advanced = []
        for chunk in plan.chunks:
            if sequence := self.sequences.get(chunk.sequence_id):
                self.ranking.charge(sequence, len(chunk.token_ids))
                if chunk.samples:
                    advanced.append((sequence, self._accept(sequence, chunk.end, sampled[sequence.id], now_s)))
        return advanced

    def abandon(self) -> None:
        """Undo the only step in flight. Its transfers have run, and the KV that it wrote will be written again."""
        plan, _ = self._in_flight.pop()
        self._memory.pool.end_oldest_step()
        for chunk in plan.chunks:
            sequence = self.sequences[chunk.sequence_id]
            sequence.computed = chunk.start
            if chunk.samples:
                sequence.token_ids.pop()

    def _serve_in_order(self, candidates: Candidates, budget: StepBudget, now_s: float) -> None:
        for sequence in candidates:
            needs_victim = not sequence.has_slot and len(self.ranking.running) == self.limits.slots
            victim = self._slot_victim_for(sequence) if needs_victim else None
            if needs_victim and not victim:
                candidates.found_no_slot(sequence)
            elif not (tokens := budget.offer(sequence)):
                break
            elif self._find_memory_for(sequence, budget):
                self._give_slot(sequence, victim, budget)
                budget.grant(sequence, tokens)
                self.ranking.lanes[sequence].tier.served_s = now_s
            else:
                candidates.found_no_memory()
        self.memory_was_short = candidates.memory_is_short

    def _serve_starved(self, starved: list[Sequence], budget: StepBudget) -> float | None:
        """They borrow a running sequence's row for this step, and take no slot.

        If the oldest doesn't fit, this returns the priority that must stop starting requests until it does.
        """
        oldest = starved[0]
        just_above = self._guard.level_just_above(oldest)
        for sequence in starved:
            tokens = min(sequence.uncomputed, int(min(self._guard.credit, self.limits.step_tokens)) - budget.tokens)
            if tokens < 1:
                break
            if not self._find_memory_for(sequence, budget):
                return just_above if sequence is oldest else None
            if sequence is oldest:  # else they would evict it as fast as it is served
                oldest.kv_priority = min(oldest.kv_priority, just_above - 0.5)
                self._memory.refresh_claim(oldest)
            self.ranking.file(sequence)
            budget.reserve(sequence, tokens)
        return None

    def _settle_with_guard(self, budget: StepBudget) -> None:
        running = sorted(budget.grants.keys() - budget.reserved, key=lambda each: (each.level, each.rank))
        while len(budget.grants) > self.limits.slots:
            budget.revoke(running.pop())
        other_tokens = sum(budget.grants[sequence] for sequence in running)
        self._guard.settle(starved_tokens=budget.tokens - other_tokens, other_tokens=other_tokens)

    def _slot_victim_for(self, sequence: Sequence) -> Sequence | None:
        victim = self.ranking.slot_victim_for(sequence, self._deadlines.margin_s)
        borrows_a_lead = victim and victim.ahead and sequence.first_scheduled_s is None
        return None if borrows_a_lead and self._deadlines.is_booked_up_for(sequence) else victim

    def _find_memory_for(self, sequence: Sequence, budget: StepBudget) -> bool:
        if not self._memory.missing_blocks(sequence):
            return True
        if (victims := self._memory.victims_for(sequence)) is None:
            if sequence.has_slot:  # an older sequence may need that slot in order to finish and free some
                self._preempt(sequence, budget)
            return False
        for victim in victims:
            self._preempt(victim, budget, take_kv=True)
        return self._memory.try_to_allocate(sequence)

    def _give_slot(self, sequence: Sequence, victim: Sequence | None, budget: StepBudget) -> None:
        if not sequence.has_slot:
            if victim and len(self.ranking.running) == self.limits.slots:  # else an eviction has just freed one
                self._preempt(victim, budget)
            sequence.has_slot = True
            self.ranking.file(sequence)

    def _preempt(self, victim: Sequence, budget: StepBudget | None = None, *, take_kv: bool = False) -> None:
        if budget:
            budget.revoke(victim)
        if take_kv:
            self._memory.evict(victim)
            victim.kv_priority = math.inf
        victim.has_slot = False
        victim.preemptions += 1
        self._preemptions += 1
        self._refile(victim)

    def _refile(self, sequence: Sequence) -> None:
        self._memory.refresh_claim(sequence)
        if sequence.paused or sequence.awaits_last_token:
            self.ranking.discard(sequence)
        else:
            self.ranking.file(sequence)
            if not self.limits.fcfs:
                self._deadlines.watch(sequence)

    def _withdraw(self, sequence: Sequence) -> None:
        sequence.has_slot = False
        self.ranking.discard(sequence)
        self._deadlines.forget(sequence)
        self._memory.release(sequence)

    def _withdraw_those_on_their_last_token(self, plan: StepPlan) -> None:
        for chunk in plan.chunks:
            if (sequence := self.sequences.get(chunk.sequence_id)) and sequence.awaits_last_token:
                self._withdraw(sequence)

    def _begin_step(self, budget: StepBudget, now_s: float) -> StepPlan:
        started = tuple(sequence.id for sequence in budget.grants if sequence.first_scheduled_s is None)
        priority = min((sequence.level for sequence in budget.grants), default=0)
        chunks = tuple(_advance(sequence, tokens, now_s) for sequence, tokens in budget.grants.items())
        if plan := StepPlan(chunks, self._memory.swap.take_transfers(), started, priority, budget.seconds):
            self._memory.pool.begin_step(frozenset(chunk.sequence_id for chunk in chunks))
            self._in_flight.append((plan, now_s))
        return plan

    def _accept(self, sequence: Sequence, position: int, token_id: int, now_s: float) -> FinishReason | None:
        is_first = sequence.released_s is None
        if finish_reason := sequence.accept(position, token_id, now_s):
            self.remove(sequence.id)
        elif sequence.targets.any and not self.limits.fcfs:
            self._deadlines.note_token(sequence, now_s, is_first=is_first)
        return finish_reason


def _advance(sequence: Sequence, tokens: int, now_s: float) -> Chunk:
    """Move the sequence on as if the step had run."""
    start = sequence.computed
    sequence.computed += tokens
    if sequence.first_scheduled_s is None:
        sequence.first_scheduled_s = now_s
    token_ids, samples = tuple(sequence.token_ids[start : start + tokens]), sequence.uncomputed == 0
    if samples:
        sequence.token_ids.append(PLACEHOLDER)
    return Chunk(sequence.id, start, token_ids, tuple(sequence.blocks), samples)
