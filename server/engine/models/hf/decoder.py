"""Runs a model as transformers' code, with the checkpoint's weights and with our modules in place of some of its own.

Ours stand in for those that attend, hold matrices, or whose bits would depend on the batch. They return float32, so
that is what transformers' own code computes in, whatever the weights' type.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.builders.rotary import zero_angles
from headway.engine.models.caches import KVSpec
from headway.engine.models.image_tokens import mask_placeholders, place_features
from headway.engine.models.spec import ModelSpec
from headway.engine.weights.loader import MatrixRef
from headway_kernels.backend import Backend
from headway_kernels.layers import Attention
from headway_kernels.metadata import AttentionMetadata, LayerCache

# What a checkpoint's names may start with. The original GPT-2 has nothing there.
PREFIXES = ("model.", "transformer.", "language_model.model.", "model.language_model.", "")
ACTIVATIONS = ("act", "act_fn", "activation_fn")
WIDEST_LOOP = 64  # the most floats that one turn of torch's vectorised loops takes
ATTENTION_NAME = "headway"  # no mask function has this name, so transformers builds no mask

# From a layer's index and its queries, keys and values. It travels through transformers as a keyword argument.
AttendInLayer = Callable[[int, Tensor], Tensor]


class TransformersDecoder:
    """The `CausalLM` whose layers are transformers' code. Every parameter is loaded, so none is left to chance.

    The model sees a step as one sequence. Only its positions and our attention tell the requests apart.
    """

    def __init__(
        self,
        build: LayerBuilder,
        *,
        attention_softcap: float | None = None,
        logit_softcap: float | None = None,
        off_centre: bool = False,  # its vocabulary's vectors are: see `centred`
    ) -> None:
        self._build, self._weights, self._backend = build, build.weights, build.backend
        self._lora_slots: Tensor | None = None  # of the step that runs: transformers' modules pass on only `x`
        is_coarse = self._backend.device.type != "cpu" or self._weights.bits < 16
        self._is_centred = off_centre and is_coarse
        self._model = build.spec.skeleton(ATTENTION_NAME)
        names = {weight: name for name, weight in self._model.named_parameters()}
        # Told by the last tensor, because tied embeddings may be stored under the head's name.
        prefix = next((each for each in PREFIXES if each + [*names.values()][-1] in self._weights), PREFIXES[0])
        table = prefix + names[self._model.get_input_embeddings().weight].removesuffix(".weight")
        self._embeddings = build.embeddings(table, prepare=centred if self._is_centred else None)
        self._dtype = self._embeddings.forward(torch.zeros(1, dtype=torch.int64, device=self._backend.device)).dtype
        self._fill(self._model, prefix)
        self._head = LayerModule(self._embeddings.logits, self._dtype)
        self._attention = PagedAttention(build.spec, self._backend, self._dtype, attention_softcap)
        self._softcap = Elementwise(lambda x: torch.tanh(x / logit_softcap) * logit_softcap) if logit_softcap else None

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[LayerCache],
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        self._lora_slots = batch.lora_slots
        # Gemma 3's placeholder may lie beyond its vocabulary.
        x = self._model.get_input_embeddings()(mask_placeholders(token_ids, batch, stand_in=0))
        place_features(x, batch)
        hidden: Tensor = self._model(
            # Given token ids, GPT-2 would search them for padding, and wait for the GPU to do so.
            inputs_embeds=x[None],
            position_ids=batch.positions[None],
            use_cache=False,
            attend_in_layer=self._attention.for_step(batch, caches, between_layers),
        )[0]
        return hidden[0]

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        logits = self._head.forward(hidden.index_select(0, rows))
        if self._is_centred:  # a softmax wouldn't miss the mean, but a repetition penalty would
            logits = logits[:, :-1] + logits[:, -1:]
        return self._softcap.forward(logits) if self._softcap else logits

    def _fill(self, module: nn.Module, path: str) -> nn.Module:
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(self._weights.vector(path + name, len(parameter)), requires_grad=False))
        # Not `named_children`, which skips a module that it has seen under another name.
        for name, child in list(module._modules.items()):
            setattr(module, name, self._convert(child, path, name))
        return module

    def _convert(self, module: Any, parent: str, name: str) -> nn.Module:
        path = f"{parent}{name}."
        if isinstance(module, nn.Linear | Conv1D):
            return self._linear(module, path)
        if isinstance(module, nn.Embedding):
            return self._embedding(module, path)
        if name == "rotary_emb":
            return self._rotary(module)
        self._fill(module, path)
        return Elementwise(module) if name in ACTIVATIONS else module

    def _linear(self, module: Any, path: str) -> nn.Module:
        transposed = isinstance(module, Conv1D)
        shape = tuple((module.weight.T if transposed else module.weight).shape)
        layer = self._build.linear(
            MatrixRef(f"{path}weight", shape, transposed=transposed), bias=module.bias is not None
        )
        return LayerModule(lambda x: layer.forward(x, self._lora_slots), self._dtype)

    def _embedding(self, module: Any, path: str) -> nn.Module:
        scale = 1.0 if type(module) is nn.Embedding else module.scalar_embed_scale
        if module is not self._model.get_input_embeddings():
            table = self._weights.pack_finely(
                self._weights.take(MatrixRef(f"{path}weight", tuple(module.weight.shape)))
            )
            return EmbeddingModule(partial(self._backend.embed, table=table), scale)
        tokens = EmbeddingModule(self._embeddings.forward, scale)
        if self._is_centred:
            tokens.mean = tokens(torch.tensor([self._build.spec.vocab_size], device=self._backend.device))
        return tokens

    def _rotary(self, module: nn.Module) -> nn.Module:
        """Built anew, because its frequencies are computed and not stored."""
        rotary: Any = type(module)(self._build.spec.config)
        if rotary.rope_type == "longrope":
            # The context ends where its frequencies would change, so it needn't inspect every batch's positions.
            rotary.rope_type = "default"
        moved: nn.Module = rotary.to(self._backend.device)
        return moved


def centred(vectors: Tensor) -> Tensor:
    """A vocabulary's vectors as differences from their mean, which is kept as one more row.

    GPT-2's share a large part, which puts all its logits near -100. With weights in 8 bits or a GPU's activations in
    16, that part takes up the precision that should tell the tokens apart.
    """
    mean = vectors.mean(dim=0, keepdim=True)
    return torch.cat([vectors - mean, mean])


class LayerModule(nn.Module):
    """One of our layers as a torch module. `dtype` is the type that the back end takes activations in."""

    def __init__(self, layer: Callable[[Tensor], Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self._layer = layer
        self._dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = self._layer(_rows_of(x, self._dtype))
        return rows.float().view(*x.shape[:-1], rows.shape[1])


class EmbeddingModule(nn.Module):
    """A lookup in one of our tables. `mean` is that of a table whose vectors are `centred`."""

    def __init__(self, look_up: Callable[[Tensor], Tensor], scale: float) -> None:
        super().__init__()
        self._look_up = look_up
        self._scale = scale
        self.mean: Tensor | None = None

    def forward(self, ids: Tensor) -> Tensor:
        vectors = self._look_up(ids.flatten()).float().view(*ids.shape, -1) * self._scale
        return vectors if self.mean is None else vectors + self.mean


class Elementwise(nn.Module):
    """Applies a function to each element, with the same bits in any batch.

    torch computes a tensor's last few elements by scalar code that rounds differently. Padding takes their place.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        flat, missing = x.flatten().contiguous(), -x.numel() % WIDEST_LOOP
        return self._function(functional.pad(flat, [0, missing]) if missing else flat)[: x.numel()].view(x.shape)


class PagedAttention:
    """The attention that transformers' layers call: ours, over the paged cache."""

    def __init__(self, spec: ModelSpec, backend: Backend, dtype: torch.dtype, softcap: float | None) -> None:
        self._backend = backend
        self._dtype = dtype
        caches = [each for each in spec.caches if isinstance(each, KVSpec)]
        angles = zero_angles(positions=1).to(backend.device)
        # From the config, because some models put their windows only into the mask.
        self._layers = [
            Attention(each.heads, angles, each.window, softcap=softcap, both_ways=each.both_ways) for each in caches
        ]

    def for_step(
        self, batch: AttentionMetadata, caches: Sequence[LayerCache], between_layers: Callable[[], None]
    ) -> AttendInLayer:
        # The model has rotated already, so every token is cached with the one row of zero angles.
        backend, unrotated = self._backend, replace(batch, positions=torch.zeros_like(batch.positions))

        def attend(index: int, qkv: Tensor) -> Tensor:
            between_layers()
            rows, (cache, table) = _rows_of(qkv, self._dtype), caches[index]
            backend.rotate_and_cache(rows, cache, self._layers[index], unrotated.in_table(table))
            return backend.attend(rows, cache, self._layers[index], batch.in_table(table))

        return attend


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    *,
    attend_in_layer: AttendInLayer,
    scaling: float,
    **_: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size]."""
    size = queries.shape[3]
    queries = queries * (scaling * size**0.5)  # the kernels divide by the square root
    qkv = torch.cat([part.transpose(1, 2) for part in (queries, keys, values)], dim=2).flatten(2)
    return attend_in_layer(module.layer_idx, qkv).unflatten(1, (-1, size))[None], None


def _rows_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.flatten(0, -2).to(dtype).contiguous()


AttentionInterface.register(ATTENTION_NAME, _attend)
