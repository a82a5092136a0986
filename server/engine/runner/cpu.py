"""Runs steps on the CPU, where `submit` does all the work."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headway.engine.models.decoder import Decoder
from headway.engine.runner.base import Draws, Results, Samples, by_sequence, integers, make_batch, sampled_rows
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.scoring import Scorings, read_scores, score
from headway.sampling.sampler import Draw, Floats, Sample
from headway.scheduling.plan import Chunk, StepPlan
from headway.scheduling.sequence import PLACEHOLDER


class CpuRunner:
    def __init__(
        self, model: Decoder, cache: KVCache, sample: Callable[[Floats, Sequence[Draw]], list[Sample]]
    ) -> None:
        self._model = model
        self._cache = cache
        self._sample = sample
        self._latest: Samples = {}
        self._uncollected: deque[Results] = deque()

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        self._cache.transfer(plan.transfers)
        results = self._run(plan.chunks, draws, scorings, between_layers) if plan.chunks else Results({}, [])
        self._latest = results.samples
        self._uncollected.append(results)

    def collect(self) -> Results:
        return self._uncollected.popleft()

    def reset(self) -> None:
        self._uncollected.clear()

    @torch.inference_mode()
    def _run(
        self, chunks: Sequence[Chunk], draws: Draws, scorings: Scorings, between_layers: Callable[[], None]
    ) -> Results:
        token_ids = [token_id for chunk in chunks for token_id in self._filled(chunk.sequence_id, chunk.token_ids)]
        batch = make_batch(chunks, self._cache.block_size)
        hidden = self._model.forward(integers(token_ids), batch, self._cache.layers, between_layers)
        scores = []
        for sequence_id, table in score(self._model, hidden, chunks, scorings, upload=Tensor.cpu):
            scores.append((sequence_id, read_scores(table)))
            between_layers()
        logits = self._model.logits(hidden, sampled_rows(chunks))
        filled = [
            replace(draw, history=self._filled(sequence_id, draw.history)) if draw.history else draw
            for sequence_id, own in draws.items()
            for draw in own
        ]
        return Results(by_sequence(self._sample(logits.numpy(), filled), draws), scores)

    def _filled(self, sequence_id: int, token_ids: Sequence[int]) -> Sequence[int]:
        if token_ids and token_ids[-1] == PLACEHOLDER:
            return [*token_ids[:-1], self._latest[sequence_id][0].token_id]
        return token_ids
