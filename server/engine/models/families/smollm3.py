"""SmolLM3: Llama, except that some layers have no rotary embedding."""

from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.caches import windows_by_layer_types
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family


@register("smollm3", Family(read_caches=windows_by_layer_types, must_be_off=("mlp_bias",)))
def smollm3(config: Any, build: LayerBuilder) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        bias, rotary = config.attention_bias, bool(config.no_rope_layers[layer.index])  # despite its name
        attention = layer.attention("self_attn", qkv_bias=bias, output_bias=bias, rotary=rotary)
        return layer.block(attention, layer.mlp("mlp", config.intermediate_size))

    return build.decoder(block)
