"""Granite's mixtures: Mixtral with constant factors on the embeddings, the scores, each update and the logits."""

from dataclasses import replace
from typing import Any

from headway.engine.models.builders.builder import LayerBuilder
from headway.engine.models.builders.mlp import Stacks
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.registry import register
from headway.engine.models.spec import Family
from headway_kernels.layers import Routing

STACKS = Stacks("input_linear.weight", "output_linear.weight")


@register("granitemoe", Family(has_experts=True))
def granite_moe(config: Any, build: LayerBuilder) -> Decoder:
    count, bias, model = config.num_local_experts, config.attention_bias, build.text_model()
    # Our residual is Granite's divided by the updates' factor. Only the norms read it, so only their epsilon changes.
    scale = config.embedding_multiplier / config.residual_multiplier
    epsilon = config.rms_norm_eps / config.residual_multiplier**2

    def block(layer: LayerBuilder) -> DecoderBlock:
        attention = layer.attention("self_attn", qkv_bias=bias, output_bias=bias, scale=config.attention_multiplier)
        moe = layer.at("block_sparse_moe")
        router = moe.router("router" if moe.has("router") else "router.layer", count)
        experts = moe.experts(count, config.intermediate_size, stacks=STACKS)
        return layer.block(attention, moe.mixture(router, Routing(config.num_experts_per_tok), experts), epsilon)

    embeddings, norm = model.embeddings("embed_tokens", scale), model.norm("norm", epsilon=epsilon)
    blocks = list(map(block, model.layers("layers")))
    divisor = 1 if build.spec.pooling else config.logits_scaling  # an embedding is the norm's own output
    return Decoder(embeddings, blocks, replace(norm, weight=norm.weight / divisor))
