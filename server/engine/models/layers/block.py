"""One block of a decoder: a layer that mixes tokens and an MLP, with a norm before each."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.models.layers.norm import RMSNorm
from headway_kernels.metadata import AttentionMetadata, LayerCache


class Mixer(Protocol):
    """Attention or a recurrence, in three parts. Only the launches of `mix` depend on whose the rows are."""

    def project(self, x: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor: ...

    def mix(self, projected: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor: ...

    def finish(self, mixed: Tensor, batch: AttentionMetadata) -> Tensor: ...


@dataclass(frozen=True)
class DecoderBlock:
    mixer_norm: RMSNorm
    mixer: Mixer
    mlp_norm: RMSNorm
    mlp: GatedMLP | MixtureOfExperts

    def forward(self, x: Tensor, residual: Tensor, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
        """Takes the previous block's update of `residual`, and returns its own, which is still to be added."""
        projected = self.before_mixing(x, residual, cache, batch)
        return self.after_mixing(self.mix(projected, cache, batch), residual, batch)

    def before_mixing(self, x: Tensor, residual: Tensor, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
        self.mixer_norm.forward(x, residual)
        return self.mixer.project(x, cache.memory, batch.in_table(cache.table))

    def mix(self, projected: Tensor, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
        return self.mixer.mix(projected, cache.memory, batch.in_table(cache.table))

    def after_mixing(self, mixed: Tensor, residual: Tensor, batch: AttentionMetadata) -> Tensor:
        x = self.mixer.finish(mixed, batch)
        self.mlp_norm.forward(x, residual)
        return self.mlp.forward(x, batch.lora_slots)
