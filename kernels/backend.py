"""The operations that a device offers to a model. Activations are flat: one row for each token of the step.

An operation's `cache` has the shape [blocks, bytes], and its rows may be any multiple of 64 bytes apart. Blocks
pass from one kind of layer to another, so whatever a sequence hasn't written may hold any bits, even a NaN's.
"""

from collections.abc import Callable, Sequence
from ctypes import c_int64
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from headway_kernels.encoder_layers import AttentionSlice, FullAttention, LayerNorm, Nonlinearity
from headway_kernels.layers import SILU, Activation, Attention, GatedDelta, Heads, Routing
from headway_kernels.metadata import AttentionMetadata
from headway_kernels.quantized import Weight


@dataclass(frozen=True, slots=True)
class Matrix:
    """A layer's weights, in a layout that only the back end that packed them understands. It may add fields."""

    data: Tensor
    in_features: int
    out_features: int
    bias: Tensor | None = None
    activation: Activation = SILU  # if it is gated

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


class MatrixStack(Protocol):
    """Matrices of one shape, such as a mixture's experts, that one launch multiplies by."""

    @property
    def nbytes(self) -> int: ...


class Experts(NamedTuple):
    """Gated MLPs of one size."""

    gate_up: MatrixStack
    down: MatrixStack


class Routes(NamedTuple):
    """Where each token goes. Both are [tokens, top_k], with its best expert first."""

    experts: Tensor  # int64
    weights: Tensor  # float32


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


class EncoderLayer(NamedTuple):
    """A layer as BERT has it, with a norm after each sum:

    x = attention_norm(x + output(attention(qkv(x))))
    x = mlp_norm(x + down(nonlinearity(up(x))))
    """

    qkv: Matrix
    attention: FullAttention
    output: Matrix
    attention_norm: LayerNorm
    up: Matrix
    nonlinearity: Nonlinearity
    down: Matrix
    mlp_norm: LayerNorm


class EncoderLayers(Protocol):
    """All layers of an encoder, ready to run."""

    def run(self, hidden: Tensor, row_starts: Tensor, passed: c_int64, end: int, check: Callable[[], None]) -> None:
        """Takes packed inputs from the layer `passed` up to the layer `end`. `hidden` and `passed` change in place.

        It calls `check` now and then: on the CPU kernels, about every millisecond. If that raises, both are left as
        they were after the last finished layer. `row_starts` is as for `Backend.attend_fully`.
        """


class Backend(Protocol):
    description: str
    device: torch.device  # where it expects every tensor

    def pack(self, *weights: Weight, bias: Tensor | None = None) -> Matrix:
        """One matrix for `linear`, with the outputs of all these weights, whatever their types. Or one for `embed`."""

    def pack_gated(self, gate: Weight, up: Weight, bias: Tensor | None = None, activation: Activation = SILU) -> Matrix:
        """Take in two weights of one shape, for `gated_linear`. The bias has the gate's part first."""

    def pack_for_encoder(self, *weights: Weight, bias: Tensor | None = None, exact: bool = False) -> Matrix:
        """Like `pack`, for products of many rows. Unless `exact`, the CPU multiplies plain weights as 16-bit integers.

        That is up to twice as quick, and about as accurate as float16.
        """

    def join_encoder_layers(self, layers: Sequence[EncoderLayer]) -> EncoderLayers:
        """Takes in layers of one width, and keeps their tensors alive."""

    def stack(self, matrices: Sequence[Matrix]) -> MatrixStack:
        """Take in packed matrices of one shape and activation. Their types may differ."""

    def allocate_lora(self, inputs: int, widths: Sequence[int], slots: int, max_rank: int) -> LoraSlots:
        """Empty slots for a matrix whose parts have so many outputs. A gated one has two parts."""

    def bytes_per_weight(self, bits: float) -> float:
        """What one weight of so many bits costs once it is packed."""

    def kv_bytes_per_slot(self, heads: Heads) -> int:
        """What one token costs in one layer's cache. Raises `ValueError` for heads that the back end can't take."""

    def allocate_cache(self, size: int) -> Tensor:
        """So many bytes, for all layers' caches."""

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        """The table's rows for these tokens."""

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        """x W' + bias + addend."""

    def gated_linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        """The activation of x G' and x U'. The first half of the addend is added to x G', and the second to x U'."""

    def activated_linear(self, x: Tensor, matrix: Matrix, nonlinearity: Nonlinearity) -> Tensor:
        """The nonlinearity of x W' + bias."""

    def linear_by_head(self, x: Tensor, stack: MatrixStack) -> Tensor:
        """Cuts each row into a head for each matrix, multiplies each head by its own, and joins the results."""

    def apply_gate(self, x: Tensor, gates: Tensor, activation: Activation) -> None:
        """Overwrites `x` with the activation of `gates` and `x`. There is a gate for each element, or for each row."""

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> Routes:
        """Scores the experts, and chooses some. Ties go to the lower number, and NaN gives different, real ones."""

    def mix_experts(self, x: Tensor, experts: Experts, routes: Routes) -> Tensor:
        """The weighted sum of each row's experts' outputs, added in float32 in the routes' order."""

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> None:
        """Adds `x` to `residual`, then overwrites `x` with the normalised sum, both in place. None counts as zeros."""

    def layer_norm(self, x: Tensor, norm: LayerNorm, residual: Tensor | None = None) -> Tensor:
        """The norm of x + residual. It changes neither."""

    def attend_fully(
        self, out: Tensor, qkv: Tensor, layer: FullAttention, row_starts: Tensor, only: AttentionSlice | None = None
    ) -> None:
        """Attention in both directions within each input, into `out`, which is [rows, the layer's width].

        `row_starts` is int64, and has each input's first row, and then the number of rows. With `only`, the rest of
        `out` stays as it is. On the CPU kernels, slices give the bits of the whole.
        """

    def rotate_and_cache(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> None:
        """Normalise and rotate queries and keys. Queries stay in `qkv`, and keys and values go to their slots."""

    def attend(self, qkv: Tensor, cache: Tensor, layer: Attention, batch: AttentionMetadata) -> Tensor:
        """Attention of the queries in `qkv`, causal unless the layer attends both ways. It reads only cached keys.

        A block that lies wholly before a sequence's windows may be another's by now, and must have no effect.
        """

    def gated_delta(self, projected: Tensor, cache: Tensor, layer: GatedDelta, batch: AttentionMetadata) -> Tensor:
        """The convolution, the gated delta rule and the gated norm. It reads and writes the batch's `states`.

        A state holds float32 exactly as the recurrence has it, so it doesn't matter where a chunk ends.
        """
