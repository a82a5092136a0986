"""Self-attention over the paged KV cache, and the tables of its rotary embedding."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headway.engine.models.layers.linear import Linear
from headway.engine.models.spec import ModelSpec
from headway_kernels.backend import Attention, AttentionMetadata, Backend


@dataclass(frozen=True)
class SelfAttention:
    backend: Backend
    qkv: Linear
    constants: Attention
    output: Linear

    def project(self, x: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        """Caches the keys and values, and returns the queries as `attend` takes them."""
        qkv = self.qkv.forward(x, batch.lora_slots)
        self.backend.rotate_and_cache(qkv, cache, self.constants, batch)
        return qkv

    def attend(self, qkv: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        return self.backend.attend(qkv, cache, self.constants, batch)


def rotary_angles(spec: ModelSpec, positions: int) -> Tensor:
    """The table that `Backend.rotate_and_cache` reads. A position's angles are the same bits in every step."""
    rope, size = spec.config.rope_parameters, spec.heads.size
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](spec.config)
    return _table(torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)).mul_(scale)


def zero_angles(spec: ModelSpec, positions: int) -> Tensor:
    """A table that leaves queries and keys exactly as they are."""
    return _table(torch.zeros(positions, spec.heads.size // 2))


def _table(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1)
