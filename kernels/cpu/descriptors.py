"""The native kernels' arguments, laid out as their C++ structs. They hold addresses, and keep no tensor alive."""

from collections.abc import Sequence
from ctypes import Structure, addressof, c_float, c_int8, c_int64, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from headway_kernels.backend import Matrix
from headway_kernels.layers import Attention
from headway_kernels.metadata import AttentionMetadata

FACTOR_TYPES = torch.int8, torch.float16, torch.bfloat16, torch.float32
ENDLESS_RUN = 1 << 40


class Layout(IntEnum):
    """How weights are stored: see `Matrix::with_weights`. A short group has 16 terms, and the others 32."""

    BFLOAT16, FLOAT16, FLOAT32, FP8, INT8 = range(5)
    BITS_4, BITS_5, BITS_6, BITS_6_SHORT, BITS_8, TABLE, TABLE_SHORT = range(5, 12)


class PackedFactor(NamedTuple):
    values: Tensor  # [pairs of panels, runs, 32 columns]
    run: int  # groups


@dataclass(frozen=True)
class Part:
    """Some outputs of a matrix, in one layout. native/matrix.h describes the fields."""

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
    def of(parts: Sequence[Part], inputs: int, bias: Tensor | None = None) -> "PackedMatrix":
        outputs, native = sum(each.columns for each in parts), NativeMatrix(parts, inputs, bias)
        return PackedMatrix(parts[0].weights, inputs, outputs, bias, parts=parts, native=native)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.parts)


def native_of(matrix: Matrix) -> "NativeMatrix":
    assert isinstance(matrix, PackedMatrix)
    return matrix.native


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


class NativeMatrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights next bias order term_scales column_scales"),
        *_fields(c_int64, "layout inputs depth columns group_terms zero_point"),
        *_fields(NativeFactor * 2, "scales offsets"),
        *_fields(c_int8 * 16, "table"),
    )

    def __init__(self, parts: Sequence[Part], inputs: int, bias: Tensor | None = None) -> None:
        part, *others = parts
        self._others = NativeMatrix(others, inputs) if others else None
        super().__init__(
            *(part.weights.data_ptr(), addressof(self._others) if self._others else 0, address(bias)),
            *(address(part.order, torch.int32), address(part.term_scales), address(part.column_scales)),
            *(part.layout, inputs, part.depth, part.columns, part.group_terms, part.zero_point),
            *(tuple(map(NativeFactor, (*factors, None, None)[:2])) for factors in (part.scales, part.offsets)),
            part.table,
        )


class NativeAttention(Structure):
    _fields_ = (
        *_fields(c_int64, "heads kv_heads head_size window"),
        *_fields(c_void_p, "angles query_norm key_norm"),
        *_fields(c_float, "epsilon softcap"),
    )

    def __init__(self, layer: Attention) -> None:
        sizes = layer.heads.queries, layer.heads.kv, layer.heads.size, layer.window or 0
        tensors = layer.angles, layer.query_norm, layer.key_norm
        super().__init__(*sizes, *map(address, tensors), layer.epsilon, layer.softcap or 0)


class NativeBatch(Structure):
    _fields_ = (
        *_fields(c_int64, "rows sequences table_size block_size"),
        *_fields(c_void_p, "positions slots row_starts block_tables lora_slots"),
    )

    def __init__(self, batch: AttentionMetadata) -> None:
        sizes = batch.positions.shape[0], *batch.block_tables.shape, batch.block_size
        tensors = batch.positions, batch.slots, batch.row_starts, batch.block_tables, batch.lora_slots
        super().__init__(*sizes, *(address(tensor, torch.int64) for tensor in tensors))


class NativeProjection(Structure):
    """A `NativeMatrix`, and the `addresses` of its `CpuLoraSlots` if it has any."""

    _fields_ = tuple(_fields(c_void_p, "matrix adapters"))


class NativeLayer(Structure):
    """The arguments of native/layer.h's fused kernels, for one layer."""

    _fields_ = (
        *_fields(NativeProjection, "qkv output gate_up down"),
        *_fields(NativeAttention, "attention"),
        *_fields(c_void_p, "attention_norm mlp_norm"),
        *_fields(c_float, "epsilon"),
    )
