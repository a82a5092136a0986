"""Linear layers. Their matrices come packed from a `WeightLoader`, so they are the same for every weight format."""

from dataclasses import dataclass

from torch import Tensor

from headway.engine.models.layers.parallel import Communicator
from headway_kernels.backend import Backend, LoraSlots, Matrix


@dataclass(frozen=True)
class Linear:
    """x W' + bias. With `peers` it is row-parallel: each rank has some of the inputs, and their outputs are summed.

    With `loras`, each row also gets the update of the adapter that `lora_slots` names for it.
    """

    backend: Backend
    matrix: Matrix
    peers: Communicator | None = None
    loras: LoraSlots | None = None

    def forward(self, x: Tensor, lora_slots: Tensor | None = None) -> Tensor:
        output = self.backend.linear(x, self.matrix, self._updates(x, lora_slots))
        if self.peers:
            self.peers.all_reduce(output)
        return output

    def _updates(self, x: Tensor, lora_slots: Tensor | None) -> Tensor | None:
        return None if self.loras is None or lora_slots is None else self.loras.apply(x, lora_slots)


class GatedLinear(Linear):
    """silu(x G') * (x U'), with both matrices packed as one."""

    def forward(self, x: Tensor, lora_slots: Tensor | None = None) -> Tensor:
        return self.backend.gated_linear(x, self.matrix, self._updates(x, lora_slots))
