"""The scheduler: it plans each step of the model, and takes in the tokens that the step has sampled.

There are no phases: a plan gives each chosen sequence its next tokens, of a prompt or of an answer. `Ranking` says who
comes first, `StepBudget` how many tokens each gets, and `Placement` finds it a slot and KV blocks by preempting others.
"""

import math
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from headway.scheduling.cache.image_cache import ImageCache
from headway.scheduling.cache.manager import KVCacheManager
from headway.scheduling.cache.reserve import Reserved
from headway.scheduling.cost import Speed, StepCost, work_of
from headway.scheduling.limits import Limits
from headway.scheduling.plan import Chunk, Drafted, Encoding, StepPlan
from headway.scheduling.policy.budget import Slice, StepBudget
from headway.scheduling.policy.copies import CopyPolicy
from headway.scheduling.policy.deadlines import Deadlines
from headway.scheduling.policy.loras import LoraTurns
from headway.scheduling.policy.placement import Placement
from headway.scheduling.policy.ranking import Candidates, Ranking
from headway.scheduling.policy.starvation import StarvationGuard
from headway.scheduling.sequence import PLACEHOLDER, FinishReason, Sequence, Tenant
from headway.scheduling.speculation.drafter import Drafter
from headway.scheduling.speculation.model_drafter import ModelDrafter

NO_SAMPLING_COSTS: Mapping[int, float] = MappingProxyType({})
SAMPLING_CAUTION, SAMPLING_DECAY = 1.5, 0.7  # a grammar's next mask may well cost more than its last

Accepted = tuple[Sequence, int, FinishReason | None]
"""A new token: whose it is, which of the step's samples for that sequence, and whether it is the last."""


@dataclass(frozen=True, slots=True)
class Load:
    """How busy and how fast an engine is, as it reports to the frontend."""

    running: int
    waiting: int
    kv_usage: float
    preemptions: int
    speed: Speed
    typical_answer_tokens: int
    drafted: int  # tokens since the start, as are the accepted ones
    accepted: int
    # For the forecast of waits:
    cost_weights: tuple[float, ...]  # of its `StepCost`
    prompts_computed: dict[int, int]  # tokens, by running sequence that has no output yet
    reserved: Reserved  # from the worst priority that holds blocks


class StepInFlight(NamedTuple):
    plan: StepPlan
    grants: dict[Sequence, int]  # tokens, in the order of the chunks
    planned_s: float


class Scheduler:
    """Schedules one engine's sequences. Call `schedule`, run the plan, and `commit` its tokens.

    If a plan has `encoding`, run that first, and call `end_encoding`. If it has `drafting`, run that, and then the plan
    that `fill_drafts` returns. If a plan `may_overlap`, the next may be made before its commit. A call about a sequence
    that is gone is no error: such calls race with finishes.
    """

    def __init__(self, limits: Limits, cost: StepCost) -> None:
        self.limits = limits
        self.sequences: dict[int, Sequence] = {}
        self.ranking = Ranking()
        self.memory_was_short = False  # in the latest plan
        self._cost = cost
        self._kv_cache = KVCacheManager(limits)
        self._images = ImageCache(limits.image_cache_tokens)
        self._deadlines = Deadlines(self.ranking, self._kv_cache, cost, limits)
        self._copies = CopyPolicy(self.ranking, self._kv_cache, cost, limits)
        self._placement = Placement(self.ranking, self._kv_cache, self._deadlines, self._copies, limits)
        self._guard = StarvationGuard(self.ranking, self._kv_cache, self._images, self._placement, limits)
        self._loras = LoraTurns(self.ranking, limits)
        self._model_drafter = ModelDrafter(self._kv_cache, cost, limits) if limits.draft_model else None
        self._drafter = self._model_drafter or Drafter(self._kv_cache, cost, limits)
        self._in_flight: deque[StepInFlight] = deque()
        self._last_commit_s = 0.0
        self._drafted = self._accepted = 0

    @property
    def load(self) -> Load:
        running, pool = len(self.ranking.running), self._kv_cache.pool
        speed = self._cost.speed(self.limits.slots, self.limits.step_tokens)
        waiting, kv_usage = len(self.sequences) - running, 1 - pool.free / pool.size if pool.size else 0
        preemptions, typical = self._placement.preemptions, self._kv_cache.growth.answer_lengths.typical
        prompts = {each.id: each.computed for each in self.ranking.running if each.released_s is None}
        outlook = self._cost.weights, prompts, self._kv_cache.reserve.for_the_worst()
        return Load(running, waiting, kv_usage, preemptions, speed, typical, self._drafted, self._accepted, *outlook)

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def has_work(self) -> bool:
        return bool(self.ranking.queue_of or self._in_flight)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence that could finish alone. The best sequence may evict all others, so each one finishes."""
        limits = self.limits
        longest = sequence.prompt_length if limits.pools else sequence.max_length
        if not 0 < len(sequence.token_ids) < sequence.max_length or limits.spare_blocks(longest) < 0:
            raise ValueError(f"Sequence {sequence.id} is empty, already complete, or longer than the KV cache.")
        if limits.fcfs:
            sequence.tenant = Tenant()
        if limits.whole_prompts:
            sequence.whole_runs, sequence.cache_scope = ((0, sequence.prompt_length),), None
        elif limits.whole_images:
            sequence.whole_runs = tuple(run for image in sequence.images for run in image.runs)
        self.sequences[sequence.id] = sequence
        self._placement.refile(sequence)
        if sequence.released_s is not None and sequence.on_target:  # it goes on from an earlier engine
            self._deadlines.take_over(sequence)

    def remove(self, sequence_id: int) -> None:
        if sequence := self.sequences.pop(sequence_id, None):
            sequence.is_gone = True
            self._placement.withdraw(sequence)
            self._drafter.forget(sequence)
            if sequence.stop_token_ids and sequence.released_s is not None:
                tokens = len(sequence.token_ids) - sequence.prompt_length
                self._kv_cache.growth.answer_lengths.learn(tokens, cut_off=sequence.awaits_last_token)

    def end_tool_wait(self, sequence_id: int) -> None:
        """Says that a sequence which has ended made no calls after all, so its prefix ranks as any other."""
        self._kv_cache.tool_waits.end(sequence_id)

    def reprioritise(self, sequence_id: int, priority: int) -> None:
        if sequence := self.sequences.get(sequence_id):
            sequence.priority, sequence.kv_priority = priority, math.inf
            self._placement.refile(sequence)

    def set_paused(self, sequence_id: int, paused: bool) -> None:
        """Pause or resume a sequence. Paused, it has no slot and no place in the order, and anyone may take its KV."""
        if sequence := self.sequences.get(sequence_id):
            sequence.unread, sequence.paused = paused, paused or sequence.compiling
            if paused and sequence.has_slot:
                self._placement.preempt(sequence)
            self._placement.refile(sequence)

    def schedule(self, now_s: float, *, may_draft: bool = True) -> StepPlan:
        """Plan the next step. An empty plan needs no commit, and means that nothing can run until the next one."""
        start_s = self._kv_cache.pool.cached.now_s = now_s
        if self._in_flight:  # this step starts when that one ends
            plan, grants, planned_s = self._in_flight[-1]
            start_s = max(now_s, max(planned_s, self._last_commit_s) + plan.expected_s)
            self._kv_cache.bounded.settle_step(grants, plan.chunks)
            self._withdraw_those_on_their_last_token(grants)
        self._kv_cache.tool_waits.expire(now_s)
        self._deadlines.review_due(start_s)
        self._loras.begin_plan(start_s)

        # The starved get their share first, then everyone in order, and drafts get what is left.
        budget, starved = StepBudget(self.limits, self._cost, start_s), self._guard.starved(now_s)
        admit_below = self._guard.serve(starved, budget) if starved else None
        candidates = Candidates(self.ranking, admit_below, partial(self._serve_together, budget))
        served_all = self._serve_in_order(candidates, budget)
        self.memory_was_short = candidates.memory_is_short
        self._guard.settle(budget)
        may_draft = may_draft and self.limits.draft_tokens > 0 and served_all and budget.only_decodes
        # With a step in flight, they would follow tokens that aren't known yet, and only call for an end to overlap.
        drafts = may_draft and self._drafter.offer(budget, is_binding=not self._in_flight)
        feeds_a_grammar = any(budget.grants[each] == each.uncomputed for each in budget.grants if each.guided)
        return self._begin_step(budget, starved, now_s, may_overlap=not (drafts or feeds_a_grammar))

    def end_encoding(self, encoding: Encoding, now_s: float, *, is_encoded: bool) -> None:
        """Take in what came of the latest plan's `encoding`. The rest of its step begins only now."""
        if is_encoded:
            self._images.note_encoded(encoding.key)
        self._last_commit_s = now_s

    def fill_drafts(self, drafted: Drafted, began_s: float, now_s: float) -> StepPlan:
        """Take in the guesses for the step in flight, whose transfers have run. Returns what is left of its plan."""
        assert self._model_drafter
        plan, grants, _ = self._in_flight.pop()
        plan = self._model_drafter.fill(plan, drafted, now_s - began_s)
        self._in_flight.append(StepInFlight(plan, grants, now_s))
        return plan

    def commit(
        self,
        sampled: Mapping[int, list[int]],
        now_s: float,
        sampling_s: Mapping[int, float] = NO_SAMPLING_COSTS,
        *,
        was_resumed: bool = False,
    ) -> list[Accepted]:
        """Take in the tokens that the oldest step in flight has sampled, and how long each sequence's sampling took."""
        plan, grants, planned_s = self._in_flight.popleft()
        self._kv_cache.pool.end_oldest_step()
        if self._copies.are_negligible_in(plan) and not was_resumed:
            seconds = now_s - max(planned_s, self._last_commit_s) - sum(sampling_s.values())
            self._cost.learn(work_of(plan), seconds)
        self._last_commit_s = now_s
        self._charge(grants, plan.starved, now_s)
        accepted: list[Accepted] = []
        for sequence, chunk in zip(grants, plan.chunks, strict=True):
            if sequence.is_gone:
                continue
            if sequence.id in sampling_s:
                _learn_sampling_cost(sequence, chunk, sampling_s[sequence.id])
            if chunk.drafted:
                accepted += self._verify(sequence, chunk, sampled[sequence.id], now_s)
            elif chunk.samples and self.limits.pools:
                self.remove(sequence.id)
                accepted.append((sequence, 0, "stop"))
            elif chunk.samples:
                position = chunk.start + len(chunk.token_ids)
                accepted.append((sequence, 0, self._accept(sequence, position, sampled[sequence.id][0], now_s)))
        if self._model_drafter:
            self._model_drafter.end_step(sampled)
        if not self._in_flight:  # else the next plan has done it
            self._kv_cache.bounded.settle_step(grants, plan.chunks)
        return accepted

    def abandon(self) -> None:
        """Undo the only step in flight. Its transfers have run, and the KV that it wrote will be written again."""
        plan, grants, _ = self._in_flight.pop()
        self._kv_cache.prefix_cache.take_back(plan.chunks)  # before a finished sequence's blocks are cached
        self._kv_cache.pool.end_oldest_step()
        for sequence, chunk in zip(grants, plan.chunks, strict=True):
            if not sequence.is_gone:  # else it has ended with the step before
                sequence.computed = chunk.start
                if chunk.samples:
                    sequence.token_ids.pop()
                self._kv_cache.take_back_loan(sequence)
        if self._model_drafter:
            self._model_drafter.end_step({})

    def _serve_in_order(self, candidates: Candidates, budget: StepBudget) -> bool:
        """Give each candidate a slot, KV blocks and tokens. Returns whether the budget was enough for them all."""
        for sequence in candidates:
            needs_victim = not sequence.has_slot and self._placement.slots_are_full
            victim = self._placement.slot_victim_for(sequence) if needs_victim else None
            if needs_victim and not victim:
                candidates.found_no_slot(sequence)
                continue
            start = sequence.computed
            if not (tokens := budget.offer(sequence)):
                return False
            if not self._placement.find_memory_for(sequence, budget):
                candidates.found_no_memory()
                continue
            self._placement.give_slot(sequence, victim, budget)
            planned_s = budget.seconds
            if not self._copies.copy_for(sequence, tokens, budget):
                return False
            if budget.already_covers(sequence) or not self._loras.take_turn(sequence):
                continue
            offer_is_stale = sequence.computed > start or budget.seconds > planned_s  # by a cached part, or by copies
            if offer_is_stale and not (tokens := budget.offer(sequence)):
                return False
            tokens = min(tokens, self._kv_cache.room_for_tokens(sequence))
            if sequence.images and (image := self._images.first_missing(sequence, tokens)):
                budget.grant_slice(sequence, image)
                return False
            budget.grant(sequence, tokens)
        return True

    def _serve_together(self, budget: StepBudget, decodes: list[Sequence]) -> bool:
        """A shortcut for a level's decodes, of which a GPU's step has hundreds. Returns whether all of them fit."""
        if self.limits.max_loras and not all(map(self._loras.take_turn, decodes)):
            return False
        if fit := budget.has_room_for(decodes) and self._kv_cache.try_to_grow(decodes):
            budget.grant_decodes(decodes)
        return fit

    def _withdraw_those_on_their_last_token(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence.awaits_last_token and not sequence.is_gone:
                self._placement.withdraw(sequence)

    def _charge(self, grants: Mapping[Sequence, int], starved: Container[int], now_s: float) -> None:
        """Count a finished step's tokens toward the shares of tenants, and of the starved."""
        served = {sequence: tokens for sequence, tokens in grants.items() if not sequence.is_gone}
        self.ranking.charge(served)
        if starved:
            served = {each: tokens for each, tokens in served.items() if each.id not in starved}
        self._guard.note_served(served, now_s)

    def _begin_step(self, budget: StepBudget, overdue: list[Sequence], now_s: float, *, may_overlap: bool) -> StepPlan:
        encoding = budget.slice and self._begin_encoding(budget.slice, (*budget.grants, *overdue), now_s)
        served = {**budget.grants, budget.slice.sequence: 0} if budget.slice else budget.grants
        newcomers = [sequence for sequence in served if sequence.first_scheduled_s is None]
        for sequence in newcomers:
            sequence.first_scheduled_s, sequence.cached_tokens = now_s, min(sequence.computed, sequence.prompt_length)
        started = tuple(sequence.id for sequence in newcomers)
        priority = min([sequence.level for sequence in budget.grants], default=0)
        chunks = tuple(map(_advance, budget.grants, budget.grants.values(), map(budget.drafts.get, budget.grants)))
        self._kv_cache.prefix_cache.set_written(chunks)
        chunks = self._kv_cache.bounded.begin_step(budget.grants, chunks)
        transfers, moves = self._copies.take_transfers(chunks, budget), self._placement.take_moves()
        starved = tuple(sorted(sequence.id for sequence in budget.reserved))
        seconds, parts = budget.seconds - (encoding.seconds if encoding else 0), (budget.drafting, encoding)
        if plan := StepPlan(chunks, transfers, started, priority, seconds, may_overlap, moves, starved, *parts):
            self._kv_cache.pool.begin_step(frozenset(plan.sequence_ids))
            self._in_flight.append(StepInFlight(plan, budget.grants, now_s))
        return plan

    def _begin_encoding(self, granted: Slice, readers: Iterable[Sequence], now_s: float) -> Encoding:
        """It is charged at once, since no part of it is ever undone. The features of `readers` stay."""
        sequence = granted.sequence
        self._charge({sequence: granted.tokens}, (sequence.id,) * granted.is_reserved, now_s)
        return self._images.plan(sequence, granted.image, granted.seconds, (*readers, *self.ranking.running))

    def _verify(self, sequence: Sequence, chunk: Chunk, token_ids: list[int], now_s: float) -> Iterator[Accepted]:
        """Accept each sample that follows only right guesses, since a step of its own would have given it too."""
        first = chunk.end - chunk.drafted
        for index, token_id in enumerate(token_ids):
            finish_reason = self._accept(sequence, first + index, token_id, now_s)
            yield sequence, index, finish_reason
            if finish_reason or index == chunk.drafted or token_id != chunk.draft[index]:
                break
            sequence.computed += 1
            sequence.token_ids.append(PLACEHOLDER)
            self.ranking.charge({sequence: 1})
            self._accepted += 1
        self._drafted += chunk.drafted
        self._kv_cache.take_back_loan(sequence)

    def _accept(self, sequence: Sequence, position: int, token_id: int, now_s: float) -> FinishReason | None:
        is_first = sequence.released_s is None
        if finish_reason := sequence.accept(position, token_id, now_s):
            self.remove(sequence.id)
        elif sequence.has_targets and not self.limits.fcfs:
            self._deadlines.note_token(sequence, now_s, is_first=is_first)
        return finish_reason


def _learn_sampling_cost(sequence: Sequence, chunk: Chunk, seconds: float) -> None:
    rows = sequence.rows_sampled(chunk.start, len(chunk.token_ids)) + chunk.drafted
    sequence.sampling_s = max(SAMPLING_CAUTION * seconds / rows, SAMPLING_DECAY * sequence.sampling_s)


def _advance(sequence: Sequence, tokens: int, draft: list[int] | None) -> Chunk:
    """Move the sequence on as if the step had run, and its draft were wrong."""
    start = sequence.computed
    sequence.computed = end = start + tokens
    token_ids = sequence.token_ids[start:end]
    if samples := end == len(sequence.token_ids):
        sequence.token_ids.append(PLACEHOLDER)
    if draft:
        token_ids += draft
    recomputed = min(end, sequence.once_computed) - start if start < sequence.once_computed else 0
    drafted = len(token_ids) - tokens
    return Chunk(
        *(sequence.id, start, tuple(token_ids), sequence.blocks, samples, drafted, recomputed, sequence.lora_id),
        images=sequence.images,
        second_segment=sequence.second_segment,
    )
