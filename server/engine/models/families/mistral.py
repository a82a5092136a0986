"""Mistral is Llama with a sliding window. Ministral 3 also scales its queries up in a long context."""

from typing import Any

import torch
from torch import Tensor

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.caches import one_window, windows_by_layer_types
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register, register_multimodal
from headway.engine.models.spec import Family

# Mistral's converter repeats max_position_embeddings among the rope's settings.
QUERY_SCALING = ("llama_4_scaling_beta", "max_position_embeddings")

register_multimodal("mistral3", "mistral", "ministral3", "mistral4")


# transformers reads a Mistral whose layers differ in their windows as "ministral".
@register("ministral", Family(read_caches=windows_by_layer_types))
@register("mistral", Family(read_caches=one_window, must_be_off=("llama_4_scaling",)))
def mistral(config: Any, build: LayerBuilder, query_scales: Tensor | None = None) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        attention = layer.attention("self_attn", query_scales=query_scales)
        return layer.block(attention, layer.mlp("mlp", config.intermediate_size))

    return build.decoder(block)


@register("ministral3", Family(read_caches=one_window, own_rope_settings=QUERY_SCALING))
def ministral3(config: Any, build: LayerBuilder) -> Decoder:
    return mistral(config, build, growing_query_scales(config, build))


def growing_query_scales(config: Any, build: LayerBuilder) -> Tensor | None:
    """Llama 4's factor on the queries, which takes a step each time that the original context is full."""
    if not (beta := config.rope_parameters.get("llama_4_scaling_beta")):
        return None
    context = config.rope_parameters["original_max_position_embeddings"]
    return build.by_position(lambda positions: 1 + beta * torch.log(1 + positions // context))
