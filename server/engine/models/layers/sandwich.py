"""Gemma 4's decoder, whose blocks have a norm both before and after each part.

Besides the back end's operations it only adds and multiplies elements, so its bits don't depend on the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headway.engine.models.image_tokens import mask_placeholders, place_features
from headway.engine.models.layers.attention import SelfAttention
from headway.engine.models.layers.embeddings import Embeddings
from headway.engine.models.layers.linear import Linear
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.models.layers.norm import RMSNorm
from headway_kernels.layers import GELU_TANH, Activation
from headway_kernels.metadata import AttentionMetadata, LayerCache


@dataclass(frozen=True)
class LayerInputs:
    """Computes a short input for each layer: partly looked up, and partly projected from the token's embedding."""

    embeddings: Embeddings
    projection: Linear
    norm: RMSNorm
    placeholder_id: int  # the token that is looked up for an image's placeholders

    def forward(self, token_ids: Tensor, x: Tensor, batch: AttentionMetadata) -> Sequence[Tensor]:
        size, inputs = len(self.norm.weight), self.projection.forward(x, batch.lora_slots).mul_(x.shape[1] ** -0.5)
        self.norm.forward(inputs.view(-1, size))
        inputs.add_(self.embeddings.forward(mask_placeholders(token_ids, batch, self.placeholder_id))).mul_(0.5**0.5)
        return inputs.view(len(x), -1, size).transpose(0, 1).contiguous().unbind()


@dataclass(frozen=True)
class LayerInputGate:
    """Lets a part of a layer's own input into the residual."""

    gate: Linear
    output: Linear
    norm: RMSNorm

    def forward(self, own_input: Tensor, residual: Tensor, lora_slots: Tensor | None) -> Tensor:
        self.gate.backend.apply_gate(own_input, self.gate.forward(residual, lora_slots), GELU_TANH)
        self.norm.forward(x := self.output.forward(own_input, lora_slots))
        return x


@dataclass(frozen=True)
class SideMixture:
    """A mixture of experts beside an MLP. Their outputs are normalised apart, and then added."""

    mlp_output_norm: RMSNorm
    router_norm: RMSNorm
    input_norm: RMSNorm
    mixture: MixtureOfExperts
    output_norm: RMSNorm

    def add_to(self, mlp_output: Tensor, residual: Tensor) -> None:
        x = self.mixture.forward(self.input_norm.of(residual), router_input=self.router_norm.of(residual))
        self.output_norm.forward(x)
        self.mlp_output_norm.forward(mlp_output)
        mlp_output += x


@dataclass(frozen=True)
class SandwichBlock:
    attention_norm: RMSNorm
    attention: SelfAttention
    attention_output_norm: RMSNorm
    mlp_norm: RMSNorm
    mlp: GatedMLP
    mixture: SideMixture | None
    mlp_output_norm: RMSNorm
    input_gate: LayerInputGate | None
    scale: float

    def forward(self, residual: Tensor, own_input: Tensor | None, cache: Tensor, batch: AttentionMetadata) -> None:
        """Updates `residual` in place."""
        projected = self.attention.project(self.attention_norm.of(residual), cache, batch)
        x = self.attention.finish(self.attention.mix(projected, cache, batch), batch)
        self.attention_output_norm.forward(x)

        self.mlp_norm.forward(x, residual)
        x = self.mlp.forward(x, batch.lora_slots)
        if self.mixture:
            self.mixture.add_to(x, residual)
        self.mlp_output_norm.forward(x)
        residual += x

        if self.input_gate:
            assert own_input is not None
            residual += self.input_gate.forward(own_input, residual, batch.lora_slots)
        residual *= self.scale


@dataclass(frozen=True)
class SandwichDecoder:
    """A `CausalLM`."""

    embeddings: Embeddings
    layer_inputs: LayerInputs | None
    blocks: Sequence[SandwichBlock]
    norm: RMSNorm
    softcap: float | None  # of the logits

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[LayerCache],
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        x = self.embeddings.forward(token_ids)
        place_features(x, batch)
        inputs = self.layer_inputs.forward(token_ids, x, batch) if self.layer_inputs else [None] * len(caches)
        for block, own_input, cache in zip(self.blocks, inputs, caches, strict=True):
            between_layers()
            block.forward(x, own_input, cache.memory, batch.in_table(cache.table))
        self.norm.forward(x)
        return x

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        logits = self.embeddings.logits(hidden.index_select(0, rows))
        if not (cap := self.softcap):
            return logits
        # tanh(x) is 2 sigmoid(2 x) - 1, whose subtraction needs float32. torch's own tanh depends on the batch.
        capped = torch.full_like(logits, 2 * cap, dtype=torch.float32)
        self.embeddings.backend.apply_gate(capped, logits.float(), Activation(slope=2 / cap, only_sigmoid=True))
        return capped.sub_(cap)
