"""The attention that transformers' layers call: ours, over the paged cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from headway.engine.models.modules import Products
from headway.engine.models.rotary import zero_angles
from headway.engine.models.spec import ModelSpec
from headway_kernels.backend import Attention, AttentionMetadata

IMPLEMENTATION = "headway"  # no mask function has this name, so transformers builds no mask

# From a layer's index and its queries, keys and values. It travels through transformers as a keyword argument.
AttendInLayer = Callable[[int, Tensor], Tensor]


class PagedAttention:
    def __init__(self, spec: ModelSpec, products: Products) -> None:
        self._products = products
        angles = zero_angles(spec, positions=1).to(products.backend.device)
        softcap = spec.config.attn_logit_softcapping if spec.family.caps_attention else None
        # From the config, because some models put their windows only into the mask.
        self._layers = [Attention(spec.heads, angles, window, softcap=softcap) for window in spec.windows]

    def for_step(
        self, batch: AttentionMetadata, caches: Sequence[Tensor], between_layers: Callable[[], None]
    ) -> AttendInLayer:
        # The model has rotated already, so every token is cached with the one row of zero angles.
        backend, unrotated = self._products.backend, replace(batch, positions=torch.zeros_like(batch.positions))

        def attend(index: int, qkv: Tensor) -> Tensor:
            between_layers()
            rows = self._products.rows_of(qkv)
            backend.rotate_and_cache(rows, caches[index], self._layers[index], unrotated)
            return backend.attend(rows, caches[index], self._layers[index], batch)

        return attend


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    *,
    attend_in_layer: AttendInLayer,
    scaling: float,
    **_: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size]."""
    size = queries.shape[3]
    queries = queries * (scaling * size**0.5)  # the kernels divide by the square root
    qkv = torch.cat([part.transpose(1, 2) for part in (queries, keys, values)], dim=2).flatten(2)
    return attend_in_layer(module.layer_idx, qkv).unflatten(1, (-1, size))[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
