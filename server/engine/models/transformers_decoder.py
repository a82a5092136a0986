"""A decoder whose layers are transformers' code, with the back end's products and attention inside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headway.engine.models.conversion import Conversion
from headway.engine.models.modules import Elementwise
from headway.engine.models.paged_attention import IMPLEMENTATION, PagedAttention
from headway.engine.models.spec import ModelSpec
from headway.engine.models.weights import Weights
from headway_kernels.backend import AttentionMetadata, Backend


class TransformersDecoder:
    """The model sees a step as one sequence. Only its positions and our attention tell the requests apart."""

    def __init__(self, spec: ModelSpec, weights: Weights, backend: Backend, *, coarse: bool = False) -> None:
        """`coarse` says that the back end rounds weights to 8 bits, or activations to 16."""
        self._model: Any = spec.skeleton(IMPLEMENTATION)
        conversion = Conversion(self._model, spec, weights, backend, centre=coarse and spec.family.off_centre)
        weights.check_all_read()
        self._head = conversion.head
        self._attention = PagedAttention(spec, conversion.products)
        cap = spec.config.final_logit_softcapping if spec.family.caps_logits else None
        self._softcap = Elementwise(lambda logits: torch.tanh(logits / cap) * cap) if cap else None

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[Tensor],
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Cache the keys and values of every token, and return their final hidden states."""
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
        return self._softcap.forward(logits) if self._softcap else logits
