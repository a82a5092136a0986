"""Plans each step, and preempts whatever stands in a better sequence's way."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from headway.scheduling.blocks import BlockPool
from headway.scheduling.budget import StepBudget
from headway.scheduling.plan import StepPlan
from headway.scheduling.ranking import Candidates, Queue
from headway.scheduling.sequence import FinishReason, Sequence
from headway.scheduling.swap import SwapLimits, SwapSpace


@dataclass(frozen=True, slots=True)
class Limits:
    slots: int
    step_tokens: int
    blocks: int
    block_size: int
    preempt_for_slots: bool = True
    prompts_run_alone: bool = True  # no worse priority shares a step with a prompt
    swap: SwapLimits = field(default_factory=SwapLimits)


@dataclass(frozen=True, slots=True)
class Load:
    running: int
    waiting: int
    kv_usage: float
    preemptions: int


class Scheduler:
    """Call `schedule`, run the plan, and `commit` it. The next plan may be made before the last is committed."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool = BlockPool(limits.blocks)
        self._swap = SwapSpace(limits.swap, limits.block_size)
        self._sequences: dict[int, Sequence] = {}
        # Each sequence is in one of the first two. Those that hold KV and a slot as well are running.
        self._without_kv = Queue()
        self._holding_kv = Queue()
        self._running = Queue()
        self._preemptions = 0

    @property
    def load(self) -> Load:
        running = len(self._running)
        kv_usage = 1 - self._pool.free / self._pool.size
        return Load(running, len(self._sequences) - running, kv_usage, self._preemptions)

    def add(self, sequence: Sequence) -> None:
        """Accept only what could finish alone. The best sequence may evict all others, so then each one finishes."""
        if not 0 < len(sequence.token_ids) < sequence.max_length <= self._limits.blocks * self._limits.block_size:
            raise ValueError(f"Sequence {sequence.id} is empty, already complete, or longer than the KV cache.")
        self._sequences[sequence.id] = sequence
        self._without_kv.add(sequence)

    def remove(self, sequence_id: int) -> None:
        """Forget a sequence in any state. One that is already gone is no error: aborts race with finishes."""
        if sequence := self._sequences.pop(sequence_id, None):
            self._without_kv.discard(sequence)
            self._swap.release(sequence)
            self._release(sequence)

    def schedule(self, now_s: float) -> StepPlan:
        """The next step. An empty plan needs no commit, and means that nothing can run until the next one."""
        budget = StepBudget(self._limits.step_tokens, prompts_run_alone=self._limits.prompts_run_alone)
        candidates = Candidates(self._holding_kv, self._without_kv)
        while (sequence := candidates.pop()) and budget.has_room_for(sequence):
            if sequence.awaits_last_token:
                continue
            if not self._can_have_slot(sequence):
                candidates.keep_only(self._running)
            elif self._make_room_for(sequence):
                budget.grant(sequence)
                if sequence.first_scheduled_s is None:
                    sequence.first_scheduled_s = now_s
            else:
                # Admitting a smaller request instead would starve the large ones.
                candidates.keep_only(self._holding_kv)
        if plan := StepPlan(tuple(budget.chunks), self._swap.take_transfers()):
            self._pool.begin_step(frozenset(chunk.sequence_id for chunk in plan.chunks))
        return plan

    def commit(self, plan: StepPlan, sampled: Mapping[int, int]) -> list[tuple[Sequence, FinishReason | None]]:
        """Take in the tokens of the oldest step in flight, by sequence id. Returns the sequences that got one."""
        self._pool.end_oldest_step()
        advanced = []
        for chunk in plan.chunks:
            if chunk.samples and (sequence := self._sequences.get(chunk.sequence_id)):
                finish_reason = sequence.accept(chunk.end, sampled[sequence.id])
                advanced.append((sequence, finish_reason))
                if finish_reason:
                    self.remove(sequence.id)
        return advanced

    def _make_room_for(self, sequence: Sequence) -> bool:
        """Give the sequence a slot and blocks for all its tokens. Nobody is preempted unless it can have both."""
        missing = math.ceil(len(sequence.token_ids) / self._limits.block_size) - len(sequence.blocks)
        if not self._free_blocks_for(sequence, missing):
            return False
        if not sequence.blocks:
            self._without_kv.discard(sequence)
            self._holding_kv.add(sequence)
        sequence.blocks += self._pool.take(missing)
        if sequence.host_blocks:
            self._swap.restore(sequence)
        if sequence not in self._running:
            if len(self._running) == self._limits.slots:
                self._take_slot(self._running.worst())
            self._running.add(sequence)
        return True

    def _can_have_slot(self, sequence: Sequence) -> bool:
        if len(self._running) < self._limits.slots or sequence in self._running:
            return True
        return self._limits.preempt_for_slots and sequence.rank < self._running.worst().rank

    def _free_blocks_for(self, sequence: Sequence, count: int) -> bool:
        """Evict the worst holders, if that is enough. Blocks that a step in flight names come free a step later."""
        if count <= self._pool.free:
            return True
        short = count - self._pool.free - self._pool.draining
        victims = []
        worse = self._holding_kv.worst_first_after(sequence.rank)
        while short > 0 and (victim := next(worse, None)):
            victims.append(victim)
            short -= len(victim.blocks)
        if short <= 0:
            for victim in victims:
                self._take_kv(victim)
        return count <= self._pool.free

    def _take_slot(self, victim: Sequence) -> None:
        self._running.discard(victim)
        self._count_preemption(victim)

    def _take_kv(self, victim: Sequence) -> None:
        if not self._swap.try_to_save(victim):
            victim.computed, victim.decoding = 0, False
        self._release(victim)
        self._without_kv.add(victim)
        self._count_preemption(victim)

    def _release(self, sequence: Sequence) -> None:
        self._running.discard(sequence)
        self._holding_kv.discard(sequence)
        self._pool.release(sequence.id, sequence.blocks)
        sequence.blocks = []

    def _count_preemption(self, victim: Sequence) -> None:
        victim.preemptions += 1
        self._preemptions += 1
