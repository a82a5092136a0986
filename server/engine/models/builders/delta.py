"""Loads gated delta layers."""

import torch
from torch import Tensor

from headway.engine.models.builders.base import BaseBuilder
from headway.engine.models.caches import StateSpec
from headway.engine.models.layers.delta import GatedDeltaNet
from headway.engine.weights.loader import MatrixRef
from headway_kernels.layers import DeltaHeads, GatedDelta


class DeltaBuilder(BaseBuilder):
    def gated_delta(self, name: str, *, by_key_head: bool = False) -> GatedDeltaNet:
        """Its heads come from the family's `StateSpec`.

        With `by_key_head`, the checkpoint has two input matrices that go head by head, and otherwise four.
        """
        layer, cache = self.at(name), self.spec.caches[self.index]
        *earlier, own = map(self._partition.cache, self.spec.caches[: self.index + 1])
        assert isinstance(cache, StateSpec)
        assert isinstance(own, StateSpec)
        heads, own_values = cache.heads, self._partition.of(cache.heads.values)
        inputs = self.linear(*(layer._inputs_by_key_head(heads) if by_key_head else layer._inputs_by_kind(heads)))
        convolution = self.weights.small(f"{layer.prefix}conv1d.weight", (heads.channels, 1, heads.taps))
        constants = GatedDelta(
            own.heads,
            first_row=sum(each.heads.state_rows for each in earlier if isinstance(each, StateSpec)),
            convolution=convolution[self._own_channels(heads), 0].T.contiguous(),
            decay_rates=-layer.vector("A_log", heads.values, own_values).exp(),
            decay_biases=layer.vector("dt_bias", heads.values, own_values),
            norm=layer.vector("norm.weight", heads.value_size),
            epsilon=self.spec.config.rms_norm_eps,
        )
        output = layer._row_parallel("out_proj", heads.values * heads.value_size)
        return GatedDeltaNet(self.backend, inputs, constants, output)

    def _own_channels(self, heads: DeltaHeads) -> Tensor:
        """This rank's queries, keys and values."""
        keys = heads.keys * heads.key_size
        kinds = torch.arange(heads.channels).tensor_split([keys, 2 * keys])
        return torch.cat([each[self._partition.of(len(each))] for each in kinds])

    def _inputs_by_kind(self, heads: DeltaHeads) -> list[MatrixRef]:
        hidden, widths = (
            self.spec.hidden_size,
            {"z": heads.values * heads.value_size, "b": heads.values, "a": heads.values},
        )
        channels = self.matrix("in_proj_qkv", heads.channels, hidden, rows=self._own_channels(heads))
        others = (
            self.matrix(f"in_proj_{each}", size, hidden, self._partition.of(size)) for each, size in widths.items()
        )
        return [channels, *others]

    def _inputs_by_key_head(self, heads: DeltaHeads) -> list[MatrixRef]:
        def sorted_by_kind(name: str, *sizes: int) -> MatrixRef:
            width = heads.keys * sum(sizes)
            kinds = torch.arange(width // self._partition.ranks).view(-1, sum(sizes)).split(list(sizes), dim=1)
            rows = torch.cat([each.flatten() for each in kinds])
            return self.matrix(name, width, self.spec.hidden_size, self._partition.of(width), rows=rows)

        group = heads.values // heads.keys
        keys, values = heads.key_size, group * heads.value_size
        return [sorted_by_kind("in_proj_qkvz", keys, keys, values, values), sorted_by_kind("in_proj_ba", group, group)]
