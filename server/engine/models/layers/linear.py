"""Linear layers. Their matrices come packed from a `WeightLoader`, so they are the same for every weight format."""

from dataclasses import dataclass

from torch import Tensor

from headway.engine.models.layers.parallel import Communicator
from headway_kernels.backend import Backend, Matrix


@dataclass(frozen=True)
class Linear:
    """x W' + bias. With `peers` it is row-parallel: each rank has some of the inputs, and their outputs are summed."""

    backend: Backend
    matrix: Matrix
    peers: Communicator | None = None

    def forward(self, x: Tensor) -> Tensor:
        output = self.backend.linear(x, self.matrix)
        if self.peers:
            self.peers.all_reduce(output)
        return output


class GatedLinear(Linear):
    """silu(x G') * (x U'), with both matrices packed as one."""

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.gated_linear(x, self.matrix)
