"""SmolLM3: Llama, except that some layers have no rotary embedding."""

from typing import Any

from headway.engine.models.caches import windows_by_layer_types
from headway.engine.models.layers.attention import SelfAttention
from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.llama import llama_decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family


@register("smollm3", Family(read_caches=windows_by_layer_types, must_be_off=("mlp_bias",)))
def smollm3(config: Any, build: LayerBuilder) -> Decoder:
    def attention(layer: LayerBuilder) -> SelfAttention:
        bias, rotary = config.attention_bias, bool(config.no_rope_layers[layer.index])  # despite its name
        return layer.attention("self_attn", qkv_bias=bias, output_bias=bias, rotary=rotary)

    return llama_decoder(config, build, attention)
