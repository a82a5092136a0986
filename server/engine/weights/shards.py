"""The files that hold a checkpoint's tensors: safetensors, or torch's pickles."""

import json
import math
import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headway.errors import StartupError

PLAIN_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
DTYPES = PLAIN_DTYPES | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
LENGTH_BYTES = 8  # a safetensors file begins with its header's length


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # a key of `DTYPES`, if it is one that we take

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class SafetensorsShard:
    def __init__(self, file: Path) -> None:
        self._file = file
        try:
            with safe_open(file, "pt"):  # it checks the header, and that the tensors fill the file
                self.headers, self._places = self._read_header()
        except SafetensorError as error:
            if "incomplete" in str(error).lower():
                self._refuse_if_truncated()
            raise

    def take(self, name: str, index: tuple[slice, ...]) -> Tensor:
        """A part of a tensor, which may be a view of the file.

        The file is mapped anew for each, so that the host never holds more than one. Not by `safe_open`, which would
        parse the header each time, and a mixture's lists 10,000s of tensors.
        """
        (shape, dtype), place = self.headers[name], self._places[name]
        if place.start % DTYPES[dtype].itemsize or place.stop > self._file.stat().st_size:
            flat = self.copy(name)
        else:
            flat = torch.from_file(str(self._file), shared=False, size=place.stop, dtype=torch.uint8)[place.start :]
        return flat.view(DTYPES[dtype]).view(shape)[index].contiguous()

    def copy(self, name: str, piece: int = 0, pieces: int = 1) -> Tensor:
        """The numbers of a tensor as a vector, or those of one of its equal pieces."""
        place = self._places[name]
        data = torch.empty(len(place) // pieces, dtype=torch.uint8)
        with self._file.open("rb") as file:
            file.seek(place.start + piece * len(data))
            if file.readinto(data.numpy().data) < len(data):
                self._refuse_if_truncated()
        return data.view(DTYPES[self.headers[name].dtype])

    def _read_header(self) -> tuple[dict[str, Header], dict[str, range]]:
        """What each tensor is, and which of the file's bytes it has."""
        with self._file.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
            start = file.tell()
        entries.pop("__metadata__", None)
        return (
            {name: Header(tuple(each["shape"]), each["dtype"]) for name, each in entries.items()},
            {name: range(*(start + offset for offset in each["data_offsets"])) for name, each in entries.items()},
        )

    def _refuse_if_truncated(self) -> None:
        size, (_, places) = self._file.stat().st_size, self._read_header()
        if cut := sorted((place.stop, name) for name, place in places.items() if place.stop > size):
            raise StartupError(
                f"{self._file} is truncated: it ends in the tensor {cut[0][1]}, after {size:,} of {cut[-1][0]:,} bytes."
            )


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

    def take(self, name: str, index: tuple[slice, ...]) -> Tensor:
        return self._tensors.pop(name).detach()[index].contiguous()

    def copy(self, name: str, piece: int = 0, pieces: int = 1) -> Tensor:
        return self._tensors[name].detach().reshape(pieces, -1)[piece].clone()


Shard = SafetensorsShard | PickledShard
