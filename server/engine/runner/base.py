"""The step that every runner shares: from a plan to tensors, through the model, to prompt logprobs and samples."""

import itertools
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headway.engine.models.layers.lora import LoraBank
from headway.engine.models.registry import CausalLM
from headway.engine.runner.batches import integers, make_batch, row_starts_of, with_images
from headway.engine.runner.kv_cache import KVCache
from headway.engine.weights.peft import LoraWeights
from headway.sampling.sampler import Draw, Sample
from headway.scheduling.plan import Chunk, StepPlan
from headway_kernels.metadata import NO_ADAPTER, AttentionMetadata

ROWS_AT_ONCE = 64  # the logits of a whole step would take gigabytes

# By sequence id: one for the token after its last, and one for the token after each that is drafted.
Draws = dict[int, list[Draw]]
Samples = dict[int, list[Sample]]
Pending = Callable[[], list[Sample]]  # calling it waits for the device


@dataclass(frozen=True, slots=True)
class Scoring:
    """Asks for prompt logprobs: a part of a chunk, whose tokens are each followed by one of `token_ids`."""

    start: int
    token_ids: Sequence[int]
    alternatives: int


Scorings = dict[int, Scoring]  # by sequence id


class StepResults(NamedTuple):
    samples: Samples
    scores: list[tuple[int, list[Sample]]]  # of prompts' tokens, in their order, with the sequence's id
    sampling_s: defaultdict[int, float]  # by sequence id, the host's time for what only that sequence asks for
    was_resumed: bool = False  # a step that gave way had done part of its work
    pooled: Mapping[int, bytes] = MappingProxyType({})  # a pooling model's float32 values, in place of samples


class Submitted(NamedTuple):
    """The `StepResults` to come."""

    draws: Draws
    samples: Pending
    scores: list[tuple[int, Pending]]
    sampling_s: defaultdict[int, float]
    was_resumed: bool = False


class Runner(Protocol):
    """What runs the core's steps: a `ModelRunner`, or a wrapper around one."""

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        """Start a step. `draws` has an entry for each chunk that samples, in the plan's order.

        A runner that waits here for the step's layers calls `between_layers`, which may `collect` earlier steps.
        If it raises, this step is dropped. Its transfers have run, and there is nothing to collect.
        """

    def collect(self) -> StepResults:
        """Wait for the oldest step that wasn't collected yet."""

    def reset(self) -> None:
        """Forget the steps that weren't collected."""

    def set_lora(self, lora_id: int, weights: LoraWeights | None) -> None:
        """Take in an adapter that later chunks may name, or forget it."""


class ModelRunner(ABC):
    """A `Runner` with a model and its KV cache. Subclasses find the token ids, and turn logits into results."""

    def __init__(
        self, model: CausalLM, cache: KVCache, upload: Callable[[Tensor], Tensor], loras: LoraBank | None = None
    ) -> None:
        self._model = model
        self._cache = cache
        self._upload = upload
        self._loras = loras
        self.on_hidden: Callable[[Sequence[Chunk], Tensor], None] | None = None  # gets each step's last hidden states
        self.image_features: Mapping[bytes, Tensor] = {}  # by key: a row for each of an image's placeholders
        self._uncollected: deque[Submitted] = deque()
        # Of the step that is being submitted:
        self._sampling_s: defaultdict[int, float] = defaultdict(float)
        self._was_resumed = False

    @torch.inference_mode()
    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        self._cache.transfer(plan)
        self._sampling_s = defaultdict(float)
        if not plan.chunks:
            self._uncollected.append(Submitted({}, list, [], self._sampling_s))
            return
        token_ids, hidden = self._forward(plan, between_layers)
        if self.on_hidden:
            self.on_hidden(plan.chunks, hidden)
        scores = []
        for sequence_id, rows, next_ids in _scored_rows(plan.chunks, scorings) if scorings else ():
            alternatives, began_s = scorings[sequence_id].alternatives, time.thread_time()
            pending = self._score(self._model.logits(hidden, self._upload(rows)), next_ids, alternatives)
            scores.append((sequence_id, pending))
            self._sampling_s[sequence_id] += time.thread_time() - began_s
            between_layers()
        rows = self._upload(_sampled_rows(plan, draws))
        logits = self._model.logits(hidden, rows) if len(rows) else None
        samples = self._sample(logits, draws, token_ids, rows)
        self._uncollected.append(Submitted(draws, samples, scores, self._sampling_s, self._was_resumed))

    def collect(self) -> StepResults:
        step = self._uncollected.popleft()
        scores = [(sequence_id, pending()) for sequence_id, pending in step.scores]
        return StepResults(by_sequence(step.samples(), step.draws), scores, step.sampling_s, step.was_resumed)

    def reset(self) -> None:
        self._uncollected.clear()

    @torch.inference_mode()
    def set_lora(self, lora_id: int, weights: LoraWeights | None) -> None:
        assert self._loras
        if weights:
            self._loras.add(weights)
        else:
            self._loras.remove(lora_id)

    def _forward(self, plan: StepPlan, between_layers: Callable[[], None]) -> tuple[Tensor, Tensor]:
        """The step's token ids and their hidden states."""
        token_ids, batch = self._inputs(plan.chunks)
        return token_ids, self._model.forward(token_ids, batch, self._cache.layers, between_layers)

    def _inputs(self, chunks: Sequence[Chunk]) -> tuple[Tensor, AttentionMetadata]:
        batch = with_images(self._batch_for(chunks), chunks, self.image_features, self._upload)
        if self._loras:
            slots = self._loras.make_resident({chunk.lora_id for chunk in chunks if chunk.lora_id})
            row_slots = [slots.get(chunk.lora_id, NO_ADAPTER) for chunk in chunks for _ in chunk.token_ids]
            batch = replace(batch, lora_slots=self._upload(integers(row_slots)))
        return self._token_ids(chunks), batch

    def _batch_for(self, chunks: Sequence[Chunk]) -> AttentionMetadata:
        return make_batch(chunks, self._cache.block_size, self._cache.costs.state_blocks).moved(self._upload)

    @abstractmethod
    def _token_ids(self, chunks: Sequence[Chunk]) -> Tensor:
        """The step's token ids on the device, with the token that was sampled last in place of each placeholder."""

    @abstractmethod
    def _score(self, logits: Tensor, next_ids: Tensor, alternatives: int) -> Pending:
        """The logprobs of a prompt's tokens, `next_ids`, which are still on the host."""

    @abstractmethod
    def _sample(self, logits: Tensor | None, draws: Draws, token_ids: Tensor, rows: Tensor) -> Pending:
        """A sample for each draw. `logits` are those of the step's `rows`, or None if there are no such rows."""


def _sampled_rows(plan: StepPlan, draws: Draws) -> Tensor:
    if plan.tokens == len(draws):
        return torch.arange(plan.tokens)
    rows: list[int] = []
    end = 0
    for chunk in plan.chunks:
        end += len(chunk.token_ids)
        if chunk.drafted:
            rows += range(end - 1 - chunk.drafted, end)
        elif chunk.samples:
            rows.append(end - 1)
    return integers(rows)


def by_sequence(samples: list[Sample], draws: Draws) -> Samples:
    """Groups samples, which come in the order of their rows, by sequence."""
    if len(samples) == len(draws):  # there are no drafts
        return {sequence_id: [sample] for sequence_id, sample in zip(draws, samples, strict=True)}
    rest = iter(samples)
    return {sequence_id: list(itertools.islice(rest, len(own))) for sequence_id, own in draws.items()}


def _scored_rows(chunks: Sequence[Chunk], scorings: Scorings) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Sequence ids, each with a few of the step's rows, and a column of the tokens that follow those."""
    for chunk, first_row in zip(chunks, row_starts_of(chunks), strict=False):
        if scoring := scorings.get(chunk.sequence_id):
            rows = torch.arange(len(scoring.token_ids)) + (first_row + scoring.start - chunk.start)
            token_ids = torch.tensor(scoring.token_ids)[:, None]
            for some in zip(rows.split(ROWS_AT_ONCE), token_ids.split(ROWS_AT_ONCE), strict=True):
                yield chunk.sequence_id, *some


def read_scores(table: Tensor) -> list[Sample]:
    samples = []
    for token_id, logprob, rank, *top in table.tolist():
        pairs = zip(map(int, top[: len(top) // 2]), top[len(top) // 2 :], strict=True)
        samples.append(Sample(int(token_id), logprob, tuple(pairs), int(rank)))
    return samples


def score_table(logits: Tensor, token_ids: Tensor, alternatives: int) -> Tensor:
    """One tensor for `read_scores`, so that it takes one download. Nothing here waits for the device."""
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    own, top = logprobs.gather(1, token_ids), logprobs.topk(min(alternatives, logprobs.shape[1]))
    ranks = (logprobs > own).sum(dim=1, keepdim=True, dtype=torch.int32) + 1
    return torch.cat([column.double() for column in (token_ids, own, ranks, top.indices, top.values)], dim=1)
