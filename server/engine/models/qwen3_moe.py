"""Qwen3-MoE: Qwen3 with a mixture of experts in place of most MLPs."""

from typing import Any

from headway.engine.models.caches import one_window
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.builder import LayerBuilder
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family
from headway_kernels.layers import Routing


@register("qwen3_moe", Family(read_caches=one_window, has_experts=True))
def qwen3_moe(config: Any, build: LayerBuilder) -> Decoder:
    def block(layer: LayerBuilder) -> DecoderBlock:
        bias, routing = config.attention_bias, Routing(config.num_experts_per_tok, normalise=config.norm_topk_prob)
        is_dense = layer.index in config.mlp_only_layers or (layer.index + 1) % config.decoder_sparse_step
        return DecoderBlock(
            layer.norm("input_layernorm"),
            layer.attention("self_attn", qkv_bias=bias, output_bias=bias, qk_norm=True),
            layer.norm("post_attention_layernorm"),
            layer.mlp("mlp", config.intermediate_size)
            if is_dense
            else layer.experts("mlp", config.num_local_experts, config.moe_intermediate_size, routing),
        )

    embeddings = build.embeddings("model.embed_tokens")
    return Decoder(embeddings, [block(layer) for layer in build.layers("model.layers")], build.norm("model.norm"))
