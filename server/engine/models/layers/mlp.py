"""The feed-forward layers: a gated MLP, and a mixture of experts that are such MLPs."""

from dataclasses import dataclass

from torch import Tensor

from headway.engine.models.layers.linear import GatedLinear, Linear
from headway.engine.models.layers.parallel import Communicator
from headway_kernels.backend import Backend, Experts, Matrix
from headway_kernels.layers import SIGMOID, Routing


@dataclass(frozen=True)
class GatedMLP:
    gate_up: GatedLinear
    down: Linear

    def forward(self, x: Tensor, lora_slots: Tensor | None = None) -> Tensor:
        return self.down.forward(self.gate_up.forward(x, lora_slots), lora_slots)


@dataclass(frozen=True)
class MixtureOfExperts:
    """Sends each token to the experts that the router scores best, and to a `shared` one, and adds their outputs.

    With `peers`, each rank has a part of every expert's width. Adapters change only the shared expert.
    """

    backend: Backend
    router: Matrix
    routing: Routing
    experts: Experts
    shared: GatedMLP | None = None
    shared_gate: Matrix | None = None  # the sigmoid of its one output scales the shared expert's
    peers: Communicator | None = None

    def forward(self, x: Tensor, lora_slots: Tensor | None = None, router_input: Tensor | None = None) -> Tensor:
        routes = self.backend.route(x if router_input is None else router_input, self.router, self.routing)
        output = self.backend.mix_experts(x, self.experts, routes)
        if self.shared:
            shared = self.shared.forward(x, lora_slots)
            if self.shared_gate:
                self.backend.apply_gate(shared, self.backend.linear(x, self.shared_gate), SIGMOID)
            output += shared
        if self.peers:
            self.peers.all_reduce(output)
        return output
