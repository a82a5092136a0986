"""The matrices at a model's two ends, which may be one."""

from collections.abc import Callable

import torch
from torch import Tensor

from headway.engine.models.parts import WHOLE, Part
from headway.engine.models.spec import ModelSpec
from headway.engine.models.weights import Weights
from headway_kernels.backend import Matrix

HEAD_NAMES = ("lm_head.weight", "language_model.lm_head.weight")


def load_embeddings_and_head(
    spec: ModelSpec, weights: Weights, pack: Callable[[Tensor], Matrix], name: str, part: Part = WHOLE
) -> tuple[Matrix, Matrix]:
    """Call it first: these are the largest tensors, and their passing copies then fit where the layers will go."""
    shape, own = (spec.vocab_size, spec.hidden_size), (part.of(spec.vocab_size),)
    head_name = next((each for each in HEAD_NAMES if each in weights), HEAD_NAMES[0])
    if spec.tied_embeddings and not (name in weights and head_name in weights):
        # safetensors stores a shared tensor once, under either of its names.
        packed = pack(weights.matrix(head_name if head_name in weights else name, *shape, index=own))
        return packed, packed
    embeddings = weights.matrix(name, *shape, index=own)
    packed, head = pack(embeddings), weights.matrix(head_name, *shape, index=own)
    return packed, packed if spec.tied_embeddings and torch.equal(head, embeddings) else pack(head)
