"""The files that hold a checkpoint's tensors."""

import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from headway.errors import StartupError

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}

Index = tuple[slice, ...]  # the part of a tensor that is wanted; empty for all of it


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # a key of `DTYPES`, if it is one that we take


class SafetensorsShard:
    def __init__(self, file: Path) -> None:
        self._file = file
        with safe_open(file, "pt") as shard:
            slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118 (not a mapping)
            self.headers = {name: Header(tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}

    def take(self, name: str, index: Index) -> Tensor:
        # Opened for each tensor, so that the host never holds more than one.
        with safe_open(self._file, "pt") as shard:
            tensor: Tensor = shard.get_slice(name)[index] if index else shard.get_tensor(name)
        return tensor.contiguous()


class PickledShard:
    def __init__(self, file: Path) -> None:
        try:
            # Files from before torch 1.6 aren't archives, and can't be mapped.
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except pickle.UnpicklingError:  # torch's message advises turning the protection off
            raise StartupError(f"{file} is damaged, or holds objects that could run code when unpickled.") from None
        if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
            raise StartupError(f"{file} must hold only tensors by name, as a model's state_dict() does.")
        self._tensors: dict[str, Tensor] = tensors
        names = {dtype: name for name, dtype in DTYPES.items()}
        self.headers = {
            name: Header(tuple(each.shape), names.get(each.dtype, str(each.dtype))) for name, each in tensors.items()
        }

    def take(self, name: str, index: Index) -> Tensor:
        return self._tensors.pop(name).detach()[index].contiguous()


Shard = SafetensorsShard | PickledShard
