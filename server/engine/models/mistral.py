"""Mistral: Llama with a sliding window."""

from typing import Any

from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.llama import llama_decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family


# transformers reads a Mistral whose layers differ in their windows as "ministral".
@register("ministral", Family(windowed="by layer_types"))
@register("mistral", Family(windowed="every layer"))
def mistral(config: Any, build: LayerBuilder) -> Decoder:
    return llama_decoder(config, build, lambda layer: layer.attention("self_attn"))
