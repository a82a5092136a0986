"""Loads the token embeddings and the output head."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from headway.engine.models.builders.base import BaseBuilder
from headway.engine.models.layers.embeddings import Embeddings, VocabParallelEmbeddings
from headway.engine.weights.loader import MatrixRef
from headway_kernels.backend import Matrix
from headway_kernels.quantized import Weight

HEAD = "lm_head.weight"


class EmbeddingsBuilder(BaseBuilder):
    def embeddings(self, name: str, scale: float = 1, prepare: Callable[[Tensor], Tensor] | None = None) -> Embeddings:
        """Loads the embeddings. Call it first: they are largest, and their copies then fit where layers will go."""
        spec, weights = self.spec, self.weights
        stored = self.matrix(name, spec.vocab_size, spec.hidden_size, self._partition.of(spec.vocab_size))
        stored_head = replace(stored, name=self._outer_prefix(HEAD, default="") + HEAD)

        def take(matrix: MatrixRef) -> Weight:
            return prepare(weights.read(matrix)) if prepare else weights.take(matrix)

        if spec.tied_embeddings and not (stored.name in weights and stored_head.name in weights):
            # safetensors stores a shared tensor once, under either of its names.
            table = head = weights.pack_finely(take(stored_head if stored_head.name in weights else stored))
        else:
            vectors = take(stored)
            table, head_vectors = weights.pack_finely(vectors), take(stored_head)
            is_shared = spec.tied_embeddings and _are_equal(head_vectors, vectors)
            head = table if is_shared else weights.pack_finely(head_vectors)
        return self._embeddings(table, head, scale, spec.vocab_size)

    def lookup_table(self, name: str, tokens: int, size: int, scale: float) -> Embeddings:
        """Further embeddings, which have no head of their own."""
        table = self.weights.pack_finely(self.weights.take(self.matrix(name, tokens, size, self._partition.of(tokens))))
        return self._embeddings(table, table, scale, tokens)

    def _embeddings(self, table: Matrix, head: Matrix, scale: float, tokens: int) -> Embeddings:
        if self.peers:
            return VocabParallelEmbeddings(self.backend, table, head, scale, self.peers, tokens)
        return Embeddings(self.backend, table, head, scale)


def _are_equal(one: Weight, other: Weight) -> bool:
    return isinstance(one, Tensor) and isinstance(other, Tensor) and torch.equal(one, other)
