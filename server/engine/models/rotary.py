"""The tables of angles that `Backend.rotate_and_cache` reads. A position's angles are the same bits in every step."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headway.engine.models.spec import ModelSpec


def rotary_angles(spec: ModelSpec, positions: int) -> Tensor:
    rope, size = spec.config.rope_parameters, spec.heads.size
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](spec.config)
    return _table(torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)).mul_(scale)


def zero_angles(spec: ModelSpec, positions: int) -> Tensor:
    """They leave queries and keys exactly as they are."""
    return _table(torch.zeros(positions, spec.heads.size // 2))


def _table(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1)
