"""A decoder-only transformer: embeddings, blocks of attention and an MLP with a norm before each, and a last norm."""

from collections.abc import Callable, Sequence
from ctypes import c_int64
from dataclasses import dataclass

import torch
from torch import Tensor

from headway.engine.models.layers.attention import SelfAttention
from headway.engine.models.layers.embeddings import Embeddings
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway_kernels.backend import AttentionMetadata, Backend
from headway_kernels.cpu.backend import CpuBackend, FusedLayers, projection_of
from headway_kernels.cpu.descriptors import NativeAttention, NativeLayer, address


@dataclass(frozen=True)
class RMSNorm:
    backend: Backend
    weight: Tensor
    epsilon: float

    def forward(self, x: Tensor, residual: Tensor) -> None:
        """Adds `x` to `residual`, then overwrites `x` with the normalised sum, both in place."""
        self.backend.add_rms_norm(x, residual, self.weight, self.epsilon)


@dataclass(frozen=True)
class DecoderBlock:
    attention_norm: RMSNorm
    attention: SelfAttention
    mlp_norm: RMSNorm
    mlp: GatedMLP | MixtureOfExperts

    def forward(self, x: Tensor, residual: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        """Takes the previous block's update of `residual`, and returns its own, which is still to be added."""
        qkv = self.before_attention(x, residual, cache, batch)
        return self.after_attention(self.attention.attend(qkv, cache, batch), residual, batch)

    def before_attention(self, x: Tensor, residual: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        self.attention_norm.forward(x, residual)
        return self.attention.project(x, cache, batch)

    def after_attention(self, attended: Tensor, residual: Tensor, batch: AttentionMetadata) -> Tensor:
        x = self.attention.output.forward(attended, batch.lora_slots)
        self.mlp_norm.forward(x, residual)
        return self.mlp.forward(x, batch.lora_slots)


class Decoder:
    """The `CausalLM` that is made of our layers."""

    def __init__(self, embeddings: Embeddings, blocks: Sequence[DecoderBlock], norm: RMSNorm) -> None:
        self.embeddings = embeddings
        self.blocks = blocks
        self.norm = norm
        self.fused_blocks = fuse_blocks(embeddings.backend, blocks)

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[Tensor],
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        x, residual = self.embed(token_ids)
        if self.fused_blocks:
            self.fused_blocks.run(x, c_int64(0), len(caches), batch, caches, between_layers)
        else:
            for block, cache in zip(self.blocks, caches, strict=True):
                between_layers()
                x = block.forward(x, residual, cache, batch)
        self.norm.forward(x, residual)
        return x

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self.embeddings.logits(hidden if rows.shape[0] == hidden.shape[0] else hidden.index_select(0, rows))

    def embed(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """What the first block takes: the embeddings, as the update of an empty residual."""
        x = self.embeddings.forward(token_ids)
        return x, torch.zeros_like(x)


def fuse_blocks(backend: Backend, blocks: Sequence[DecoderBlock]) -> FusedLayers | None:
    """The CPU's fast path, with the same bits as `DecoderBlock.forward`. It takes dense blocks that aren't split."""
    if not isinstance(backend, CpuBackend):
        return None
    layers = []
    for block in blocks:
        attention, mlp = block.attention, block.mlp
        if not isinstance(mlp, GatedMLP) or mlp.down.peers:
            return None
        matrices = (
            projection_of(each.matrix, each.loras) for each in (attention.qkv, attention.output, mlp.gate_up, mlp.down)
        )
        norms = address(block.attention_norm.weight), address(block.mlp_norm.weight)
        layers.append(NativeLayer(*matrices, NativeAttention(attention.constants), *norms, block.mlp_norm.epsilon))
    return backend.fuse(layers)
