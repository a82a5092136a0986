"""Mistral: Llama with a sliding window."""

from typing import Any

from headway.engine.models.caches import one_window, windows_by_layer_types
from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.llama import llama_decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family


# transformers reads a Mistral whose layers differ in their windows as "ministral".
@register("ministral", Family(read_caches=windows_by_layer_types))
@register("mistral", Family(read_caches=one_window))
def mistral(config: Any, build: LayerBuilder) -> Decoder:
    return llama_decoder(config, build, lambda layer: layer.attention("self_attn"))
