"""Mistral 3's tower, which is Pixtral's: an image keeps its shape, and a rope alone tells the patches' places."""

import math
from typing import Any

import torch
from torch import Tensor

from headway.engine.models.spec import require_setting
from headway.engine.models.vision.block import VisionBlock
from headway.engine.models.vision.builder import TowerBuilder, even_heads, rope_frequencies
from headway.engine.models.vision.layers import Apply, Branches, Chain
from headway.engine.models.vision.tiles import Pixels, Tile
from headway.engine.models.vision.tower import PatchEmbedding, VisionTower

EPSILON = 1e-5


def mistral3(config: Any, build: TowerBuilder) -> VisionTower:
    vision, side = config.vision_config, config.spatial_merge_size
    require_setting("vision_config.model_type", vision.model_type, ("pixtral",))
    require_setting("vision_feature_layer", config.vision_feature_layer, (-1, vision.num_hidden_layers))
    width, inner = vision.hidden_size, vision.intermediate_size
    heads = even_heads(width, vision.num_attention_heads)
    frequencies = rope_frequencies(vision, heads.head_size, heads.head_size // 2, default_theta=1e4)
    rope = build.rope(frequencies.view(-1, 2).T.contiguous())  # the axes take turns

    def cut(pixels: Pixels) -> list[Tile]:
        image, (rows, columns) = torch.from_numpy(pixels["pixel_values"])[0], pixels["image_sizes"][0]
        return [Tile.of_image(image[:, :rows, :columns], vision.patch_size, side)]

    def block(layer: TowerBuilder) -> VisionBlock:
        attention, mlp = layer.at("attention"), layer.at("feed_forward")
        qkv = attention.linear("q_proj k_proj v_proj", width, width, bias=False)
        gate = mlp.linear("gate_proj", inner, width, bias=False, activation=vision.hidden_act)
        return layer.block(
            Chain(layer.rms_norm("attention_norm", width, EPSILON), qkv),
            heads,
            attention.linear("o_proj", width, width, bias=False),
            Chain(
                layer.rms_norm("ffn_norm", width, EPSILON),
                Branches(gate, mlp.linear("up_proj", inner, width, bias=False), join=Tensor.mul_),
                mlp.linear("down_proj", width, inner, bias=False),
            ),
            rope,
        )

    tower, last = build.at("vision_tower"), build.at("multi_modal_projector")
    patch, bias = (vision.num_channels, vision.patch_size, vision.patch_size), config.multimodal_projector_bias
    embedding = PatchEmbedding(
        inputs=math.prod(patch),
        width=width,
        layer=tower.linear("patch_conv", width, *patch, bias=False),
        norm=tower.rms_norm("ln_pre", width, EPSILON),
    )
    blocks = list(map(block, tower.each("transformer.layers", vision.num_hidden_layers)))
    projector = Chain(
        last.rms_norm("norm", width, config.text_config.rms_norm_eps),
        Apply(lambda x: x.unflatten(0, (-1, side**2)).transpose(1, 2).flatten(1)),  # a square, channel by channel
        last.linear("patch_merger.merging_layer", width, width * side**2, bias=False),
        last.linear("linear_1", build.hidden_size, width, bias=bias, activation=config.projector_hidden_act),
        last.linear("linear_2", build.hidden_size, build.hidden_size, bias=bias),
    )
    return build.tower(cut, embedding, blocks, projector)
