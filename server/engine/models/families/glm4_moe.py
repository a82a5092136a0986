"""GLM-4.5 and its successors: DeepSeek's experts, and grouped-query attention that rotates a part of each head."""

from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.families.deepseek_v3 import BUILT_IN_ROUTING, PREDICTOR, mlp_or_mixture, skip_predictors
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family


@register(
    "glm4_moe",
    Family(
        own_rope_settings=("partial_rotary_factor",),
        has_experts=True,
        only_values=BUILT_IN_ROUTING,
        predictor=PREDICTOR,
    ),
)
def glm4_moe(config: Any, build: LayerBuilder) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        attention = layer.attention("self_attn", qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
        return layer.block(attention, mlp_or_mixture(config, layer))

    skip_predictors(config, build)
    return build.decoder(block)
