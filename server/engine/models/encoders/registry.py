"""The families of encoders by `model_type`."""

from collections.abc import Callable
from typing import Any

from headway.engine.models.encoders.builder import EncoderBuilder
from headway.engine.models.encoders.encoder import Encoder
from headway.engine.models.spec import Family

BuildEncoder = Callable[[Any, EncoderBuilder], Encoder]  # from transformers' config

ENCODER_FAMILIES: dict[str, Family] = {}
ENCODER_BUILDERS: dict[str, BuildEncoder] = {}


def register_encoder(model_type: str, family: Family) -> Callable[[BuildEncoder], BuildEncoder]:
    """Decorates the function that builds a family's models."""

    def add(build_encoder: BuildEncoder) -> BuildEncoder:
        ENCODER_FAMILIES[model_type], ENCODER_BUILDERS[model_type] = family, build_encoder
        return build_encoder

    return add
