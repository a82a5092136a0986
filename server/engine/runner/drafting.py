"""Runs a draft model ahead of a step: pass after pass, for as long as its guesses are worth their time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from headway.engine.models.registry import CausalLM
from headway.engine.runner.base import Runner
from headway.sampling.sampler import Draw, Sample
from headway.scheduling.plan import Chunk, DraftChunk, Drafted, DraftPlan, Guess, StepPlan, band_of
from headway_kernels.metadata import AttentionMetadata, LayerCache

DrawAfter = Callable[[int, list[int]], Draw]  # for a sequence's id, the draw that follows these guesses
MAX_ROWS = 8  # more tokens of a sequence attend more quickly together


@dataclass(frozen=True)
class WithVocabulary:
    """A draft model whose vocabulary is cut or padded to the size of the model that it drafts for."""

    model: CausalLM
    own_size: int
    size: int

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[LayerCache],
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        known = token_ids.clamp(max=self.own_size - 1) if self.own_size < self.size else token_ids
        return self.model.forward(known, batch, caches, between_layers)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        logits = self.model.logits(hidden, rows)
        if self.own_size == self.size:
            return logits
        return functional.pad(logits, [0, self.size - self.own_size], value=-torch.inf)  # a negative amount cuts


@dataclass(slots=True)
class Draft:
    """One sequence's guesses so far."""

    planned: DraftChunk
    guesses: list[Guess] = field(default_factory=list)
    chance: float = 1  # that they are all right

    def next_chunk(self) -> Chunk:
        """Its real tokens in the first pass, and its latest guess in any other."""
        planned, count = self.planned, len(self.guesses)
        start = planned.start + len(planned.token_ids) + count - 1 if count else planned.start
        token_ids = (self.guesses[-1].token_id,) if count else planned.token_ids
        chunk = Chunk(planned.sequence_id, start, token_ids, planned.blocks, samples=planned.guesses > 0)
        if not planned.states:
            return chunk
        read, written = (planned.states[each if each < 2 else 2 + each % 2] for each in (count, count + 1))
        return replace(chunk, state=read if start else (), saves=((chunk.end, written),))

    def add(self, sample: Sample, least_chance: float) -> None:
        is_sound = sample.logprob is not None and sample.logprob <= 0  # a NaN isn't
        confidence = math.exp(sample.logprob or 0) if is_sound else 0
        self.chance *= self.planned.chances[band_of(confidence)] * is_sound
        self.guesses.append(Guess(sample.token_id, confidence, is_kept=self.chance > least_chance))

    @property
    def next_chance(self) -> float:
        """That one more guess would be accepted."""
        may_go_on = 0 < len(self.guesses) < self.planned.guesses and self.guesses[-1].is_kept
        return self.chance * self.planned.chance if may_go_on else 0


class DraftRunner:
    """Each pass is a step of an ordinary `Runner`, which has the draft model and its cache."""

    def __init__(self, runner: Runner, *, in_rows: bool = False) -> None:
        """With `in_rows`, a few tokens of one sequence go as so many decodes, which a CUDA graph can take."""
        self._runner = runner
        self._in_rows = in_rows

    def run(self, plan: DraftPlan, draw_after: DrawAfter, between_layers: Callable[[], None]) -> Drafted:
        """If `between_layers` raises, no state that the plan reads has changed."""
        going = drafts = [Draft(chunk) for chunk in plan.chunks]
        passes: list[StepPlan] = []
        while going:
            between_layers()
            chunks = [each.next_chunk() for each in going]
            passes.append(StepPlan(tuple(chunks)))
            guessing = {each.planned.sequence_id: each for each in going if each.planned.guesses}
            draws = {key: [draw_after(key, [one.token_id for one in each.guesses])] for key, each in guessing.items()}
            self._runner.submit(StepPlan(tuple(self._as_run(chunks))), draws, {}, between_layers)
            for sequence_id, (sample,) in self._runner.collect().samples.items():
                guessing[sequence_id].add(sample, plan.check_price)
            going = _worth_another_pass(going, plan)
        return Drafted({each.planned.sequence_id: each.guesses for each in drafts}, passes)

    def reset(self) -> None:
        self._runner.reset()

    def _as_run(self, chunks: list[Chunk]) -> list[Chunk]:
        if self._in_rows and all(len(chunk.token_ids) <= MAX_ROWS and not chunk.saves for chunk in chunks):
            return [row for chunk in chunks for row in _rows_of(chunk)]
        return chunks


def _worth_another_pass(drafts: list[Draft], plan: DraftPlan) -> list[Draft]:
    price = plan.check_price + plan.guess_price
    going = [each for each in drafts if each.next_chance > price]
    return going if sum([each.next_chance - price for each in going]) > plan.pass_price else []


def _rows_of(chunk: Chunk) -> list[Chunk]:
    return [
        Chunk(chunk.sequence_id, at, (token_id,), chunk.blocks, chunk.samples and at == chunk.end - 1)
        for at, token_id in enumerate(chunk.token_ids, chunk.start)
    ]
