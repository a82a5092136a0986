"""An encoder-only transformer: embeddings, and then layers that all tokens of an input pass together."""

from collections.abc import Callable, Sequence
from ctypes import c_int64
from dataclasses import dataclass

import torch
from torch import Tensor

from headway.engine.models.pooler import Dense
from headway_kernels.backend import Backend, EncoderLayer
from headway_kernels.encoder_layers import LayerNorm


@dataclass(frozen=True)
class EncoderEmbeddings:
    """The normalised sum of a token's vector, its position's, and that of its segment of a pair."""

    backend: Backend
    tokens: Callable[[Tensor], Tensor]  # from their ids to their vectors, as activations
    positions: Tensor
    segments: Tensor | None
    norm: LayerNorm
    padding_id: int | None  # if positions are counted on from it, as in RoBERTa

    def forward(self, token_ids: Tensor, positions: Tensor, segments: Tensor) -> Tensor:
        if self.padding_id is not None:
            positions = _positions_after_padding(token_ids, positions, self.padding_id)
        x = self.tokens(token_ids)
        places = self.positions.index_select(0, positions)
        if self.segments is not None:  # a model with one vector has it for both segments
            places += self.segments if len(self.segments) == 1 else self.segments.index_select(0, segments)
        return self.backend.layer_norm(x, self.norm, places.to(x.dtype))


class Encoder:
    """A loaded encoder, as a runner uses it. Inputs are packed: each token has a row, and nothing is padded."""

    def __init__(
        self, embeddings: EncoderEmbeddings, layers: Sequence[EncoderLayer], head: Sequence[Dense] = ()
    ) -> None:
        self.depth = len(layers)
        self.head = head  # a classifier's, which its `Pooler` runs
        self._embeddings = embeddings
        self._layers = embeddings.backend.join_encoder_layers(layers)

    def embed(self, token_ids: Tensor, positions: Tensor, segments: Tensor) -> Tensor:
        """What the first layer takes, for whole inputs. Positions count from 0 in each."""
        return self._embeddings.forward(token_ids, positions, segments)

    def run(self, hidden: Tensor, row_starts: Tensor, passed: c_int64, end: int, check: Callable[[], None]) -> None:
        """See `EncoderLayers.run`."""
        self._layers.run(hidden, row_starts, passed, end, check)


def _positions_after_padding(token_ids: Tensor, positions: Tensor, padding_id: int) -> Tensor:
    """A text may spell the padding token. That has a position of its own, and the others don't count it."""
    is_padding = (token_ids == padding_id).long()
    paddings_before = is_padding.cumsum(0) - is_padding
    first_rows = torch.arange(len(positions), device=positions.device) - positions
    counted = positions + 1 - (paddings_before - paddings_before[first_rows])
    return padding_id + counted * (1 - is_padding)
