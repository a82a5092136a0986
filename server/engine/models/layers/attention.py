"""Self-attention over the paged KV cache, and the tables of its rotary embedding."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headway.engine.models.layers.linear import Linear
from headway.engine.models.spec import ModelSpec
from headway_kernels.backend import Backend
from headway_kernels.layers import Attention
from headway_kernels.metadata import AttentionMetadata


@dataclass(frozen=True)
class SelfAttention:
    """A `Mixer`."""

    backend: Backend
    qkv: Linear
    constants: Attention
    output: Linear

    def project(self, x: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        """Caches the keys and values, and returns the queries as `mix` takes them."""
        qkv = self.qkv.forward(x, batch.lora_slots)
        self.backend.rotate_and_cache(qkv, cache, self.constants, batch)
        return qkv

    def mix(self, projected: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        return self.backend.attend(projected, cache, self.constants, batch)

    def finish(self, mixed: Tensor, batch: AttentionMetadata) -> Tensor:
        return self.output.forward(mixed, batch.lora_slots)


def rotary_angles(spec: ModelSpec, head_size: int, positions: int) -> Tensor:
    """The table that `Backend.rotate_and_cache` reads. A position's angles are the same bits in every step."""
    rope = spec.config.rope_parameters
    size = int(head_size * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](spec.config)
    return _table(torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)).mul_(scale)


def zero_angles(head_size: int, positions: int) -> Tensor:
    """A table that leaves queries and keys exactly as they are."""
    return _table(torch.zeros(positions, head_size // 2))


def _table(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1)
