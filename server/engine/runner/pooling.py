"""The runners of pooling models. Where a generating model's step samples a token, theirs pools hidden states."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from ctypes import c_int64
from dataclasses import replace
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from headway.engine.models.encoders.encoder import Encoder
from headway.engine.models.pooler import Pooler
from headway.engine.runner.base import Draws, ModelRunner, Scorings, StepResults
from headway.engine.runner.batches import integers, row_starts_of
from headway.engine.runner.head_starts import MAX_TOKENS
from headway.engine.weights.peft import LoraWeights
from headway.scheduling.plan import Chunk, StepPlan

Upload = Callable[[Tensor], Tensor]


class Progress(NamedTuple):
    """How many layers an input has passed, and its hidden states there."""

    layers: int
    hidden: Tensor


class EncoderRunner:
    """A `Runner` for a model without a cache, whose chunks are whole inputs.

    It takes a step's inputs through the layers in groups of about `group_tokens`. A step that gives way loses only
    what one group has done of one layer, so bulk work advances even between queries that come in quick succession.
    """

    def __init__(self, encoder: Encoder, pooler: Pooler, upload: Upload, group_tokens: int) -> None:
        self._encoder = encoder
        self._pooler = pooler
        self._upload = upload
        self._group_tokens = group_tokens
        self._progress: dict[int, Progress] = {}  # by sequence id
        self._uncollected: deque[StepResults] = deque()

    @torch.inference_mode()
    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        was_resumed = not self._progress.keys().isdisjoint(plan.sequence_ids)
        self._forget_oldest(keeping=plan.sequence_ids)
        for group in self._groups(plan.chunks):
            self._run(group, between_layers)
        hidden = torch.cat([self._progress.pop(each).hidden for each in plan.sequence_ids])
        values = self._pooler.forward(hidden, self._upload(integers(row_starts_of(plan.chunks))))
        self._uncollected.append(
            StepResults({}, [], defaultdict(float), was_resumed, _by_sequence(plan.chunks, values))
        )

    def collect(self) -> StepResults:
        return self._uncollected.popleft()

    def reset(self) -> None:
        self._progress.clear()
        self._uncollected.clear()

    def set_lora(self, lora_id: int, weights: LoraWeights | None) -> None:
        raise TypeError("An encoder takes no adapters.")

    def _layers_passed_by(self, chunk: Chunk) -> int:
        return progress.layers if (progress := self._progress.get(chunk.sequence_id)) else 0

    def _groups(self, chunks: Sequence[Chunk]) -> list[list[Chunk]]:
        """Those that have layers left. A group's inputs are all at the same one."""
        groups: list[list[Chunk]] = []
        for layers, alike in itertools.groupby(chunks, self._layers_passed_by):
            room = 0
            for chunk in alike if layers < self._encoder.depth else ():
                if room <= 0:
                    groups.append([])
                    room = self._group_tokens
                groups[-1].append(chunk)
                room -= len(chunk.token_ids)
        return groups

    def _run(self, group: list[Chunk], check: Callable[[], None]) -> None:
        passed, row_starts = c_int64(self._layers_passed_by(group[0])), row_starts_of(group)
        ids = [chunk.sequence_id for chunk in group]
        hidden = torch.cat([self._progress[each].hidden for each in ids]) if passed.value else self._embed(group)
        try:
            self._encoder.run(hidden, self._upload(integers(row_starts)), passed, self._encoder.depth, check)
        finally:
            for each, (start, end) in zip(ids, itertools.pairwise(row_starts), strict=True) if passed.value else ():
                self._progress[each] = Progress(passed.value, hidden[start:end])

    def _embed(self, chunks: Sequence[Chunk]) -> Tensor:
        token_ids: list[int] = []
        positions: list[int] = []
        segments: list[int] = []
        for chunk in chunks:
            first = chunk.second_segment or chunk.end
            token_ids += chunk.token_ids
            positions += range(chunk.end)
            segments += [0] * first + [1] * (chunk.end - first)
        return self._encoder.embed(*(self._upload(integers(each)) for each in (token_ids, positions, segments)))

    def _forget_oldest(self, keeping: list[int]) -> None:
        """Their sequences may be gone."""
        others = [each for each in self._progress if each not in keeping]
        while sum(len(self._progress[each].hidden) for each in others) > MAX_TOKENS:
            del self._progress[others.pop(0)]


class DecoderPoolingRunner:
    """Wraps a decoder's runner, and pools the hidden states of each chunk that ends its input."""

    def __init__(self, runner: ModelRunner, pooler: Pooler, upload: Upload) -> None:
        self._runner = runner
        self._pooler = pooler
        self._upload = upload
        self._pooled: deque[dict[int, bytes]] = deque()

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        pooled: dict[int, bytes] = {}

        def pool(chunks: Sequence[Chunk], hidden: Tensor) -> None:
            row_starts = row_starts_of(chunks)
            values = self._pooler.forward(hidden[: row_starts[-1]], self._upload(integers(row_starts)))
            pooled.update(_by_sequence(plan.chunks, values))

        self._runner.on_hidden = pool
        unsampled = tuple(msgspec.structs.replace(chunk, samples=False) for chunk in plan.chunks)
        self._runner.submit(replace(plan, chunks=unsampled), {}, {}, between_layers)
        self._pooled.append(pooled)

    def collect(self) -> StepResults:
        return self._runner.collect()._replace(pooled=self._pooled.popleft())

    def reset(self) -> None:
        self._runner.reset()
        self._pooled.clear()

    def set_lora(self, lora_id: int, weights: LoraWeights | None) -> None:
        self._runner.set_lora(lora_id, weights)


def _by_sequence(chunks: Sequence[Chunk], values: Tensor) -> dict[int, bytes]:
    """Each chunk has a row of values, but it means something only if the chunk ends its input."""
    rows = values.float().cpu().numpy()
    return {chunk.sequence_id: row.tobytes() for chunk, row in zip(chunks, rows, strict=True) if chunk.samples}
