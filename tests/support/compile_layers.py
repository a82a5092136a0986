"""Layers beyond a Llama's at their published shapes, for `compile_only.py`. Each gives a function that runs a step."""

from functools import partial

import torch
from attention_cases import make_layer, poisoned_blocks, poisoned_cache
from layer_cases import ACTIVATIONS, make_delta_layer, routings
from quantized_cases import random_quantized

from headway.engine.runner.batches import make_batch
from headway.scheduling.plan import Chunk
from headway_kernels.backend import Experts
from headway_kernels.encoder_layers import FullAttention, LayerNorm, Nonlinearity
from headway_kernels.layers import SILU, DeltaHeads, Heads


def batch_of(rows, state_blocks=0):
    """A chunk, and as many decodes as fit."""
    lengths = [rows - rows // 2, *[1] * (rows // 2)]
    chunks = [Chunk(0, 0, (0,) * length, (0,) * (length // 16 + 1), False) for length in lengths]
    return make_batch(chunks, 16, state_blocks).moved(lambda tensor: tensor.to("meta"))


def attention(backend, empty, heads, **options):
    layer, cache = make_layer(heads, device="meta", **options), poisoned_cache(backend, heads, 32)

    def step(rows):
        arguments = empty(rows, sum(layer.row_parts)), cache, layer, batch_of(rows)
        backend.rotate_and_cache(*arguments)
        backend.attend(*arguments)

    return step


def delta(backend, empty):
    layer, cache = make_delta_layer(DeltaHeads(16, 32, 128, 128, 4), "meta"), poisoned_blocks(backend, 2, 320 << 10)
    return lambda rows: backend.gated_delta(empty(rows, sum(layer.row_parts)), cache, layer, batch_of(rows, 200))


def experts(backend, empty, hidden, width, count, routing, kind=None, activation=SILU):
    def weight(*shape):
        return random_quantized(kind, *shape).to(backend.device) if kind else empty(*shape)

    gate_up_bias, down_bias = (None, None) if activation is SILU else (empty(2 * width), empty(hidden))
    gate_up = backend.pack_gated(*[weight(width, hidden)] * 2, gate_up_bias, activation)
    down, router = backend.pack(weight(hidden, width), bias=down_bias), backend.pack(empty(count, hidden))
    stacks, routing = (
        Experts(backend.stack([gate_up] * count), backend.stack([down] * count)),
        routings(count, "meta")[routing],
    )
    return lambda rows: backend.mix_experts(x := empty(rows, hidden), stacks, backend.route(x, router, routing))


def encoder(backend, empty, heads, head_size, nonlinearity, reach=0):
    layer = FullAttention(heads, head_size, distance_bias=empty(heads, 2 * reach + 1).float() if reach else None)
    norm, up = LayerNorm(*empty(2, layer.width).float(), 1e-6), backend.pack(empty(4 * layer.width, layer.width))

    def step(rows):
        x, row_starts = empty(rows, layer.width), empty(2 + rows // 2).long()
        backend.attend_fully(x, empty(rows, 3 * layer.width), layer, row_starts)
        backend.activated_linear(backend.layer_norm(x, norm, x), up, nonlinearity)

    return step


LAYERS = {
    "MPNet's layer": partial(encoder, heads=12, head_size=64, nonlinearity=Nonlinearity.GELU, reach=128),
    "SigLIP's layer": partial(encoder, heads=16, head_size=72, nonlinearity=Nonlinearity.GELU_TANH),
    "Qwen3.5's attention": partial(
        attention, heads=Heads(16, 2, 256), rotary=64, norms=True, gated=True, sections=(11, 10)
    ),
    "gpt-oss's attention": partial(attention, heads=Heads(64, 8, 64), window=128, extras=["sinks"]),
    "Gemma 4's attention": partial(
        attention, heads=Heads(32, 4, 512), rotary=128, norms=True, value_norm=True, both_ways=True
    ),
    "DeepSeek's attention": partial(attention, heads=Heads(128, 1, 576, latent=512), rotary=64),
    "Qwen3.5's delta rule": delta,
    "Qwen3's experts": partial(experts, hidden=2048, width=768, count=128, routing="softmax"),
    "DeepSeek's experts": partial(
        experts, hidden=7168, width=2048, count=256, routing="in groups", kind="FP8 in blocks"
    ),
    "gpt-oss's experts": partial(
        experts, hidden=2880, width=2880, count=32, routing="softmax", kind="MXFP4", activation=ACTIVATIONS["clamped"]
    ),
}


def open_layer(name, backend, dtype):
    return LAYERS[name](backend, lambda *shape: torch.empty(shape, dtype=dtype, device="meta"))
