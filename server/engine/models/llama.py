"""The decoder of the Llama family: Llama, SmolLM, Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headway.engine.models.embeddings import load_embeddings_and_head
from headway.engine.models.parts import WHOLE, Part
from headway.engine.models.rotary import rotary_angles, zero_angles
from headway.engine.models.spec import ModelSpec
from headway.engine.models.weights import Weights
from headway_kernels.backend import Attention, AttentionMetadata, Backend, Layer, Stack

EMBEDDINGS = "model.embed_tokens.weight"
ALL = slice(None)


class Llama:
    def __init__(
        self, spec: ModelSpec, weights: Weights, backend: Backend, max_length: int, part: Part = WHOLE
    ) -> None:
        self._backend = backend
        self._epsilon = spec.config.rms_norm_eps
        self._embeddings, self._head = load_embeddings_and_head(spec, weights, backend.pack, EMBEDDINGS, part)
        angles = _angles_by_layer(spec, max_length, backend.device)
        layers = [_load_layer(spec, weights, backend, part, index, angles[index]) for index in range(spec.layers)]
        self._run_layers = self._stack(layers)
        self._norm = weights.vector("model.norm.weight", spec.hidden_size)
        weights.check_all_read()

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[Tensor],
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Cache the keys and values of every token, and return their final hidden states."""
        x = self._embed(token_ids)
        residual = torch.zeros_like(x)
        x = self._run_layers(x, residual, batch, caches, between_layers)
        self._backend.add_rms_norm(x, residual, self._norm, self._epsilon)
        return x

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self._backend.linear(hidden.index_select(0, rows), self._head)

    def _embed(self, token_ids: Tensor) -> Tensor:
        return self._backend.embed(token_ids, self._embeddings)

    def _stack(self, layers: Sequence[Layer]) -> Stack:
        return self._backend.stack(layers)


def _angles_by_layer(spec: ModelSpec, positions: int, device: torch.device) -> list[Tensor]:
    angles = rotary_angles(spec, positions).to(device)
    if spec.config.model_type != "smollm3":
        return [angles] * spec.layers
    unrotated = zero_angles(spec, positions).to(device)
    return [angles if rotates else unrotated for rotates in spec.config.no_rope_layers]  # despite its name


def _load_layer(spec: ModelSpec, weights: Weights, backend: Backend, part: Part, index: int, angles: Tensor) -> Layer:
    """A part has some outputs of the first matrix of each pair, and the same inputs of the second."""
    config, hidden, inner, heads = spec.config, spec.hidden_size, spec.config.intermediate_size, spec.heads
    biased = config.model_type in ("llama", "qwen3", "smollm3") and config.attention_bias
    head_norms = config.model_type == "qwen3"
    sizes = {"q": heads.queries * heads.size, "k": heads.kv * heads.size, "v": heads.kv * heads.size}
    own = {"q": part.of(sizes["q"]), "k": part.kv_rows(heads), "v": part.kv_rows(heads), "mlp": part.of(inner)}

    def matrix(name: str, rows: int, columns: int, *wanted: slice) -> Tensor:
        return weights.matrix(f"model.layers.{index}.{name}.weight", rows, columns, index=wanted)

    def vector(name: str, size: int, *wanted: slice) -> Tensor:
        return weights.vector(f"model.layers.{index}.{name}", size, index=wanted)

    output_bias = vector("self_attn.o_proj.bias", hidden) if biased else None
    return Layer(
        attention_norm=vector("input_layernorm.weight", hidden),
        qkv=backend.pack(
            torch.cat([matrix(f"self_attn.{name}_proj", size, hidden, own[name]) for name, size in sizes.items()]),
            torch.cat([vector(f"self_attn.{name}_proj.bias", size, own[name]) for name, size in sizes.items()])
            if biased or config.model_type == "qwen2"
            else None,
        ),
        attention=Attention(
            part.heads(heads),
            angles,
            spec.windows[index],
            vector("self_attn.q_norm.weight", heads.size) if head_norms else None,
            vector("self_attn.k_norm.weight", heads.size) if head_norms else None,
            config.rms_norm_eps,
        ),
        output=backend.pack(
            matrix("self_attn.o_proj", hidden, sizes["q"], ALL, own["q"]),
            output_bias if part.rank == 0 else None,  # the ranks' outputs are added up
        ),
        mlp_norm=vector("post_attention_layernorm.weight", hidden),
        gate_up=backend.pack_gated(
            matrix("mlp.gate_proj", inner, hidden, own["mlp"]), matrix("mlp.up_proj", inner, hidden, own["mlp"])
        ),
        down=backend.pack(matrix("mlp.down_proj", hidden, inner, ALL, own["mlp"])),
        epsilon=config.rms_norm_eps,
    )
