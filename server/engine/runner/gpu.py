"""Runs steps on a GPU. `submit` only queues work, so the next step can be planned while this one runs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headway.engine.models.registry import CausalLM
from headway.engine.runner.base import Draws, ModelRunner, Pending, integers
from headway.engine.runner.graphs import DecodeGraphs
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.scoring import Scorings, read_scores, score_table
from headway.sampling.batched import BatchSampler, read_samples
from headway.scheduling.plan import Chunk, StepPlan
from headway.scheduling.sequence import PLACEHOLDER
from headway_kernels.gpu import Gpu


class GpuRunner(ModelRunner):
    def __init__(self, model: CausalLM, cache: KVCache, gpu: Gpu, graphs: DecodeGraphs | None) -> None:
        super().__init__(model, cache, gpu.upload)
        self._gpu = gpu
        self._graphs = graphs
        self._sampler = BatchSampler(gpu.upload)
        # The tokens that were sampled last, still on the device, and each sequence's index from their end.
        self._latest = gpu.upload(integers([0]))
        self._latest_index: dict[int, int] = {}

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        super().submit(plan, draws, scorings, lambda: None)  # queuing a layer says nothing of the device's progress

    def _forward(self, chunks: Sequence[Chunk], between_layers: Callable[[], None]) -> tuple[Tensor, Tensor]:
        if self._graphs and (padded := self._graphs.pad(chunks)):
            token_ids, batch = self._inputs(padded)
            return token_ids, self._graphs.replay(token_ids, batch)
        return super()._forward(chunks, between_layers)

    def _token_ids(self, chunks: Sequence[Chunk]) -> Tensor:
        """A placeholder travels as a negative index, and is looked up on the device."""
        entries: list[int] = []
        for chunk in chunks:
            entries += chunk.token_ids
            if entries[-1] == PLACEHOLDER:
                entries[-1] = self._latest_index[chunk.sequence_id]
        token_ids = self._upload(integers(entries))
        return torch.where(token_ids < 0, self._latest[token_ids.clamp(max=0)], token_ids)

    def _score(self, logits: Tensor, next_ids: Tensor, alternatives: int) -> Pending:
        download = self._gpu.download(score_table(logits, self._upload(next_ids), alternatives))
        return lambda: read_scores(download())

    def _sample(self, logits: Tensor | None, draws: Draws, token_ids: Tensor, rows: Tensor) -> Pending:
        in_order = [draw for own in draws.values() for draw in own]
        if logits is not None:
            self._latest, table = self._sampler.sample(logits, in_order, token_ids[rows])
            owners = (sequence_id for sequence_id, own in draws.items() for _ in own)
            self._latest_index = {sequence_id: row for row, sequence_id in enumerate(owners, -len(in_order))}
        else:
            table = rows  # empty, but waiting for it keeps the host from queuing many steps ahead of an urgent arrival
        download = self._gpu.download(table)
        return lambda: read_samples(download(), in_order)
