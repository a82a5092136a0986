"""Reads a LoRA adapter as PEFT saves it, and checks it against the model. It needs no torch."""

import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
from msgspec import Struct

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MAX_CONFIG_BYTES, MAX_WEIGHTS_BYTES = 1 << 20, 4 << 30
TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
NOT_FOR_TEXT = re.compile(
    r"\.(vision_tower|vision_model|visual|embed_vision|multi_modal_projector|mm_projector|connector"
    r"|audio_tower|embed_audio)\."
)
FROM_ITS_LAYER = re.compile(r"\b(layers|h)\.\d+\..+")
# With any of these, the update is more than a product of two matrices.
OTHER_METHODS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias", "target_parameters"),
    *("trainable_token_indices", "use_bdlora", "use_dora", "use_qalora"),
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and others change the base model too
EXPONENT_MASKS: dict[str, np.unsignedinteger[Any]] = {
    "F32": np.uint32(0x7F800000),
    "F16": np.uint16(0x7C00),
    "BF16": np.uint16(0x7F80),
}

Shape = tuple[int, int]  # outputs and inputs


class AdapterError(Exception):
    """What is wrong with an adapter's files, as the end of a sentence."""


class RawMatrix(Struct, frozen=True, array_like=True):
    """A tensor as safetensors stores it."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


class LoraUpdate(Struct, frozen=True, array_like=True):
    """What an adapter adds to one matrix: `scale * b @ a`."""

    a: RawMatrix
    b: RawMatrix
    scale: float


class LoraWeights(Struct, frozen=True, array_like=True):
    """An adapter's numbers. Its `id` is a hash of its files, and never 0."""

    id: int
    updates: dict[str, LoraUpdate]  # by `target_name`


class _Scaling(Struct):
    """The part of adapter_config.json that says how strong the updates are, with PEFT's defaults."""

    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False

    def scale_of(self, module: str, rank: int) -> float:
        matches = (alpha for key, alpha in (self.alpha_pattern or {}).items() if re.match(rf"(.*\.)?({key})$", module))
        return next(matches, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def target_name(module: str) -> str:
    """A module's name from its layer on. What comes before differs between a family's checkpoints and classes."""
    return match[0] if (match := FROM_ITS_LAYER.search(module)) else module


def read_adapter(folder: Path, targets: Mapping[str, Shape] | None, max_rank: int) -> LoraWeights:
    """`targets` are the model's matrices that may have updates, if they are known. Raises `AdapterError`."""
    try:
        config, tensors = _read(folder, CONFIG_FILE, MAX_CONFIG_BYTES), _read(folder, WEIGHTS_FILE, MAX_WEIGHTS_BYTES)
        scaling, updates = _read_config(config), {}
        for module, (a, b) in _pairs_in(tensors).items():
            if not 0 < (rank := a.shape[0]) <= max_rank:
                raise AdapterError(f"its rank is {rank}, and --max-lora-rank is {max_rank}")
            if targets is not None:
                _check_shapes(module, a, b, targets.get(target_name(module)))
            updates[target_name(module)] = LoraUpdate(a, b, scaling.scale_of(module, rank))
    except safetensors.SafetensorError as error:
        raise AdapterError(f"{WEIGHTS_FILE} is damaged or cut short ({error!s:.200})") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError, re.error) as error:
        raise AdapterError(f"{CONFIG_FILE} is not valid ({error!s:.200})") from error
    except OSError as error:
        raise AdapterError(f"its files can't be read ({error.strerror})") from error
    digest = hashlib.sha256(hashlib.sha256(config).digest() + hashlib.sha256(tensors).digest()).digest()
    return LoraWeights(int.from_bytes(digest[:8]) >> 1 | 1, updates)


def _read(folder: Path, name: str, max_bytes: int) -> bytes:
    if not folder.is_dir():
        raise AdapterError("it is not a folder")
    if not (file := folder / name).is_file():
        is_pickled = name == WEIGHTS_FILE and (folder / "adapter_model.bin").is_file()
        raise AdapterError(f"its folder has no {name}" + ", and pickled weights aren't read" * is_pickled)
    if file.stat().st_size > max_bytes:
        raise AdapterError(f"{name} has more than {max_bytes:,} bytes, which is the limit")
    return file.read_bytes()


def _read_config(content: bytes) -> _Scaling:
    config = msgspec.json.decode(content.decode("utf-8-sig"), type=dict[str, Any])
    plain: dict[str, tuple[object, ...]] = {
        "peft_type": ("LORA",),
        "bias": ("none",),
        "init_lora_weights": PLAIN_STARTS,
    }
    plain |= dict.fromkeys(OTHER_METHODS, (False, [], {}))
    for name, allowed in plain.items():
        if config.get(name) not in (None, *allowed):
            raise AdapterError(f"it has {name} = {config[name]!r:.80}, and only plain LoRA is supported")
    return msgspec.convert(config, _Scaling)


def _pairs_in(content: bytes) -> dict[str, tuple[RawMatrix, RawMatrix]]:
    halves: dict[str, dict[str, RawMatrix]] = {}
    for name, tensor in sorted(safetensors.deserialize(content), key=lambda entry: entry[0]):
        if NOT_FOR_TEXT.search(name):
            continue
        if not (match := TENSOR_NAME.fullmatch(name)) or len(tensor["shape"]) != 2:
            raise AdapterError(f"the tensor {name!r:.200} is neither a lora_A nor a lora_B of a linear layer")
        if (mask := EXPONENT_MASKS.get(tensor["dtype"])) is None:
            raise AdapterError(f"the tensor {name!r:.200} has the type {tensor['dtype']}")
        if (np.frombuffer(tensor["data"], mask.dtype) & mask == mask).any():
            raise AdapterError(f"the tensor {name!r:.200} holds numbers that aren't finite")
        halves.setdefault(match[1], {})[match[2]] = RawMatrix(tensor["dtype"], tuple(tensor["shape"]), tensor["data"])
    if lone := [module for module, both in halves.items() if len(both) < 2]:
        raise AdapterError(f"{lone[0]!r:.200} has only one of lora_A and lora_B")
    if not halves:
        raise AdapterError(f"{WEIGHTS_FILE} holds no weights")
    return {module: (both["A"], both["B"]) for module, both in halves.items()}


def _check_shapes(module: str, a: RawMatrix, b: RawMatrix, target: Shape | None) -> None:
    if not target:
        raise AdapterError(f"it changes {module!r:.200}, which is no matrix of this model that takes an adapter")
    (outputs, inputs), rank = target, a.shape[0]
    if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
        raise AdapterError(
            f"it is for another model: {module!r:.200} has {inputs} inputs and {outputs} outputs here, but its lora_A "
            f"has the shape {a.shape}, and its lora_B {b.shape}"
        )
