"""The LoRA adapters of a loaded model: all of them packed on the host, and a few resident in the back end's slots."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.engine.weights.loader import MatrixRef
from headway.engine.weights.peft import LoraUpdate, LoraWeights, RawMatrix, Shape, target_name
from headway.engine.weights.shards import PLAIN_DTYPES
from headway_kernels.backend import Backend, LoraSlots, LowRank


class Target(NamedTuple):
    """A packed matrix that adapters may change, and the checkpoint's matrices that it consists of."""

    slots: LoraSlots
    parts: dict[str, MatrixRef]  # by `target_name`


class LoraBank:
    """Layers `attach` their matrices as they load. Then adapters are added, and each step makes its own resident."""

    def __init__(self, backend: Backend, dtype: torch.dtype, *, slots: int, max_rank: int) -> None:
        self._backend = backend
        self._dtype = dtype
        self._max_rank = max_rank
        self._targets: list[Target] = []
        self._packed: dict[int, list[Any]] = {}  # by adapter, what each target's slots take
        self._resident: dict[int, int] = {}  # each adapter's slot. The one that was used longest ago comes first
        self._slots = range(slots)

    @property
    def shapes(self) -> dict[str, Shape]:
        """The whole shape of each matrix that an adapter may change."""
        return {name: (part.shape[0], part.shape[1]) for each in self._targets for name, part in each.parts.items()}

    def attach(self, *parts: MatrixRef) -> LoraSlots:
        shapes = [torch.empty(each.shape, device="meta")[each.index].shape for each in parts]
        widths = [shape[0] if each.rows is None else len(each.rows) for each, shape in zip(parts, shapes, strict=True)]
        slots = self._backend.allocate_lora(shapes[0][1], widths, len(self._slots), self._max_rank)
        self._targets.append(Target(slots, {target_name(each.name.removesuffix(".weight")): each for each in parts}))
        return slots

    def add(self, adapter: LoraWeights) -> None:
        def pack(target: Target) -> Any:
            parts = [self._own_part(adapter.updates.get(name), part) for name, part in target.parts.items()]
            return target.slots.pack(parts) if any(parts) else None

        self._packed[adapter.id] = list(map(pack, self._targets))

    def remove(self, lora_id: int) -> None:
        self._packed.pop(lora_id, None)
        if (slot := self._resident.pop(lora_id, None)) is not None:
            self._fill(slot, [None] * len(self._targets))

    def make_resident(self, lora_ids: Collection[int]) -> dict[int, int]:
        """Returns the slots of a step's adapters, of which there are at most as many as slots."""
        own = {each: self._resident.pop(each) for each in lora_ids if each in self._resident}
        for lora_id in sorted(set(lora_ids) - own.keys()):
            taken = {*own.values(), *self._resident.values()}
            free = [slot for slot in self._slots if slot not in taken]
            own[lora_id] = free[0] if free else self._resident.pop(next(iter(self._resident)))
            self._fill(own[lora_id], self._packed[lora_id])
        self._resident |= own
        return own

    def _fill(self, slot: int, packed: Sequence[Any]) -> None:
        for target, each in zip(self._targets, packed, strict=True):
            target.slots.put(slot, each)

    def _own_part(self, update: LoraUpdate | None, matrix: MatrixRef) -> LowRank | None:
        """A rank that holds some of a matrix's outputs or inputs takes the same of B's outputs, or of A's inputs."""
        if not update:
            return None
        outputs, inputs = (*matrix.index, slice(None), slice(None))[:2]
        a, b = _tensor_of(update.a)[:, inputs], _tensor_of(update.b)[outputs].float() * update.scale
        return LowRank(a.to(self._dtype).contiguous(), (b if matrix.rows is None else b[matrix.rows]).to(self._dtype))


def _tensor_of(raw: RawMatrix) -> Tensor:
    return torch.frombuffer(bytearray(raw.data), dtype=PLAIN_DTYPES[raw.dtype]).view(raw.shape)
