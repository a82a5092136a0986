"""The native kernels' arguments, laid out as their C++ structs. They hold addresses, and keep no tensor alive."""

from ctypes import Structure, c_float, c_int64, c_void_p

import torch
from torch import Tensor

from headway_kernels.backend import Attention, AttentionMetadata, Matrix

WEIGHT_TYPES = torch.bfloat16, torch.float16, torch.float32, 8, 6, 4  # or the bits of a code


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"The CPU kernels need a contiguous {dtype} tensor, not this one of {tensor.dtype}.")
    return tensor.data_ptr()


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class NativeMatrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights"),
        *_fields(c_int64, "type depth columns"),
        *_fields(c_void_p, "bias term_scales column_scales"),
    )

    def __init__(self, matrix: Matrix) -> None:
        shape = WEIGHT_TYPES.index(matrix.code_bits or matrix.data.dtype), matrix.in_features, matrix.out_features
        super().__init__(matrix.data.data_ptr(), *shape, address(matrix.bias), *map(address, matrix.scales or ()))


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
        *_fields(c_void_p, "positions slots row_starts block_tables"),
    )

    def __init__(self, batch: AttentionMetadata) -> None:
        sizes = batch.positions.shape[0], *batch.block_tables.shape, batch.block_size
        tensors = batch.positions, batch.slots, batch.row_starts, batch.block_tables
        super().__init__(*sizes, *(address(tensor, torch.int64) for tensor in tensors))


class NativeLayer(Structure):
    """The arguments of native/layer.h's fused kernels, for one layer."""

    _fields_ = (
        *_fields(NativeMatrix, "qkv output gate_up down"),
        *_fields(NativeAttention, "attention"),
        *_fields(c_void_p, "attention_norm mlp_norm"),
        *_fields(c_float, "epsilon"),
    )
