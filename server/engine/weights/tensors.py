"""Reads a model's tensors by name from the files of its checkpoint, or makes up random ones."""

import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from headway.engine.weights.checkpoint import find_shards
from headway.errors import StartupError, starting
from headway_kernels.quantized import Quantized

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# What old checkpoints store though the config implies it, and the parts of a multimodal model that are for images.
UNUSED = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|^(model\.)?(vision_tower|multi_modal_projector)\.")

Index = tuple[slice, ...]  # the part of a tensor that is wanted; empty for all of it


class QuantizedFormat(NamedTuple):
    """How a checkpoint is quantised."""

    description: str  # for the log, as in "135M weights in ..."
    methods: frozenset[str]  # the values of --quantization that agree with it
    bits: float  # that a weight takes on average once it is packed, with scales and the layers that aren't quantised


class TensorSource(Protocol):
    """A checkpoint in any format. Its tensors have transformers' names, and each can be read once."""

    dtype: torch.dtype  # of its plain numbers
    count: int  # of its weights
    format: QuantizedFormat | None

    @property
    def unread(self) -> Collection[str]:
        """A quantised matrix counts as one tensor, under the name that a plain one would have."""

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> Quantized | None:
        """The whole matrix on the host, or None if it isn't stored as codes. Then it is still to be read."""

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A tensor of plain numbers. Both methods raise `StartupError` for a tensor that doesn't have this shape."""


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


class CheckpointTensors:
    """A checkpoint's tensors, each of which can be read once. It checks every shape, since the kernels trust them."""

    format: QuantizedFormat | None = None

    def __init__(self, folder: Path, *, pickled: bool = False) -> None:
        self.unread: dict[str, Shard] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        dtypes: dict[str, str] = {}
        for file in find_shards(folder, pickled=pickled):
            with starting(f"read {file}"):
                shard = PickledShard(file) if pickled else SafetensorsShard(file)
            for name, header in shard.headers.items():
                if not UNUSED.search(name):
                    self.unread[name] = shard
                    self._shapes[name], dtypes[name] = header
        if not dtypes:
            raise StartupError(f"The checkpoint in {folder} holds no weights.")
        if unknown := set(dtypes.values()) - DTYPES.keys():
            kinds = ", ".join(sorted(unknown))
            raise StartupError(f"Weights of type {kinds} aren't supported. Use a checkpoint that isn't quantised.")
        self.dtype = DTYPES[dtypes[max(self._shapes, key=lambda name: math.prod(self._shapes[name]))]]
        self.count = sum(math.prod(shape) for shape in self._shapes.values())

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> Quantized | None:
        return None

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        if name not in self.unread:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        if self._shapes[name] != shape:
            raise StartupError(f"The tensor {name} has shape {self._shapes[name]}, but config.json implies {shape}.")
        tensor = self.unread.pop(name).take(name, index)
        return tensor.to(device, dtype, copy=tensor.ndim == 1)  # a vector is kept as it is, and would pin the file


class RandomTensors:
    """Made-up tensors, for measuring speed from a config.json alone. Not zeros: a GPU multiplies those faster."""

    format: QuantizedFormat | None = None

    def __init__(self, dtype: torch.dtype, count: int) -> None:
        self.unread: dict[str, Shard] = {}
        self.dtype = dtype
        self.count = count

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> Quantized | None:
        return None

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        mean = 1 if len(shape) == 1 and name.endswith("weight") else 0  # a norm's
        whole = torch.empty(shape, dtype=dtype, device=device).normal_(mean, 0.02, generator=generator)
        return whole if whole[index].shape == shape else whole[index].clone(memory_format=torch.contiguous_format)
