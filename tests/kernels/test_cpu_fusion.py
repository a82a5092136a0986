"""The call that runs all blocks on the CPU, against the same blocks run one operation at a time."""

from ctypes import c_int64
from dataclasses import replace

import pytest
import torch
from attention_cases import make_layer, poisoned_blocks
from layer_cases import ACTIVATIONS, DELTA_HEADS, make_delta_layer, make_experts, routings

from headway.engine.models.layers.attention import SelfAttention
from headway.engine.models.layers.block import DecoderBlock
from headway.engine.models.layers.delta import GatedDeltaNet
from headway.engine.models.layers.fusion import fuse_blocks
from headway.engine.models.layers.linear import GatedLinear, Linear
from headway.engine.models.layers.mlp import GatedMLP, MixtureOfExperts
from headway.engine.models.layers.norm import RMSNorm
from headway.engine.runner.batches import make_batch
from headway.scheduling.plan import Chunk
from headway_kernels.backend import LowRank
from headway_kernels.cpu import backend
from headway_kernels.cpu.builds import usable_builds
from headway_kernels.layers import Heads
from headway_kernels.metadata import NO_ADAPTER, LayerCache

HIDDEN, WIDTH = 40, 24
BLOCK_BYTES = 16 << 10  # a state fits into one


@pytest.fixture(params=usable_builds())
def cpu(request):
    torch.manual_seed(0)
    return backend.CpuBackend(request.param, threads=3)


def weight(outputs, inputs):
    return torch.randn(outputs, inputs) / inputs**0.5


def adapted(cpu, inputs, *widths):
    slots = cpu.allocate_lora(inputs, widths, 1, 4)
    slots.put(0, slots.pack([LowRank(weight(4, inputs), weight(width, 4)) for width in widths]))
    return slots


def make_blocks(cpu):
    def linear(outputs, inputs):
        return Linear(cpu, cpu.pack(weight(outputs, inputs)), loras=adapted(cpu, inputs, outputs))

    def attention(**options):
        layer = make_layer(Heads(4, 2, 12), **options)
        return SelfAttention(cpu, linear(sum(layer.row_parts), HIDDEN), layer, linear(HIDDEN, 48))

    def mlp():
        halves = cpu.pack_gated(*weight(2 * WIDTH, HIDDEN).chunk(2), torch.randn(2 * WIDTH), ACTIVATIONS["gelu"])
        return GatedMLP(GatedLinear(cpu, halves, loras=adapted(cpu, HIDDEN, WIDTH, WIDTH)), linear(HIDDEN, WIDTH))

    def mixture(name, *shared):
        experts = make_experts(cpu, 8, HIDDEN, WIDTH, biased=True)
        return MixtureOfExperts(cpu, cpu.pack(weight(8, HIDDEN)), routings(8)[name], experts, *shared)

    delta = make_delta_layer(DELTA_HEADS[0])
    layers = [
        (attention(gated=True, rotary=4), mixture("softmax")),
        (attention(window=5, extras=["sinks"]), mixture("in groups", mlp())),
        (GatedDeltaNet(cpu, linear(sum(delta.row_parts), HIDDEN), delta, linear(HIDDEN, 80)), mlp()),
        (attention(shares_kv=True), mixture("as scored", mlp(), cpu.pack(weight(1, HIDDEN)))),
    ]
    first, second = (RMSNorm(cpu, torch.randn(HIDDEN), epsilon) for epsilon in (0.1, 0.01))
    return [DecoderBlock(first, mixer, second, feed_forward) for mixer, feed_forward in layers]


def make_step(cpu):
    """Empty caches, and a batch in which the first sequence has an adapter."""
    memory = poisoned_blocks(cpu, 8, BLOCK_BYTES)
    chunks = [
        Chunk(0, 0, (0,) * 20, (0, 1), False, other_tables=((2, 3),), saves=((20, (4,)),)),
        Chunk(1, 0, (0,) * 3, (5,), False, other_tables=((6,),), saves=((3, (7,)),)),
    ]
    batch = replace(make_batch(chunks, 16, 1), lora_slots=torch.tensor([0] * 20 + [NO_ADAPTER] * 3))
    return [LayerCache(memory, table) for table in (0, 1, 0, 0)], batch


def test_fused_blocks_have_the_bits_of_the_loop_wherever_they_are_interrupted(cpu, monkeypatch):
    monkeypatch.setattr(backend, "CHECK_EVERY_S", 0)
    blocks, embedded, (loop_caches, batch) = make_blocks(cpu), torch.randn(23, HIDDEN), make_step(cpu)
    x, residual = embedded.clone(), torch.zeros_like(embedded)
    for block, cache in zip(blocks, loop_caches, strict=True):
        x = block.forward(x, residual, cache, batch)

    fused, hidden, passed, (caches, _) = fuse_blocks(cpu, blocks), embedded.clone(), c_int64(0), make_step(cpu)
    interruptions = 0
    while passed.value < len(blocks):
        try:
            fused.run(hidden, passed, passed.value + 1, batch, caches, iter(range(interruptions)).__next__)
        except StopIteration:
            interruptions += 1
    assert interruptions > 5
    assert torch.equal(hidden, residual + x)
    assert torch.equal(caches[0].memory, loop_caches[0].memory)
    fused.run(embedded, c_int64(0), len(blocks), batch, make_step(cpu)[0], lambda: None)
    assert torch.equal(embedded, hidden)


def test_blocks_that_may_compute_something_else_are_not_fused(cpu):
    class OtherBlock(DecoderBlock):
        pass

    block = make_blocks(cpu)[0]
    assert fuse_blocks(cpu, [block])
    assert not fuse_blocks(cpu, [block, OtherBlock(**vars(block))])
    assert not fuse_blocks(cpu, [replace(block, mixer=object())])
    assert not fuse_blocks(cpu, [replace(block, mlp=replace(block.mlp, peers=object()))])
