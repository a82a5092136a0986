"""The CPU kernels for experts, attention's variants and the gated delta rule, against the torch reference."""

from dataclasses import replace

import pytest
import torch
from attention_cases import attend_in_steps, make_layer, poisoned_cache, random_sequences
from layer_cases import (
    ACTIVATIONS,
    ATTENTION_VARIANTS,
    DELTA_HEADS,
    delta_in_steps,
    make_delta_layer,
    make_experts,
    routings,
)
from torch.testing import assert_close

from headway.engine.runner.batches import make_batch
from headway.scheduling.plan import Chunk
from headway_kernels.backend import Routes
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import BUILDS, usable_builds
from headway_kernels.layers import SIGMOID, Heads, Routing
from headway_kernels.reference import ReferenceBackend

REFERENCE = ReferenceBackend(threads=1)


@pytest.fixture(params=usable_builds())
def build(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def cpu(build):
    return CpuBackend(build, threads=3)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
@pytest.mark.parametrize("up_dtype", [torch.float16, torch.float32], ids=["one part", "two parts"])
def test_gated_product_takes_an_activation_a_bias_and_an_addend(cpu, activation, up_dtype):
    (gate, up), bias, x, addend = torch.randn(2, 37, 21) / 4, torch.randn(74), torch.randn(9, 21), torch.randn(9, 74)
    actual, expected = (
        ops.gated_linear(x, ops.pack_gated(gate.half(), up.to(up_dtype), bias, activation), addend)
        for ops in (cpu, REFERENCE)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("activation", [SIGMOID, ACTIVATIONS["gelu"]], ids=["sigmoid", "gelu"])
@pytest.mark.parametrize("gates", [1, 37])
def test_gate_for_each_row_or_element(cpu, activation, gates):
    actual, gates = torch.randn(9, 37), torch.randn(9, gates) * 3
    expected = actual.clone()
    cpu.apply_gate(actual, gates, activation)
    REFERENCE.apply_gate(expected, gates, activation)
    assert_close(actual, expected)


def test_norm_needs_no_residual(cpu):
    x, weight = torch.randn(9, 37), torch.randn(37)
    expected = torch.nn.functional.rms_norm(x, [37], weight, 0.01)
    cpu.add_rms_norm(x, None, weight, 0.01)
    assert_close(x, expected)


@pytest.mark.parametrize("rows", [0, 1, 7, 230])
def test_each_head_has_the_bits_of_a_product_by_itself(cpu, rows):
    matrices, x = [cpu.pack(weight) for weight in torch.randn(3, 37, 21).bfloat16()], torch.randn(rows, 63)
    expected = [cpu.linear(head.contiguous(), each) for head, each in zip(x.chunk(3, dim=1), matrices, strict=True)]
    assert torch.equal(cpu.linear_by_head(x, cpu.stack(matrices)), torch.cat(expected, dim=1))


@pytest.mark.parametrize("name", routings(8))
@pytest.mark.parametrize("count", [8, 36])
def test_routes_match_the_reference(cpu, name, count):
    router, x, routing = torch.randn(count, 21) / 3, torch.randn(50, 21), routings(count)[name]
    x[0] = 0  # every score is the same
    assert_close(*(ops.route(x, ops.pack(router), routing) for ops in (cpu, REFERENCE)))


@pytest.mark.parametrize("name", routings(8))
def test_nan_is_routed_to_different_real_experts_and_spoils_no_other_row(cpu, name):
    router, experts, x = cpu.pack(torch.randn(8, 21)), make_experts(cpu, 8, 21, 12), torch.randn(9, 21)
    expected = cpu.mix_experts(x, experts, cpu.route(x, router, routings(8)[name]))
    x[0], x[1, 0] = torch.nan, torch.inf
    routes = cpu.route(x, router, routings(8)[name])
    assert all(len(set(own) & set(range(8))) == len(own) for own in routes.experts.tolist())
    assert torch.equal(cpu.mix_experts(x, experts, routes)[2:], expected[2:])


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_mixture_matches_the_reference_with_the_same_bits_in_any_batch(build, cpu, activation):
    x = torch.randn(400, 37)
    routes = REFERENCE.route(x, REFERENCE.pack(torch.randn(8, 37)), Routing(3))
    experts, plain = (make_experts(ops, 8, 37, 21, activation=activation, biased=True) for ops in (cpu, REFERENCE))
    whole = cpu.mix_experts(x, experts, routes)
    assert_close(whole, REFERENCE.mix_experts(x, plain, routes), rtol=1e-4, atol=1e-5)
    for size, threads in (1, 1), (5, 2), (130, 16):
        ops, pieces = CpuBackend(build, threads), zip(*(each.split(size) for each in (x, *routes)), strict=True)
        assert torch.equal(torch.cat([ops.mix_experts(own, experts, Routes(*rest)) for own, *rest in pieces]), whole)


def test_what_would_read_past_the_experts_is_refused(cpu):
    x = torch.randn(1, 21)
    with pytest.raises(ValueError, match="9 of 8 experts"):
        cpu.route(x, cpu.pack(torch.randn(8, 21)), Routing(9))
    with pytest.raises(OSError, match="unknown expert"):
        cpu.mix_experts(x, make_experts(cpu, 2, 21, 12), Routes(torch.tensor([[2]]), torch.ones(1, 1)))
    with pytest.raises(ValueError, match="one shape"):
        cpu.stack([cpu.pack(torch.randn(8, 21)), cpu.pack(torch.randn(9, 21))])


VARIANTS = ATTENTION_VARIANTS | {"latent, over two pairs": (Heads(20, 1, 104, latent=64), {"rotary": 40, "window": 30})}


@pytest.mark.parametrize(("heads", "options"), VARIANTS.values(), ids=VARIANTS)
def test_attention_variant_matches_the_reference_with_the_same_bits_in_any_chunks(build, cpu, heads, options):
    layer = make_layer(heads, **options)
    sequences = random_sequences(heads, (1, 17, 280), layer.gated)
    actual, expected = (attend_in_steps(ops, layer, sequences, 16, 0, 200) for ops in (cpu, REFERENCE))
    worst, mean = (0.06, 3e-3) if BUILDS[build].bfloat16_dots else (3e-3, 1e-5)
    assert_close(actual, expected, rtol=0, atol=worst)
    assert (actual - expected).abs().mean() < mean
    assert torch.equal(attend_in_steps(CpuBackend(build, threads=2), layer, sequences, 48, 1, 9), actual)


def test_latent_head_is_cached_once(cpu):
    assert cpu.kv_bytes_per_slot(Heads(128, 1, 576, latent=512)) == 576 * 2


def attend_to(cpu, layer, cache, qkv, start):
    batch, qkv = make_batch([Chunk(0, start, (0,) * len(qkv), (1, 0), False)], 16), qkv.clone()
    cpu.rotate_and_cache(qkv, cache, layer, batch)
    return cpu.attend(qkv, cache, layer, batch)


def test_layer_that_shares_kv_reads_the_cache_and_leaves_it_alone(cpu):
    layer = make_layer(Heads(4, 2, 24), norms=True)
    cache, (qkv,) = poisoned_cache(cpu, layer.heads, 32), random_sequences(layer.heads, [21])
    expected, before = attend_to(cpu, layer, cache, qkv, 0), cache.clone()
    assert torch.equal(attend_to(cpu, replace(layer, shares_kv=True), cache, qkv[:, :96].contiguous(), 0), expected)
    assert torch.equal(cache, before)


def test_sequence_that_is_behind_in_a_shared_block_spoils_nothing(cpu):
    layer = make_layer(Heads(4, 2, 24))
    (qkv,) = random_sequences(layer.heads, [12])
    expected, cache = attend_in_steps(cpu, layer, [qkv], 16, 0, 12), poisoned_cache(cpu, layer.heads, 32)
    for start, end in (0, 9), (0, 3), (9, 12):
        assert torch.equal(attend_to(cpu, layer, cache, qkv[start:end], start), expected[start:end])


@pytest.mark.parametrize("heads", DELTA_HEADS, ids=str)
def test_delta_rule_matches_the_reference_with_the_same_bits_in_any_chunks(build, cpu, heads):
    layer = make_delta_layer(heads)
    sequences = [torch.randn(length, sum(layer.row_parts)) for length in (1, 3, 40)]
    actual = delta_in_steps(cpu, layer, sequences, 0, 30)
    assert_close(actual, delta_in_steps(REFERENCE, layer, sequences, 0, 30), rtol=1e-4, atol=1e-5)
    for threads, longest_chunk in (1, 1), (7, 5):
        assert torch.equal(delta_in_steps(CpuBackend(build, threads), layer, sequences, 1, longest_chunk), actual)


def test_state_that_decays_to_nothing_keeps_its_bits_and_leaves_the_thread_as_it_was(build, cpu):
    layer = replace(make_delta_layer(DELTA_HEADS[0]), decay_rates=torch.full([4], -4.0), decay_biases=torch.ones(4))
    rows = torch.randn(40, sum(layer.row_parts))
    rows[3:, -8:-4] = -200  # nothing more is written into the state
    actual = delta_in_steps(cpu, layer, [rows], 0, 40)
    assert actual[5].any()
    assert not actual[-1].any()
    assert torch.equal(delta_in_steps(CpuBackend(build, threads=1), layer, [rows], 0, 1), actual)
    assert torch.tensor(1e-38) / 100 > 0
