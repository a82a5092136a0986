"""The `TensorSource` for a GGUF model."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from headway.engine.weights.gguf.blocks import UNPACKERS, Bytes, packed_bits, unpack
from headway.engine.weights.gguf.converted import Converted
from headway.engine.weights.gguf.header import StoredTensor
from headway.engine.weights.gguf.layout import find_tensors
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
            for stored in (tensor.stored, *tensor.others):
                counts = plain if stored.type in PLAIN else packed if _keeps_codes(tensor) else widened
                if counts is widened and stored.type not in widened:
                    _check_can_widen(stored)
                counts[stored.type] += stored.count if tensor.rows is None else math.prod(tensor.shape)
        self.count = plain.total() + packed.total() + widened.total()
        self.format = _format_of(plain, packed, widened) if packed or widened else None
        # A quantised file's norms are float32, which says nothing about the model.
        dtypes = [PLAIN[kind] for kind, _ in plain.most_common() if not (self.format and PLAIN[kind] == torch.float32)]
        self.dtype = dtypes[0] if dtypes else torch.float16

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> Quantized | None:
        is_transposed = name in self.unread and self.unread[name].is_transposed  # only as plain numbers
        if not _keeps_codes(tensor := self._find(name, shape[::-1] if is_transposed else shape)):
            return None
        stored = self.unread.pop(name).stored
        rows = stored.read()  # a block never reaches across rows
        weight = unpack(rows if tensor.rows is None else rows[tensor.rows], stored.type)
        if not all(each.values.isfinite().all() for each in weight.scales + weight.offsets):
            raise StartupError(f"The tensor {stored.name} in {stored.file.path} has scales that aren't finite.")
        return weight if tensor.inputs is None else replace(weight, order=torch.from_numpy(tensor.inputs))

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = self._find(name, shape)
        whole = _numbers(self.unread.pop(name).stored, dtype)
        if tensor.rows is not None:
            whole = whole[torch.from_numpy(tensor.rows)]
        if tensor.inputs is not None:
            whole = whole[:, torch.from_numpy(tensor.inputs).argsort()]
        if tensor.restore:
            whole = tensor.restore(whole.float(), *(_numbers(each, dtype).float() for each in tensor.others))
            if whole.isnan().any():
                raise StartupError(f"The tensor {tensor.stored.name} in {self._path} has a number out of its range.")
        elif device.type == "cpu" and len(shape) > 1 and dtype == self.dtype:
            dtype = whole.dtype  # a file may mix plain types, and the CPU multiplies each as it is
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
    return tensor.stored.type in UNPACKERS and len(tensor.shape) == 2 and not tensor.restore


def _numbers(stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    """In their own type if they are plain, and otherwise in `dtype`."""
    rows, kind = stored.read(), stored.type
    numbers = torch.from_numpy(rows).view(PLAIN[kind]) if kind in PLAIN else _widened(rows, stored, dtype)
    return numbers.view(stored.shape)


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
