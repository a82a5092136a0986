"""The `TensorSource` for a GGUF model."""

from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from headway.engine.weights.gguf.blocks import UNPACKERS, Bytes, packed_bits, unpack
from headway.engine.weights.gguf.header import StoredTensor
from headway.engine.weights.gguf.layout import Converted, find_tensors
from headway.engine.weights.gguf.model import GgufModel
from headway.engine.weights.tensors import Index, QuantizedFormat
from headway.errors import StartupError
from headway_kernels.quantized import Quantized

PLAIN = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
WIDENED_BITS = 16
ROWS_WIDENED_AT_ONCE = 256  # the gguf package needs many bytes for each weight on the way


class GgufTensors:
    """A GGUF's tensors as transformers names and arranges them. Types that `blocks.py` lacks become plain numbers."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.unread = find_tensors(GgufModel(path))
        # The numbers of weights in each type.
        plain, packed, widened = (Counter[GGMLQuantizationType]() for _ in range(3))
        for tensor in self.unread.values():
            stored = tensor.stored
            counts = plain if stored.type in PLAIN else packed if _keeps_codes(tensor) else widened
            if counts is widened and stored.type not in widened:
                _check_can_widen(stored)
            counts[stored.type] += stored.count
        self.count = plain.total() + packed.total() + widened.total()
        self.format = _format_of(plain, packed, widened) if packed or widened else None
        # A quantised file's norms are float32, which says nothing about the model.
        dtypes = [PLAIN[kind] for kind, _ in plain.most_common() if not (self.format and PLAIN[kind] == torch.float32)]
        self.dtype = dtypes[0] if dtypes else torch.float16

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> Quantized | None:
        is_transposed = name in self.unread and self.unread[name].is_transposed  # only as plain numbers
        if not _keeps_codes(tensor := self._find(name, shape[::-1] if is_transposed else shape)):
            return None
        weight, stored = unpack(_read_rows(self.unread.pop(name)), tensor.stored.type), tensor.stored
        if not all(each.values.isfinite().all() for each in weight.scales + weight.offsets):
            raise StartupError(f"The tensor {stored.name} in {stored.file.path} has scales that aren't finite.")
        return weight

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        kind = (tensor := self._find(name, shape)).stored.type
        rows = _read_rows(self.unread.pop(name))
        whole = torch.from_numpy(rows).view(PLAIN[kind]) if kind in PLAIN else _widened(rows, tensor.stored, dtype)
        if tensor.is_plus_one:
            whole = whole.float() - 1
        if device.type == "cpu" and len(shape) > 1 and dtype == self.dtype:
            dtype = whole.dtype  # a file may mix plain types, and the CPU multiplies each as it is
        whole = whole.view(tensor.stored.shape)
        return (whole.t() if tensor.is_transposed else whole)[index].to(device, dtype).contiguous()

    def _find(self, name: str, shape: tuple[int, ...]) -> Converted:
        if name not in self.unread:
            raise StartupError(f"{self._path} lacks the tensor that transformers calls {name}.")
        if (tensor := self.unread[name]).shape != shape:
            raise StartupError(
                f"The tensor {tensor.stored.name} in {tensor.stored.file.path} has shape {tensor.shape}, "
                f"but the model's metadata implies {shape}."
            )
        return tensor


def _keeps_codes(tensor: Converted) -> bool:
    return tensor.stored.type in UNPACKERS and len(tensor.shape) == 2


def _read_rows(tensor: Converted) -> Bytes:
    """Its bytes, with the rows in transformers' order. A block never reaches across rows."""
    rows = tensor.stored.read()
    if size := tensor.interleaved_head_size:
        pairs = rows.reshape(tensor.stored.shape[0] // size, size // 2, 2, -1)
        return np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(rows.shape)
    return rows


def _widened(rows: Bytes, stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    rows = rows.reshape(-1, rows.shape[-1])
    numbers = torch.empty(len(rows), stored.shape[-1], dtype=dtype)
    for start in range(0, len(rows), ROWS_WIDENED_AT_ONCE):
        some = slice(start, start + ROWS_WIDENED_AT_ONCE)
        numbers[some] = torch.from_numpy(gguf.dequantize(rows[some], stored.type))
    return numbers


def _check_can_widen(stored: StoredTensor) -> None:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[stored.type][1], np.uint8), stored.type)
    except NotImplementedError:
        raise StartupError(
            f"The tensor {stored.name} in {stored.file.path} has the type {stored.type.name}, which isn't supported."
        ) from None


def _format_of(
    plain: Counter[GGMLQuantizationType], packed: Counter[GGMLQuantizationType], widened: Counter[GGMLQuantizationType]
) -> QuantizedFormat:
    def listed(counts: Counter[GGMLQuantizationType]) -> str:
        return ", ".join(kind.name for kind, _ in counts.most_common())

    total = plain.total() + packed.total() + widened.total()
    description = f"GGUF ({listed(packed + widened)})"
    if widened:
        description += f", of which the {widened.total() / total:.0%} in {listed(widened)} are widened to 16 bits"
    bits = sum(count * 8 * PLAIN[kind].itemsize for kind, count in plain.items()) + WIDENED_BITS * widened.total()
    packed_total = sum(count * packed_bits(kind) for kind, count in packed.items())
    return QuantizedFormat(description, frozenset({"gguf"}), (bits + packed_total) / total)
