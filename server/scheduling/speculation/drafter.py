"""Chooses a step's n-gram drafts: it spends what is left of the budget on guesses that promise more than they cost."""

import heapq
import itertools
from collections.abc import Iterator

from headway.scheduling.cache.manager import KVCacheManager
from headway.scheduling.cost import StepCost
from headway.scheduling.limits import Limits
from headway.scheduling.policy.budget import StepBudget
from headway.scheduling.sequence import PLACEHOLDER, Sequence
from headway.scheduling.speculation.prompt_lookup import PromptLookup

Drafts = dict[Sequence, list[int]]
Guess = tuple[float, Sequence, int, int]  # its chance, whose it is, the token and its position

MIN_CHANCE = 0.2  # even where tokens cost next to nothing, the work of planning and sampling them doesn't
MIN_SPEEDUP = 1.1  # less may be the cost model's error, and on a GPU isn't worth the loss of overlap
MAX_SLOWDOWN = 1.2  # of a step in which some sequence has no draft, and so only loses by the others'


class Drafter:
    def __init__(self, kv_cache: KVCacheManager, cost: StepCost, limits: Limits) -> None:
        self._kv_cache = kv_cache
        self._cost = cost
        self._limits = limits
        self._lookups: dict[Sequence, PromptLookup] = {}  # each is made when its sequence may first have a draft

    def offer(self, budget: StepBudget, *, is_binding: bool) -> bool:
        """Returns whether drafts would pay. If that `is_binding`, it adds them to the step."""
        limit_s = budget.limit_s()
        drafts = self._best_within(limit_s, budget)
        if 0 < len(drafts) < len(budget.grants):
            drafts = self._best_within(min(limit_s, MAX_SLOWDOWN * budget.seconds), budget)
        for sequence, draft in drafts.items() if is_binding else ():
            self._kv_cache.lend(sequence, len(draft))
            budget.add_draft(sequence, draft)
        return bool(drafts)

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def _best_within(self, limit_s: float, budget: StepBudget) -> Drafts:
        """The likeliest guesses, for as long as each raises the tokens a second that the step is expected to give."""
        drafts: Drafts = {}
        tokens, seconds, free_blocks = float(budget.tokens), budget.seconds, self._kv_cache.pool.free
        for chance, sequence, token_id, position in self._likeliest_first(budget):
            token_s = self._cost.chunk_s(position, 1)
            free_blocks -= self._kv_cache.blocks_for_guess(position)
            if chance < max(MIN_CHANCE, token_s * tokens / seconds) or seconds + token_s > limit_s or free_blocks < 0:
                break
            drafts.setdefault(sequence, []).append(token_id)
            tokens, seconds = tokens + chance, seconds + token_s
        return drafts if tokens / seconds >= MIN_SPEEDUP * budget.tokens / budget.seconds else {}

    def _likeliest_first(self, budget: StepBudget) -> Iterator[Guess]:
        """The sequences to draft for. Only the step's best level counts, since a longer step holds up all in it."""
        level = min(sequence.level for sequence in budget.grants)
        sequences = (sequence for sequence in budget.grants if sequence.level == level and not sequence.guided)
        each = map(self._guesses_for, sequences)
        merged = heapq.merge(*each, key=lambda guess: guess[0], reverse=True)
        return itertools.islice(merged, self._limits.step_tokens - budget.tokens)

    def _guesses_for(self, sequence: Sequence) -> Iterator[Guess]:
        length = len(sequence.token_ids)
        known = length - (sequence.token_ids[-1] == PLACEHOLDER)
        if not (lookup := self._lookups.get(sequence)):
            lookup = self._lookups[sequence] = PromptLookup(sequence.token_ids[:known], self._limits.ngrams)
        for token_id in sequence.token_ids[len(lookup) : known]:
            lookup.append(token_id)
        positions = range(length, min(length + self._limits.draft_tokens, sequence.max_length - 1))
        for position, (token_id, chance) in zip(positions, lookup.guesses(), strict=False):
            yield chance, sequence, token_id, position
