"""The decoder of the Llama family: Llama, SmolLM, Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable

import torch
from torch import Tensor

from headway.engine.models.spec import ModelSpec
from headway.engine.models.weights import Weights
from headway_kernels.backend import Attention, Backend, Batch, Layer, Matrix


class Llama:
    def __init__(self, spec: ModelSpec, weights: Weights, backend: Backend, max_length: int) -> None:
        self._backend = backend
        self._epsilon = spec.epsilon
        angles = spec.rotary_angles(max_length).to(backend.device)
        layers = [_load_layer(spec, weights, backend, index, angles) for index in range(spec.layers)]
        self._run_layers = backend.stack(layers)
        self._norm = weights.vector("model.norm.weight", spec.hidden_size)
        self._embeddings, self._head = _load_embeddings_and_head(spec, weights, backend)
        weights.check_all_read()

    def forward(
        self, token_ids: Tensor, batch: Batch, caches: list[Tensor], between_layers: Callable[[], None] = lambda: None
    ) -> Tensor:
        """Cache the keys and values of every token, and return their final hidden states."""
        x = self._backend.embed(token_ids, self._embeddings)
        residual = torch.zeros_like(x)
        x = self._run_layers(x, residual, batch, caches, between_layers)
        self._backend.add_rms_norm(x, residual, self._norm, self._epsilon)
        return x

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self._backend.linear(hidden.index_select(0, rows), self._head)


def _load_layer(spec: ModelSpec, weights: Weights, backend: Backend, index: int, angles: Tensor) -> Layer:
    hidden, inner, heads = spec.hidden_size, spec.intermediate_size, spec.heads
    sizes = {"q": heads.queries * heads.size, "k": heads.kv * heads.size, "v": heads.kv * heads.size}

    def matrix(name: str, rows: int, columns: int) -> Tensor:
        return weights.matrix(f"model.layers.{index}.{name}.weight", rows, columns)

    def vector(name: str, size: int) -> Tensor:
        return weights.vector(f"model.layers.{index}.{name}", size)

    return Layer(
        attention_norm=vector("input_layernorm.weight", hidden),
        qkv=backend.pack(
            torch.cat([matrix(f"self_attn.{part}_proj", size, hidden) for part, size in sizes.items()]),
            torch.cat([vector(f"self_attn.{part}_proj.bias", size) for part, size in sizes.items()])
            if spec.qkv_bias
            else None,
        ),
        attention=Attention(
            heads,
            angles,
            spec.windows[index],
            vector("self_attn.q_norm.weight", heads.size) if spec.head_norms else None,
            vector("self_attn.k_norm.weight", heads.size) if spec.head_norms else None,
            spec.epsilon,
        ),
        output=backend.pack(
            matrix("self_attn.o_proj", hidden, sizes["q"]),
            vector("self_attn.o_proj.bias", hidden) if spec.output_bias else None,
        ),
        mlp_norm=vector("post_attention_layernorm.weight", hidden),
        gate_up=backend.pack_gated(matrix("mlp.gate_proj", inner, hidden), matrix("mlp.up_proj", inner, hidden)),
        down=backend.pack(matrix("mlp.down_proj", hidden, inner)),
        epsilon=spec.epsilon,
    )


def _load_embeddings_and_head(spec: ModelSpec, weights: Weights, backend: Backend) -> tuple[Matrix, Matrix]:
    shape = spec.vocab_size, spec.hidden_size
    embeddings = weights.matrix("model.embed_tokens.weight", *shape)
    packed = backend.pack(embeddings)
    if spec.tied_embeddings and "lm_head.weight" not in weights:
        return packed, packed
    head = weights.matrix("lm_head.weight", *shape)
    return packed, packed if spec.tied_embeddings and torch.equal(head, embeddings) else backend.pack(head)
