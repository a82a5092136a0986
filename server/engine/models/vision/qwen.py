"""The tower of Qwen3-VL and Qwen3.5: an image keeps its shape, with a rope and a stretched table of positions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headway.engine.models.spec import require_setting
from headway.engine.models.vision.block import VisionBlock
from headway.engine.models.vision.builder import TowerBuilder, even_heads, rope_frequencies
from headway.engine.models.vision.layers import Chain, Layer, join_rows
from headway.engine.models.vision.tiles import Pixels, Tile
from headway.engine.models.vision.tower import PatchEmbedding, Projector, VisionTower
from headway.errors import StartupError

EPSILON = 1e-6


def qwen3_vl(config: Any, build: TowerBuilder) -> VisionTower:
    """With deepstack: some blocks have a projector of their own, for the decoder's first layers."""
    tapped, depth = list(config.vision_config.deepstack_visual_indexes), config.vision_config.depth
    if tapped != [index for index in range(depth) if index in tapped]:
        raise StartupError(f"deepstack_visual_indexes must rise, and stay below the tower's depth, {depth}.")
    return qwen3_5(config, build, tapped)


def qwen3_5(config: Any, build: TowerBuilder, tapped: Sequence[int] = ()) -> VisionTower:
    vision, build = config.vision_config, build.at("visual")
    require_setting("vision_config.out_hidden_size", vision.out_hidden_size, (build.hidden_size,))
    width, inner, side = vision.hidden_size, vision.intermediate_size, vision.spatial_merge_size
    heads, merged = even_heads(width, vision.num_heads), width * side**2
    rope = build.rope(rope_frequencies(vision, heads.head_size, heads.head_size // 4, default_theta=1e4).repeat(2, 1))

    def cut(pixels: Pixels) -> list[Tile]:
        _, rows, columns = pixels["image_grid_thw"][0].tolist()
        if rows % side or columns % side:
            raise ValueError(f"The model merges patches {side} by {side}, but the image has {rows} by {columns}.")
        patches = torch.from_numpy(pixels["pixel_values"])  # they come square by square
        return [Tile(patches.unflatten(0, (rows // side, columns // side, side, side)))]

    def block(layer: TowerBuilder) -> VisionBlock:
        return layer.block(
            Chain(layer.layer_norm("norm1", width, EPSILON), layer.linear("attn.qkv", 3 * width, width)),
            heads,
            layer.linear("attn.proj", width, width),
            Chain(
                layer.layer_norm("norm2", width, EPSILON),
                layer.linear("mlp.linear_fc1", inner, width, activation=vision.hidden_act),
                layer.linear("mlp.linear_fc2", width, inner),
            ),
            rope,
        )

    def mlp(merger: TowerBuilder) -> Layer:
        first = merger.linear("linear_fc1", merged, merged, activation="gelu")
        return Chain(first, merger.linear("linear_fc2", build.hidden_size, merged))

    patch = vision.in_channels, vision.temporal_patch_size, vision.patch_size, vision.patch_size
    table = build.table("pos_embed.weight", vision.num_position_embeddings, width)
    embedding = PatchEmbedding(
        inputs=math.prod(patch),
        width=width,
        layer=build.linear("patch_embed.proj", width, *patch),
        positions=partial(_interpolate, table),
    )
    blocks = list(map(block, build.each("blocks", vision.depth)))
    projector = Chain(build.layer_norm("merger.norm", width, EPSILON), join_rows(side**2), mlp(build.at("merger")))
    deepstack = [
        Projector(index + 1, Chain(join_rows(side**2), merger.layer_norm("norm", merged, EPSILON), mlp(merger)))
        for index, merger in zip(tapped, build.each("deepstack_merger_list", len(tapped)), strict=True)
    ]
    return build.tower(cut, embedding, blocks, projector, *deepstack)


def _interpolate(table: Tensor, places: Tensor, grid: tuple[int, int]) -> Tensor:
    """Reads a square table bilinearly, with its corners at those of the grid."""
    side = math.isqrt(len(table))
    exact = places * (side - 1) / (places.new_tensor(grid) - 1).clamp(min=1)
    before = exact.long()
    rows, columns = torch.stack([before, (before + 1).clamp(max=side - 1)], dim=2).unbind(1)
    down, across = (exact - before)[:, :, None].unbind(1)
    corners = table[rows[:, :, None] * side + columns[:, None, :]].float()
    left, right = corners[:, 0].lerp(corners[:, 1], down[:, :, None]).unbind(1)
    return left.lerp(right, across)
