"""Computes the tables of rotary embeddings."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headway.engine.models.builders.base import BaseBuilder
from headway.engine.models.rope_settings import ropes_of

PIECE = 4096  # positions that are computed at a time, so that no copy is as large as the table


class Rotary(NamedTuple):
    """The table that `Backend.rotate_and_cache` reads. A position's angles are the same bits in every step."""

    angles: Tensor
    order: Tensor | None = None  # of a head's dimensions, unless the rotated ones are stored first


class RotaryBuilder(BaseBuilder):
    def _rotary(self, head_size: int, *, rotates: bool = True) -> Rotary:
        """This layer's table, which all layers like it share."""
        config = self.spec.config
        layer_type = None if None in ropes_of(config) else config.layer_types[self.index]
        if (key := (layer_type, head_size, rotates)) not in self._tables:
            if rotates:
                own_config = config.per_layer_config[self.index] if layer_type else config
                angles, order = _rotary(own_config, layer_type, head_size, self.max_length)
            else:
                angles, order = zero_angles(self.max_length), None
            self._tables[key] = Rotary(angles.to(self.backend.device), order)
        rotary: Rotary = self._tables[key]
        return rotary


def zero_angles(positions: int) -> Tensor:
    """A table that leaves queries and keys exactly as they are."""
    return _table(torch.zeros(1), positions)


def _rotary(config: Any, layer_type: str | None, head_size: int, positions: int) -> Rotary:
    rope, order = ropes_of(config)[layer_type], None
    if rope["rope_type"] == "default":
        size = int(head_size * rope.get("partial_rotary_factor", 1))
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    if rope["rope_type"] == "proportional":
        # Most of its pairs never turn. With those at the end of the head, the table needn't have them.
        turning, halves = max(1, int(frequencies.count_nonzero())), torch.arange(head_size).view(2, -1)
        order = torch.cat([halves[:, :turning].flatten(), halves[:, turning:].flatten()])
        frequencies = frequencies[:turning]
    return Rotary(_table(frequencies, positions).mul_(scale), order)


def _table(frequencies: Tensor, positions: int) -> Tensor:
    table = torch.empty(positions, 2 * len(frequencies))
    for rows, own in zip(table.split(PIECE), torch.arange(positions, dtype=torch.float32).split(PIECE), strict=True):
        angles = torch.outer(own, frequencies)
        torch.cat([angles.cos(), angles.sin()], dim=1, out=rows)
    return table
