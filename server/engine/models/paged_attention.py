"""The attention that transformers' layers call: ours, over the paged cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from headway.engine.models.rotary import zero_angles
from headway.engine.models.spec import ModelSpec
from headway_kernels.backend import Attention, Backend, Batch

IMPLEMENTATION = "headway"  # no mask function has this name, so transformers builds no mask


@dataclass(frozen=True, slots=True)
class Step:
    """Travels through transformers' layers as a keyword argument."""

    attention: "PagedAttention"
    batch: Batch
    caches: Sequence[Tensor]
    between_layers: Callable[[], None]


class PagedAttention:
    def __init__(self, spec: ModelSpec, backend: Backend, dtype: torch.dtype) -> None:
        self._backend = backend
        self._dtype = dtype
        angles = zero_angles(spec, positions=1).to(backend.device)
        # Windows come from the config: some models put theirs only into the mask.
        self._layers = [Attention(spec.heads, angles, window) for window in spec.windows]

    def attend(self, index: int, qkv: Tensor, softcap: float | None, batch: Batch, cache: Tensor) -> Tensor:
        layer, qkv = replace(self._layers[index], softcap=softcap), qkv.to(self._dtype)
        # The model has rotated already, so every token is cached with the one row of zero angles.
        self._backend.rotate_and_cache(qkv, cache, layer, replace(batch, positions=torch.zeros_like(batch.positions)))
        return self._backend.attend(qkv, cache, layer, batch)


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    *,
    step: Step,
    scaling: float,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size]."""
    step.between_layers()
    index, size = module.layer_idx, queries.shape[3]
    queries = queries * (scaling * size**0.5)  # the kernels divide by the square root
    qkv = torch.cat([part[0].transpose(0, 1) for part in (queries, keys, values)], dim=1).flatten(1).contiguous()
    out = step.attention.attend(index, qkv, softcap, step.batch, step.caches[index])
    return out.view(1, len(out), -1, size), None


AttentionInterface.register(IMPLEMENTATION, _attend)
