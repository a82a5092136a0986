"""Plans a draft model's work: for whom it guesses, how far at most, and whether to catch up on a prompt for that.

The guesses aren't known when the step is planned. So the plan has placeholders, which `fill` replaces before it runs.
"""

import bisect
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from headway.scheduling.cache.manager import KVCacheManager
from headway.scheduling.cost import StepCost, total_work, work_of
from headway.scheduling.limits import Limits
from headway.scheduling.plan import Chunk, DraftChunk, Drafted, DraftPlan, Guess, StepPlan
from headway.scheduling.policy.budget import StepBudget
from headway.scheduling.sequence import PLACEHOLDER, Sequence
from headway.scheduling.speculation.acceptance import Acceptance
from headway.scheduling.speculation.draft_cache import DraftCache
from headway.scheduling.speculation.drafter import MAX_SLOWDOWN, MIN_CHANCE, MIN_SPEEDUP

Chances = dict[Sequence, float]  # that a guess is right
Feeds = dict[Sequence, range]  # the positions of the real tokens that the draft model takes in


class Outlook(NamedTuple):
    """What guessing for some sequences promises."""

    depth: int  # the most guesses for each
    tokens_per_s: float  # at the best depth, which may be less


class ModelDrafter:
    def __init__(self, kv_cache: KVCacheManager, cost: StepCost, limits: Limits) -> None:
        assert limits.draft_model
        self._kv_cache = kv_cache
        self._cost = cost
        self._draft_cost = StepCost(limits.draft_model.cost_weights)
        self._limits = limits
        self._context = limits.draft_model.context
        self._cache = DraftCache(kv_cache.prefix_cache, limits.draft_model, limits.block_size)
        self._acceptance = Acceptance()
        # Of the step in flight:
        self._feeds: Feeds = {}
        self._guesses: Mapping[int, list[Guess]] = {}

    def offer(self, budget: StepBudget, *, is_binding: bool) -> bool:
        """Returns whether drafts would pay. If that `is_binding`, it adds them to the step."""
        self._acceptance.count_step()
        chances = self._hopeful(budget)
        if not (outlook := self._paying_outlook(chances, budget)):
            return False
        saved_s = (budget.seconds - budget.tokens / outlook.tokens_per_s) / len(chances)  # on each token of each
        if len(worthwhile := [each for each in chances if self._repays_catching_up(each, saved_s)]) < len(chances):
            chances = {each: chances[each] for each in worthwhile}
            if not (outlook := self._paying_outlook(chances, budget)):
                return False
        if is_binding:
            self._grant(chances, outlook, budget)
        return True

    def fill(self, plan: StepPlan, drafted: Drafted, seconds: float) -> StepPlan:
        """The rest of the plan, once the draft model has run and taken so long."""
        self._draft_cost.learn(total_work(drafted.passes), seconds)
        self._guesses = drafted.guesses
        for sequence, positions in self._feeds.items():
            self._cache.advance(sequence, positions.stop)
        chunks = tuple([_filled(chunk, drafted.guesses.get(chunk.sequence_id, [])) for chunk in plan.chunks])
        filled = replace(plan, chunks=chunks, transfers=(), drafting=None)
        return replace(filled, expected_s=self._cost.seconds_for(work_of(filled)))

    def end_step(self, sampled: Mapping[int, list[int]]) -> None:
        """Call it once a step is committed, or without samples once it is abandoned."""
        for sequence in self._feeds:
            if not sequence.is_gone:
                self._kv_cache.take_back_loan(sequence)
                self._cache.follow(sequence)
                self._acceptance.learn(sequence, self._guesses.get(sequence.id, ()), sampled.get(sequence.id, []))
        self._feeds, self._guesses = {}, {}

    def forget(self, sequence: Sequence) -> None:
        self._cache.forget(sequence)
        self._acceptance.forget(sequence)

    def _hopeful(self, budget: StepBudget) -> Chances:
        """Those whose first guess would be worth its own time. As with n-grams, only the step's best level counts."""
        least = max(MIN_CHANCE, self._guess_s(position=0) * budget.tokens / budget.seconds)
        if budget.tokens >= self._limits.step_tokens or not (likely := self._acceptance.at_least(least, budget.grants)):
            return {}
        level = min(sequence.level for sequence in budget.grants)
        able = [each for each in likely if each.level == level and not each.guided and self._room_in(each) > 0]
        likeliest = sorted(able, key=likely.__getitem__, reverse=True)[: self._limits.step_tokens - budget.tokens]
        return {each: likely[each] for each in self._cache.with_room(likeliest)}

    def _paying_outlook(self, chances: Chances, budget: StepBudget) -> Outlook | None:
        """As if the draft model had caught up with them all."""
        outlook = self._outlook(chances, budget, self._limit_s(len(chances), budget))
        return outlook if outlook.tokens_per_s >= MIN_SPEEDUP * budget.tokens / budget.seconds else None

    def _outlook(self, chances: Chances, budget: StepBudget, limit_s: float) -> Outlook:
        tokens, seconds, rates = float(budget.tokens), budget.seconds, [budget.tokens / budget.seconds]
        free_tokens, free_blocks = self._limits.step_tokens - budget.tokens, self._kv_cache.pool.free
        for depth in range(1, self._limits.draft_tokens + 1):
            positions = {each: each.computed + depth for each in chances if self._room_in(each) >= depth}
            free_tokens -= len(positions)
            free_blocks -= sum(map(self._kv_cache.blocks_for_guess, positions.values()))
            seconds += self._draft_cost.empty_step_s
            seconds += sum([self._guess_s(position) + each.sampling_s for each, position in positions.items()])
            if not positions or seconds > limit_s or min(free_tokens, free_blocks) < 0:
                break
            tokens += sum([chances[each] ** depth for each in positions])
            rates.append(tokens / seconds)
        # The draft model goes past the best depth only where it is sure of its guesses.
        return Outlook(min(len(rates) - 1, 3 * rates.index(max(rates))), max(rates))

    def _repays_catching_up(self, sequence: Sequence, saved_s: float) -> bool:
        if not self._is_behind(sequence):
            return True
        start = self._cache.computed(sequence)
        tokens_left = min(self._room_in(sequence), self._kv_cache.growth.expected(sequence))
        catching_up_s = self._draft_cost.alone_s(start, sequence.computed - start, self._limits.step_tokens)
        return catching_up_s <= tokens_left * saved_s

    def _is_behind(self, sequence: Sequence) -> bool:
        """By more than what one step may have added."""
        return sequence.computed - self._cache.computed(sequence) > self._limits.draft_tokens

    def _grant(self, chances: Chances, outlook: Outlook, budget: StepBudget) -> None:
        # While the draft model catches up with one, the others wait and get nothing for it.
        gaining = 0 if len(budget.grants) > 1 and any(map(self._is_behind, chances)) else len(chances)
        feeds, ready, depth = self._fit(chances, budget, self._limit_s(gaining, budget))
        chunks = []
        for sequence, positions in feeds.items():
            count = min(depth, self._room_in(sequence)) if sequence in ready else 0
            if count:
                self._kv_cache.lend(sequence, count)
                budget.add_draft(sequence, [PLACEHOLDER] * count)
            guessed = range(positions.stop, positions.stop + count - 1)
            budget.seconds += sum([self._draft_cost.chunk_s(position, 1) for position in guessed])
            budget.seconds += self._draft_cost.chunk_s(positions.start, len(positions))
            chunks.append(self._chunk(sequence, positions, count, chances))
        if chunks:
            budget.seconds += max(1, depth) * self._draft_cost.empty_step_s
            self._feeds, budget.drafting = feeds, self._priced(chunks, outlook.tokens_per_s)

    def _fit(self, chances: Chances, budget: StepBudget, limit_s: float) -> tuple[Feeds, Chances, int]:
        """The tokens that the draft model takes in, those that it has then caught up with, and the depth for them."""
        feeds: Feeds = {}
        room_s, room = limit_s - budget.seconds - self._draft_cost.empty_step_s, self._limits.step_tokens
        unseen = {each: range(self._cache.computed(each), len(each.token_ids)) for each in chances}
        for sequence in sorted(unseen, key=lambda each: len(unseen[each])):
            positions = unseen[sequence][: self._fitting(unseen[sequence][:room], room_s)]
            if not positions:
                break
            feeds[sequence], feed_s = positions, self._draft_cost.chunk_s(positions.start, len(positions))
            room_s, room, limit_s = room_s - feed_s, room - len(positions), limit_s - feed_s
            if positions == unseen[sequence]:  # its last token counts toward its first guess
                limit_s += self._draft_cost.chunk_s(positions[-1], 1)
        ready = {each: chances[each] for each in feeds if feeds[each] == unseen[each]}
        return feeds, ready, self._outlook(ready, budget, limit_s).depth

    def _fitting(self, positions: range, room_s: float) -> int:
        counts = range(1, len(positions) + 1)
        return bisect.bisect_right(counts, room_s, key=lambda count: self._draft_cost.chunk_s(positions.start, count))

    def _chunk(self, sequence: Sequence, positions: range, guesses: int, chances: Chances) -> DraftChunk:
        start, end = positions.start, positions.stop
        states = self._cache.begin(sequence, start, end + guesses, beside=list(chances))
        odds = chances[sequence], self._acceptance.by_confidence(sequence)
        return DraftChunk(
            sequence.id, start, tuple(sequence.token_ids[start:end]), sequence.blocks, guesses, *odds, states
        )

    def _priced(self, chunks: list[DraftChunk], tokens_per_s: float) -> DraftPlan:
        position = sum([chunk.start + len(chunk.token_ids) for chunk in chunks]) / len(chunks)
        check_s, row_s = self._cost.chunk_s(position, 1), self._draft_cost.chunk_s(position, 1)
        prices = (tokens_per_s * each for each in (check_s, row_s, self._draft_cost.empty_step_s))
        return DraftPlan(tuple(chunks), *prices)

    def _limit_s(self, gaining: int, budget: StepBudget) -> float:
        """How long the step may get, if so many of its sequences gain by that."""
        limit_s = budget.limit_s()
        return limit_s if gaining == len(budget.grants) else min(limit_s, MAX_SLOWDOWN * budget.seconds)

    def _guess_s(self, position: int) -> float:
        """What making and checking it add to a step."""
        return self._draft_cost.chunk_s(position, 1) + self._cost.chunk_s(position, 1)

    def _room_in(self, sequence: Sequence) -> int:
        return min(sequence.max_length - 1, self._context) - len(sequence.token_ids)


def _filled(chunk: Chunk, guesses: list[Guess]) -> Chunk:
    if not chunk.drafted:
        return chunk
    draft = [guess.token_id for guess in guesses if guess.is_kept]
    token_ids = *chunk.token_ids[: -chunk.drafted], *draft
    saves = tuple([(position, state) for position, state in chunk.saves if position <= chunk.start + len(token_ids)])
    return structs.replace(chunk, token_ids=token_ids, drafted=len(draft), saves=saves)
