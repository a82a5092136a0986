"""The transformer block that all towers share, and its rotary embedding for two axes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headway.engine.models.vision.layers import Layer
from headway.engine.models.vision.pace import Pace, Paced
from headway_kernels.backend import Backend
from headway_kernels.encoder_layers import FullAttention


@dataclass(frozen=True)
class AxialRope:
    """Turns half of a head's pairs by the patch's row, and the other half by its column."""

    frequencies: Tensor  # [2, head size / 4]: the angles for one step along each axis
    columns_first: bool
    sections: int  # that a head is cut into. A pair has one number from each half of its section

    def rotate(self, heads: Tensor, places: Tensor) -> None:
        """In place. `heads` is [patches, heads, size]."""
        steps = places.flip(1) if self.columns_first else places
        angles = (steps[:, :, None] * self.frequencies).view(len(places), 1, self.sections, -1)
        cos, sin = angles.cos(), angles.sin()
        first, second = heads.unflatten(2, (self.sections, 2, -1)).unbind(3)
        turned = (first * cos).addcmul_(second, sin, value=-1)
        torch.addcmul(second * cos, first, sin, out=second)
        first.copy_(turned)


class Activations(NamedTuple):
    """All that a tile holds while it goes through the blocks. Each has a row for each patch."""

    places: Tensor  # the patch's row and column
    hidden: Tensor
    qkv: Tensor
    mixed: Tensor  # what attention gives


@dataclass(frozen=True)
class VisionBlock:
    """x += output(attention(qkv(x))), and then x += mlp(x). Norms are part of those layers."""

    backend: Backend
    qkv: Layer
    rope: AxialRope | None
    attention: FullAttention
    output: Layer
    mlp: Layer

    def run(self, activations: Activations, pace: Pace) -> Paced[None]:
        places, hidden, qkv, mixed = activations
        for rows in pace.stripes(len(hidden)):
            qkv[rows] = yield from self.qkv.forward(hidden[rows])
            if self.rope:
                queries_and_keys = qkv[rows, : 2 * self.attention.width]
                self.rope.rotate(queries_and_keys.unflatten(1, (-1, self.attention.head_size)), places[rows])

        row_starts = torch.tensor([0, len(hidden)], device=hidden.device)
        for only in pace.attention_slices(len(hidden), self.attention):
            self.backend.attend_fully(mixed, qkv, self.attention, row_starts, only)
            yield

        for rows in pace.stripes(len(hidden)):
            stripe = hidden[rows]
            stripe += yield from self.output.forward(mixed[rows])
            stripe += yield from self.mlp.forward(stripe)
