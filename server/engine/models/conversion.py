"""Fills the skeleton of a transformers model with weights, and puts our modules in place of some of its own."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from headway.engine.models.centring import CentredEmbedding, CentredHead, centred
from headway.engine.models.embeddings import load_embeddings_and_head
from headway.engine.models.experts import MixtureOfExperts
from headway.engine.models.modules import Elementwise, Embedding, Linear, Products
from headway.engine.models.spec import ModelSpec
from headway.engine.models.weights import Weights
from headway_kernels.backend import Backend, Matrix

# What a checkpoint's names may start with. The original GPT-2 has nothing there.
PREFIXES = ("model.", "transformer.", "language_model.model.", "model.language_model.", "")
ACTIVATIONS = ("act", "act_fn", "activation_fn")


class Conversion:
    """Converts `model` in place. Every parameter is read from `weights`, so none is left to chance."""

    def __init__(self, model: Any, spec: ModelSpec, weights: Weights, backend: Backend, *, centre: bool) -> None:
        self._spec = spec
        self._weights = weights
        self._backend = backend
        self._centre = centre
        self._tokens = model.get_input_embeddings()
        names = {weight: name for name, weight in model.named_parameters()}
        # Told by the last tensor, because tied embeddings may be stored under the head's name.
        prefix = next((each for each in PREFIXES if each + [*names.values()][-1] in weights), PREFIXES[0])
        table_name = prefix + names[self._tokens.weight]
        self._token_table, head = load_embeddings_and_head(spec, weights, self._pack_vocabulary, table_name)
        any_token = torch.zeros(1, dtype=torch.int64, device=backend.device)
        self.products = Products(backend, backend.embed(any_token, head).dtype)
        self.head = CentredHead(Linear(self.products, head)) if centre else Linear(self.products, head)
        self._fill(model, prefix)

    def _pack_vocabulary(self, vectors: Tensor) -> Matrix:
        return self._backend.pack(centred(vectors) if self._centre else vectors)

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
        if self._spec.family.experts and hasattr(module, "experts"):
            return MixtureOfExperts(module, self.products, self._weights, parent, self._spec.family.experts)
        if name == "rotary_emb":
            return self._rotary(module)
        self._fill(module, path)
        return Elementwise(module) if name in ACTIVATIONS else module

    def _linear(self, module: Any, path: str) -> Linear:
        weight = self._weights.matrix(f"{path}weight", *module.weight.shape)
        if isinstance(module, Conv1D):
            weight = weight.T.contiguous()
        bias = None if module.bias is None else self._weights.vector(f"{path}bias", len(weight))
        return Linear(self.products, self._backend.pack(weight, bias))

    def _embedding(self, module: Any, path: str) -> nn.Module:
        scale = 1.0 if type(module) is nn.Embedding else module.scalar_embed_scale
        if module is not self._tokens:
            table = self._backend.pack(self._weights.matrix(f"{path}weight", *module.weight.shape))
            return Embedding(self._backend, table, scale)
        tokens = Embedding(self._backend, self._token_table, scale)
        return CentredEmbedding(tokens, self._spec.vocab_size, self._backend.device) if self._centre else tokens

    def _rotary(self, module: nn.Module) -> nn.Module:
        """Built anew, because its frequencies are computed and not stored."""
        rotary: Any = type(module)(self._spec.config)
        if rotary.rope_type == "longrope":
            # The context ends where its frequencies would change, so it needn't inspect every batch's positions.
            rotary.rope_type = "default"
        moved: nn.Module = rotary.to(self._backend.device)
        return moved
