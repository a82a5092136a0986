"""DeepSeek's multi-head latent attention, which caches one short vector for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headway.engine.models.layers.linear import Linear
from headway.engine.models.layers.norm import RMSNorm
from headway_kernels.backend import Backend, MatrixStack
from headway_kernels.layers import Attention
from headway_kernels.metadata import AttentionMetadata


@dataclass(frozen=True)
class LowRankQueries:
    """Two projections with a norm between them."""

    down: Linear
    norm: RMSNorm
    up: Linear

    def forward(self, x: Tensor, lora_slots: Tensor | None) -> Tensor:
        self.norm.forward(x := self.down.forward(x, lora_slots))
        return self.up.forward(x, lora_slots)


@dataclass(frozen=True)
class LatentAttention:
    """A `Mixer`, in the absorbed form.

    A head's keys and values are linear in the latent, so they are never computed. Each query goes into the latent's
    space instead, where all heads attend to the same vectors, and each output comes back from there.
    """

    backend: Backend
    queries: Linear | LowRankQueries  # the rotated parts of all heads, and then their other parts
    key: Linear  # its rotated part, and then the latent
    latent_norm: RMSNorm
    into_latent: MatrixStack
    out_of_latent: MatrixStack
    constants: Attention
    output: Linear

    def project(self, x: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        heads = self.constants.heads
        rotated = heads.size - heads.latent
        queries, key = self.queries.forward(x, batch.lora_slots), self.key.forward(x, batch.lora_slots)
        rotated_queries, other_queries = queries.tensor_split([heads.queries * rotated], dim=1)
        absorbed = self.backend.linear_by_head(
            other_queries.clone(memory_format=torch.contiguous_format), self.into_latent
        )

        vectors = x.new_empty(len(x), heads.queries + 1, heads.size)  # the queries, and then the key
        vectors[:, :-1, :rotated] = rotated_queries.unflatten(1, (heads.queries, -1))
        vectors[:, :-1, rotated:] = absorbed.unflatten(1, (heads.queries, -1))
        vectors[:, -1, :rotated] = key[:, :rotated]
        vectors[:, -1, rotated:] = self.latent_norm.of(key[:, rotated:])
        self.backend.rotate_and_cache(projected := vectors.flatten(1), cache, self.constants, batch)
        return projected

    def mix(self, projected: Tensor, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        return self.backend.attend(projected, cache, self.constants, batch)

    def finish(self, mixed: Tensor, batch: AttentionMetadata) -> Tensor:
        return self.output.forward(self.backend.linear_by_head(mixed, self.out_of_latent), batch.lora_slots)
