"""LoRA on the CPU, where an adapter is packed once, and a slot only points at it."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from headway_kernels.backend import LowRank
from headway_kernels.cpu.descriptors import PackedMatrix, address
from headway_kernels.cpu.packing import Packer


class PackedLowRank(NamedTuple):
    """The A of all parts as one matrix. Each part of `b` takes its own run of that one's outputs."""

    a: PackedMatrix
    b: PackedMatrix


class CpuLoraSlots:
    """The `LoraSlots` that native/products/lora.h multiplies by."""

    def __init__(self, native: ModuleType, pool: int, packer: Packer, widths: Sequence[int], slots: int) -> None:
        self._native = native
        self._pool = pool
        self._packer = packer
        self._widths = widths
        self._held: list[PackedLowRank | None] = [None] * slots
        self.addresses = (ctypes.c_void_p * 2 * slots)()

    def pack(self, parts: Sequence[LowRank | None]) -> PackedLowRank:
        packer, given = self._packer, [each for each in parts if each]
        a, b, first = torch.cat([each.a for each in given]), [], 0
        for part, width in zip(parts, self._widths, strict=True):
            weight, start = (part.b, first) if part else (given[0].b.new_zeros(width, 1), 0)
            order = torch.arange(start, start + weight.shape[1], dtype=torch.int32)
            b.append(replace(packer.pack_low_rank(weight), order=order))
            first += len(part.a) if part else 0
        return PackedLowRank(PackedMatrix.of([packer.pack_low_rank(a)], a.shape[1]), PackedMatrix.of(b, len(a)))

    def put(self, slot: int, packed: PackedLowRank | None) -> None:
        self._held[slot] = packed
        self.addresses[slot][:] = [ctypes.addressof(each.native) for each in packed] if packed else [None, None]

    def apply(self, x: Tensor, row_slots: Tensor) -> Tensor:
        out, slots = x.new_zeros(len(x), sum(self._widths)), address(row_slots, torch.int64)
        self._native.apply_lora(self._pool, out.data_ptr(), address(x), len(x), self.addresses, slots)
        return out
