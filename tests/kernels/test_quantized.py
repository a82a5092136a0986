"""The common form of quantised weights, and the CPU kernels' products with it."""

import itertools

import pytest
import torch
from quantized_cases import KINDS, random_quantized
from torch.testing import assert_close

from headway_kernels.backend import Experts, LowRank, Routes
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import usable_builds
from headway_kernels.metadata import NO_ADAPTER
from headway_kernels.quantized import Factor, Quantized, join_alike
from headway_kernels.reference import ReferenceBackend

EVERY_KIND = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(params=usable_builds())
def cpu(request):
    torch.manual_seed(0)
    return CpuBackend(request.param, threads=3)


def assert_near(actual, expected, error):
    assert (actual - expected).norm() <= error * expected.norm()


def test_a_weight_is_its_codes_value_times_its_scales_plus_its_offset():
    weight = Quantized(
        codes=torch.tensor([[1, 2, 3, 4]], dtype=torch.uint8),
        bits=4,
        zero_point=2,
        scales=(Factor(torch.tensor([[1, 3]], dtype=torch.int8), 2), Factor(torch.tensor([[0.5]]), 4)),
        offsets=(Factor(torch.tensor([[10.0, 20.0]]), 2),),
        output_scales=torch.tensor([2.0]),
        order=torch.tensor([2, -1, 0, 1]),
    )
    assert weight.dequantize().tolist() == [[43, 46, 19]]


@EVERY_KIND
@pytest.mark.parametrize("inputs", [slice(None), slice(256, 500), slice(96, 352), slice(7, 301)], ids=str)
def test_any_part_keeps_its_weights_exactly(cpu, kind, inputs):
    whole = random_quantized(kind, 50, 600)
    part, expected = whole[slice(3, 44), inputs], whole.dequantize()[3:44, inputs]
    assert torch.equal(part.dequantize(), expected)
    assert_close(cpu.embed(torch.arange(41), cpu.pack(part)), expected, rtol=1e-6, atol=0)


def test_activation_order_makes_groups_neighbours():
    weight, groups = random_quantized("Q4_0", 5, 80), (torch.arange(80) // 32)[torch.randperm(80)]
    expected = (weight.codes.float() - 8) * weight.scales[0].values[:, groups]
    assert torch.equal(weight.sorted_by_group(groups).dequantize(), expected)
    with pytest.raises(ValueError, match="aren't in groups of 32"):
        weight.sorted_by_group(groups.clamp(max=1))


@EVERY_KIND
def test_products_are_exact_for_inputs_that_need_no_rounding(cpu, kind):
    weight, bias = random_quantized(kind, 70, 600), torch.randn(70)
    matrix = cpu.pack(weight, bias=bias)
    for rows in [*range(1, 16), 40]:
        x = torch.randint(-1, 2, (rows, 600)) * torch.rand(rows, 1)
        assert_near(cpu.linear(x, matrix) - bias, x @ weight.dequantize().T, 1e-4)


@EVERY_KIND
def test_a_row_is_near_the_reference_and_has_the_same_bits_in_any_batch(cpu, kind):
    (gate, up), x = (random_quantized(kind, 70, 300) for _ in range(2)), torch.randn(90, 300)
    reference = ReferenceBackend(threads=1)
    for name, pack in (("linear", "pack"), ("gated_linear", "pack_gated")):
        product, matrix = getattr(cpu, name), getattr(cpu, pack)(gate, up)
        whole = product(x, matrix)
        assert_near(whole, getattr(reference, name)(x, getattr(reference, pack)(gate, up)), 0.015)
        for size in (1, 2, 3, 13):
            assert torch.equal(torch.cat([product(part, matrix) for part in x.split(size)]), whole)


def test_matrices_of_different_types_are_multiplied_as_one(cpu):
    parts = [*(random_quantized(kind, 21, 256) for kind in ("Q4_K", "Q4_K", "Q6_K")), torch.randn(21, 256)]
    x, bias, addend = torch.randn(9, 256), torch.randn(84), torch.randn(9, 84)
    alone = [cpu.linear(x, cpu.pack(each)) for each in parts]
    assert len(join_alike(parts)) == 3
    assert torch.equal(cpu.linear(x, cpu.pack(*parts, bias=bias), addend), torch.cat(alone, dim=1) + bias + addend)
    for first in range(3):
        gate, up = (torch.cat(alone[first : first + 2], dim=1) + addend[:, :42]).chunk(2, dim=1)
        actual = cpu.gated_linear(x, cpu.pack_gated(*parts[first : first + 2]), addend[:, :42].contiguous())
        assert_close(actual, torch.nn.functional.silu(gate) * up)


@pytest.mark.parametrize("kinds", [*([kind] * 3 for kind in KINDS), ["Q4_K", "Q4_K", "Q6_K", "Q4_0"]], ids=str)
def test_an_expert_has_the_bits_of_an_mlp_by_itself(cpu, kinds):
    gate_ups = [cpu.pack_gated(*(random_quantized(kind, 40, 256) for kind in two)) for two in itertools.pairwise(kinds)]
    downs = [cpu.pack(random_quantized(kind, 50, 40)) for kind in kinds[1:]]
    x, chosen = torch.randn(30, 256), torch.randint(len(downs), (30, 1))
    actual = cpu.mix_experts(x, Experts(cpu.stack(gate_ups), cpu.stack(downs)), Routes(chosen, torch.ones(30, 1)))
    alone = [cpu.linear(cpu.gated_linear(x, gate_up), down) for gate_up, down in zip(gate_ups, downs, strict=True)]
    assert torch.equal(actual, torch.stack(alone)[chosen[:, 0], torch.arange(30)])


@pytest.mark.parametrize(("kind", "bits"), [("Q4_0", 4.5), ("Q4_K", 4.625), ("Q6_K", 6.5625), ("FP8 in blocks", 8.25)])
def test_packed_weights_stay_small(cpu, kind, bits):
    assert 8 * (cpu.pack(random_quantized(kind, 64, 512)).nbytes - 4 * 64) == bits * 64 * 512


def test_each_row_gets_its_own_adapters_update_with_the_same_bits_in_any_batch(cpu):
    def low_rank(rank, outputs):
        return LowRank(torch.randn(rank, 70), torch.randn(outputs, rank))

    adapters = [[low_rank(8, 40), None, low_rank(3, 9)], [None, low_rank(33, 17), None], None]
    x, row_slots = torch.randn(200, 70), torch.randint(NO_ADAPTER, 3, (200,))
    actual, expected = (ops.allocate_lora(70, (40, 17, 9), 3, 64) for ops in (cpu, ReferenceBackend(threads=1)))
    for slots in (actual, expected):
        for number, parts in enumerate(adapters):
            slots.put(number, parts and slots.pack(parts))
    whole = actual.apply(x, row_slots)
    assert_close(whole, expected.apply(x, row_slots), rtol=1e-4, atol=1e-3)
    assert torch.equal(torch.cat(list(map(actual.apply, x.split(1), row_slots.split(1)))), whole)
