"""The matrices at a model's two ends, which may be one: the token embeddings and the output head."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from headway.engine.models.layers.parallel import Communicator
from headway_kernels.backend import Backend, Matrix


@dataclass(frozen=True)
class Embeddings:
    backend: Backend
    table: Matrix
    head: Matrix
    scale: float  # of the table's vectors

    def forward(self, token_ids: Tensor) -> Tensor:
        x = self.backend.embed(token_ids, self.table)
        return x if self.scale == 1 else x.mul_(self.scale)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.backend.linear(hidden, self.head)


@dataclass(frozen=True)
class VocabParallelEmbeddings(Embeddings):
    """One rank's part of the vocabulary. Only rank 0's token ids count, and only it gets all the logits."""

    peers: Communicator
    vocab_size: int

    def forward(self, token_ids: Tensor) -> Tensor:
        self.peers.broadcast(token_ids)
        own = self.peers.partition.of(self.vocab_size)
        nearest = token_ids.clamp(own.start, own.stop - 1)
        x = super().forward(nearest - own.start).masked_fill_((nearest != token_ids)[:, None], 0)
        self.peers.all_reduce(x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        own, partition = super().logits(hidden), self.peers.partition
        runs = (replace(partition, rank=rank).of(self.vocab_size) for rank in range(partition.ranks))
        widths = [run.stop - run.start for run in runs]
        each = self.peers.gather(functional.pad(own, [0, max(widths) - own.shape[1]]))
        if not each:
            return own
        return torch.cat([logits[:, :width] for logits, width in zip(each, widths, strict=True)], dim=1)
