"""Qwen3-VL's text model: Qwen3, with multimodal rope. The `Decoder` adds its images' deepstack features."""

from dataclasses import replace
from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.families import qwen
from headway.engine.models.layers.attention import SelfAttention
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register, register_multimodal
from headway.engine.models.rope_settings import MROPE_SETTINGS, mrope_sections
from headway.engine.models.spec import Family

DENSE = Family(own_rope_settings=MROPE_SETTINGS)

register_multimodal("qwen3_vl", "qwen3_vl_text")
register_multimodal("qwen3_vl_moe", "qwen3_vl_moe_text")


@register("qwen3_vl_text", DENSE)
def qwen3_vl(config: Any, build: LayerBuilder) -> Decoder:
    return build.decoder(
        lambda layer: layer.block(attention(config, layer), layer.mlp("mlp", config.intermediate_size))
    )


@register("qwen3_vl_moe_text", replace(DENSE, has_experts=True, only_values={"norm_topk_prob": (True,)}))
def qwen3_vl_moe(config: Any, build: LayerBuilder) -> Decoder:
    return build.decoder(lambda layer: layer.block(attention(config, layer), qwen.mlp_or_mixture(config, layer)))


def attention(config: Any, layer: LayerBuilder) -> SelfAttention:
    return qwen.attention(config, layer, sections=mrope_sections(config, default=(24, 20, 20)))
