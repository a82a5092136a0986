"""A rank's part of the native decoder: some heads, some of each MLP's width, and some of the vocabulary."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from headway.engine.distributed.collectives import Collectives
from headway.engine.models.llama import Llama
from headway.engine.models.parts import Part
from headway.engine.models.spec import ModelSpec
from headway.engine.models.weights import Weights
from headway_kernels.backend import Backend, Layer, Stack
from headway_kernels.layers import run_in_turn


class SplitLlama(Llama):
    """Every rank has the whole hidden states. Only rank 0's token ids count, and only it gets the logits."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, backend: Backend, max_length: int, peers: Collectives
    ) -> None:
        self._peers = peers
        self._own_tokens = peers.part.of(spec.vocab_size)
        runs = (Part(rank, peers.part.ranks).of(spec.vocab_size) for rank in range(peers.part.ranks))
        self._widths = [run.stop - run.start for run in runs]
        super().__init__(spec, weights, backend, max_length, peers.part)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        if not len(rows):
            return hidden.new_empty(0, sum(self._widths))
        own = super().logits(hidden, rows)
        each = self._peers.gather(functional.pad(own, [0, max(self._widths) - own.shape[1]]))
        if not each:
            return own
        return torch.cat([logits[:, :width] for logits, width in zip(each, self._widths, strict=True)], dim=1)

    def _embed(self, token_ids: Tensor) -> Tensor:
        self._peers.broadcast(token_ids)
        first, end = self._own_tokens.start, self._own_tokens.stop
        nearest = token_ids.clamp(first, end - 1)
        x = super()._embed(nearest - first).masked_fill_((nearest != token_ids)[:, None], 0)
        self._peers.all_reduce(x)
        return x

    def _stack(self, layers: Sequence[Layer]) -> Stack:
        return partial(run_in_turn, self._backend, layers, all_reduce=self._peers.all_reduce)
