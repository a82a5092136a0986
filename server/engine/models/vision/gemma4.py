"""Gemma 4's tower, and what its unified models have instead: an embedding of large patches, without any block."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from headway.engine.models.spec import require_setting
from headway.engine.models.vision.block import VisionBlock
from headway.engine.models.vision.builder import TowerBuilder, rope_frequencies
from headway.engine.models.vision.layers import Apply, Branches, Chain, Layer, average_rows, side_by_side
from headway.engine.models.vision.tiles import Pixels, Tile
from headway.engine.models.vision.tower import PatchEmbedding, VisionTower
from headway_kernels.encoder_layers import FullAttention
from headway_kernels.layers import GELU_TANH

CHANNELS = 3
UNIFIED_EPSILON = 1e-5


def gemma4(config: Any, build: TowerBuilder) -> VisionTower:
    vision, tower = config.vision_config, build.at("vision_tower")
    width, side, inputs = vision.hidden_size, vision.pooling_kernel_size, CHANNELS * vision.patch_size**2
    first = tower.at("patch_embedder")
    tables = first.table("position_embedding_table", 2, vision.position_embedding_size, width)
    embedding = PatchEmbedding(
        inputs=inputs,
        width=width,
        layer=Chain(Apply(lambda x: 2 * (x - 0.5)), first.linear("input_proj", width, inputs, bias=False)),
        positions=partial(_add_axes, tables),
    )
    blocks = [_block(vision, layer) for layer in tower.each("encoder.layers", vision.num_hidden_layers)]
    bias, scale = (tower.small("std_bias", width), tower.small("std_scale", width)) if vision.standardize else (0, 1)
    standardise = Apply(lambda x: (x * width**0.5 - bias) * scale)
    projector = Chain(average_rows(side**2), standardise, _projection(vision, build, width))
    return build.tower(partial(_cut, side, tables.shape[1]), embedding, blocks, projector)


def gemma4_unified(config: Any, build: TowerBuilder) -> VisionTower:
    vision, own = config.vision_config, build.at("embed_vision")
    width, inputs = vision.mm_embed_dim, CHANNELS * (vision.patch_size * vision.pooling_kernel_size) ** 2
    require_setting("vision_config.output_proj_dims", vision.output_proj_dims, (width,))
    tables = own.table("pos_embedding", vision.mm_posemb_size, 2, width).transpose(0, 1)
    embedding = PatchEmbedding(
        inputs=inputs,
        width=width,
        layer=Chain(
            own.layer_norm("patch_ln1", inputs, UNIFIED_EPSILON),
            own.linear("patch_dense", width, inputs),
            own.layer_norm("patch_ln2", width, UNIFIED_EPSILON),
        ),
        positions=partial(_add_axes, tables),
        norm=own.layer_norm("pos_norm", width, UNIFIED_EPSILON),
    )
    return build.tower(partial(_cut, 1, tables.shape[1]), embedding, [], _projection(vision, build, width))


def _cut(side: int, max_patches_per_side: int, pixels: Pixels) -> list[Tile]:
    """The patches come row by row, and then comes padding, whose positions are -1."""
    columns, rows = (pixels["image_position_ids"][0].max(axis=0) + 1).tolist()
    if max(rows, columns) > max_patches_per_side:
        raise ValueError(f"The model takes up to {max_patches_per_side} patches each way, not {rows} by {columns}.")
    patches = torch.from_numpy(pixels["pixel_values"])[0, : rows * columns]
    return [Tile.of_patches(patches.unflatten(0, (rows, columns)), side)]


def _add_axes(tables: Tensor, places: Tensor, grid: tuple[int, int]) -> Tensor:
    """The first table is for columns."""
    return tables[0, places[:, 1]].float() + tables[1, places[:, 0]]


def _block(config: Any, build: TowerBuilder) -> VisionBlock:
    require_setting("vision_config.num_key_value_heads", config.num_key_value_heads, (config.num_attention_heads,))
    require_setting("vision_config.hidden_activation", config.hidden_activation, ("gelu_pytorch_tanh",))
    width, inner, size, backend = config.hidden_size, config.intermediate_size, config.head_dim, build.backend
    heads = FullAttention(config.num_attention_heads, size, scale=1.0)
    frequencies = rope_frequencies(config, size, size // 4, default_theta=100.0).repeat(2, 1)
    norm = partial(build.rms_norm, epsilon=config.rms_norm_eps)

    def linear(name: str, outputs: int, inputs: int) -> Layer:
        own = build.at(name)
        product = own.linear("linear", outputs, inputs, bias=False)
        return Chain(_clip(own, "input"), product, _clip(own, "output")) if config.use_clipped_linears else product

    def gated(gates: Tensor, x: Tensor) -> Tensor:
        backend.apply_gate(x, gates, GELU_TANH)
        return x

    qkv = Branches(
        Chain(linear("self_attn.q_proj", heads.width, width), norm("self_attn.q_norm", size)),
        Chain(linear("self_attn.k_proj", heads.width, width), norm("self_attn.k_norm", size)),
        Chain(linear("self_attn.v_proj", heads.width, width), norm(None, size)),
        join=side_by_side,
    )
    return build.block(
        Chain(norm("input_layernorm", width), qkv),
        heads,
        Chain(linear("self_attn.o_proj", width, heads.width), norm("post_attention_layernorm", width)),
        Chain(
            norm("pre_feedforward_layernorm", width),
            Branches(linear("mlp.gate_proj", inner, width), linear("mlp.up_proj", inner, width), join=gated),
            linear("mlp.down_proj", width, inner),
            norm("post_feedforward_layernorm", width),
        ),
        build.rope(frequencies, columns_first=True, sections=2),
    )


def _clip(build: TowerBuilder, name: str) -> Layer:
    least, most = build.small(f"{name}_min"), build.small(f"{name}_max")
    return Apply(lambda x: x.clamp(least, most))


def _projection(config: Any, build: TowerBuilder, width: int) -> Layer:
    projection = build.linear("embed_vision.embedding_projection", build.hidden_size, width, bias=False)
    return Chain(build.rms_norm(None, width, config.rms_norm_eps), projection)
