"""Parses the start of one GGUF file: its metadata, and where its tensors lie.

Not `gguf.GGUFReader`, which makes arrays for every token, and so takes over ten seconds for a large vocabulary.
"""

import math
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from headway.engine.weights.gguf_names import MAGIC
from headway.errors import StartupError

VERSIONS = (2, 3)
MAX_DIMENSIONS = 4
LENGTH = struct.Struct("<Q")
NUMBERS = {kind: np.dtype(kind.name.lower()) for kind in GGUFValueType if kind.name not in ("STRING", "ARRAY")}


@dataclass(frozen=True)
class Strings:
    """An array of strings, which is decoded only by those who need it."""

    stored: bytes  # each one's length, and then its bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        stored, end = self.stored, 0
        for _ in range(self.count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(stored, end)[0]
            yield stored[start:end].decode()


class GgufFile:
    """A file that stays open, so that its tensors are those of its header even if another file takes its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._size = os.fstat(self._file.fileno()).st_size
        if self._file.read(len(MAGIC)) != MAGIC:
            raise StartupError(f"{path} is not a GGUF file. Was it downloaded in full, and not as a Git LFS pointer?")
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            parser = _Parser(content, path)
            tensors, entries = parser.counts()
            self.metadata: dict[str, Any] = dict(parser.entry() for _ in range(entries))
            self._places = [parser.tensor() for _ in range(tensors)]
        alignment = self.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise StartupError(f"{path} is damaged: its general.alignment is {alignment!r}.")
        self._start = parser.position + -parser.position % alignment

    def tensors(self) -> list["StoredTensor"]:
        return [self._checked(name, shape, kind, self._start + offset) for name, shape, kind, offset in self._places]

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        """A copy: the pages of a mapped file would count as resident."""
        content = np.empty(size, np.uint8)
        self._file.seek(offset)
        done = 0
        while done < size:
            if not (count := self._file.readinto(content.data[done:])):
                raise StartupError(f"{self.path} was truncated while it was being read.")
            done += count
        return content

    def _checked(self, name: str, shape: tuple[int, ...], kind: int, offset: int) -> "StoredTensor":
        if kind not in GGML_QUANT_SIZES:
            raise StartupError(
                f"The tensor {name} in {self.path} has the type number {kind}, which the gguf package doesn't know."
            )
        tensor = StoredTensor(self, name, shape, GGMLQuantizationType(kind), offset)
        if not all(shape) or shape[-1] % GGML_QUANT_SIZES[tensor.type][0]:
            raise StartupError(
                f"The tensor {name} in {self.path} has shape {shape}, whose rows aren't blocks of {tensor.type.name}."
            )
        if (end := offset + tensor.nbytes) > self._size:
            raise StartupError(
                f"{self.path} is truncated: it has {self._size:,} bytes, but the tensor {name} ends at {end:,}."
            )
        return tensor


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies. Its `shape` is in torch's order, which is the reverse of the file's."""

    file: GgufFile
    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    offset: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.count * block_bytes // block_weights

    def part(self, start: int, stop: int) -> "StoredTensor":
        """A run of its first dimension."""
        offset = self.offset + self.nbytes * start // self.shape[0]
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=offset)

    def read(self) -> NDArray[np.uint8]:
        """Its bytes, with a row for each of its rows."""
        return self.file.read(self.offset, self.nbytes).reshape(*self.shape[:-1], -1)


class _Parser:
    """Reads a header's fields in their order."""

    def __init__(self, content: mmap.mmap, path: Path) -> None:
        self._content = content
        self._path = path
        self.position = len(MAGIC)

    def counts(self) -> tuple[int, int]:
        """How many tensors and entries of metadata follow."""
        if (version := self._integer(4)) not in VERSIONS:
            kind = f"of version {version}" if version % 2**16 else "for big-endian machines"
            raise StartupError(f"{self._path} is a GGUF file {kind}. Only little-endian versions 2 and 3 are read.")
        return self._integer(8), self._integer(8)

    def entry(self) -> tuple[str, Any]:
        key, kind = self._string(), self._integer(4)
        if kind == GGUFValueType.STRING:
            return key, self._string()
        if kind != GGUFValueType.ARRAY:
            (number,) = self._numbers(key, kind, 1)
            # By its shortest spelling, so that 0.6 doesn't become 0.6000000238.
            return key, float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind, count = self._integer(4), self._integer(8)
        return key, self._strings(count) if kind == GGUFValueType.STRING else self._numbers(key, kind, count)

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset."""
        name, dimensions = self._string(), self._integer(4)
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise StartupError(f"{self._path} is damaged: the tensor {name:.80} has {dimensions} dimensions.")
        shape = [self._integer(8) for _ in range(dimensions)]
        return name, tuple(reversed(shape)), self._integer(4), self._integer(8)

    def _numbers(self, key: str, kind: int, count: int) -> NDArray[Any]:
        if kind not in NUMBERS:
            raise StartupError(f"{self._path} is damaged: its entry {key!r:.80} has the type number {kind}.")
        dtype = NUMBERS[GGUFValueType(kind)]
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> Strings:
        content, end, last = self._content, self.position, len(self._content) - LENGTH.size
        for _ in range(count):
            if end > last:
                raise self._truncated()
            end += LENGTH.size + LENGTH.unpack_from(content, end)[0]
        return Strings(self._take(end - self.position), count)

    def _string(self) -> str:
        return self._take(self._integer(8)).decode(errors="replace")

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._content):
            raise self._truncated()
        return self._content[start : self.position]

    def _truncated(self) -> StartupError:
        return StartupError(f"{self._path} is truncated or damaged: it ends within its header.")
