"""The gated delta layer, which has a recurrent state where attention has keys and values."""

from dataclasses import dataclass

from torch import Tensor

from headway.engine.models.layers.linear import Linear
from headway_kernels.backend import Backend
from headway_kernels.layers import GatedDelta
from headway_kernels.metadata import AttentionMetadata


@dataclass(frozen=True)
class GatedDeltaNet:
    """A `Mixer`."""

    backend: Backend
    inputs: Linear
    constants: GatedDelta
    output: Linear

    def project(self, x: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        return self.inputs.forward(x, batch.lora_slots)

    def mix(self, projected: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        return self.backend.gated_delta(projected, cache, self.constants, batch)

    def finish(self, mixed: Tensor, batch: AttentionMetadata) -> Tensor:
        return self.output.forward(mixed, batch.lora_slots)
