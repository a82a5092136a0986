"""A GGUF model's metadata and its table of tensors, gathered from all its shards."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from headway.engine.weights.gguf.header import GgufFile, StoredTensor
from headway.engine.weights.gguf_names import shards_of
from headway.errors import StartupError, starting

T = TypeVar("T")


class Metadata:
    """A file's entries, each of which is checked for its type as it is asked for."""

    def __init__(self, entries: Mapping[str, Any], path: Path, prefix: str = "") -> None:
        self.entries = {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}
        self._path = path
        self._prefix = prefix

    def require(self, key: str, kind: type[T]) -> T:
        if key not in self.entries:
            raise StartupError(f"{self._path} lacks {self._prefix}{key} in its metadata.")
        value: Any = self.entries[key]
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind):
            raise self.refusal(key)
        return value

    def get(self, key: str, default: T) -> T:
        return self.require(key, type(default)) if key in self.entries else default

    def size(self, key: str, default: int | None = None) -> int:
        """An integer above 0."""
        if (size := self.require(key, int) if default is None else self.get(key, default)) < 1:
            raise self.refusal(key)
        return size

    def refusal(self, key: str, advice: str = "") -> StartupError:
        setting = f"{self._prefix}{key} = {self.entries.get(key)!r:.80}"
        return StartupError(f"{self._path} has {setting}, which isn't supported. {advice}".strip())


class GgufModel:
    """Opens a model by any of its files, and checks that all are there in full. It reads no weights."""

    def __init__(self, path: Path) -> None:
        paths = [path.with_name(name) for name in shards_of(path.name)]
        if missing := [each for each in paths if not each.is_file()]:
            raise StartupError(f"The model is split into {len(paths)} files, and {missing[0]} is missing.")
        files = [_open_shard(each, number, len(paths)) for number, each in enumerate(paths)]
        self.path = paths[0]
        self.metadata = Metadata(files[0].metadata, self.path)
        self.tensors: dict[str, StoredTensor] = {}
        for tensor in (tensor for file in files for tensor in file.tensors()):
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise StartupError(f"{tensor.file.path} holds a second tensor named {tensor.name}.")
        if (expected := self.metadata.get("split.tensors.count", len(self.tensors))) != len(self.tensors):
            raise StartupError(f"The shards of {self.path} should hold {expected} tensors, not {len(self.tensors)}.")
        if (kind := self.metadata.get("general.type", "model")) != "model":
            raise StartupError(f"{self.path} holds no model: its general.type is {kind!r}.")
        self.architecture = self.metadata.require("general.architecture", str)
        self.settings = self.under(f"{self.architecture}.")

    @property
    def layers(self) -> int:
        """Without those at the end that only predict further tokens (MTP)."""
        blocks, extra = self.settings.size("block_count"), self.settings.get(key := "nextn_predict_layers", 0)
        if not 0 <= extra < blocks:
            raise self.settings.refusal(key, f"It has {blocks} layers in all.")
        return blocks - extra

    def for_each_layer(self, key: str) -> list[int]:
        """A setting that is either one for all layers, or an array."""
        if not isinstance(values := self.settings.entries.get(key), np.ndarray):
            return [self.settings.size(key)] * self.layers
        if len(values) < self.layers:
            raise self.settings.refusal(key, f"It has {self.layers} layers.")
        return [int(each) for each in values[: self.layers]]

    def under(self, prefix: str) -> Metadata:
        """The entries whose keys start so, by the rest of their keys."""
        return Metadata(self.metadata.entries, self.path, prefix)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise StartupError(f"{self.path} lacks the tensor {name}.")
        return self.tensors[name]


def _open_shard(path: Path, number: int, count: int) -> GgufFile:
    with starting(f"read {path}"):
        file = GgufFile(path)
    metadata = Metadata(file.metadata, path)
    own_number, own_count = metadata.get("split.no", 0), metadata.get("split.count", 1) or 1  # a merged file has 0
    if (own_number, own_count) != (number, count):
        raise StartupError(
            f"{path} is shard {own_number + 1} of {own_count}, but isn't named so. "
            "Shards must keep their names, which end like -00001-of-00002.gguf."
        )
    return file
