"""Undoes what the converter does to the gated delta layers of Qwen3.5 and Qwen3-Next. Both come out as Qwen3.5's."""

from dataclasses import replace

import numpy as np

from headway.engine.weights.gguf.converted import Converted, Places, check_size, split_rows
from headway.engine.weights.gguf.header import StoredTensor
from headway.engine.weights.gguf.heads import DeltaHeads


def delta_tensors(module: str, stored: StoredTensor, heads: DeltaHeads, *, is_tiled: bool) -> dict[str, Converted]:
    """What one of such a layer's tensors holds, by the names in `names.py`."""
    parts = _split(module, stored, heads)
    if module == "ssm_a":  # it holds -exp(A_log)
        parts[module] = replace(parts[module], restore=lambda rates: rates.neg().log())
    if module == "ssm_conv1d":
        parts[module] = parts[module].reshaped(stored.shape[0], 1, *stored.shape[1:])
    if is_tiled and heads.keys < heads.values:
        return {name: _grouped(name, part, heads) for name, part in parts.items()}
    return parts


def _split(module: str, stored: StoredTensor, heads: DeltaHeads) -> dict[str, Converted]:
    values, share = heads.values * heads.value_size, heads.values // heads.keys
    if module == "attn_qkv":
        return {"delta_qkv": Converted(stored)}
    if module == "attn_qkv_gate":
        return split_rows(stored, delta_qkv=2 * heads.keys * heads.key_size + values, attn_gate=values)
    if module == "ssm_beta_alpha":
        return split_rows(stored, ssm_beta=heads.values, ssm_alpha=heads.values)
    if module == "ssm_ba":
        beta, alpha = _by_key_head(stored, heads, share, share)
        return {"ssm_beta": Converted(stored, beta), "ssm_alpha": Converted(stored, alpha)}
    if module == "ssm_in":  # in the first files of Qwen3-Next
        *qkv, gate = _by_key_head(stored, heads, *[heads.key_size] * 2, *[share * heads.value_size] * 2)
        return {"delta_qkv": Converted(stored, np.concatenate(qkv)), "attn_gate": Converted(stored, gate)}
    return {module: Converted(stored)}


def _by_key_head(stored: StoredTensor, heads: DeltaHeads, *sizes: int) -> list[Places]:
    """The rows of each of several matrices, where each key head has so many of each side by side."""
    check_size(stored, heads.keys * sum(sizes))
    rows = np.arange(stored.shape[0]).reshape(heads.keys, -1)
    return [each.flatten() for each in np.split(rows, np.cumsum(sizes)[:-1], axis=1)]


def _grouped(name: str, part: Converted, heads: DeltaHeads) -> Converted:
    """Makes neighbours of the value heads that share a key head. The file has each key head's first, and so on."""
    size = 1 if name in ("ssm_a", "ssm_dt", "ssm_beta", "ssm_alpha") else heads.value_size
    places = np.arange(heads.values * size).reshape(-1, heads.keys, size).swapaxes(0, 1).flatten()
    if name == "ssm_out":
        check_size(part.stored, len(places), dimension=-1)
        return replace(part, inputs=places.argsort())
    if name in ("delta_qkv", "ssm_conv1d"):
        queries_and_keys = np.arange(2 * heads.keys * heads.key_size)
        places = np.concatenate([queries_and_keys, len(queries_and_keys) + places])
    elif size > 1 and name != "attn_gate":
        return part
    check_size(part.stored, len(places))
    return replace(part, rows=places)
