"""What the core keeps of each request in order to sample its tokens."""

import time
from collections.abc import Collection
from dataclasses import replace

from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner.base import Scoring
from headway.sampling.grammar import Guide
from headway.sampling.sampler import Draw, Sample, has_penalties
from headway.scheduling.plan import Chunk


class SamplingState:
    """What the core keeps of a request besides its sequence: all that turns its chunks into work for the sampler."""

    def __init__(self, request: EngineCoreRequest) -> None:
        self._request = request
        self.guide: Guide | None = None
        self.is_scored = request.params.prompt_logprobs is not None and len(request.token_ids) == request.prompt_length
        # The positions whose next token has yet to be scored. A recompute doesn't score any again.
        self._unscored = range(request.prompt_length - 1 if self.is_scored else 0)
        self.scores: list[Sample] = []
        self.mask_s = 0.0  # what its latest mask took
        self._length = len(request.token_ids)

    def draws_for(self, chunk: Chunk, token_ids: list[int]) -> list[Draw]:
        """A draw for each token that the chunk samples. `guided` adds the grammar."""
        request, first = self._request, chunk.end - chunk.drafted
        history = [*token_ids[:first], *chunk.draft] if has_penalties(request.params) else []
        return [
            Draw(request.params, request.seed, at, request.prompt_length, history[:at], self._banned_at(at))
            for at in range(first, chunk.end + 1)
        ]

    def guided(self, draw: Draw, token_ids: list[int]) -> Draw:
        """Raises `GrammarError` if the grammar has run into one of llguidance's limits."""
        assert self.guide
        output = token_ids[draw.prompt_length : draw.position]
        avoiding = {*draw.banned, *self.guide.eos_token_ids} if draw.params.ignore_eos else draw.banned
        began_s = time.thread_time()
        allowed = self.guide.allowed_after(output, avoiding)
        self.mask_s = time.thread_time() - began_s
        return replace(draw, banned=(), allowed=allowed)

    def scoring_for(self, chunk: Chunk) -> Scoring | None:
        start, end = self._unscored.start, min(self._unscored.stop, chunk.end)
        if start >= end:
            return None
        return Scoring(start, self._request.token_ids[start + 1 : end + 1], self._request.params.prompt_logprobs or 0)

    def note_submitted(self, scoring: Scoring) -> None:
        self._unscored = self._unscored[len(scoring.token_ids) :]

    def advance(self) -> int:
        """Returns the new token's position."""
        self._length += 1
        return self._length - 1

    def take_scores(self) -> tuple[Sample, ...]:
        scores, self.scores = tuple(self.scores), []
        return scores

    def _banned_at(self, position: int) -> Collection[int]:
        is_early = position - self._request.prompt_length < self._request.params.min_tokens
        return self._request.stop_token_ids if is_early else ()
