"""A model's tensors by name, from a checkpoint or made up."""

import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from headway.engine.models.shards import DTYPES, Index, PickledShard, SafetensorsShard, Shard
from headway.engine.models.spec import ModelSpec
from headway.engine.weights.weight_files import find_shards
from headway.errors import StartupError, starting

# What old checkpoints store though the config implies it, and the parts of a multimodal model that are for images.
UNUSED = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|^(model\.)?(vision_tower|multi_modal_projector)\.")


class Checkpoint:
    """Checks every shape, since the kernels trust them."""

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

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        if name not in self.unread:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        if self._shapes[name] != shape:
            raise StartupError(f"The tensor {name} has shape {self._shapes[name]}, but config.json implies {shape}.")
        tensor = self.unread.pop(name).take(name, index)
        return tensor.to(device, dtype, copy=tensor.ndim == 1)  # a vector is kept as it is, and would pin the file


class RandomTensors:
    """For measuring speed from a config.json alone. Zeros wouldn't do: a GPU multiplies them faster."""

    def __init__(self, spec: ModelSpec) -> None:
        self.unread: dict[str, Shard] = {}
        self.dtype = spec.dtype
        self.count = spec.matrix_weights

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        mean = 1 if len(shape) == 1 and name.endswith("weight") else 0  # a norm's
        whole = torch.empty(shape, dtype=dtype, device=device).normal_(mean, 0.02, generator=generator)
        return whole if whole[index].shape == shape else whole[index].clone(memory_format=torch.contiguous_format)


class Weights:
    """Hands each tensor over on the device: matrices in the chosen type, and vectors in float32."""

    def __init__(self, source: Checkpoint | RandomTensors, dtype: torch.dtype, device: torch.device) -> None:
        self.on_read: Callable[[int], None] = lambda count: None
        self.count = source.count
        self.dtype = dtype
        self._source = source
        self._device = device

    def __contains__(self, name: str) -> bool:
        return name in self._source.unread

    def matrix(self, name: str, *shape: int, index: Index = ()) -> Tensor:
        self.on_read(math.prod(shape))
        return self._source.read(name, shape, index, self.dtype, self._device)

    def vector(self, name: str, size: int, index: Index = ()) -> Tensor:
        self.on_read(size)
        return self._source.read(name, (size,), index, torch.float32, self._device)

    def check_all_read(self) -> None:
        if unread := self._source.unread:
            raise StartupError(f"The checkpoint has tensors that its config doesn't explain: {min(unread)!r}.")
