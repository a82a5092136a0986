"""What the core keeps of each request in order to sample its tokens."""

import dataclasses
import time
from functools import cached_property

from msgspec.structs import replace

from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner.base import Scoring
from headway.sampling.grammar import Guide
from headway.sampling.params import SamplingParams
from headway.sampling.sampler import Draw, Sample
from headway.sampling.sequence import SampledSequence
from headway.scheduling.plan import Chunk


class SamplingState:
    """What the core keeps of a request besides its sequence: all that turns its chunks into work for the sampler."""

    def __init__(self, request: EngineCoreRequest) -> None:
        self._request = request
        self.images = request.images
        self.token_ids = list(request.token_ids)  # the scheduler's sequence adds to this list
        self._sequence = SampledSequence(request.params, request.seed, request.prompt_length, request.stop_token_ids)
        self.guide: Guide | None = None
        self.is_scored = request.params.prompt_logprobs is not None and len(request.token_ids) == request.prompt_length
        # The positions whose next token has yet to be scored. A recompute doesn't score any again.
        self._unscored = range(request.prompt_length - 1 if self.is_scored else 0)
        self.scores: list[Sample] = []
        self.mask_s = 0.0  # what its latest mask took
        self._length = len(request.token_ids)

    def draws_for(self, chunk: Chunk) -> list[Draw]:
        """A draw for each token that the chunk samples. `guided` adds the grammar."""
        end, drafted, token_ids = chunk.start + len(chunk.token_ids), chunk.drafted, self.token_ids
        if not drafted:
            return [Draw(self._sequence, end, token_ids)]
        return [Draw(self._sequence, end - drafted + guesses, token_ids, guesses) for guesses in range(drafted + 1)]

    def draft_draw(self, guesses: list[int]) -> Draw:
        """For a draft model's next guess. It has the request's own random number, so it tends to choose alike."""
        request = self._request
        # A new one each time, since the samplers keep count of a sequence's tokens, and these may be wrong.
        sequence = SampledSequence(self._draft_params, request.seed, request.prompt_length, request.stop_token_ids)
        history = self.token_ids[:-1] + guesses  # without the step's placeholder
        return Draw(sequence, len(history), history)

    @cached_property
    def _draft_params(self) -> SamplingParams:
        return dataclasses.replace(self._request.params, logprobs=0)  # which tells how sure it is

    def guided(self, draw: Draw) -> Draw:
        """Raises `GrammarError` if the grammar has run into one of llguidance's limits."""
        assert self.guide
        sequence = self._sequence
        output = self.token_ids[sequence.prompt_length : draw.position]
        banned = sequence.banned if draw.position < sequence.settings.banned_until else ()
        avoiding = {*banned, *self.guide.eos_token_ids} if sequence.params.ignore_eos else banned
        began_s = time.thread_time()
        allowed = self.guide.allowed_after(output, avoiding)
        self.mask_s = time.thread_time() - began_s
        return replace(draw, allowed=allowed)

    def scoring_for(self, chunk: Chunk) -> Scoring | None:
        if not self._unscored:
            return None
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
