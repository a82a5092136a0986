"""Loads attention with grouped queries, in all its variants."""

from dataclasses import replace

import torch
from torch import Tensor

from headway.engine.models.builders.rotary import RotaryBuilder
from headway.engine.models.caches import KVSpec
from headway.engine.models.layers.attention import SelfAttention
from headway.engine.weights.loader import MatrixRef
from headway_kernels.layers import Attention, Heads


class AttentionBuilder(RotaryBuilder):
    def attention(
        self,
        name: str,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        value_norm: bool = False,
        rotary: bool = True,
        gated: bool = False,
        sinks: bool = False,
        keys_as_values: bool = False,
        scale: float | None = None,
        query_scales: Tensor | None = None,
        sections: tuple[int, int] | None = None,
    ) -> SelfAttention:
        """Its heads, its window and whose keys it reads come from the family's `KVSpec`. See `Attention` for more."""
        layer, cache = self.at(name), self.spec.caches[self.index]
        assert isinstance(cache, KVSpec)
        heads, shares_kv = cache.heads, cache.source is not None
        angles, order = self._rotary(heads.size, rotates=rotary)

        def norm(name: str) -> Tensor:
            weight = layer._norm_weight(name, heads.size)
            return weight if order is None else weight[order]

        matrices = [layer._queries(heads, order, gated=gated)]
        if shares_kv:
            layer.skip("k_proj", "v_proj", "k_norm")  # published checkpoints still have them
        else:
            matrices += layer._keys_and_values(heads, order, keys_as_values=keys_as_values)
        qkv = self.linear(*matrices, bias=qkv_bias)
        constants = Attention(
            self._partition.heads(heads),
            angles,
            cache.window,
            query_norm=norm("q_norm") if qk_norm else None,
            key_norm=norm("k_norm") if qk_norm and not shares_kv else None,
            epsilon=self.spec.config.rms_norm_eps,
            scale=scale,
            query_scales=query_scales,
            sinks=layer.vector("sinks", heads.queries, self._partition.of(heads.queries)) if sinks else None,
            value_norm=value_norm,
            gated=gated,
            shares_kv=shares_kv,
            both_ways=cache.both_ways,
            sections=sections,
        )
        output = layer._row_parallel("o_proj", heads.queries * heads.size, bias=output_bias)
        return SelfAttention(self.backend, qkv, constants, output)

    def _queries(self, heads: Heads, order: Tensor | None, *, gated: bool) -> MatrixRef:
        width = heads.queries * heads.size * (1 + gated)
        matrix = self.matrix("q_proj", width, self.spec.hidden_size, self._partition.of(width))
        if order is None and not gated:
            return matrix
        # In the checkpoint, each head's queries are followed by its gates. The kernels take all gates first.
        queries, *gates = torch.arange(width // self._partition.ranks).view(-1, 1 + gated, heads.size).unbind(1)
        return replace(matrix, rows=torch.cat([*gates, queries if order is None else queries[:, order]]).flatten())

    def _keys_and_values(self, heads: Heads, order: Tensor | None, *, keys_as_values: bool) -> list[MatrixRef]:
        own = self._partition.kv_rows(heads)
        keys, values = (self.matrix(f"{each}_proj", heads.kv * heads.size, self.spec.hidden_size, own) for each in "kv")
        stored = torch.arange(own.stop - own.start)
        rows = stored if order is None else stored.view(-1, heads.size)[:, order].flatten()
        if keys_as_values:
            return [replace(keys, rows=torch.cat([rows, stored]))]
        return [keys if order is None else replace(keys, rows=rows), values]
