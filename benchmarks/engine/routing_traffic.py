"""Seeded arrivals for the simulation in routing.py."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

URGENT, INTERACTIVE, BULK = -1, 0, 1
SESSIONS = {URGENT: 20, INTERACTIVE: 30, BULK: 50}  # in percent; an interactive one is a chat
SYSTEM_PROMPTS = 300  # the nth most popular is used 1/n as often as the first
WITHOUT_SYSTEM_PROMPT = 0.2
ANOTHER_TURN = 0.6
MAX_PROMPT_LENGTH = 6000
MAX_TOKENS = 1024
STOP = 0
LEAD_IN_S = 120  # chats that began so long before the start are under way at it


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    priority: int
    prompt: list[int]
    answer: list[int]  # only the fake runner may look at it


class Traffic:
    """Sessions begin at random. No arrival depends on how fast others were served, so every policy gets the same."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._serials = itertools.count(STOP + 1)
        self._system_prompts = [self._text(median=300, spread=0.8, most=2000) for _ in range(SYSTEM_PROMPTS)]
        self._popularity = list(itertools.accumulate(1 / rank for rank in range(1, SYSTEM_PROMPTS + 1)))

    def arrivals(self, sessions_per_s: float, seconds: float) -> list[Arrival]:
        arrivals, now_s = [], -LEAD_IN_S
        while (now_s := now_s + self._rng.expovariate(sessions_per_s)) < seconds:
            arrivals += (each for each in self._session(now_s) if 0 <= each.at_s < seconds)
        return sorted(arrivals, key=lambda each: each.at_s)

    def _session(self, at_s: float) -> Iterator[Arrival]:
        (priority,) = self._rng.choices(list(SESSIONS), list(SESSIONS.values()))
        (system,) = self._rng.choices(self._system_prompts, cum_weights=self._popularity)
        history = [] if self._rng.random() < WITHOUT_SYSTEM_PROMPT else system
        question_tokens, answer_tokens = {URGENT: (80, 20), INTERACTIVE: (80, 100), BULK: (400, 60)}[priority]
        while len(prompt := history + self._text(median=question_tokens, spread=1, most=4000)) <= MAX_PROMPT_LENGTH:
            answer = [*self._text(median=answer_tokens, spread=0.9, most=MAX_TOKENS - 1), STOP]
            yield Arrival(at_s, priority, prompt, answer)
            if priority != INTERACTIVE or self._rng.random() > ANOTHER_TURN:
                return
            history = prompt + answer
            at_s += 0.06 * len(answer) + self._rng.lognormvariate(math.log(10), 0.7)  # to read it, and to reply

    def _text(self, *, median: int, spread: float, most: int) -> list[int]:
        """It is like no other, and its length is log-normal."""
        return [next(self._serials)] * min(most, math.ceil(self._rng.lognormvariate(math.log(median), spread)))
