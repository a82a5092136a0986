"""Loads DeepSeek's latent attention, and brings it into its absorbed form."""

import torch
from torch import Tensor

from headway.engine.models.builders.rotary import RotaryBuilder
from headway.engine.models.caches import KVSpec
from headway.engine.models.layers.latent import LatentAttention, LowRankQueries
from headway.engine.models.layers.linear import Linear
from headway.errors import StartupError
from headway_kernels.backend import MatrixStack
from headway_kernels.layers import Attention, Heads
from headway_kernels.quantized import as_float32, map_outputs

NORM_EPSILON = 1e-6  # whatever the config's, in DeepSeek's code and in transformers'


class LatentBuilder(RotaryBuilder):
    def latent_attention(self, name: str, *, scale: float, query_scales: Tensor | None = None) -> LatentAttention:
        """Its sizes come from the config, under DeepSeek's names. All ranks compute and cache the whole latent."""
        layer, config, cache = self.at(name), self.spec.config, self.spec.caches[self.index]
        assert isinstance(cache, KVSpec)
        heads, angles = cache.heads, self._rotary(config.head_dim).angles
        if angles.shape[1] != config.qk_rope_head_dim:
            raise StartupError(f"head_dim implies {angles.shape[1]} rotated dimensions, unlike qk_rope_head_dim.")
        rotated = torch.arange(config.qk_rope_head_dim)
        if config.rope_interleave:  # its pairs are neighbours, and the kernels' are half the dimensions apart
            rotated = rotated.view(-1, 2).T.flatten()
        rows = torch.cat([heads.latent + rotated, torch.arange(heads.latent)])
        key = layer.matrix("kv_a_proj_with_mqa", heads.size, self.spec.hidden_size, rows=rows)
        return LatentAttention(
            self.backend,
            layer._latent_queries(heads, rotated),
            self.linear(key, bias=config.attention_bias),
            layer.norm("kv_a_layernorm", heads.latent, NORM_EPSILON),
            *layer._up_projections(heads),
            Attention(self._partition.heads(heads), angles, scale=scale, query_scales=query_scales),
            layer._row_parallel("o_proj", heads.queries * config.v_head_dim, bias=config.attention_bias),
        )

    def _latent_queries(self, heads: Heads, rotated: Tensor) -> Linear | LowRankQueries:
        """Its outputs are the rotated parts of all heads, and then their other parts."""
        config, hidden = self.spec.config, self.spec.hidden_size
        plain, rank = config.qk_nope_head_dim, config.q_lora_rank
        width = heads.queries * (plain + len(rotated))
        own, stored = self._partition.of(width), torch.arange(width // self._partition.ranks)
        by_head = stored.view(-1, plain + len(rotated))
        rows = torch.cat([by_head[:, plain + rotated].flatten(), by_head[:, :plain].flatten()])
        if rank is None:
            return self.linear(self.matrix("q_proj", width, hidden, own, rows=rows))
        return LowRankQueries(
            self.linear(self.matrix("q_a_proj", rank, hidden), bias=config.attention_bias),
            self.norm("q_a_layernorm", rank, NORM_EPSILON),
            self.linear(self.matrix("q_b_proj", width, rank, own, rows=rows)),
        )

    def _up_projections(self, heads: Heads) -> tuple[MatrixStack, MatrixStack]:
        """For each head, the matrices that take a query into the latent's space, and an output out of it."""
        weights, plain = self.weights, self.spec.config.qk_nope_head_dim
        size = plain + self.spec.config.v_head_dim
        width = heads.queries * size
        both = weights.take(self.matrix("kv_b_proj", width, heads.latent, self._partition.of(width)))
        into, out_of = [], []
        for first in range(0, both.shape[0], size):
            keys, values = both[(slice(first, first + plain),)], both[(slice(first + plain, first + size),)]
            # Codes can't be transposed, since their groups run along the inputs.
            into.append(weights.pack_finely(as_float32(keys).T.to(weights.dtype).contiguous()))
            out_of.append(weights.pack_finely(map_outputs(values, Tensor.clone)))
        return self.backend.stack(into), self.backend.stack(out_of)
