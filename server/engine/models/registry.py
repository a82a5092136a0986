"""The model families by `model_type`. Only those that a test proves right are registered, and others are refused."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.encoders.registry import ENCODER_FAMILIES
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
Build = TypeVar("Build", bound=BuildModel)


class Multimodal(NamedTuple):
    """A type of model of which only the text model is served. The last two fields add to that one's `Family`."""

    text_types: tuple[str, ...]  # the first is transformers' default
    must_be_off: tuple[str, ...]
    adopted_code: str | None


FAMILIES: dict[str, Family] = {}
BUILDERS: dict[str, BuildModel] = {}
MULTIMODAL: dict[str, Multimodal] = {}
ALIASES: dict[str, str] = {}  # types that transformers lacks, and those whose config and model they have


def register(model_type: str, family: Family, aliases: tuple[str, ...] = ()) -> Callable[[Build], Build]:
    """Decorates the function that builds a family's models."""

    def add(build_model: Build) -> Build:
        FAMILIES[model_type], BUILDERS[model_type] = family, build_model
        ALIASES.update(dict.fromkeys(aliases, model_type))
        return build_model

    return add


def register_multimodal(
    model_type: str, *text_types: str, must_be_off: tuple[str, ...] = (), adopted_code: str | None = None
) -> None:
    MULTIMODAL[model_type] = Multimodal(text_types, must_be_off, adopted_code)


def family_of(model_type: str, text_type: str | None = None) -> Family | None:
    """The family of a model's text, from the two types in its config."""
    if not (outer := MULTIMODAL.get(model_type)):
        return FAMILIES.get(ALIASES.get(model_type, model_type)) or ENCODER_FAMILIES.get(model_type)
    family = family_of(text_type if text_type in outer.text_types else outer.text_types[0])
    assert family
    return replace(family, must_be_off=family.must_be_off + outer.must_be_off, adopted_code=outer.adopted_code)
