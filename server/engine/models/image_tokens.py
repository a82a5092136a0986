"""What a decoder does at an image's placeholder tokens."""

from torch import Tensor

from headway.engine.models.caches import KVSpec
from headway.engine.models.spec import ModelSpec
from headway_kernels.metadata import AttentionMetadata


def attends_both_ways(spec: ModelSpec) -> bool:
    """Whether a placeholder also sees the later ones of its run. No chunk may then end inside a run."""
    return any(isinstance(cache, KVSpec) and cache.both_ways for cache in spec.caches)


def mask_placeholders(token_ids: Tensor, batch: AttentionMetadata, stand_in: int) -> Tensor:
    """The token ids with another in place of each placeholder's."""
    return token_ids.index_fill(0, batch.images.rows, stand_in) if batch.images else token_ids


def place_features(x: Tensor, batch: AttentionMetadata, part: int = 0) -> None:
    """Overwrites the placeholders' rows of `x` with a part of their features. The first is for the embeddings."""
    if batch.images:
        x[batch.images.rows] = batch.images.part(part, x.shape[1]).to(x.dtype)


def deepstack_layers(batch: AttentionMetadata, hidden_size: int) -> int:
    """After each of so many first layers, the next part of the step's features is added to the residual stream."""
    return batch.images.features.shape[1] // hidden_size - 1 if batch.images else 0
