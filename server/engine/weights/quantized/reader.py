"""The base of every format's reader, and helpers for reading a quantization_config."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from headway.engine.weights.quantized.schemes import ALL, Scheme
from headway.engine.weights.quantized.stacks import Parts, StackLayout, StoredPart, claim_stacks
from headway.engine.weights.quantized.stored import StoredMatrix
from headway.engine.weights.shards import PLAIN_DTYPES, Header, Shard
from headway.errors import StartupError
from headway_kernels.quantized import Quantized

Settings = Mapping[str, Any]  # a quantization_config, or a part of one

# How another server would round activations and the KV cache. We choose our own scales as we go.
UNUSED = re.compile(
    r"(\.|_proj_)((input|output|[qkv])_(scale|global_scale|zero_point)|(activation|kv|prob)_scale|input_scale_ub)$"
    r"|\.[kv]_bias$"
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

    def stack_layout(self, parts: Mapping[str, Header]) -> StackLayout | None:
        """How the stack of experts with these parts is arranged, if the format has stacks."""
        return None

    def agrees_with(self, schemes: Collection[Scheme]) -> frozenset[str]:
        """The values of --quantization that are true of a checkpoint with these schemes."""
        return frozenset([*self.flags, *(FLAGS[each.codes] for each in schemes if each.codes in FLAGS)])

    def claim_matrices(self, tensors: dict[str, Shard]) -> dict[str, StoredMatrix | None]:
        """Takes all that belongs to quantisation out of `tensors`. Each matrix gets the name of a plain one.

        It is None if the config gives it no scheme, which is an error only if the model uses it.
        """
        for name, shard in list(tensors.items()):
            if UNUSED.search(name) or not shard.headers[name].elements:  # llm-compressor puts empty ones beside stacks
                del tensors[name]
        layers = claim_stacks(tensors, self.stack_layout) | self._claim_layers(tensors)
        return {
            f"{layer}.weight": StoredMatrix(layer, parts, scheme) if (scheme := self.scheme_of(layer)) else None
            for layer, parts in layers.items()
        }

    def _claim_layers(self, tensors: dict[str, Shard]) -> dict[str, Parts]:
        layers: defaultdict[str, Parts] = defaultdict(dict)
        for name, shard in tensors.items():
            layer, _, part = name.rpartition(".")
            if not part.endswith("bias"):  # a router may have e_score_correction_bias
                layers[layer][part] = StoredPart(shard, name, shard.headers[name])
        quantized = {
            layer: parts
            for layer, parts in layers.items()
            if parts.keys() & self.signs or ("weight" in parts and parts["weight"].header.dtype not in PLAIN_DTYPES)
        }
        for parts in quantized.values():
            for each in parts.values():
                del tensors[each.name]
        return quantized


def names_of(layer: str) -> list[str]:
    """What a config may call a layer. transformers renames a multimodal model's, and Mixtral's, as it loads them."""
    renamed = re.sub(r"^language_model\.model\.", "model.language_model.", layer).removeprefix("language_model.")
    for stored, loaded in {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.items():
        renamed = re.sub(rf"\b{stored}\b", loaded, renamed)
    return [layer, renamed, renamed.replace("model.language_model.", "model.")]  # the last if only its text was loaded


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
