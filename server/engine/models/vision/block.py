"""The transformer block that all towers share, and its rotary embedding for two axes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headway.engine.models.vision.activations import Activations
from headway.engine.models.vision.layers import Layer
from headway.engine.models.vision.pace import Pace, Paced
from headway_kernels.backend import Backend
from headway_kernels.encoder_layers import AttentionSlice, FullAttention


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
        hidden = activations.hidden
        for rows in pace.stripes(len(hidden)):
            qkv = yield from self.qkv.forward(hidden[rows])
            if self.rope:
                queries_and_keys = qkv[:, : 2 * self.attention.width].unflatten(1, (-1, self.attention.head_size))
                self.rope.rotate(queries_and_keys, activations.places[rows])
            activations.put_qkv(rows, qkv)
            yield
        yield from self._attend(activations, pace)
        for rows in pace.stripes(len(hidden)):
            stripe = hidden[rows]
            stripe += yield from self.output.forward(activations.take_mixed(rows))
            stripe += yield from self.mlp.forward(stripe)

    def _attend(self, activations: Activations, pace: Pace) -> Paced[None]:
        groups, patches, _ = activations.qkv.shape
        group = replace(self.attention, heads=self.attention.heads // groups)
        row_starts = torch.tensor([0, patches], device=activations.qkv.device)
        for qkv, mixed in zip(activations.qkv, activations.mixed, strict=True):
            for queries in pace.queries(patches, group.width):
                self.backend.attend_fully(mixed, qkv, group, row_starts, AttentionSlice(queries, range(group.heads)))
                yield
