"""The native kernels' arguments, laid out as their C++ structs. They hold addresses, and keep no tensor alive."""

from collections.abc import Sequence
from ctypes import Structure, addressof, c_float, c_int8, c_int32, c_int64, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from headway_kernels.backend import Matrix, MatrixStack
from headway_kernels.layers import SILU, UNIT_EPSILON, Activation, Attention, GatedDelta, Routing
from headway_kernels.metadata import AttentionMetadata

FACTOR_TYPES = torch.int8, torch.float16, torch.bfloat16, torch.float32
ENDLESS_RUN = 1 << 40


class Layout(IntEnum):
    """How weights are stored: see `Matrix::with_weights`. A short group has 16 terms, and the others 32."""

    BFLOAT16, FLOAT16, FLOAT32, FP8, INT8 = range(5)
    BITS_4, BITS_5, BITS_6, BITS_6_SHORT, BITS_8, TABLE, TABLE_SHORT = range(5, 12)
    INT16 = 12


class Role(IntEnum):
    """What a part's sums are: see `Matrix::Role`."""

    PLAIN, GATES_AND_UPS, UPS = range(3)


class PackedFactor(NamedTuple):
    values: Tensor  # [pairs of panels, runs, 32 columns]
    run: int  # groups


@dataclass(frozen=True)
class Part:
    """Some outputs of a matrix, in one layout. native/products/matrix.h describes the fields."""

    weights: Tensor
    layout: Layout
    depth: int
    columns: int
    order: Tensor | None = None
    term_scales: Tensor | None = None
    column_scales: Tensor | None = None
    group_terms: int = 0
    zero_point: int = 0
    table: tuple[int, ...] = ()
    scales: tuple[PackedFactor, ...] = ()
    offsets: tuple[PackedFactor, ...] = ()
    role: Role = Role.PLAIN

    @property
    def nbytes(self) -> int:
        vectors = (each for each in (self.order, self.term_scales, self.column_scales) if each is not None)
        return sum(each.nbytes for each in (self.weights, *vectors, *(f.values for f in self.scales + self.offsets)))


@dataclass(frozen=True, slots=True, kw_only=True)
class PackedMatrix(Matrix):
    """The CPU kernels' `Matrix`. It keeps alive all that `native` points at."""

    parts: Sequence[Part]
    native: "NativeMatrix"

    @staticmethod
    def of(
        parts: Sequence[Part], inputs: int, bias: Tensor | None = None, activation: Activation = SILU
    ) -> "PackedMatrix":
        outputs = sum(each.columns for each in parts if each.role != Role.UPS)
        bias = None if bias is None else bias.float().contiguous()
        native = NativeMatrix(parts, inputs, bias, activation)
        return PackedMatrix(parts[0].weights, inputs, outputs, bias, activation, parts=parts, native=native)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.parts)


class PackedStack:
    """The CPU kernels' `MatrixStack`. Its matrices stay where they were packed."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        if len({(each.in_features, each.out_features) for each in matrices}) != 1:
            raise ValueError("The matrices of a stack must have one shape.")
        self.matrices = [packed(each) for each in matrices]
        self.out_features = matrices[0].out_features
        self._addresses = (c_void_p * len(matrices))(*(addressof(each.native) for each in self.matrices))
        alike = all(_round_alike(self.matrices[0], each) for each in self.matrices)
        self.native = NativeStack(addressof(self._addresses), len(matrices), alike)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.matrices)


def _round_alike(one: PackedMatrix, other: PackedMatrix) -> bool:
    """Whether both round their inputs to the same integers."""
    (first, *later), (second, *others) = one.parts, other.parts
    if later or others or first.layout < Layout.INT8:
        return False
    vectors = (first.order, second.order), (first.term_scales, second.term_scales)
    same_vectors = all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in vectors)
    return same_vectors and (first.layout, first.zero_point) == (second.layout, second.zero_point)


def packed(matrix: Matrix) -> PackedMatrix:
    assert isinstance(matrix, PackedMatrix)
    return matrix


def stacked(stack: MatrixStack) -> PackedStack:
    assert isinstance(stack, PackedStack)
    return stack


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"The CPU kernels need a contiguous {dtype} tensor, not this one of {tensor.dtype}.")
    return tensor.data_ptr()


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class NativeFactor(Structure):
    _fields_ = (*_fields(c_void_p, "values"), *_fields(c_int64, "type count run"))

    def __init__(self, factor: PackedFactor | None) -> None:
        if factor:
            values = factor.values
            super().__init__(values.data_ptr(), FACTOR_TYPES.index(values.dtype), values.shape[1], factor.run)
        else:
            super().__init__(run=ENDLESS_RUN)


class NativeActivation(Structure):
    _fields_ = (*_fields(c_float, "slope cubic offset limit"), *_fields(c_int32, "only_sigmoid"))

    def __init__(self, activation: Activation) -> None:
        numbers = activation.slope, activation.cubic, activation.offset, activation.limit
        super().__init__(*numbers, activation.only_sigmoid)


class NativeMatrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights next bias order term_scales column_scales"),
        *_fields(c_int64, "layout inputs depth columns group_terms zero_point first_sum role"),
        *_fields(NativeFactor * 2, "scales offsets"),
        *_fields(c_int8 * 16, "table"),
        *_fields(NativeActivation, "activation"),
    )

    def __init__(
        self, parts: Sequence[Part], inputs: int, bias: Tensor | None, activation: Activation, first_sum: int = 0
    ) -> None:
        part, *others = parts
        self._others = NativeMatrix(others, inputs, bias, activation, first_sum + part.columns) if others else None
        super().__init__(
            *(part.weights.data_ptr(), addressof(self._others) if self._others else 0, address(bias)),
            *(address(part.order, torch.int32), address(part.term_scales), address(part.column_scales)),
            *(part.layout, inputs, part.depth, part.columns, part.group_terms, part.zero_point, first_sum, part.role),
            *(tuple(map(NativeFactor, (*factors, None, None)[:2])) for factors in (part.scales, part.offsets)),
            *(part.table, NativeActivation(activation)),
        )


class NativeStack(Structure):
    _fields_ = (*_fields(c_void_p, "matrices"), *_fields(c_int64, "count rounds_alike"))


class NativeRouting(Structure):
    _fields_ = (*_fields(c_int64, "top_k normalise sigmoid groups top_groups"), *_fields(c_void_p, "bias scales"))

    def __init__(self, routing: Routing, experts: int) -> None:
        if not 0 < routing.top_k <= experts:
            raise ValueError(f"A token can't go to {routing.top_k} of {experts} experts.")
        settings = routing.top_k, routing.normalise, routing.sigmoid, routing.groups, routing.top_groups
        super().__init__(*settings, address(routing.bias), address(routing.scales))


class NativeAttention(Structure):
    _fields_ = (
        *_fields(c_int64, "heads kv_heads head_size latent window rotated gates_width qkv_width value_norm shares_kv"),
        *_fields(c_int64, "both_ways second_axis_pairs third_axis_pairs"),
        *_fields(c_void_p, "angles query_norm key_norm query_scales sinks"),
        *_fields(c_float, "epsilon softcap scale"),
    )

    def __init__(self, layer: Attention) -> None:
        heads, widths = layer.heads, layer.row_parts
        super().__init__(
            *(heads.queries, heads.kv, heads.size, heads.latent, layer.window or 0, layer.angles.shape[1]),
            *(widths[0], sum(widths), layer.value_norm, layer.shares_kv, layer.both_ways, *(layer.sections or (0, 0))),
            *map(address, (layer.angles, layer.query_norm, layer.key_norm, layer.query_scales, layer.sinks)),
            *(layer.epsilon, layer.softcap or 0, layer.score_scale),
        )


class NativeDelta(Structure):
    _fields_ = (
        *_fields(c_int64, "key_heads value_heads key_size value_size taps first_row"),
        *_fields(c_void_p, "convolution decay_rates decay_biases norm"),
        *_fields(c_float, "epsilon unit_epsilon"),
    )

    def __init__(self, layer: GatedDelta) -> None:
        heads = layer.heads
        super().__init__(
            *(heads.keys, heads.values, heads.key_size, heads.value_size, heads.taps, layer.first_row),
            *map(address, (layer.convolution, layer.decay_rates, layer.decay_biases, layer.norm)),
            *(layer.epsilon, UNIT_EPSILON),
        )


class NativeCache(Structure):
    _fields_ = (*_fields(c_void_p, "memory"), *_fields(c_int64, "stride bytes table"))

    def __init__(self, memory: Tensor, table: int = 0) -> None:
        super().__init__(memory.data_ptr(), memory.stride(0), memory.shape[1], table)


class NativeBatch(Structure):
    _fields_ = (
        *_fields(c_int64, "rows sequences table_size block_size"),
        *_fields(c_void_p, "positions slots row_starts block_tables lora_slots last_keys rotary_shifts"),
        *_fields(c_void_p, "state_blocks state_reads state_writes"),
        *_fields(c_int64, "blocks_in_a_state"),
    )

    def __init__(self, batch: AttentionMetadata) -> None:
        sizes = batch.positions.shape[0], *batch.block_tables.shape, batch.block_size
        tensors = batch.positions, batch.slots, batch.row_starts, batch.block_tables
        optional = batch.lora_slots, batch.last_keys, batch.rotary_shifts, *(batch.states or ())
        super().__init__(*sizes, *(address(tensor, torch.int64) for tensor in (*tensors, *optional)))
        if batch.states:
            self.blocks_in_a_state = batch.states.blocks.shape[1]


# The rest are native/layer.h's. A field that isn't given is zero, and then stands for something that a layer lacks.


class NativeProjection(Structure):
    """A `NativeMatrix`, and the `addresses` of its `CpuLoraSlots` if it has any."""

    _fields_ = tuple(_fields(c_void_p, "matrix adapters"))


class NativeNorm(Structure):
    _fields_ = (*_fields(c_void_p, "weight"), *_fields(c_float, "epsilon"))


class NativeMixer(Structure):
    _fields_ = (*_fields(NativeProjection, "inputs output"), ("attention", NativeAttention), ("delta", NativeDelta))


class NativeMlp(Structure):
    _fields_ = tuple(_fields(NativeProjection, "gate_up down"))


class NativeMixture(Structure):
    _fields_ = (
        ("router", c_void_p),
        ("routing", NativeRouting),
        *_fields(NativeStack, "gate_up down"),
        ("shared", NativeMlp),
        ("shared_gate", c_void_p),
    )


class NativeLayer(Structure):
    _fields_ = (
        *_fields(NativeNorm, "mixer_norm mlp_norm"),
        ("mixer", NativeMixer),
        ("mlp", NativeMlp),
        ("mixture", NativeMixture),
    )
