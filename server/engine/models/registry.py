"""The model families by `model_type`. Only those that a test proves right are registered, and others are refused."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.spec import Family
from headway_kernels.metadata import AttentionMetadata, LayerCache


class CausalLM(Protocol):
    """A loaded model, as a runner uses it."""

    def forward(
        self,
        token_ids: Tensor,
        batch: AttentionMetadata,
        caches: list[LayerCache],
        between_layers: Callable[[], None] = ...,
    ) -> Tensor:
        """Cache the keys and values of every token, and return their final hidden states."""

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor: ...


BuildModel = Callable[[Any, LayerBuilder], CausalLM]  # from transformers' config for the model's text

FAMILIES: dict[str, Family] = {}
BUILDERS: dict[str, BuildModel] = {}


def register(model_type: str, family: Family) -> Callable[[BuildModel], BuildModel]:
    """Decorates the function that builds a family's models. `loader.py` has to import its file."""

    def add(build_model: BuildModel) -> BuildModel:
        FAMILIES[model_type], BUILDERS[model_type] = family, build_model
        return build_model

    return add
