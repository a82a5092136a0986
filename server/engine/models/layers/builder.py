"""Builds layers from their names in the checkpoint, so that a family knows nothing of formats, ranks or devices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from headway.engine.models.caches import KVSpec, StateSpec
from headway.engine.models.layers.attention import SelfAttention, rotary_angles, zero_angles
from headway.engine.models.layers.delta import GatedDeltaNet
from headway.engine.models.layers.embeddings import Embeddings, VocabParallelEmbeddings
from headway.engine.models.layers.linear import GatedLinear, Linear
from headway.engine.models.layers.lora import LoraBank
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.models.layers.norm import RMSNorm
from headway.engine.models.layers.parallel import WHOLE, Communicator, Partition
from headway.engine.models.spec import ModelSpec
from headway.engine.weights.loader import MatrixRef, WeightLoader
from headway_kernels.backend import Backend, Experts, LoraSlots
from headway_kernels.layers import Attention, GatedDelta, Routing
from headway_kernels.quantized import Weight

HEAD_NAMES = ("lm_head.weight", "language_model.lm_head.weight")
MLP_NAMES = ("gate_proj", "up_proj", "down_proj")
ALL = slice(None)


@dataclass(frozen=True)
class LayerBuilder:
    """Loads the layers whose names start with `prefix`.

    With `peers`, attention and MLPs are split as in Megatron-LM: a rank has some outputs of the first matrix, and the
    same inputs of the second.
    """

    spec: ModelSpec
    weights: WeightLoader
    max_length: int
    peers: Communicator | None = None
    loras: LoraBank | None = None
    prefix: str = ""
    index: int = 0  # of the decoder's layer that it builds
    _angles: dict[bool, Tensor] = field(default_factory=dict)  # all layers share them

    @property
    def backend(self) -> Backend:
        return self.weights.backend

    @property
    def _partition(self) -> Partition:
        return self.peers.partition if self.peers else WHOLE

    def at(self, name: str) -> "LayerBuilder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def layers(self, name: str) -> list["LayerBuilder"]:
        """A builder for each of the decoder's layers, which are numbered under `name`."""
        return [replace(self.at(f"{name}.{index}"), index=index) for index in range(self.spec.layers)]

    def embeddings(self, name: str, prepare: Callable[[Tensor], Tensor] | None = None) -> Embeddings:
        """Loads the embeddings. Call it first: they are largest, and their copies then fit where layers will go."""
        spec, weights = self.spec, self.weights
        stored = self._ref(name, spec.vocab_size, spec.hidden_size, self._partition.of(spec.vocab_size))
        stored_head = replace(stored, name=next((each for each in HEAD_NAMES if each in weights), HEAD_NAMES[0]))

        def take(matrix: MatrixRef) -> Weight:
            return prepare(weights.read(matrix)) if prepare else weights.take(matrix)

        if spec.tied_embeddings and not (stored.name in weights and stored_head.name in weights):
            # safetensors stores a shared tensor once, under either of its names.
            table = head = weights.pack_finely(take(stored_head if stored_head.name in weights else stored))
        else:
            vectors = take(stored)
            table, head_vectors = weights.pack_finely(vectors), take(stored_head)
            is_shared = spec.tied_embeddings and _are_equal(head_vectors, vectors)
            head = table if is_shared else weights.pack_finely(head_vectors)
        if self.peers:
            return VocabParallelEmbeddings(self.backend, table, head, self.peers, spec.vocab_size)
        return Embeddings(self.backend, table, head)

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.backend, self._norm_weight(name, self.spec.hidden_size), self.spec.config.rms_norm_eps)

    def linear(self, *matrices: MatrixRef, bias: Tensor | None = None) -> Linear:
        """One layer with the outputs of all these matrices."""
        return Linear(self.backend, self.weights.load(*matrices, bias=bias), loras=self.lora_slots(*matrices))

    def lora_slots(self, *matrices: MatrixRef) -> LoraSlots | None:
        return self.loras.attach(*matrices) if self.loras else None

    def attention(
        self,
        name: str,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        rotary: bool = True,
        gated: bool = False,
    ) -> SelfAttention:
        layer, spec, cache, partition = self.at(name), self.spec, self.spec.caches[self.index], self._partition
        assert isinstance(cache, KVSpec)
        heads = cache.heads
        hidden, queries, keys = spec.hidden_size, heads.queries * heads.size, heads.kv * heads.size
        own_queries, own_keys = partition.of(queries), partition.kv_rows(heads)
        projections = ("q_proj", queries, own_queries), ("k_proj", keys, own_keys), ("v_proj", keys, own_keys)
        last_bias = layer._vector("o_proj.bias", hidden) if output_bias else None
        biases = [layer._vector(f"{each}.bias", size, own) for each, size, own in projections if qkv_bias]
        matrices = [layer._ref(each, size, hidden, own) for each, size, own in projections]
        if gated:  # each head's queries are followed by its gates
            by_head = torch.arange(2 * queries).view(-1, 2, heads.size)[partition.of(heads.queries)]
            matrices[0] = replace(
                layer._ref("q_proj", 2 * queries, hidden), rows=by_head.flip(1).transpose(0, 1).flatten()
            )
        qkv = self.linear(*matrices, bias=torch.cat(biases) if biases else None)
        if rotary not in self._angles:
            sizes = heads.size, self.max_length
            table = rotary_angles(spec, *sizes) if rotary else zero_angles(*sizes)
            self._angles[rotary] = table.to(self.backend.device)
        constants = Attention(
            partition.heads(heads),
            self._angles[rotary],
            cache.window,
            layer._norm_weight("q_norm", heads.size) if qk_norm else None,
            layer._norm_weight("k_norm", heads.size) if qk_norm else None,
            spec.config.rms_norm_eps,
            gated=gated,
        )
        return SelfAttention(self.backend, qkv, constants, layer._row_parallel("o_proj", queries, last_bias))

    def gated_delta(self, name: str) -> GatedDeltaNet:
        layer, hidden, cache = self.at(name), self.spec.hidden_size, self.spec.caches[self.index]
        assert isinstance(cache, StateSpec)
        heads, values = cache.heads, cache.heads.values * cache.heads.value_size
        widths = {"qkv": heads.channels, "z": values, "b": heads.values, "a": heads.values}
        inputs = self.linear(*(layer._ref(f"in_proj_{each}", width, hidden) for each, width in widths.items()))
        convolution = self.weights.small(f"{layer.prefix}conv1d.weight", (heads.channels, 1, heads.taps))
        constants = GatedDelta(
            heads,
            sum(each.heads.state_rows for each in self.spec.caches[: self.index] if isinstance(each, StateSpec)),
            convolution[:, 0].T.contiguous(),
            -layer._vector("A_log", heads.values).exp(),
            layer._vector("dt_bias", heads.values),
            layer._vector("norm.weight", heads.value_size),
            self.spec.config.rms_norm_eps,
        )
        return GatedDeltaNet(self.backend, inputs, constants, layer._row_parallel("out_proj", values))

    def mlp(self, name: str, size: int, projections: tuple[str, str, str] = MLP_NAMES) -> GatedMLP:
        layer, own = self.at(name), self._partition.of(size)
        gate, up = (layer._ref(each, size, self.spec.hidden_size, own) for each in projections[:2])
        gate_up = GatedLinear(self.backend, self.weights.load_gated(gate, up), loras=self.lora_slots(gate, up))
        return GatedMLP(gate_up, layer._row_parallel(projections[2], size))

    def experts(
        self, name: str, count: int, size: int, routing: Routing, projections: tuple[str, str, str] = MLP_NAMES
    ) -> MixtureOfExperts:
        """`count` MLPs of one `size`, and their router. They aren't split among ranks."""
        is_stacked = f"{self.prefix}mlp.experts.gate_up_proj" in self.weights
        # Tools that quantise Mixtral save it with some or all of the names that transformers gives it in memory.
        layer = replace(
            self.at("mlp" if f"{self.prefix}mlp.gate.weight" in self.weights else name), peers=None, loras=None
        )
        if f"{layer.prefix}experts.0.{MLP_NAMES[0]}.weight" in self.weights:
            projections = MLP_NAMES
        routes = self.weights.take(layer._ref("gate", count, self.spec.hidden_size))
        one_by_one = (layer.mlp(f"experts.{number}", size, projections) for number in range(count))
        experts = list(layer._stacked_experts(count, size) if is_stacked else one_by_one)
        gate_ups, downs = [each.gate_up.matrix for each in experts], [each.down.matrix for each in experts]
        stacks = Experts(self.backend.stack(gate_ups), self.backend.stack(downs))
        return MixtureOfExperts(self.backend, self.weights.pack_finely(routes), routing, stacks)

    def _stacked_experts(self, count: int, size: int) -> Iterator[GatedMLP]:
        """Loads experts from two tensors for all of them, as transformers holds them and some trainers save them."""
        weights, hidden = self.weights, self.spec.hidden_size
        gate_ups = weights.take_stacked(MatrixRef(f"{self.prefix}experts.gate_up_proj", (count, 2 * size, hidden)))
        downs = weights.take_stacked(MatrixRef(f"{self.prefix}experts.down_proj", (count, hidden, size)))
        for gate_up, down in zip(gate_ups, downs, strict=True):
            packed = weights.pack_gated(gate_up[(slice(size),)], gate_up[(slice(size, None),)])
            yield GatedMLP(GatedLinear(self.backend, packed), Linear(self.backend, weights.pack(down)))

    def _row_parallel(self, name: str, inputs: int, bias: Tensor | None = None) -> Linear:
        """A linear layer whose inputs are split among ranks. Their outputs add up, so only rank 0 has the bias."""
        stored = self._ref(name, self.spec.hidden_size, inputs, ALL, self._partition.of(inputs))
        return replace(self.linear(stored, bias=bias if self._partition.rank == 0 else None), peers=self.peers)

    def _norm_weight(self, name: str, size: int) -> Tensor:
        return self._vector(f"{name}.weight", size) + self.spec.family.norm_offset

    def _ref(self, name: str, rows: int, columns: int, *own: slice) -> MatrixRef:
        return MatrixRef(f"{self.prefix}{name}.weight", (rows, columns), own)

    def _vector(self, name: str, size: int, *own: slice) -> Tensor:
        return self.weights.vector(self.prefix + name, size, own)


def _are_equal(one: Weight, other: Weight) -> bool:
    return isinstance(one, Tensor) and isinstance(other, Tensor) and torch.equal(one, other)
