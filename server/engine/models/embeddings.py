"""The matrices at a model's two ends, which may be one."""

import torch

from headway.engine.models.spec import ModelSpec
from headway.engine.models.weights import Weights
from headway_kernels.backend import Backend, Matrix

HEAD_NAMES = ("lm_head.weight", "language_model.lm_head.weight")


def load_embeddings_and_head(spec: ModelSpec, weights: Weights, backend: Backend, name: str) -> tuple[Matrix, Matrix]:
    """Call it first: these are the largest tensors, and their passing copies then fit where the layers will go."""
    shape = spec.vocab_size, spec.hidden_size
    embeddings = weights.matrix(name, *shape)
    packed = backend.pack(embeddings)
    stored_head = next((name for name in HEAD_NAMES if name in weights), None)
    if spec.tied_embeddings and not stored_head:
        return packed, packed
    head = weights.matrix(stored_head or HEAD_NAMES[0], *shape)
    return packed, packed if spec.tied_embeddings and torch.equal(head, embeddings) else backend.pack(head)
