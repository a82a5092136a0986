"""The operations that a device offers to a model. Activations are flat: one row for each token of the step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from headway_kernels.quantized import Weight

NO_ADAPTER = -1  # in place of a slot


@dataclass(frozen=True, slots=True)
class Matrix:
    """A layer's weights, in a layout that only the back end that packed them understands. It may add fields."""

    data: Tensor
    in_features: int
    out_features: int
    bias: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


class LowRank(NamedTuple):
    """A LoRA adapter's update to a matrix, which is `b @ a`. Both are on the host, and `b` includes the scale."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


class LoraSlots(Protocol):
    """The resident adapters' updates to one `Matrix`, which has parts if several weights were packed into it."""

    def pack(self, parts: Sequence[LowRank | None]) -> Any:
        """Prepares an adapter's updates, of which there is at least one, so that `put` is quick."""

    def put(self, slot: int, packed: Any) -> None:
        """Fills a slot with a result of `pack`, or with None for no update. Steps that were queued aren't affected."""

    def apply(self, x: Tensor, row_slots: Tensor) -> Tensor:
        """Each row's update by the adapter in its slot, as an `addend` for a product. `row_slots` is int64."""


@dataclass(frozen=True, slots=True)
class Heads:
    queries: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.queries // self.kv


@dataclass(frozen=True, slots=True)
class Attention:
    """The constants of one attention layer."""

    heads: Heads
    angles: Tensor  # [positions, head size]: the cosines for half a head, then the sines
    window: int | None = None  # how many tokens a query sees, itself included
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Where a step's tokens stand in their sequences and in the cache. All tensors are int64."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block_size + offset
    row_starts: Tensor  # [sequences + 1]: sequence i has the rows from row_starts[i] up to row_starts[i + 1]
    block_tables: Tensor  # [sequences, most blocks]
    block_size: int
    lora_slots: Tensor | None = None  # [tokens], if any request uses an adapter: its slot, or `NO_ADAPTER`

    def moved(self, move: Callable[[Tensor], Tensor]) -> "AttentionMetadata":
        tensors = move(self.positions), move(self.slots), move(self.row_starts), move(self.block_tables)
        return AttentionMetadata(*tensors, self.block_size, None if self.lora_slots is None else move(self.lora_slots))

    def of_rows(self, rows: Tensor) -> "AttentionMetadata":
        """For only these rows, in ascending order. Some sequences may then have none."""
        tensors = self.positions[rows], self.slots[rows], torch.searchsorted(rows, self.row_starts), self.block_tables
        return AttentionMetadata(*tensors, self.block_size, None if self.lora_slots is None else self.lora_slots[rows])


class Backend(Protocol):
    description: str
    device: torch.device  # where it expects every tensor

    def pack(self, *weights: Weight, bias: Tensor | None = None) -> Matrix:
        """One matrix for `linear`, with the outputs of all these weights, whatever their types. Or one for `embed`."""

    def pack_gated(self, gate: Weight, up: Weight) -> Matrix:
        """Take in two weights of one shape, for `gated_linear`."""

    def allocate_lora(self, inputs: int, widths: Sequence[int], slots: int, max_rank: int) -> LoraSlots:
        """Empty slots for a matrix whose parts have so many outputs. A gated one has two parts."""

    def bytes_per_weight(self, bits: float) -> float:
        """What one weight of so many bits costs once it is packed."""

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        """What one token costs in one layer's cache. Raises `ValueError` for heads that the back end can't take."""

    def allocate_kv(self, heads: Heads, slots: int) -> Tensor:
        """A cache in which each run of 16 slots is contiguous. Slots may be given any finite contents."""

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        """The table's rows for these tokens."""

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        """x W' + bias + addend."""

    def gated_linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        """silu(x G') * (x U'). The first half of the addend's columns is added to x G', and the second to x U'."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        """Adds `x` to `residual`, then overwrites `x` with the normalised sum, both in place."""

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        """Normalise and rotate queries and keys. Queries stay in `qkv`, and keys and values go to their slots."""

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        """Causal attention of the queries in `qkv`. Keys and values come from the cache alone."""
