"""Finds each of transformers' tensors in a GGUF, and notes what llama.cpp's converter has done to it."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from headway.engine.weights.gguf.converted import Converted, check_size, split_rows
from headway.engine.weights.gguf.delta import delta_tensors
from headway.engine.weights.gguf.header import StoredTensor
from headway.engine.weights.gguf.heads import attention_heads, delta_heads, is_recurrent
from headway.engine.weights.gguf.model import GgufModel
from headway.engine.weights.gguf.names import GEMMA, HYBRID, LLAMA, NAMES
from headway.engine.weights.gguf.rope import ROPE_TENSORS
from headway.errors import StartupError

NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>[^.]*)(?P<parameter>.*)", re.DOTALL)
PARAMETERS = (".weight", ".bias")
# These rotate neighbouring dimensions, where transformers rotates a head's halves.
INTERLEAVING = ("llama", "mistral3", "smollm3")


def find_tensors(model: GgufModel) -> dict[str, Converted]:
    """By transformers' names."""
    found: dict[str, Converted] = {}
    for stored in model.tensors.values():
        for name, tensor in () if stored.name in ROPE_TENSORS else _tensors_in(stored, model):
            if found.setdefault(name, tensor) is not tensor:
                raise StartupError(f"Both {found[name].stored.name} and {stored.name} in {model.path} hold {name}.")
    return found


def _tensors_in(stored: StoredTensor, model: GgufModel) -> Iterator[tuple[str, Converted]]:
    names, match = NAMES.get(model.architecture, LLAMA), NAME.fullmatch(stored.name)
    assert match
    layer, module, parameter = int(match["layer"]) if match["layer"] else None, match["module"], match["parameter"]
    if layer is not None and _is_idle(layer, module, model):
        return
    if layer is None:
        prefix, modules, whole, parts = "", names.outer, {}, {module: Converted(stored)}
    else:
        prefix, modules, whole = f"{names.layers}.{layer}.", names.inner, names.whole
        parts = _split(layer, module, stored, model) if layer < model.layers else {module: Converted(stored)}
    for own, part in parts.items():
        if own + parameter in whole:
            yield prefix + whole[own + parameter], part
        elif own == "ffn_gate_up_exps" and "ffn_gate_exps" in modules and parameter == ".weight":
            for number, expert in enumerate(_experts_in(stored)):
                half = expert.shape[0] // 2
                for name, each in split_rows(expert, ffn_gate_exps=half, ffn_up_exps=half).items():
                    yield prefix + modules[name].format(number) + parameter, each
        elif own not in modules or parameter not in PARAMETERS:
            raise StartupError(
                f"{stored.file.path} has the tensor {stored.name}, which a model of the architecture "
                f"{model.architecture!r} doesn't use."
            )
        elif "{}" in modules[own]:
            for number, expert in enumerate(_experts_in(stored)):
                yield prefix + modules[own].format(number) + parameter, Converted(expert)
        else:
            yield prefix + modules[own] + parameter, _undone(own, part, model, is_in_layer=layer is not None)


def _is_idle(layer: int, module: str, model: GgufModel) -> bool:
    """Whether it belongs to a layer that predicts further tokens, or makes keys in one that takes another's."""
    if layer >= model.layers:
        return layer < model.settings.size("block_count")
    shares_kv = layer >= model.layers - model.settings.get("attention.shared_kv_layers", 0)
    return shares_kv and module in ("attn_k", "attn_v", "attn_k_norm")


def _split(layer: int, module: str, stored: StoredTensor, model: GgufModel) -> dict[str, Converted]:
    """What one of a layer's tensors holds, by the names in `names.py`."""
    names = NAMES.get(model.architecture, LLAMA)
    if names is HYBRID and is_recurrent(model)[layer]:
        return delta_tensors(module, stored, delta_heads(model), is_tiled=model.architecture != "qwen3next")
    if module == "attn_qkv" and module not in names.inner:  # the converter's --fuse-qkv
        queries, kv, size = attention_heads(model, layer)
        queries *= 2 if names is HYBRID else 1  # with their gates
        parts = split_rows(stored, attn_q=queries * size, attn_k=kv * size, attn_v=kv * size)
        return {name: part for name, part in parts.items() if not _is_idle(layer, name, model)}
    if module in ("attn_k_b", "attn_v_b") and "attn_kv_b" in names.inner:
        if f"blk.{layer}.attn_kv_b.weight" in model.tensors:  # some converters write both forms
            return {}
        keys, values = (model.tensor(f"blk.{layer}.attn_{each}_b.weight") for each in "kv")
        return {"attn_kv_b": _joined_latent(keys, values)} if stored is keys else {}
    return {module: Converted(stored)}


def _joined_latent(keys: StoredTensor, values: StoredTensor) -> Converted:
    """kv_b_proj from its two parts. That of the keys is transposed, so its blocks run across the matrix's rows."""
    if not (len(keys.shape) == len(values.shape) == 3 and keys.shape[:2] == values.shape[::2]):
        raise StartupError(
            f"The tensors {keys.name} and {values.name} in {keys.file.path} have the shapes {keys.shape} and "
            f"{values.shape}, which don't fit each other."
        )
    heads, rank, key_size = keys.shape
    return Converted(
        keys,
        restore=lambda keys, values: torch.cat([keys.mT, values], dim=1).flatten(0, 1),
        others=(values,),
        restored_shape=(heads * (key_size + values.shape[1]), rank),
    )


def _experts_in(stack: StoredTensor) -> list[StoredTensor]:
    return [replace(stack.part(number, number + 1), shape=stack.shape[1:]) for number in range(stack.shape[0])]


def _undone(module: str, part: Converted, model: GgufModel, *, is_in_layer: bool) -> Converted:
    if model.architecture in INTERLEAVING and module in ("attn_q", "attn_k"):
        queries, kv, size = attention_heads(model)
        check_size(part.stored, count := (queries if module == "attn_q" else kv) * size)
        return replace(part, rows=np.arange(count).reshape(-1, size // 2, 2).swapaxes(1, 2).flatten())
    if NAMES.get(model.architecture) in (GEMMA, HYBRID) and module.endswith("norm") and module != "ssm_norm":
        return replace(part, restore=lambda weights: weights - 1)  # these multiply by one more than their weights
    if module == "ffn_gate_inp_shexp":  # its only row is stored as a vector
        return part.reshaped(1, part.stored.count)
    return replace(part, is_transposed=model.architecture == "gpt2" and is_in_layer)
