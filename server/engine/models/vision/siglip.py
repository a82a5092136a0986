"""SigLIP's vision transformer, and the two families that use it: SmolVLM and Gemma 3."""

import math
from typing import Any

import torch
from torch import Tensor

from headway.engine.models.vision.block import VisionBlock
from headway.engine.models.vision.builder import TowerBuilder, even_heads
from headway.engine.models.vision.layers import Chain, Layer, average_rows, join_rows
from headway.engine.models.vision.tiles import Pixels, Tile
from headway.engine.models.vision.tower import PatchEmbedding, PositionEmbedding, VisionTower
from headway.errors import StartupError


def smolvlm(config: Any, build: TowerBuilder) -> VisionTower:
    """An image is several tiles, and a token is a square of patches side by side."""
    vision, side = config.vision_config, config.scale_factor
    patches = _patches_per_side(vision, side)
    bounds = torch.arange(1 / patches, 1.0, 1 / patches).to(build.backend.device)

    def cut(pixels: Pixels) -> list[Tile]:
        if "pixel_attention_mask" in pixels and not pixels["pixel_attention_mask"][..., -1, -1].all():
            raise ValueError("The model takes only tiles of one size, without padding.")
        return [Tile.of_image(each, vision.patch_size, side) for each in torch.from_numpy(pixels["pixel_values"])[0]]

    def table_rows(places: Tensor, grid: tuple[int, int]) -> Tensor:
        """A tile of any size is stretched over the table. The rounding of these fractions is part of the model."""
        steps = 1.0 / places.new_tensor(grid)
        buckets = torch.bucketize(places * steps, bounds, right=True)
        return buckets[:, 0] * patches + buckets[:, 1]

    embedding, blocks, norm = _siglip(vision, build.at("vision_model"), table_rows)
    inputs = vision.hidden_size * side**2
    projection = build.linear("connector.modality_projection.proj", build.hidden_size, inputs, bias=False)
    return build.tower(cut, embedding, blocks, Chain(norm, join_rows(side**2), projection))


def gemma3(config: Any, build: TowerBuilder) -> VisionTower:
    """An image is one tile, and one more for each crop. A token is the mean of a square of patches."""
    vision, tokens_per_side = config.vision_config, math.isqrt(config.mm_tokens_per_image)
    patches = _patches_per_side(vision, tokens_per_side)
    side, width = patches // tokens_per_side, vision.hidden_size

    def cut(pixels: Pixels) -> list[Tile]:
        tiles = [Tile.of_image(each, vision.patch_size, side) for each in torch.from_numpy(pixels["pixel_values"])]
        if tiles[0].grid != (patches, patches):
            raise ValueError(f"The model takes only images of {vision.image_size} by {vision.image_size} pixels.")
        return tiles

    tower, last = build.at("vision_tower"), build.at("multi_modal_projector")
    embedding, blocks, norm = _siglip(vision, tower, lambda places, grid: places[:, 0] * patches + places[:, 1])
    projector = Chain(
        norm,
        average_rows(side**2),
        last.rms_norm("mm_soft_emb_norm", width, vision.layer_norm_eps, offset=1),
        last.linear_of(last.matrix("mm_input_projection_weight", build.hidden_size, width, transposed=True)),
    )
    return build.tower(cut, embedding, blocks, projector)


def _siglip(
    config: Any, build: TowerBuilder, table_rows: PositionEmbedding
) -> tuple[PatchEmbedding, list[VisionBlock], Layer]:
    """Its embedding, its blocks and its last norm. `table_rows` says which learnt position each patch gets."""
    width, inner, epsilon = config.hidden_size, config.intermediate_size, config.layer_norm_eps

    def block(layer: TowerBuilder) -> VisionBlock:
        attention, mlp = layer.at("self_attn"), layer.at("mlp")
        return layer.block(
            Chain(
                layer.layer_norm("layer_norm1", width, epsilon), attention.linear("q_proj k_proj v_proj", width, width)
            ),
            even_heads(width, config.num_attention_heads),
            attention.linear("out_proj", width, width),
            Chain(
                layer.layer_norm("layer_norm2", width, epsilon),
                mlp.linear("fc1", inner, width, activation=config.hidden_act),
                mlp.linear("fc2", width, inner),
            ),
        )

    patch = config.num_channels, config.patch_size, config.patch_size
    table = build.table("embeddings.position_embedding.weight", (config.image_size // config.patch_size) ** 2, width)
    embedding = PatchEmbedding(
        inputs=math.prod(patch),
        width=width,
        layer=build.linear("embeddings.patch_embedding", width, *patch),
        positions=lambda places, grid: table[table_rows(places, grid)],
    )
    blocks = list(map(block, build.each("encoder.layers", config.num_hidden_layers)))
    return embedding, blocks, build.layer_norm("post_layernorm", width, epsilon)


def _patches_per_side(config: Any, divisor: int) -> int:
    patches: int = config.image_size // config.patch_size
    if not patches or patches % divisor:
        raise StartupError(f"The vision tower's {patches} by {patches} patches don't merge evenly into tokens.")
    return patches
