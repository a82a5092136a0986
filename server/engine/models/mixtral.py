"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from typing import Any

from headway.engine.models.caches import one_window
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family
from headway_kernels.layers import Routing


@register("mixtral", Family(read_caches=one_window, has_experts=True))
def mixtral(config: Any, build: LayerBuilder) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        shape = config.num_local_experts, config.intermediate_size
        return DecoderBlock(
            layer.norm("input_layernorm"),
            layer.attention("self_attn"),
            layer.norm("post_attention_layernorm"),
            layer.experts("block_sparse_moe", *shape, Routing(config.num_experts_per_tok), ("w1", "w3", "w2")),
        )

    embeddings = build.embeddings("model.embed_tokens")
    return Decoder(embeddings, [block(layer) for layer in build.layers("model.layers")], build.norm("model.norm"))
