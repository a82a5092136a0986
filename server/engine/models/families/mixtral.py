"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.caches import one_window
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family
from headway_kernels.layers import Routing


@register("mixtral", Family(read_caches=one_window, has_experts=True))
def mixtral(config: Any, build: LayerBuilder) -> Decoder:
    count, routing = config.num_local_experts, Routing(config.num_experts_per_tok)

    def block(layer: LayerBuilder) -> DecoderBlock:
        # Some tools save it under the name that transformers gives it in memory.
        moe = layer.at("mlp" if layer.has("mlp.gate") else "block_sparse_moe")
        mixture = moe.mixture(moe.router("gate", count), routing, moe.experts(count, config.intermediate_size))
        return layer.block(layer.attention("self_attn"), mixture)

    return build.decoder(block)
