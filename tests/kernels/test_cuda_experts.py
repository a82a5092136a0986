"""Routers and stacks of matrices against the torch reference: under the interpreter, or with --gpu on a GPU."""

import pytest
import torch
from attention_cases import assert_rows_close
from layer_cases import ACTIVATIONS, make_experts, routings
from quantized_cases import random_quantized

from headway.engine.weights.rounding import ROUNDINGS
from headway_kernels.backend import Experts, Routes
from headway_kernels.layers import Routing
from headway_kernels.reference import ReferenceBackend

REFERENCE = ReferenceBackend(threads=1)


def random_routes(rows, count, top_k):
    """The first expert gets every row, and the last gets none."""
    merits = torch.rand(rows, count) + torch.tensor([1, *[0] * (count - 2), -1])
    return Routes(merits.topk(top_k).indices[:, torch.randperm(top_k)], torch.rand(rows, top_k) + 0.5)


def mix(ops, x, experts, routes):
    return ops.mix_experts(x.to(ops.device), experts, Routes(*(each.to(ops.device) for each in routes))).cpu()


def worst_error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


def random_weight(kind, outputs, inputs):
    if kind != "plain" and kind not in ROUNDINGS:
        return random_quantized(kind, outputs, inputs)
    plain = (torch.randn(outputs, inputs) * torch.rand(inputs) / 8).bfloat16()
    return plain if kind == "plain" else ROUNDINGS[kind].round(plain, 1)


@pytest.mark.parametrize("name", ["softmax", "as scored", "in groups"])
def test_routes_match_the_reference(open_cuda, dtype, name):
    cuda, (x, weight, bias) = open_cuda(), (torch.randn(shape).to(dtype) for shape in [(5, 600), (72, 600), 72])
    weight /= 32
    router = cuda.pack(weight.to(cuda.device), bias=bias.to(cuda.device))
    actual = cuda.route(x.to(cuda.device), router, routings(72, cuda.device)[name])
    expected = REFERENCE.route(x.float(), REFERENCE.pack(weight, bias=bias), routings(72)[name])
    assert torch.equal(actual.experts.cpu(), expected.experts)
    torch.testing.assert_close(actual.weights.cpu(), expected.weights, rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "routing", [Routing(3), Routing(3, sigmoid=True, groups=3, top_groups=2)], ids=["all", "groups"]
)
def test_ties_go_to_the_lower_number_and_nan_gives_different_experts(open_cuda, dtype, routing):
    cuda, x = open_cuda(), torch.tensor([[0.0], [torch.nan], [torch.inf]]).repeat(1, 16)
    router = cuda.pack(torch.randn(9, 16, device=cuda.device))
    tied, *others = cuda.route(x.to(cuda.device, dtype), router, routing).experts.tolist()
    assert tied == [0, 1, 2]
    assert [len(set(each) & set(range(9))) for each in others] == [3, 3]


def test_logits_that_16_bits_cannot_tell_apart_do_not_tie(open_cuda, dtype):
    cuda, weight = open_cuda(), torch.tensor([[1, 0], [1, 2**-13]])
    x = torch.ones(1, 2, dtype=dtype, device=cuda.device)
    assert cuda.route(x, cuda.pack(weight.to(cuda.device)), Routing(1)).experts.item() == 1


@pytest.mark.parametrize("kind", ["int4", "FP8 by channel"])
def test_quantised_router_matches_the_reference(open_cuda, dtype, kind):
    cuda, weight, x = open_cuda(), random_weight(kind, 8, 64), (torch.randn(3, 64) / 8).to(dtype)
    actual = cuda.route(x.to(cuda.device), cuda.pack(weight.to(cuda.device)), Routing(8))
    expected = REFERENCE.route(x.float(), REFERENCE.pack(weight), Routing(8))
    assert_rows_close(actual.weights, expected.weights, dtype)


@pytest.mark.parametrize(("rows", "count"), [(2, 30), (40, 9), (300, 5)])
def test_every_pair_is_in_one_tile_of_its_expert(gpu, monkeypatch, rows, count):
    import triton.language as tl

    from headway_kernels.cuda.products import groups

    if gpu.device.type == "cpu":
        monkeypatch.setattr(groups, "PAIRS_AT_ONCE", tl.constexpr(256))
    torch.manual_seed(0)
    experts = random_routes(rows, count, 3).experts
    sorted_ = groups.group_by_matrix(experts.to(gpu.device), count)
    owners, pairs = sorted_.tile_matrices.cpu()[:, None], sorted_.tile_pairs.cpu()
    assert sorted(pairs[pairs != -1].tolist()) == list(range(3 * rows))
    assert torch.equal(experts.flatten()[pairs[pairs != -1]], owners.expand_as(pairs)[pairs != -1])
    assert torch.equal(owners[:, 0] == -1, pairs[:, 0] == -1)


@pytest.mark.parametrize(("activation", "rows"), [("silu", 1), ("gelu", 5), ("clamped", 20)])
def test_experts_match_the_reference(open_cuda, dtype, activation, rows):
    x, routes = torch.randn(rows, 72).to(dtype), random_routes(rows, 5, 2)
    options = {"activation": ACTIVATIONS[activation], "biased": activation == "clamped", "dtype": dtype}
    expected = mix(REFERENCE, x.float(), make_experts(REFERENCE, 5, 72, 44, **options), routes)
    assert_rows_close(mix(cuda := open_cuda(), x, make_experts(cuda, 5, 72, 44, **options), routes), expected, dtype)


@pytest.mark.parametrize(
    "kinds",
    [
        *([(kind, kind)] * 3 for kind in ("MXFP4", "Q6_K", "W4 in activation order", "int4", "Q8_0")),
        *([(kind, kind)] * 3 for kind in ("FP8 by channel", "FP8 in blocks")),
        [("Q5_1", "Q5_1"), ("plain", "plain"), ("Q4_K", "Q4_K")],
        [("W4 in activation order", "plain"), ("Q4_0", "Q4_0"), ("W4 in activation order", "plain")],
    ],
    ids=lambda kinds: ", ".join(sorted({kind for pair in kinds for kind in pair})),
)
def test_quantised_experts_match_the_reference(gpu, open_cuda, dtype, kinds):
    weights = [
        (random_weight(gate, 24, 160), random_weight(up, 24, 160), random_weight(gate, 40, 24)) for gate, up in kinds
    ]
    x, routes = (torch.randn(3, 160) / 4).to(dtype), Routes(torch.tensor([[0, 2], [1, 0], [2, 1]]), torch.rand(3, 2))

    def run(ops, x):
        moved = [[each.to(ops.device) for each in own] for own in weights]
        gate_ups, downs = [ops.pack_gated(*own[:2]) for own in moved], [ops.pack(own[2]) for own in moved]
        return mix(ops, x, Experts(ops.stack(gate_ups), ops.stack(downs)), routes)

    rounds_activations = "FP8" in kinds[0][0] and gpu.capability >= 89
    tolerance = 0.1 if rounds_activations else 6 * torch.finfo(dtype).eps
    assert worst_error(run(open_cuda(), x), run(REFERENCE, x.float())) < tolerance


@pytest.mark.parametrize(
    ("kind", "rows"), [("plain", 1), ("plain", 130), ("W4 in activation order", 2), ("FP8 in blocks", 2)]
)
def test_each_head_gets_the_product_with_its_own_matrix(open_cuda, dtype, kind, rows):
    cuda = open_cuda()
    matrices = [cuda.pack(random_weight(kind, 20, 136).to(cuda.device)) for _ in range(3)]
    x = (torch.randn(rows, 3 * 136) / 4).to(cuda.device, dtype)
    expected = torch.cat(list(map(cuda.linear, x.chunk(3, dim=1), matrices)), dim=1)
    assert_rows_close(cuda.linear_by_head(x, cuda.stack(matrices)), expected.cpu().float(), dtype)


@pytest.mark.usefixtures("invariant_dot")
def test_row_has_the_same_bits_in_any_batch_through_router_and_experts(open_cuda, dtype):
    cuda = open_cuda(deterministic=True)
    count, size, batches = (32, 1024, (2048, 300, 20, 1)) if cuda.device.type == "cuda" else (3, 24, (66, 17, 2, 1))
    experts, router = make_experts(cuda, count, size, size, dtype=dtype), torch.randn(count, size, device=cuda.device)
    x, router = torch.randn(batches[0], size).to(cuda.device, dtype), cuda.pack(router / size**0.5)
    together, *others = (cuda.mix_experts(x[:n], experts, cuda.route(x[:n], router, Routing(2))) for n in batches)
    assert [torch.equal(own, together[: len(own)]) for own in others] == [True] * len(others)
