"""Runs steps on a GPU. `submit` only queues work, so the next step can be planned while this one runs."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headway.engine.models.decoder import Decoder
from headway.engine.runner.base import Draws, Results, by_sequence, integers, make_batch, sampled_rows
from headway.engine.runner.graphs import DecodeGraphs
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.scoring import Scorings, read_scores, score
from headway.sampling.batched import BatchSampler, read_samples
from headway.scheduling.plan import Chunk, StepPlan
from headway.scheduling.sequence import PLACEHOLDER
from headway_kernels.backend import AttentionMetadata
from headway_kernels.gpu import Gpu

PendingResults = Callable[[], Results]


class GpuRunner:
    def __init__(self, model: Decoder, cache: KVCache, gpu: Gpu, graphs: DecodeGraphs | None) -> None:
        self._model = model
        self._cache = cache
        self._gpu = gpu
        self._graphs = graphs
        self._sampler = BatchSampler(gpu.upload)
        self._uncollected: deque[PendingResults] = deque()
        # The tokens that were sampled last, still on the device, and each sequence's index from their end.
        self._latest = gpu.upload(integers([0]))
        self._latest_index: dict[int, int] = {}

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        self._cache.transfer(plan.transfers)
        self._uncollected.append(self._run(plan.chunks, draws, scorings) if plan.chunks else lambda: Results({}, []))

    def collect(self) -> Results:
        return self._uncollected.popleft()()

    def reset(self) -> None:
        self._uncollected.clear()

    def _run(self, chunks: Sequence[Chunk], draws: Draws, scorings: Scorings) -> PendingResults:
        if self._graphs and (padded := self._graphs.pad(chunks)):
            token_ids, batch = self._upload(padded)
            hidden = self._graphs.replay(token_ids, batch)
        else:
            token_ids, batch = self._upload(chunks)
            hidden = self._model.forward(token_ids, batch, self._cache.layers)
        tables = score(self._model, hidden, chunks, scorings, self._gpu.upload)
        scores = [(sequence_id, self._gpu.download(table)) for sequence_id, table in tables]
        rows, in_order = self._gpu.upload(sampled_rows(chunks)), [draw for own in draws.values() for draw in own]
        if draws:
            self._latest, table = self._sampler.sample(self._model.logits(hidden, rows), in_order, token_ids[rows])
            owners = (sequence_id for sequence_id, own in draws.items() for _ in own)
            self._latest_index = {sequence_id: row for row, sequence_id in enumerate(owners, -len(in_order))}
        else:
            table = rows  # empty, but waiting for it keeps the host from queuing many steps ahead of an urgent arrival
        download = self._gpu.download(table)
        return lambda: Results(
            by_sequence(read_samples(download(), in_order), draws),
            [(sequence_id, read_scores(downloaded())) for sequence_id, downloaded in scores],
        )

    def _upload(self, chunks: Sequence[Chunk]) -> tuple[Tensor, AttentionMetadata]:
        """A placeholder travels as a negative index, and is looked up on the device."""
        entries: list[int] = []
        for chunk in chunks:
            entries += chunk.token_ids
            if entries[-1] == PLACEHOLDER:
                entries[-1] = self._latest_index[chunk.sequence_id]
        token_ids = self._gpu.upload(integers(entries))
        token_ids = torch.where(token_ids < 0, self._latest[token_ids.clamp(max=0)], token_ids)
        return token_ids, make_batch(chunks, self._cache.block_size).moved(self._gpu.upload)
