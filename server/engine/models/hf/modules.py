"""Stand-ins for the parts of transformers' models that attend, hold matrices, or whose bits would depend on the batch.

They return float32, so that is what transformers' own code computes in, whatever the weights' type.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from headway.engine.models.layers.attention import zero_angles
from headway.engine.models.spec import ModelSpec
from headway_kernels.backend import Attention, AttentionMetadata, Backend

WIDEST_LOOP = 64  # the most floats that one turn of torch's vectorised loops takes
ATTENTION_NAME = "headway"  # no mask function has this name, so transformers builds no mask

# From a layer's index and its queries, keys and values. It travels through transformers as a keyword argument.
AttendInLayer = Callable[[int, Tensor], Tensor]


class LayerModule(nn.Module):
    """One of our layers as a torch module. `dtype` is the type that the back end takes activations in."""

    def __init__(self, layer: Callable[[Tensor], Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self._layer = layer
        self._dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = self._layer(_rows_of(x, self._dtype))
        return rows.float().view(*x.shape[:-1], rows.shape[1])


class EmbeddingModule(nn.Module):
    """A lookup in one of our tables. `mean` is that of a table whose vectors are `centred`."""

    def __init__(self, look_up: Callable[[Tensor], Tensor], scale: float) -> None:
        super().__init__()
        self._look_up = look_up
        self._scale = scale
        self.mean: Tensor | None = None

    def forward(self, ids: Tensor) -> Tensor:
        vectors = self._look_up(ids.flatten()).float().view(*ids.shape, -1) * self._scale
        return vectors if self.mean is None else vectors + self.mean


class Elementwise(nn.Module):
    """Applies a function to each element, with the same bits in any batch.

    torch computes a tensor's last few elements by scalar code that rounds differently. Padding takes their place.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        flat, missing = x.flatten().contiguous(), -x.numel() % WIDEST_LOOP
        return self._function(functional.pad(flat, [0, missing]) if missing else flat)[: x.numel()].view(x.shape)


class PagedAttention:
    """The attention that transformers' layers call: ours, over the paged cache."""

    def __init__(self, spec: ModelSpec, backend: Backend, dtype: torch.dtype, softcap: float | None) -> None:
        self._backend = backend
        self._dtype = dtype
        angles = zero_angles(spec, positions=1).to(backend.device)
        # From the config, because some models put their windows only into the mask.
        self._layers = [Attention(spec.heads, angles, window, softcap=softcap) for window in spec.windows]

    def for_step(
        self, batch: AttentionMetadata, caches: Sequence[Tensor], between_layers: Callable[[], None]
    ) -> AttendInLayer:
        # The model has rotated already, so every token is cached with the one row of zero angles.
        backend, unrotated = self._backend, replace(batch, positions=torch.zeros_like(batch.positions))

        def attend(index: int, qkv: Tensor) -> Tensor:
            between_layers()
            rows = _rows_of(qkv, self._dtype)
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


def _rows_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.flatten(0, -2).to(dtype).contiguous()


AttentionInterface.register(ATTENTION_NAME, _attend)
