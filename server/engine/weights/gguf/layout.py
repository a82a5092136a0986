"""Finds each of transformers' tensors in a GGUF, and notes what llama.cpp's converter has done to it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from headway.engine.weights.gguf.config import head_counts
from headway.engine.weights.gguf.header import StoredTensor
from headway.engine.weights.gguf.model import GgufModel
from headway.engine.weights.gguf.rope import ROPE_TENSORS
from headway.errors import StartupError

NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<parameter>weight|bias)")
INTERLEAVING = ("llama", "smollm3")  # these rotate neighbouring dimensions, where transformers rotates a head's halves


@dataclass(frozen=True)
class Names:
    """transformers' name for each of llama.cpp's. A {} marks a stack of experts, and stands for one's number."""

    outer: dict[str, str]
    layers: str
    inner: dict[str, str]

    def with_inner(self, **names: str) -> "Names":
        return replace(self, inner=self.inner | names)


LLAMA = Names(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    "model.layers",
    {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    },
)
GEMMA = LLAMA.with_inner(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
NAMES = {  # of the architectures that differ from `LLAMA`
    "llama": LLAMA.with_inner(  # for Mixtral
        ffn_gate_inp="block_sparse_moe.gate",
        ffn_gate_exps="block_sparse_moe.experts.{}.w1",
        ffn_up_exps="block_sparse_moe.experts.{}.w3",
        ffn_down_exps="block_sparse_moe.experts.{}.w2",
    ),
    "qwen3moe": LLAMA.with_inner(
        ffn_gate_inp="mlp.gate",
        ffn_gate_exps="mlp.experts.{}.gate_proj",
        ffn_up_exps="mlp.experts.{}.up_proj",
        ffn_down_exps="mlp.experts.{}.down_proj",
    ),
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "phi3": LLAMA.with_inner(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    "gpt2": Names(
        {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"},
        "h",
        {
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
    ),
}


@dataclass(frozen=True)
class Converted:
    """One of transformers' tensors, as a file holds it."""

    stored: StoredTensor
    interleaved_head_size: int | None = None  # the rows of each head's two halves alternate
    is_plus_one: bool = False  # Gemma's norms multiply by one more than their weights
    is_transposed: bool = False  # transformers keeps GPT-2's matrices as [inputs, outputs]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1] if self.is_transposed else self.stored.shape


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
    layer, module, parameter = match.groups() if match else (None, "", "")
    prefix, modules = (f"{names.layers}.{layer}.", names.inner) if layer else ("", names.outer)
    is_fused = layer and module == "attn_qkv" and module not in modules
    for own, part in _split_qkv(stored, model) if is_fused else [(module, stored)]:
        if own not in modules:
            raise StartupError(
                f"{stored.file.path} has the tensor {stored.name}, which a model of the architecture "
                f"{model.architecture!r} doesn't use."
            )
        name = f"{prefix}{modules[own]}.{parameter}"
        if "{}" in name:
            for number in range(part.shape[0]):
                yield name.format(number), Converted(replace(part.part(number, number + 1), shape=part.shape[1:]))
            continue
        is_interleaved = model.architecture in INTERLEAVING and own in ("attn_q", "attn_k")
        converted = Converted(
            part,
            interleaved_head_size=head_counts(model)[2] if is_interleaved else None,
            is_plus_one=names is GEMMA and own.endswith("norm"),
            is_transposed=model.architecture == "gpt2" and bool(layer),
        )
        yield name, converted


def _split_qkv(stored: StoredTensor, model: GgufModel) -> list[tuple[str, StoredTensor]]:
    """Undoes the converter's --fuse-qkv."""
    queries, kv, size = head_counts(model)
    keys_start, values_start = queries * size, (queries + kv) * size
    return [
        ("attn_q", stored.part(0, keys_start)),
        ("attn_k", stored.part(keys_start, values_start)),
        ("attn_v", stored.part(values_start, stored.shape[0])),
    ]
