"""The cost model: it predicts how long a step will take, and learns from the steps that have run."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import mul

import numpy as np

from headway.scheduling.plan import StepPlan, split_drafts

Work = tuple[float, float, float, float, float]
"""Counts of steps, chunks, tokens, keys read, and pairs of a token and a key."""

FIRST_GUESS_S: Work = (5e-3, 2e-4, 5e-4, 2e-6, 5e-7)
FITTING_ROUNDS = 40
# Variances of logarithms: of one step's time, of the machine's speed from step to step, and of a weight that no step
# has told us about for long.
NOISE = 0.1**2
DRIFT = 0.03**2
IGNORANCE = 0.7**2 * np.eye(len(FIRST_GUESS_S))
FORGETTING = 0.002
MIN_SURPRISE = 0.04  # less isn't worth the time that learning takes
MAX_SURPRISE = 0.4  # a step that the machine held up says little about the next


@dataclass(frozen=True, slots=True)
class Speed:
    prompt_token_s: float  # in a full step
    decode_step_s: float  # with every slot in use


class StepCost:
    """Models a step's time as a weighted sum of its `Work`."""

    def __init__(self, seconds_each: Iterable[float]) -> None:
        self._seconds_each = list(seconds_each)
        self._first_idea = np.array(self._seconds_each)  # what weights return to when steps say nothing of them
        self._doubt = IGNORANCE.copy()
        self._typical_context = 0.0

    @classmethod
    def fitted_to(cls, trials: list[tuple[Work, float]]) -> "StepCost":
        scale = sum(seconds / float(np.dot(work, FIRST_GUESS_S)) for work, seconds in trials) / len(trials)
        cost = cls([scale * guess_s for guess_s in FIRST_GUESS_S])
        for work, seconds in trials * FITTING_ROUNDS:
            cost.learn(work, seconds)
        return cls(cost._seconds_each)

    @property
    def weights(self) -> tuple[float, ...]:
        """What it has learnt, as the constructor takes it."""
        return tuple(self._seconds_each)

    @property
    def empty_step_s(self) -> float:
        return self._seconds_each[0]

    def seconds_for(self, work: Work) -> float:
        seconds: float = sum(map(mul, work, self._seconds_each))
        return seconds

    def least_room_s(self, tokens: int) -> float:
        """What prompts may add to a step however slow it is: the time of an empty step, or of so many tokens."""
        return max(self.empty_step_s, tokens * self._seconds_each[2])

    def chunk_s(self, start: float, tokens: int) -> float:
        """What a chunk adds to a step."""
        _, chunk_s, token_s, key_s, pair_s = self._seconds_each
        return chunk_s + tokens * token_s + (start + tokens) * key_s + tokens * (start + tokens / 2) * pair_s

    def alone_s(self, start: float, tokens: int, step_tokens: int) -> float:
        """How long these tokens take with the steps to themselves."""
        return math.ceil(tokens / step_tokens) * self.empty_step_s + self.chunk_s(start, tokens)

    def speed(self, slots: int, step_tokens: int) -> Speed:
        prompt_step_s = self.alone_s(self._typical_context / 2, step_tokens, step_tokens)
        return Speed(prompt_step_s / step_tokens, self.empty_step_s + slots * self.chunk_s(self._typical_context, 1))

    def learn(self, work: Work, seconds: float) -> None:
        """Update the weights by a Kalman filter on their logarithms, which keeps them positive at any scale."""
        self._typical_context += 0.05 * (work[3] / work[1] - self._typical_context)
        expected_s = self.seconds_for(work)
        surprise = max(-MAX_SURPRISE, min(math.log(max(seconds, 1e-9) / expected_s), MAX_SURPRISE))
        if abs(surprise) < MIN_SURPRISE:
            return
        shares = np.multiply(work, self._seconds_each) / expected_s
        self._doubt += FORGETTING * (IGNORANCE - self._doubt) + DRIFT
        blame = self._doubt @ shares
        gain = blame / (shares @ blame + NOISE + surprise**2 / 4)
        self._doubt -= gain[:, None] * blame
        kept = np.power(self._seconds_each, 1 - FORGETTING / 2) * self._first_idea ** (FORGETTING / 2)
        self._seconds_each = (np.exp(gain * surprise) * kept).tolist()


def total_work(plans: Iterable[StepPlan]) -> Work:
    steps, chunks, tokens, keys, pairs = map(sum, zip(*map(work_of, plans), strict=True))
    return steps, chunks, tokens, keys, pairs


def work_of(plan: StepPlan) -> Work:
    if plan.has_one_token_each:
        tokens, keys = plan.tokens, sum([chunk.start for chunk in plan.chunks]) + plan.tokens
        return 1, tokens, tokens, keys, keys - tokens / 2
    parts = split_drafts(plan.chunks)  # a drafted token has its own logits, as a decode has
    starts, lengths = [part.start for part in parts], [len(part.token_ids) for part in parts]
    tokens, pairs = sum(lengths), sum(map(mul, lengths, starts)) + sum(map(mul, lengths, lengths)) / 2
    return 1, len(parts), tokens, sum(starts) + tokens, pairs
