"""Runs steps on a GPU. `submit` only queues work, so the next step can be planned while this one runs."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.layers.lora import LoraBank
from headway.engine.models.registry import CausalLM
from headway.engine.runner.base import Draws, ModelRunner, Pending, Scorings, read_scores
from headway.engine.runner.batches import integers
from headway.engine.runner.block_tables import BlockTables
from headway.engine.runner.graphs import DecodeGraphs, MixedGraphs
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.pieces import PieceQueue
from headway.sampling.batched import BatchSampler, read_samples
from headway.scheduling.plan import Chunk, StepPlan
from headway.scheduling.sequence import PLACEHOLDER
from headway_kernels.gpu import Gpu
from headway_kernels.metadata import AttentionMetadata


class GpuRunner(ModelRunner):
    """Queues a step as graphs if there are some that fit it, and else kernel by kernel."""

    def __init__(
        self,
        model: CausalLM,
        cache: KVCache,
        gpu: Gpu,
        sampler: BatchSampler,
        loras: LoraBank | None = None,
        *,
        slots: int,
        context: int,
    ) -> None:
        super().__init__(model, cache, gpu.upload, loras)
        self._gpu = gpu
        self._sampler = sampler
        self._slots, self._context = slots, context
        blocks_each, sequences = math.ceil(context / cache.block_size), slots + 1  # one is for padding
        self._tables = BlockTables(
            gpu, sequences=sequences, blocks_each=blocks_each, block_size=cache.block_size, costs=cache.costs
        )
        self._pieces: PieceQueue | None = None
        self._decode_graphs: DecodeGraphs | None = None
        self._mixed_graphs: MixedGraphs | None = None
        # The tokens that were sampled last, still on the device, and each sequence's index from their end.
        self._latest = gpu.upload(integers([0]))
        self._latest_index: dict[int, int] = {}

    def queue_in_pieces(self) -> None:
        """From now on `submit` calls `between_layers`, and returns only when its step is nearly over."""
        self._pieces = PieceQueue(self._gpu)

    @torch.inference_mode()
    def record_graphs(self, step_tokens: int) -> None:
        model, cache, gpu, in_pieces = self._model, self._cache, self._gpu, self._pieces is not None
        sizes = {"slots": self._slots, "context": self._context}
        self._decode_graphs = DecodeGraphs(model, cache, gpu, **sizes, in_pieces=in_pieces)
        if in_pieces and isinstance(model, Decoder):
            self._mixed_graphs = MixedGraphs(model, cache, gpu, step_tokens=step_tokens)

    def submit(self, plan: StepPlan, draws: Draws, scorings: Scorings, between_layers: Callable[[], None]) -> None:
        if self._pieces:
            super().submit(plan, draws, scorings, between_layers)
            self._pieces.end_piece()
        else:
            super().submit(plan, draws, scorings, lambda: None)  # queuing a layer says nothing of the device's progress

    def reset(self) -> None:
        super().reset()
        self._tables.reset()

    def _forward(self, plan: StepPlan, between_layers: Callable[[], None]) -> tuple[Tensor, Tensor]:
        def paced(parts: int) -> Callable[[], None]:
            return self._pieces.pace(plan.expected_s, parts, between_layers) if self._pieces else between_layers

        padded = self._decode_graphs.pad(plan) if self._decode_graphs else None
        token_ids, batch = self._inputs(padded or plan.chunks)
        if self._decode_graphs and padded and not batch.images:  # no graph places an image's features
            return token_ids, self._decode_graphs.replay(token_ids, batch, paced(self._decode_graphs.parts))
        before_layer = paced(len(self._cache.layers))
        if self._mixed_graphs and len(token_ids) <= self._mixed_graphs.most_tokens and not batch.images:
            return token_ids, self._mixed_graphs.replay(token_ids, batch, before_layer)
        return token_ids, self._model.forward(token_ids, batch, self._cache.layers, before_layer)

    def _batch_for(self, chunks: Sequence[Chunk]) -> AttentionMetadata:
        return self._tables.batch_for(chunks)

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
        download = self._gpu.download(self._sampler.score_table(logits, self._upload(next_ids), alternatives))
        return lambda: read_scores(download())

    def _sample(self, logits: Tensor | None, draws: Draws, token_ids: Tensor, rows: Tensor) -> Pending:
        in_order = list(itertools.chain.from_iterable(draws.values()))
        if logits is not None:
            self._latest, table = self._sampler.sample(logits, in_order, token_ids[rows])
            firsts = itertools.accumulate(map(len, draws.values()), initial=-len(in_order))
            self._latest_index = dict(zip(draws, firsts, strict=False))
        else:
            table = rows  # empty, but waiting for it keeps the host from queuing many steps ahead of an urgent arrival
        download = self._gpu.download(table)
        return lambda: read_samples(download(), in_order)
