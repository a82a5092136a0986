"""Loads MLPs and mixtures of experts. A rank has a part of the width of each MLP, and of each expert."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from headway.engine.models.builders.base import ALL, BaseBuilder
from headway.engine.models.layers.linear import GatedLinear
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.weights.loader import MatrixRef
from headway.engine.weights.tensors import CheckpointTensors
from headway_kernels.backend import Experts, Matrix
from headway_kernels.layers import SILU, Activation, Routing
from headway_kernels.quantized import Weight, map_outputs

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_PROJECTIONS = ("w1", "w3", "w2")


class Stacks(NamedTuple):
    """How a checkpoint holds all experts of a layer in two tensors. By default, as transformers does in memory."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False
    interleaved: bool = False  # the outputs of the gate and of the up projection alternate


PLAIN_STACKS = Stacks()


class Expert(NamedTuple):
    """This rank's part of one expert, before it is packed."""

    gate: Weight
    up: Weight
    down: Weight
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class MlpBuilder(BaseBuilder):
    def mlp(self, name: str, size: int, activation: Activation = SILU) -> GatedMLP:
        layer, weights, own = self.at(name), self.weights, self._partition.of(size)
        gate, up = (layer.matrix(each, size, self.spec.hidden_size, own) for each in PROJECTIONS[:2])
        packed = weights.pack_gated(weights.take(gate), weights.take(up), activation=activation)
        gate_up = GatedLinear(self.backend, packed, loras=self._lora_slots(gate, up))
        return GatedMLP(gate_up, layer._row_parallel(PROJECTIONS[2], size))

    def mixture(
        self,
        router: Matrix,
        routing: Routing,
        experts: Experts,
        shared: GatedMLP | None = None,
        shared_gate: Matrix | None = None,
    ) -> MixtureOfExperts:
        if shared:  # the ranks add up its outputs along with the other experts'
            shared = replace(shared, down=replace(shared.down, peers=None))
        return MixtureOfExperts(self.backend, router, routing, experts, shared, shared_gate, self.peers)

    def router(self, name: str, experts: int, *, bias: bool = False) -> Matrix:
        """It is never rounded: it is small, and its errors would send tokens to other experts."""
        stored = self.matrix(name, experts, self.spec.hidden_size)
        return self.backend.pack(self.weights.take(stored), bias=self._bias_of(stored) if bias else None)

    def experts(
        self, count: int, size: int, activation: Activation = SILU, *, bias: bool = False, stacks: Stacks = PLAIN_STACKS
    ) -> Experts:
        """`count` MLPs of one `size`. The checkpoint may have them one by one under `experts`, or as stacks."""
        found = next((each for each in (stacks, PLAIN_STACKS) if self.prefix + each.gate_up in self.weights), None)
        if found and self._are_transposed(found, count, size):
            found = found._replace(transposed=True)
        gate_ups, downs = [], []
        for each in self._stacked(count, size, bias, found) if found else self._one_by_one(count, size, bias):
            gate_ups.append(self.weights.pack_gated(each.gate, each.up, each.gate_up_bias, activation))
            downs.append(self.weights.pack(each.down, bias=each.down_bias))
        return Experts(self.backend.stack(gate_ups), self.backend.stack(downs))

    def _are_transposed(self, stacks: Stacks, count: int, size: int) -> bool:
        """Qwen3-VL's were published so, and transformers saves them the other way under the same names."""
        source, hidden = self.weights.source, self.spec.hidden_size
        shapes = {stacks.gate_up: (count, hidden, 2 * size), stacks.down: (count, size, hidden)}
        return isinstance(source, CheckpointTensors) and all(
            source.shape_of(self.prefix + name) == shape for name, shape in shapes.items()
        )

    def _one_by_one(self, count: int, size: int, bias: bool) -> Iterator[Expert]:
        hidden, own, take = self.spec.hidden_size, self._partition.of(size), self.weights.take
        names = NUMBERED_PROJECTIONS if self.has(f"experts.0.{NUMBERED_PROJECTIONS[0]}") else PROJECTIONS
        for number in range(count):
            gate, up = (self.matrix(f"experts.{number}.{each}", size, hidden, own) for each in names[:2])
            down = self.matrix(f"experts.{number}.{names[2]}", hidden, size, ALL, own)
            biases = (self._bias_of(gate, up), self._added_once(self._bias_of(down))) if bias else ()
            yield Expert(take(gate), take(up), take(down), *biases)

    def _stacked(self, count: int, size: int, bias: bool, stacks: Stacks) -> Iterator[Expert]:
        weights, hidden, own = self.weights, self.spec.hidden_size, self._partition.of(size)
        if stacks.interleaved:
            gate, up = slice(2 * own.start, 2 * own.stop, 2), slice(2 * own.start + 1, 2 * own.stop, 2)
        else:
            gate, up = own, slice(size + own.start, size + own.stop)
        gate_ups = MatrixRef(self.prefix + stacks.gate_up, (count, 2 * size, hidden), transposed=stacks.transposed)
        downs = MatrixRef(self.prefix + stacks.down, (count, hidden, size), transposed=stacks.transposed)
        biases = [weights.small(f"{each.name}_bias", each.shape[:2]) for each in (gate_ups, downs) if bias]
        matrices = zip(weights.take_stacked(gate_ups), weights.take_stacked(downs), strict=True)
        for number, (gate_up, down) in enumerate(matrices):
            expert = Expert(_part(gate_up, gate), _part(gate_up, up), _part(down, ALL, own))
            if biases:
                first, last = (each[number] for each in biases)
                own_first = torch.cat([first[gate], first[up]])
                expert = expert._replace(gate_up_bias=own_first, down_bias=self._added_once(last.clone()))
            yield expert


def _part(weight: Weight, *index: slice) -> Weight:
    return map_outputs(weight[index], Tensor.contiguous)
