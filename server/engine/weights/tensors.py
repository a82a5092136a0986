"""Reads a model's tensors by name from the files of its checkpoint, or makes up random ones."""

import re
import zlib
from collections import Counter
from collections.abc import Collection
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headway.engine.weights.file_names import find_shards
from headway.engine.weights.quantized.methods import find_reader
from headway.engine.weights.quantized.reader import Reader
from headway.engine.weights.quantized.schemes import Scheme
from headway.engine.weights.shards import PLAIN_DTYPES, PickledShard, SafetensorsShard, Shard
from headway.errors import StartupError, starting
from headway_kernels.quantized import Quantized

# What old checkpoints store though the config implies it, and the parts of a multimodal model that aren't for text.
IMPLIED = r"rotary_emb\.inv_freq|\.attn\.(masked_)?bias|embeddings\.(position|token_type)_ids"
TOWERS = (
    "vision_tower|vision_model|visual|vision_embedder|embed_vision|multi_modal_projector|mm_projector|connector"
    "|audio_tower|embed_audio"
)
UNUSED = re.compile(rf"({IMPLIED})$|^((model|language_model)\.)*({TOWERS})\.")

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


class CheckpointTensors:
    """A checkpoint's tensors, each of which can be read once. It checks every shape, since the kernels trust them."""

    def __init__(self, folder: Path, *, pickled: bool = False, only: Collection[str] = ()) -> None:
        self._folder, self.pickled = folder, pickled
        shards = _open_shards(folder, pickled=pickled)
        self._plain = {name: shards[name] for name in only or filterfalse(UNUSED.search, shards)}
        self.set_aside = shards.keys() - self._plain.keys()
        reader = find_reader(folder)
        self._quantized = reader.claim_matrices(self._plain) if reader else {}
        headers = {name: shard.headers[name] for name, shard in self._plain.items()}
        if not headers:
            raise StartupError(f"The checkpoint in {folder} holds no weights.")
        for name, header in headers.items():
            if header.dtype not in PLAIN_DTYPES:
                raise StartupError(f"The tensor {name} is of type {header.dtype}, which config.json doesn't explain.")
        # AutoGPTQ gave every layer a bias, which is zero where the model has none.
        matrices = [each for each in self._quantized.values() if each]
        biases = (name for each in matrices if (name := f"{each.layer}.bias") in headers)
        zero_biases = {name for name in biases if not self._plain[name].copy(name).any()}

        self.unread = (headers.keys() | self._quantized.keys()) - zero_biases
        self.dtype = PLAIN_DTYPES[max(headers.values(), key=lambda header: header.elements).dtype]
        plain_count = sum(header.elements for name, header in headers.items() if name in self.unread)
        counts: Counter[Scheme] = Counter()
        for matrix in matrices:
            counts[matrix.scheme] += matrix.count
        self.count = plain_count + counts.total()
        self.format = _format_of(reader, counts, plain_count, self.dtype) if reader and counts else None
        self._reader = reader

    def open_part(self, names: Collection[str]) -> "CheckpointTensors":
        """Some of those that were `set_aside`, such as a vision tower's, as a source of their own."""
        return CheckpointTensors(self._folder, pickled=self.pickled, only=names)

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> Quantized | None:
        if not (self._reader and name in self._quantized):
            return None
        if not (matrix := self._quantized.pop(name)):
            raise StartupError(f"The tensor {name} is quantised, but config.json doesn't say how.")
        self.unread.remove(name)
        outputs, inputs = shape
        quantized = self._reader.read(matrix, outputs, inputs)
        matrix.check_all_taken()
        return quantized

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        if name in self._quantized:
            raise StartupError(f"The tensor {name} is quantised, but only matrices may be.")
        if not (shard := self._plain.pop(name, None)):
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        if (stored := shard.headers[name].shape) != shape:
            raise StartupError(f"The tensor {name} has shape {stored}, but config.json implies {shape}.")
        self.unread.discard(name)
        tensor = shard.take(name, index)
        return tensor.to(device, dtype, copy=tensor.ndim == 1)  # a vector is kept as it is, and would pin the file

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """Of a tensor of plain numbers that is still to be read."""
        return self._plain[name].headers[name].shape if name in self._plain else None


class RandomTensors:
    """Made-up tensors, for measuring speed from a config.json alone. Not zeros: a GPU multiplies those faster."""

    format: QuantizedFormat | None = None

    def __init__(self, dtype: torch.dtype, count: int) -> None:
        self.unread: set[str] = set()
        self.dtype = dtype
        self.count = count

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> Quantized | None:
        return None

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        mean = 1 if len(shape) == 1 and name.endswith("weight") else 0  # a norm's
        whole = torch.empty(shape, dtype=dtype, device=device).normal_(mean, 0.02, generator=generator)
        return whole if whole[index].shape == shape else whole[index].clone(memory_format=torch.contiguous_format)


def _open_shards(folder: Path, *, pickled: bool) -> dict[str, Shard]:
    """The file of each tensor, by its name."""
    shards: dict[str, Shard] = {}
    for file in find_shards(folder, pickled=pickled):
        with starting(f"read {file}"):
            shard = PickledShard(file) if pickled else SafetensorsShard(file)
        shards |= dict.fromkeys(shard.headers, shard)
    return shards


def _format_of(reader: Reader, counts: Counter[Scheme], plain_count: int, dtype: torch.dtype) -> QuantizedFormat:
    """From how many weights are in each scheme, and how many are plain numbers of this type."""
    schemes = ", ".join(dict.fromkeys(str(scheme) for scheme, _ in counts.most_common()))
    bits = sum(scheme.packed_bits * count for scheme, count in counts.items()) + 8 * dtype.itemsize * plain_count
    return QuantizedFormat(
        f"{schemes} ({reader.name})", reader.agrees_with(counts), bits / (counts.total() + plain_count)
    )
