"""Reads a checkpoint's tensors by name."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from headway.errors import StartupError, starting

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Weights:
    """Checks every shape, since the kernels trust them, and that no tensor is left out of the model."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self.on_read: Callable[[int], None] = lambda count: None
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, str] = {}
        for file in _shards(folder):
            with starting(f"read {file}"), safe_open(file, "pt") as shard:
                for name in shard.keys():  # noqa: SIM118 (not a mapping)
                    if not name.endswith("rotary_emb.inv_freq"):  # old checkpoints store what the config implies
                        header = shard.get_slice(name)
                        self._files[name] = file
                        self._shapes[name] = tuple(header.get_shape())
                        self._dtypes[name] = header.get_dtype()
        if unknown := set(self._dtypes.values()) - DTYPES.keys():
            raise StartupError(f"Weights of type {', '.join(sorted(unknown))} aren't supported.")
        largest = max(self._shapes, key=lambda name: math.prod(self._shapes[name]))
        self.dtype: torch.dtype = DTYPES[self._dtypes[largest]] if dtype == "auto" else getattr(torch, dtype)
        self.count = sum(math.prod(shape) for shape in self._shapes.values())

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        return self._take(name, (rows, columns)).to(self.dtype)

    def vector(self, name: str, size: int) -> Tensor:
        return self._take(name, (size,)).to(torch.float32, copy=True)

    def check_all_taken(self) -> None:
        if self._files:
            raise StartupError(f"The checkpoint has tensors that its config doesn't explain: {min(self._files)!r}.")

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._files:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        if self._shapes[name] != shape:
            raise StartupError(f"The tensor {name} has shape {self._shapes[name]}, but config.json implies {shape}.")
        # Opened for each tensor, so that the file's pages don't stay resident beside their packed copies.
        with safe_open(self._files.pop(name), "pt") as shard:
            tensor: Tensor = shard.get_tensor(name)
        self.on_read(tensor.numel())
        return tensor


def _shards(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if (index := folder / "model.safetensors.index.json").is_file():
        with starting(f"read {index}"):
            return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise StartupError("The model has no model.safetensors. Weights in other formats aren't supported.")
