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
from headway.engine.runner.batches import integers
from headway.engine.runner.head_starts import MAX_TOKENS
from headway.engine.weights.peft import LoraWeights
from headway.scheduling.plan import Chunk, StepPlan

Upload = Callable[[Tensor], Tensor]


class HeadStart(NamedTuple):
    """An input of a step that gave way: how many layers it has passed, and its hidden states there."""

    layers: int
    hidden: Tensor


class EncoderRunner:
    """A `Runner` for a model without a cache, whose chunks are whole inputs. An abandoned step keeps its layers."""

    def __init__(self, encoder: Encoder, pooler: Pooler, upload: Upload) -> None:
        self._encoder = encoder
        self._pooler = pooler
        self._upload = upload
        self._head_starts: dict[int, HeadStart] = {}  # by sequence id
        self._uncollected: deque[StepResults] = deque()

    @torch.inference_mode()
    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        # Inputs join the others at the layer that they have reached, so the rows so far are always the first ones.
        chunks = sorted(plan.chunks, key=self._layers_passed_by)
        levels, row_starts = list(map(self._layers_passed_by, chunks)), _row_starts(chunks)
        parts = [self._embed(chunks[: levels.count(0)])] if 0 in levels else []
        parts += (self._head_starts[each.sequence_id].hidden for each in chunks[levels.count(0) :])
        hidden, starts, passed = torch.cat(parts), self._upload(integers(row_starts)), c_int64(levels[0])
        try:
            for count, end in enumerate([*levels[1:], self._encoder.depth], start=1):
                if passed.value < end:
                    self._encoder.run(hidden[: row_starts[count]], starts[: count + 1], passed, end, between_layers)
        except Exception:
            self._keep(chunks[:count], hidden, passed.value)
            raise
        for chunk in chunks[levels.count(0) :]:
            del self._head_starts[chunk.sequence_id]
        pooled = _by_sequence(chunks, self._pooler.forward(hidden, starts))
        self._uncollected.append(StepResults({}, [], defaultdict(float), was_resumed=levels[-1] > 0, pooled=pooled))

    def collect(self) -> StepResults:
        return self._uncollected.popleft()

    def reset(self) -> None:
        self._head_starts.clear()
        self._uncollected.clear()

    def set_lora(self, lora_id: int, weights: LoraWeights | None) -> None:
        raise TypeError("An encoder takes no adapters.")

    def _layers_passed_by(self, chunk: Chunk) -> int:
        return kept.layers if (kept := self._head_starts.get(chunk.sequence_id)) else 0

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

    def _keep(self, chunks: Sequence[Chunk], hidden: Tensor, layers: int) -> None:
        kept = self._head_starts
        for chunk, rows in zip(chunks, itertools.pairwise(_row_starts(chunks)), strict=True) if layers else ():
            kept.pop(chunk.sequence_id, None)
            kept[chunk.sequence_id] = HeadStart(layers, hidden[slice(*rows)].clone())
        # The oldest go first, since their sequences may be gone. One step's always stay.
        while len(kept) > len(chunks) and sum(len(each.hidden) for each in kept.values()) > MAX_TOKENS:
            del kept[next(iter(kept))]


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
            row_starts = _row_starts(chunks)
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


def _row_starts(chunks: Sequence[Chunk]) -> list[int]:
    return list(itertools.accumulate((len(chunk.token_ids) for chunk in chunks), initial=0))


def _by_sequence(chunks: Sequence[Chunk], values: Tensor) -> dict[int, bytes]:
    """Each chunk has a row of values, but it means something only if the chunk ends its input."""
    rows = values.float().cpu().numpy()
    return {chunk.sequence_id: row.tobytes() for chunk, row in zip(chunks, rows, strict=True) if chunk.samples}
