"""Fills the skeleton of a transformers model with weights and with our modules, and runs it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from headway.engine.models.hf.modules import ATTENTION_NAME, Elementwise, EmbeddingModule, LayerModule, PagedAttention
from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.linear import Linear
from headway.engine.weights.formats import MatrixRef
from headway_kernels.backend import AttentionMetadata

# What a checkpoint's names may start with. The original GPT-2 has nothing there.
PREFIXES = ("model.", "transformer.", "language_model.model.", "model.language_model.", "")
ACTIVATIONS = ("act", "act_fn", "activation_fn")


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
        expert_names: tuple[str, tuple[str, str, str]] | None = None,  # of a mixture, and of each gate, up and down
    ) -> None:
        self._build, self._weights, self._backend = build, build.weights, build.backend
        self._expert_names = expert_names
        is_coarse = self._backend.device.type != "cpu" or self._weights.packed_dtype != self._weights.dtype
        self._is_centred = off_centre and is_coarse
        self._model = build.spec.skeleton(ATTENTION_NAME)
        names = {weight: name for name, weight in self._model.named_parameters()}
        # Told by the last tensor, because tied embeddings may be stored under the head's name.
        prefix = next((each for each in PREFIXES if each + [*names.values()][-1] in self._weights), PREFIXES[0])
        table = prefix + names[self._model.get_input_embeddings().weight].removesuffix(".weight")
        self._embeddings = build.embeddings(table, centred) if self._is_centred else build.embeddings(table)
        self._dtype = self._embeddings.forward(torch.zeros(1, dtype=torch.int64, device=self._backend.device)).dtype
        self._fill(self._model, prefix)
        self._head = LayerModule(self._embeddings.logits, self._dtype)
        self._attention = PagedAttention(build.spec, self._backend, self._dtype, attention_softcap)
        self._softcap = Elementwise(lambda x: torch.tanh(x / logit_softcap) * logit_softcap) if logit_softcap else None

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[Tensor],
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        hidden: Tensor = self._model(
            # Given token ids, GPT-2 would search them for padding, and wait for the GPU to do so.
            inputs_embeds=self._model.get_input_embeddings()(token_ids[None]),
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
        if self._expert_names and hasattr(module, "experts"):
            return self._experts(module, parent, *self._expert_names)
        if name == "rotary_emb":
            return self._rotary(module)
        self._fill(module, path)
        return Elementwise(module) if name in ACTIVATIONS else module

    def _linear(self, module: Any, path: str) -> nn.Module:
        weights, stored = self._weights, MatrixRef(f"{path}weight", tuple(module.weight.shape))
        bias = None if module.bias is None else weights.vector(f"{path}bias", len(module.bias))
        if isinstance(module, Conv1D):
            matrix = weights.pack(weights.read(stored).T.contiguous(), bias)
        else:
            matrix = weights.load(stored, bias=bias)
        return LayerModule(Linear(self._backend, matrix).forward, self._dtype)

    def _embedding(self, module: Any, path: str) -> nn.Module:
        scale = 1.0 if type(module) is nn.Embedding else module.scalar_embed_scale
        if module is not self._model.get_input_embeddings():
            table = self._weights.load(MatrixRef(f"{path}weight", tuple(module.weight.shape)))
            return EmbeddingModule(partial(self._backend.embed, table=table), scale)
        tokens = EmbeddingModule(self._embeddings.forward, scale)
        if self._is_centred:
            tokens.mean = tokens(torch.tensor([self._build.spec.vocab_size], device=self._backend.device))
        return tokens

    def _experts(self, module: Any, parent: str, name: str, projections: tuple[str, str, str]) -> nn.Module:
        count, _, size = module.experts.down_proj.shape
        normalise = getattr(module.gate, "norm_topk_prob", True)  # Mixtral has no such setting
        layer = self._build.at(parent.removesuffix("."))
        experts = layer.experts(name, count, size, projections, top_k=module.gate.top_k, normalise=normalise)
        return LayerModule(experts.forward, self._dtype)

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
