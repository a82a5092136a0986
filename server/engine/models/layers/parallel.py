"""Tensor parallelism as the layers see it: which part of a model a rank holds, and how it reaches the other ranks."""

from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from headway.engine.models.caches import CacheSpec, KVSpec, StateSpec
from headway.engine.models.spec import ModelSpec
from headway_kernels.layers import Heads


@dataclass(frozen=True)
class Partition:
    """One rank's share of a model: some heads, some of each MLP's width, and some of the vocabulary."""

    rank: int
    ranks: int

    def of(self, size: int) -> slice:
        """This rank's run of so many rows. The ranks' runs differ in length by one at most."""
        return slice(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def heads(self, whole: Heads) -> Heads:
        return replace(whole, queries=whole.queries // self.ranks, kv=max(1, whole.kv // self.ranks))

    def cache(self, whole: CacheSpec) -> CacheSpec:
        if isinstance(whole, KVSpec):
            return replace(whole, heads=self.heads(whole.heads))
        heads = whole.heads
        return StateSpec(replace(heads, keys=heads.keys // self.ranks, values=heads.values // self.ranks))

    def kv_rows(self, whole: Heads) -> slice:
        """Where KV heads are fewer than ranks, neighbours hold the same one."""
        first = self.of(whole.kv).start
        return slice(first * whole.size, (first + self.heads(whole).kv) * whole.size)

    def divides(self, cache: CacheSpec) -> bool:
        """Whether the ranks can share this layer's heads evenly."""
        if isinstance(cache, StateSpec):
            return cache.heads.keys % self.ranks == 0
        return cache.heads.queries % self.ranks == 0 and 0 in (cache.heads.kv % self.ranks, self.ranks % cache.heads.kv)

    def weight_count(self, spec: ModelSpec, whole_count: int) -> int:
        """About how many this rank holds. Of the matrices that several ranks have, only keys and values count so."""
        layers = (each.heads for each in spec.caches if isinstance(each, KVSpec) and each.source is None)
        copied_rows = sum(
            (self.ranks * self.heads(each).cached_vectors - each.cached_vectors) * each.size for each in layers
        )
        return (whole_count + copied_rows * spec.hidden_size) // self.ranks


WHOLE = Partition(rank=0, ranks=1)


class Communicator(Protocol):
    """The collective operations among ranks. Every rank must make the same calls in the same order."""

    partition: Partition

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x` on rank 0, and nothing on the others."""

    def all_reduce(self, x: Tensor) -> None:
        """Overwrite `x` with the sum of every rank's."""
