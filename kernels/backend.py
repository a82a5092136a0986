"""The operations that a device offers to a model. Activations are flat: one row for each token of the step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

GROUP_SIZE = 32  # neighbouring inputs, whose weights for an output share a scale


@dataclass(frozen=True, slots=True)
class Matrix:
    """A layer's weights, in a layout that only the back end that packed them understands."""

    data: Tensor
    in_features: int
    out_features: int
    bias: Tensor | None = None
    scales: tuple[Tensor, Tensor] | None = None  # of quantised weights: one for each input, and one for each output
    code_bits: int | None = None  # of quantised weights


class Quantized(NamedTuple):
    """Weights as signed integers: weight[o, i] ≈ codes[o, i] * input_scales[i] * output_scales[o].

    Codes of 4 or 6 bits are also multiplied by group_scales[o, i // GROUP_SIZE].
    """

    codes: Tensor
    input_scales: Tensor
    output_scales: Tensor
    bits: int = 8
    group_scales: Tensor | None = None  # float16

    def dequantize(self) -> Tensor:
        weight = self.codes * self.input_scales * self.output_scales[:, None]
        if self.group_scales is not None:
            weight *= self.group_scales.repeat_interleave(GROUP_SIZE, dim=1)[:, : weight.shape[1]]
        return weight


Quantizer = Callable[[Tensor], Quantized]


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

    def moved(self, move: Callable[[Tensor], Tensor]) -> "AttentionMetadata":
        tensors = move(self.positions), move(self.slots), move(self.row_starts), move(self.block_tables)
        return AttentionMetadata(*tensors, self.block_size)

    def of_rows(self, rows: Tensor) -> "AttentionMetadata":
        """For only these rows, in ascending order. Some sequences may then have none."""
        tensors = self.positions[rows], self.slots[rows], torch.searchsorted(rows, self.row_starts), self.block_tables
        return AttentionMetadata(*tensors, self.block_size)


class Backend(Protocol):
    description: str
    device: torch.device  # where it expects every tensor

    def pack(self, weight: Tensor, bias: Tensor | None = None, quantize: Quantizer | None = None) -> Matrix:
        """Take in a [out, in] weight, for `linear` and `embed`. `quantize` gets its rows in their packed order."""

    def pack_gated(self, gate: Tensor, up: Tensor, quantize: Quantizer | None = None) -> Matrix:
        """Take in two weights of one shape, for `gated_linear`."""

    def bytes_per_weight(self, bits: float) -> float:
        """What one weight of so many bits costs once it is packed."""

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        """What one token costs in one layer's cache. Raises `ValueError` for heads that the back end can't take."""

    def allocate_kv(self, heads: Heads, slots: int) -> Tensor:
        """A cache in which each run of 16 slots is contiguous. Slots may be given any finite contents."""

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        """The table's rows for these tokens."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x W' + bias."""

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """silu(x G') * (x U')."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        """Adds `x` to `residual`, then overwrites `x` with the normalised sum, both in place."""

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        """Normalise and rotate queries and keys. Queries stay in `qkv`, and keys and values go to their slots."""

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        """Causal attention of the queries in `qkv`. Keys and values come from the cache alone."""
