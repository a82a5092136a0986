"""Each compiled build against the torch reference, on shapes that fill no vector, panel or tile evenly."""

import itertools
import platform
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from attention_cases import attend_in_steps, make_layer, random_sequences
from torch.testing import assert_close

from headway.engine.weights.rounding import quantize_groups, quantize_int8
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import BUILDS, default_build, usable_builds
from headway_kernels.layers import Heads
from headway_kernels.reference import ReferenceBackend

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
QUANTIZERS = {8: quantize_int8, 6: partial(quantize_groups, bits=6), 4: partial(quantize_groups, bits=4)}
# As Linux names them.
FLAGS = {
    "avx512-bf16": "avx512_bf16",
    "avx512-vnni": "avx512_vnni",
    "avx512": "avx512bw",
    "avx-vnni": "avx_vnni",
    "avx2": "avx2",
    "neon-i8mm": "i8mm",
    "neon-dot": "asimddp",
    "neon": "asimd",
}


@pytest.fixture(params=usable_builds())
def build(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def cpu(build):
    return CpuBackend(build, threads=3)


def on_a_grid_of_bytes(x):
    """What `x` becomes as 8-bit inputs."""
    groups = torch.nn.functional.pad(x, [0, -x.shape[1] % 32]).unflatten(1, (-1, 32))
    peaks = groups.abs().amax(dim=2, keepdim=True)
    return ((groups * (127 / peaks)).round() * peaks / 127).flatten(1)[:, : x.shape[1]]


@pytest.fixture
def reference():
    return ReferenceBackend(threads=1)


def test_the_kernels_were_compiled_and_the_fastest_comes_first():
    flags = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" else []
    assert usable_builds()[-2:] == ["portable", "emulated"]
    compiled = [name for name in FLAGS if find_spec(f"headway_kernels.cpu._{name.replace('-', '_')}")]
    expected = [name for name in FLAGS if FLAGS[name] in flags and (BUILDS[name].is_default or name in compiled)]
    assert not flags or usable_builds()[:-2] == expected


def test_default_build_has_been_tried_and_rounds_only_a_bfloat16_model_to_bfloat16(monkeypatch):
    monkeypatch.setattr("headway_kernels.cpu.builds.usable_builds", lambda: ["avx512-bf16", "avx512-vnni", "avx512"])
    monkeypatch.setitem(BUILDS, "avx512-bf16", BUILDS["avx512-bf16"]._replace(is_default=True))
    monkeypatch.setitem(BUILDS, "avx512-vnni", BUILDS["avx512-vnni"]._replace(is_default=False))
    assert [default_build(dtype) for dtype in DTYPES] == ["avx512-bf16", "avx512", "avx512"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (37, 15), (64, 33), (130, 257)])
def test_products_match_the_reference(build, cpu, reference, dtype, depth, columns):
    weight, up = torch.randn(2, columns, depth).to(dtype)
    bias = torch.randn(columns)
    for rows in [*range(15), 100]:
        x = torch.randn(rows, depth)
        rounded = x.to(dtype).float() if dtype == torch.bfloat16 and BUILDS[build].bfloat16_dots else x
        actual, expected = (
            [
                ops.linear(inputs, ops.pack(weight)),
                ops.linear(inputs, ops.pack(weight, bias=bias)),
                ops.gated_linear(inputs, ops.pack_gated(weight, up)),
            ]
            for ops, inputs in ((cpu, x), (reference, rounded))
        )
        assert_close(actual, expected, rtol=1e-4, atol=5e-4)


@pytest.mark.parametrize("bits", QUANTIZERS)
@pytest.mark.parametrize(("depth", "columns"), [(1, 32), (37, 96), (130, 640)])
def test_integer_products_and_embeddings_match_the_reference(build, cpu, depth, columns, bits):
    weight = (torch.randn(columns, depth) * torch.rand(depth) * torch.rand(columns, 1)).bfloat16()
    quantized, bias, token_ids = QUANTIZERS[bits](weight), torch.randn(columns), torch.randperm(columns)
    matrix, scales = cpu.pack(quantized, bias=bias), quantized.input_scales
    assert_close(cpu.embed(token_ids, matrix), quantized.dequantize()[token_ids])
    for rows in [*range(15), 100]:
        rounded = x = torch.randn(rows, depth)
        if bits < 8 or BUILDS[build].byte_dots:
            rounded = on_a_grid_of_bytes(x * scales) / scales
        expected = rounded @ quantized.dequantize().T
        assert (cpu.linear(x, matrix) - bias - expected).norm() <= 5e-4 * expected.norm()  # the odd input rounds up


@pytest.mark.parametrize("bits", QUANTIZERS)
def test_gated_integer_products_are_near_the_reference(cpu, reference, bits):
    (gate, up), x = torch.randn(2, 96, 130), torch.randn(20, 130)
    halves = [QUANTIZERS[bits](each) for each in (gate, up)]
    actual, expected = (ops.gated_linear(x, ops.pack_gated(*halves)) for ops in (cpu, reference))
    assert (actual - expected).norm() <= 0.015 * expected.norm()


@pytest.mark.parametrize("bits", QUANTIZERS)
@pytest.mark.parametrize("size", [0, 1e-20, -1, 1, 1e20])
def test_integer_sums_do_not_overflow_however_long_and_large(cpu, size, bits):
    weight, x = torch.ones(32, 30_000), torch.full((1, 30_000), float(size))
    weight[1], weight[2], weight[3, ::32] = -1, 0, -1.001  # the last has the highest code nearly everywhere
    expected = size * QUANTIZERS[bits](weight).dequantize().sum(dim=1)[None]
    assert_close(cpu.linear(x, cpu.pack(QUANTIZERS[bits](weight))), expected, rtol=4e-3, atol=0)


@pytest.mark.parametrize("magnitude", [1e-12, 1, 1e12])
@pytest.mark.parametrize(("bits", "error"), [(4, 0.09), (6, 0.023)])
def test_groups_keep_their_bits_at_any_magnitude(cpu, magnitude, bits, error):
    weight = torch.randn(64, 256) * magnitude
    assert (QUANTIZERS[bits](weight).dequantize() - weight).norm() < error * weight.norm()
    assert 8 * (cpu.pack(QUANTIZERS[bits](weight)).nbytes - 4 * sum(weight.shape)) / weight.numel() == bits + 0.5


def test_an_input_with_large_weights_does_not_coarsen_the_others():
    weight = torch.randn(500, 200, generator=torch.Generator().manual_seed(0))
    weight[:, 0] *= 100
    plain_error = (weight.abs().amax(dim=1) / 127).mean() / 4
    assert (quantize_int8(weight).dequantize() - weight)[:, 1:].abs().mean() < plain_error / 3


def test_activation_is_accurate_up_to_extreme_inputs(cpu):
    x = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e15, 1e15])])[:, None]
    actual = cpu.gated_linear(x, cpu.pack_gated(torch.ones(1, 1), torch.ones(1, 1)))
    assert_close(actual, torch.nn.functional.silu(x) * x, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("kind", [*DTYPES, *QUANTIZERS], ids=str)
def test_a_row_has_the_same_bits_in_any_batch(cpu, kind):
    quantize = QUANTIZERS.get(kind)
    weight, up = torch.randn(2, 70, 131).to(torch.float32 if quantize else kind)
    x = torch.randn(410, 131)
    weight, up = (quantize(each) if quantize else each for each in (weight, up))
    plain, gated = cpu.pack(weight), cpu.pack_gated(weight, up)
    for product, matrix in ((cpu.linear, plain), (cpu.gated_linear, gated)):
        whole = product(x, matrix)
        for size in (1, 2, 3, 5, 13):
            assert torch.equal(torch.cat([product(part, matrix) for part in x.split(size)]), whole)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_embedding_reads_back_every_finite_value(cpu, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    table = values.nan_to_num(0, 0, 0).view(-1, 64)[:-3]
    token_ids = torch.randperm(len(table))
    assert torch.equal(cpu.embed(token_ids, cpu.pack(table)), table[token_ids].float())


@pytest.mark.parametrize("size", [5, 16, 75])
def test_norm_matches_the_reference(cpu, reference, size):
    actual, weight = torch.randn(2, 9, size), torch.randn(size)
    expected = actual.clone()
    cpu.add_rms_norm(*actual, weight, 0.01)
    reference.add_rms_norm(*expected, weight, 0.01)
    assert_close(actual, expected)


def test_strided_tensor_is_refused(cpu):
    with pytest.raises(ValueError, match="contiguous"):
        cpu.linear(torch.randn(8, 4).T, cpu.pack(torch.randn(8, 8)))


LENGTHS = 1, 16, 17, 70, 530  # the last takes three spans of keys
LAYERS = pytest.mark.parametrize(
    ("heads", "options"),
    [
        (Heads(9, 3, 64), {}),
        (Heads(2, 2, 16), {"norms": True, "softcap": 1.5}),
        (Heads(7, 1, 40), {"window": 21}),
        (Heads(8, 2, 6), {"window": 1, "norms": True}),
        (Heads(4, 2, 128), {"window": 32, "norms": True}),
    ],
    ids=str,
)


@LAYERS
@pytest.mark.parametrize("block_size", [16, 48])
def test_attention_matches_the_reference(build, cpu, reference, heads, options, block_size):
    layer, sequences = make_layer(heads, **options), random_sequences(heads, LENGTHS)
    actual, expected = (attend_in_steps(ops, layer, sequences, block_size, 0, 60) for ops in (cpu, reference))
    worst, mean = (0.06, 2e-3) if BUILDS[build].bfloat16_dots else (3e-3, 1e-5)
    assert_close(actual, expected, rtol=0, atol=worst)  # a key may round to either of two 16-bit values
    assert (actual - expected).abs().mean() < mean


@LAYERS
def test_attention_has_the_same_bits_in_any_chunks_and_blocks(cpu, heads, options):
    layer, sequences = make_layer(heads, **options), random_sequences(heads, LENGTHS)
    token_by_token = attend_in_steps(cpu, layer, sequences, 16, 0, longest_chunk=1)
    for seed, block_size in enumerate([16, 32, 48]):
        assert torch.equal(attend_in_steps(cpu, layer, sequences, block_size, seed, 100), token_by_token)


@pytest.mark.parametrize("window", [None, 300])
def test_a_lone_query_has_the_same_bits_however_many_threads_share_its_keys(build, window):
    layer = make_layer(Heads(16, 1, 32), window=window)
    (qkv,) = random_sequences(layer.heads, [1100])
    outputs = [attend_in_steps(CpuBackend(build, threads), layer, [qkv], 16, 0, 90) for threads in (1, 2, 7)]
    assert torch.equal(outputs[0], outputs[1])
    assert torch.equal(outputs[0], outputs[2])


def test_cache_rounds_like_torch_and_saturates(build, cpu):
    dtype = torch.bfloat16 if BUILDS[build].bfloat16_dots else torch.float16
    layer = make_layer(Heads(1, 1, 16), window=1)  # a token that sees only itself gets its own value back
    values = torch.randn(150, 16) * 10 ** torch.linspace(-9, 6, 150)[:, None]
    values[0, :3] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 2**-25])  # ties
    values[1, :3] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38])
    qkv = torch.cat([torch.zeros(150, 32), values], dim=1)
    expected = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).float()
    assert torch.equal(attend_in_steps(cpu, layer, [qkv], 16, 0, 50), expected)


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_any_number_of_threads_gives_the_same_bits_job_after_job(threads):
    other = CpuBackend(usable_builds()[0], threads)
    lone = CpuBackend(usable_builds()[0], 1)
    matrices = [lone.pack(torch.randn(columns, 8)) for columns in (40, 100, 700)]
    inputs = torch.randn(1000, 2, 8)
    for x, matrix in zip(inputs, itertools.cycle(matrices)):
        assert torch.equal(other.linear(x, matrix), lone.linear(x, matrix))
