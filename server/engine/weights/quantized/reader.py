"""The base of every format's reader, and helpers for reading a quantization_config."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from headway.engine.weights.quantized.schemes import ALL, Scheme
from headway.engine.weights.quantized.stored import StoredMatrix
from headway.engine.weights.shards import PLAIN_DTYPES, Shard
from headway.errors import StartupError
from headway_kernels.quantized import Quantized

Settings = Mapping[str, Any]  # a quantization_config, or a part of one

# How another server would round activations and the KV cache. We choose our own scales as we go.
UNUSED = re.compile(
    r"\.((input|output|[qkv])_(scale|global_scale|zero_point)|(activation|kv|prob)_scale|input_scale_ub|[kv]_bias)$"
)
FLAGS = {"FP8": "fp8", "MXFP4": "mxfp4"}  # values of --quantization that name a type of codes


class Reader(ABC):
    """Reads one format. A subclass is made from the quantization_config, and refuses there what it can't read.

    Which layers are quantised is told by their tensors. Configs list the others too, but in many ways, and often under
    names that differ from the checkpoint's.
    """

    name: str  # for the log
    flags: tuple[str, ...] = ()  # the values of --quantization that name the format
    signs: tuple[str, ...]  # parts that only a quantised layer has

    @abstractmethod
    def scheme_of(self, layer: str) -> Scheme | None:
        """How the config says that this layer is quantised, given that it is."""

    @abstractmethod
    def read(self, stored: StoredMatrix, outputs: int, inputs: int) -> Quantized: ...

    def agrees_with(self, schemes: Collection[Scheme]) -> frozenset[str]:
        """The values of --quantization that are true of a checkpoint with these schemes."""
        return frozenset([*self.flags, *(FLAGS[each.codes] for each in schemes if each.codes in FLAGS)])

    def claim_matrices(self, tensors: dict[str, Shard]) -> dict[str, StoredMatrix]:
        """Takes all that belongs to quantisation out of `tensors`. Each matrix gets the name of a plain one."""
        layers: defaultdict[str, dict[str, Shard]] = defaultdict(dict)
        for name in list(tensors):
            layer, _, part = name.rpartition(".")
            if UNUSED.search(name):
                del tensors[name]
            elif part != "bias":
                layers[layer][part] = tensors[name]
        matrices = {}
        for layer, parts in layers.items():
            name = f"{layer}.weight"
            has_codes = "weight" in parts and parts["weight"].headers[name].dtype not in PLAIN_DTYPES
            if has_codes or parts.keys() & self.signs:
                if not (scheme := self.scheme_of(layer)):
                    raise StartupError(f"The tensor {name} is quantised, but config.json doesn't say how.")
                matrices[name] = StoredMatrix(layer, parts, scheme)
                for part in parts:
                    del tensors[f"{layer}.{part}"]
        return matrices


def names_of(layer: str) -> list[str]:
    """What a config may call a layer. transformers renames a multimodal model's, and Mixtral's, as it loads them."""
    renamed = re.sub(r"^language_model\.model\.", "model.language_model.", layer).removeprefix("language_model.")
    for stored, loaded in {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.items():
        renamed = re.sub(rf"\b{stored}\b", loaded, renamed)
    return [layer, renamed]


def require(method: str, setting: str, value: object, *supported: object) -> None:
    """Refuses any other value of a setting in the quantization_config."""
    if value not in supported:
        names = ", ".join(str(each) for each in supported if each)
        advice = f" These are: {names}." if names else ""
        raise StartupError(f"{method} checkpoints with {setting} = {value!r:.100} aren't supported.{advice}")


def checked_block(outputs: object, inputs: object) -> tuple[int, int]:
    """A config's size of a block or a group."""
    if not (isinstance(outputs, int) and isinstance(inputs, int) and outputs > 0 and (inputs > 0 or inputs == ALL)):
        raise StartupError(f"In config.json, scales can't be for groups of {outputs!r} by {inputs!r} weights.")
    return outputs, inputs
