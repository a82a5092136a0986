"""Which part of a model a rank holds."""

from dataclasses import dataclass

from headway.engine.models.families import FAMILIES
from headway.engine.models.spec import ModelSpec
from headway.errors import StartupError
from headway_kernels.backend import Heads


@dataclass(frozen=True)
class Part:
    rank: int
    ranks: int

    def of(self, size: int) -> slice:
        """Its run of so many rows. The ranks' runs differ in length by one at most."""
        return slice(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def heads(self, whole: Heads) -> Heads:
        return Heads(whole.queries // self.ranks, max(1, whole.kv // self.ranks), whole.size)

    def kv_rows(self, whole: Heads) -> slice:
        """Where KV heads are fewer than ranks, neighbours hold the same one."""
        first = self.of(whole.kv).start
        return slice(first * whole.size, (first + self.heads(whole).kv) * whole.size)

    def weight_count(self, spec: ModelSpec, whole_count: int) -> int:
        copied_heads = self.ranks * self.heads(spec.heads).kv - spec.heads.kv
        return (whole_count + 2 * spec.layers * copied_heads * spec.heads.size * spec.hidden_size) // self.ranks


WHOLE = Part(rank=0, ranks=1)


def check_divisible(spec: ModelSpec, ranks: int) -> None:
    if ranks > 1 and not spec.family.native:
        native = ", ".join(name for name, family in FAMILIES.items() if family.native)
        raise StartupError(
            f"--tensor-parallel-size must be 1 for models of type {spec.config.model_type!r}. "
            f"These can be split: {native}."
        )
    queries, kv = spec.heads.queries, spec.heads.kv
    sizes = [size for size in range(1, queries + 1) if queries % size == 0 and 0 in (kv % size, size % kv)]
    if ranks not in sizes:
        raise StartupError(
            f"--tensor-parallel-size {ranks} doesn't divide the model's {queries} query heads and {kv} KV heads. "
            f"These sizes do: {', '.join(map(str, sizes))}."
        )
