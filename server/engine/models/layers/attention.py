"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from headway.engine.models.layers.linear import Linear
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
