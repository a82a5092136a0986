"""Encoders' operations in each compiled build: against the torch reference, and for the same bits in any batch."""

import itertools
import weakref
from ctypes import c_int64

import pytest
import torch
from encoder_cases import attend, encode, random_layers, starts_of
from torch.nn import functional
from torch.testing import assert_close

from headway.engine.weights.rounding import quantize_int8
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import BUILDS, usable_builds
from headway_kernels.encoder_layers import AttentionSlice, FullAttention, LayerNorm, Nonlinearity
from headway_kernels.encoder_loop import EncoderLoop
from headway_kernels.reference import ReferenceBackend

LENGTHS = [1, 17, 0, 96, 5, 290]  # the last has several spans of keys, and several runs of queries


class StopError(Exception):
    pass


@pytest.fixture(params=usable_builds())
def build(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def cpu(build):
    return CpuBackend(build, threads=3)


@pytest.fixture
def reference():
    return ReferenceBackend(threads=1)


def test_reference_attention_is_torch_s_with_the_bias_as_a_mask(reference):
    torch.manual_seed(0)
    qkv, bias = torch.randn(7, 3 * 2 * 4), torch.randn(2, 5)
    columns = [[min(max(query - key, -2), 2) + 2 for key in range(4)] for query in range(4)]
    heads = qkv[3:].view(4, 3, 2, 4).permute(1, 2, 0, 3)
    expected = functional.scaled_dot_product_attention(*heads, bias[:, torch.tensor(columns)], scale=0.3)
    actual = attend(reference, qkv, FullAttention(2, 4, 0.3, bias), [3, 4])
    assert_close(actual[3:], expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("size", [1, 37, 384])
def test_layer_norm_matches_the_reference_despite_a_large_mean(cpu, reference, size):
    (x, residual), (weight, bias) = torch.randn(2, 9, size) + 100, torch.randn(2, size)
    before = torch.cat([x, residual])
    for norm, added in itertools.product(
        [LayerNorm(weight, bias, 0.1), LayerNorm(weight, None, 1e-3)], [residual, None]
    ):
        assert_close(cpu.layer_norm(x, norm, added), reference.layer_norm(x, norm, added), rtol=0, atol=3e-4)
    assert torch.equal(torch.cat([x, residual]), before)


@pytest.mark.parametrize("nonlinearity", Nonlinearity, ids=lambda each: each.name)
def test_nonlinearity_matches_the_reference_over_its_whole_range(cpu, reference, nonlinearity):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e9, -1e4, 0, 1e4, 1e9, torch.nan])])[:, None]
    weight, bias = torch.ones(19, 1), torch.linspace(0, 0.02, 19)
    actual, expected = (ops.activated_linear(x, ops.pack(weight, bias=bias), nonlinearity) for ops in (cpu, reference))
    assert_close(actual, expected, rtol=1e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (37, 15), (130, 257), (3072, 33)])
def test_rounded_product_is_close_for_rows_and_columns_of_any_scale(cpu, reference, depth, columns):
    weight = torch.randn(columns, depth) * torch.logspace(-4, 4, columns)[:, None]
    matrix = cpu.pack_for_encoder(*weight.split(9))
    for rows in [*range(8), 31]:
        x = torch.randn(rows, depth) * torch.logspace(-6, 6, rows)[:, None]
        lengths = x.norm(dim=1)[:, None] * weight.norm(dim=1)
        assert_close(cpu.linear(x, matrix) / lengths, x @ weight.T / lengths, rtol=0, atol=6e-5)


@pytest.mark.parametrize("depth", [2, 384, 5000])
def test_rounded_product_does_not_overflow_when_a_row_lies_along_a_column(cpu, depth):
    weight = torch.stack([torch.ones(depth), torch.randn(depth), torch.eye(1, depth)[0], torch.zeros(depth)])
    x = torch.cat([weight, -weight])
    lengths = (x.norm(dim=1)[:, None] * weight.norm(dim=1)).clamp(min=1e-20)
    assert_close(cpu.linear(x, cpu.pack_for_encoder(weight)) / lengths, x @ weight.T / lengths, rtol=0, atol=2e-3)


def test_rounded_product_does_not_hide_a_row_that_is_not_finite(cpu):
    x = torch.randn(3, 40)
    x[0, 7], x[1, 39] = torch.nan, torch.inf
    finite = cpu.linear(x, cpu.pack_for_encoder(torch.randn(20, 40))).isfinite()
    assert finite.sum(dim=1).tolist() == [0, 0, 20]


def test_only_plain_weights_are_rounded_and_only_unless_exact(build, cpu):
    weight, x = torch.randn(64, 64), torch.randn(3, 64)
    assert (cpu.pack_for_encoder(weight).nbytes < 0.6 * weight.nbytes) == BUILDS[build].int16_dots
    assert_close(cpu.embed(torch.arange(64), cpu.pack_for_encoder(weight)), weight, rtol=0, atol=1e-4)
    for weights, exact in (([weight], True), ([weight, quantize_int8(weight)], False)):
        assert torch.equal(
            cpu.linear(x, cpu.pack_for_encoder(*weights, exact=exact)), cpu.linear(x, cpu.pack(*weights))
        )


@pytest.mark.parametrize(
    ("size", "scale", "reach"), [(1, None, 0), (26, 3.0, None), (32, None, None), (64, None, 128), (72, 0.2, 3)]
)
def test_attention_matches_the_reference(cpu, reference, size, scale, reach):
    layer = FullAttention(2, size, scale, None if reach is None else torch.randn(2, 2 * reach + 1))
    qkv = torch.randn(sum(LENGTHS), 3 * layer.width)
    assert_close(attend(cpu, qkv, layer, LENGTHS), attend(reference, qkv, layer, LENGTHS), rtol=1e-4, atol=1e-4)


def test_slices_of_attention_give_the_bits_of_the_whole_and_write_nothing_else(cpu, reference):
    layer = FullAttention(3, 20, distance_bias=torch.randn(3, 41))
    qkv = torch.randn(sum(LENGTHS), 3 * layer.width)
    rows, heads = [range(7), range(7, 7), range(7, 150), range(150, 1000)], [range(1), range(1, 1), range(1, 9)]
    slices = list(itertools.starmap(AttentionSlice, itertools.product(rows, heads)))
    whole = attend(cpu, qkv, layer, LENGTHS)
    assert torch.equal(attend(cpu, qkv, layer, LENGTHS, slices), whole)

    expected = torch.full_like(whole, torch.nan)
    expected[7:150, 20:40] = whole[7:150, 20:40]
    for ops in (cpu, reference):
        assert_close(attend(ops, qkv, layer, LENGTHS, [AttentionSlice(rows[2], range(1, 2))]), expected, equal_nan=True)


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 2e-5), (False, 2e-3)])
def test_layers_match_the_reference_and_have_the_bits_of_the_loop(cpu, reference, exact, tolerance):
    x, layers = torch.randn(sum(LENGTHS), 40), random_layers(cpu, exact=exact)
    actual = encode(cpu.join_encoder_layers(layers), x, LENGTHS)
    expected = encode(reference.join_encoder_layers(random_layers(reference)), x, LENGTHS)
    assert_close(actual, expected, rtol=0, atol=tolerance)
    assert torch.equal(actual, encode(EncoderLoop(cpu, layers), x, LENGTHS))


@pytest.mark.parametrize("exact", [True, False])
def test_input_has_the_same_bits_alone_and_in_any_batch_on_any_threads(build, cpu, exact):
    inputs, joined = (
        [torch.randn(length, 40) for length in LENGTHS],
        cpu.join_encoder_layers(random_layers(cpu, exact=exact)),
    )
    alone = [encode(joined, x, [len(x)]) for x in inputs]
    inputs[4][0, 0] = torch.nan  # which must stay within its input
    for threads, order in ((1, [0, 1, 2, 3, 4, 5]), (2, [5, 4, 3, 1, 0, 5]), (7, [3, 4, 1])):
        other, lengths = CpuBackend(build, threads), [LENGTHS[number] for number in order]
        batch = torch.cat([inputs[number] for number in order])
        outputs = encode(other.join_encoder_layers(random_layers(other, exact=exact)), batch, lengths).split(lengths)
        assert [torch.equal(out, alone[number]) for out, number in zip(outputs, order, strict=True)] == [
            number != 4 for number in order
        ]


@pytest.mark.parametrize("looped", [False, True])
def test_run_that_is_stopped_at_any_check_keeps_its_finished_layers(monkeypatch, build, looped):
    monkeypatch.setattr("headway_kernels.cpu.backend.CHECK_EVERY_S", 0)
    cpu, lengths = CpuBackend(build, threads=1), [3, 9]
    x, layers = torch.randn(12, 40), random_layers(cpu)
    joined = EncoderLoop(cpu, layers) if looped else cpu.join_encoder_layers(layers)
    states, stopped_after = [encode(joined, x, lengths, depth) for depth in range(3)], []
    for allowed in itertools.count():
        hidden, passed, checks = x.clone(), c_int64(0), iter(range(allowed))

        def check(checks=checks):
            if next(checks, None) is None:
                raise StopError

        try:
            joined.run(hidden, starts_of(lengths), passed, 2, check)
            break
        except StopError:
            stopped_after.append(passed.value)
        assert torch.equal(hidden, states[passed.value])
        joined.run(hidden, starts_of(lengths), passed, 2, lambda: None)
        assert torch.equal(hidden, states[2])
    assert min(map(stopped_after.count, (0, 1))) >= (1 if looped else 10)


def test_joined_layers_keep_their_back_end_and_so_its_threads():
    cpu = CpuBackend("portable", threads=1)
    joined, backend = cpu.join_encoder_layers(random_layers(cpu)), weakref.ref(cpu)
    del cpu
    assert backend() is not None
    assert encode(joined, torch.randn(4, 40), [4]).isfinite().all()


def test_shapes_that_the_kernels_would_read_past_are_refused():
    cpu = CpuBackend("portable", threads=1)
    x, qkv, layer, layers = torch.ones(4, 40), torch.ones(4, 24), FullAttention(2, 4), random_layers(cpu)
    refusals = {
        "first rows must rise": lambda: attend(cpu, qkv, layer, [6, -2]),
        "the number of rows, 4": lambda: encode(cpu.join_encoder_layers(layers), x, [5]),
        "hidden state": lambda: encode(cpu.join_encoder_layers(layers), qkv, [4]),
        "Attention's input": lambda: attend(cpu, x, layer, [4]),
        "bias by distance": lambda: attend(cpu, qkv, FullAttention(2, 4, None, torch.ones(1, 3)), [4]),
        "counted from 0": lambda: attend(cpu, qkv, layer, [4], [AttentionSlice(range(4), range(-1, 1))]),
        "norm's weight": lambda: cpu.layer_norm(x, LayerNorm(torch.ones(39), None, 0.1)),
        "residual": lambda: cpu.layer_norm(x, layers[0].mlp_norm, x[:3]),
        "don't make an encoder's layer": lambda: cpu.join_encoder_layers([layers[0]._replace(down=layers[0].up)]),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
