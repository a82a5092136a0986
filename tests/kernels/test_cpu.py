"""Each compiled build against the torch reference, on shapes that fill no vector, panel or tile evenly."""

import itertools
import platform
from pathlib import Path

import pytest
import torch
from attention_cases import attend_in_steps, make_layer, random_sequences
from torch.testing import assert_close

from headway.engine.weights.formats import quantize_int8
from headway_kernels.backend import Heads
from headway_kernels.cpu.backend import CpuBackend, usable_instruction_sets
from headway_kernels.reference import ReferenceBackend

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(params=usable_instruction_sets())
def cpu(request):
    torch.manual_seed(0)
    return CpuBackend(request.param, threads=3)


@pytest.fixture
def reference():
    return ReferenceBackend(threads=1)


def test_the_kernels_were_compiled_and_the_fastest_comes_first():
    flags = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" else []
    names = {"avx512bw": "avx512", "avx2": "avx2", "asimd": "neon"}
    assert usable_instruction_sets()[-1] == "portable"
    assert not flags or usable_instruction_sets()[:-1] == [name for flag, name in names.items() if flag in flags]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (37, 15), (64, 33), (130, 257)])
def test_products_match_the_reference(cpu, reference, dtype, depth, columns):
    weight, up = torch.randn(2, columns, depth).to(dtype)
    bias = torch.randn(columns)
    for rows in [*range(14), 100]:
        x = torch.randn(rows, depth)
        actual, expected = (
            [
                ops.linear(x, ops.pack(weight)),
                ops.linear(x, ops.pack(weight, bias)),
                ops.gated_linear(x, ops.pack_gated(weight, up)),
            ]
            for ops in (cpu, reference)
        )
        assert_close(actual, expected, rtol=1e-4, atol=5e-4)


@pytest.mark.parametrize(("depth", "columns"), [(1, 32), (37, 96), (130, 640)])
def test_int8_products_and_embeddings_match_the_reference(cpu, reference, depth, columns):
    weight, up = (torch.randn(2, columns, depth) * torch.rand(depth) * torch.rand(columns, 1)).bfloat16()
    bias, token_ids = torch.randn(columns), torch.randperm(columns)
    for rows in [0, 1, 2, 3, 7, 12, 100]:
        x = torch.randn(rows, depth)
        actual, expected = (
            [
                ops.linear(x, ops.pack(weight, bias, quantize_int8)),
                ops.gated_linear(x, ops.pack_gated(weight, up, quantize_int8)),
                ops.embed(token_ids, ops.pack(weight, None, quantize_int8)),
            ]
            for ops in (cpu, reference)
        )
        for ours, theirs in zip(actual, expected, strict=True):  # the odd weight may round the other way
            assert (ours - theirs).norm() <= 3e-4 * theirs.norm()


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e20])
def test_int8_sums_do_not_overflow_however_long_and_large(cpu, size):
    weight, x = torch.ones(3, 30_000), torch.full((1, 30_000), float(size))
    weight[1], weight[2] = -1, 0
    expected = size * torch.tensor([[30_000.0, -30_000, 0]])
    assert_close(cpu.linear(x, cpu.pack(weight, None, quantize_int8)), expected, rtol=2e-3, atol=0)


def test_an_input_with_large_weights_does_not_coarsen_the_others():
    weight = torch.randn(500, 200, generator=torch.Generator().manual_seed(0))
    weight[:, 0] *= 100
    plain_error = (weight.abs().amax(dim=1) / 127).mean() / 4
    assert (quantize_int8(weight).dequantize() - weight)[:, 1:].abs().mean() < plain_error / 3


def test_activation_is_accurate_up_to_extreme_inputs(cpu):
    x = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e15, 1e15])])[:, None]
    actual = cpu.gated_linear(x, cpu.pack_gated(torch.ones(1, 1), torch.ones(1, 1)))
    assert_close(actual, torch.nn.functional.silu(x) * x, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("name", usable_instruction_sets())
@pytest.mark.parametrize("dtype", [*DTYPES, "int8"], ids=str)
def test_a_row_has_the_same_bits_in_any_batch(name, dtype):
    cpu, quantize = CpuBackend(name, threads=3), quantize_int8 if dtype == "int8" else None
    weight, up = torch.randn(2, 70, 131).to(torch.float32 if dtype == "int8" else dtype)
    x = torch.randn(110, 131)
    plain, gated = cpu.pack(weight, None, quantize), cpu.pack_gated(weight, up, quantize)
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
def test_attention_matches_the_reference(cpu, reference, heads, options, block_size):
    layer, sequences = make_layer(heads, **options), random_sequences(heads, LENGTHS)
    actual, expected = (attend_in_steps(ops, layer, sequences, block_size, 0, 60) for ops in (cpu, reference))
    assert_close(actual, expected, rtol=0, atol=3e-3)  # a key may round to either of two float16 values
    assert (actual - expected).abs().mean() < 1e-5


@LAYERS
def test_attention_has_the_same_bits_in_any_chunks_and_blocks(cpu, heads, options):
    layer, sequences = make_layer(heads, **options), random_sequences(heads, LENGTHS)
    token_by_token = attend_in_steps(cpu, layer, sequences, 16, 0, longest_chunk=1)
    for seed, block_size in enumerate([16, 32, 48]):
        assert torch.equal(attend_in_steps(cpu, layer, sequences, block_size, seed, 100), token_by_token)


def test_cache_rounds_like_torch_and_saturates(cpu):
    layer = make_layer(Heads(1, 1, 16), window=1)  # a token that sees only itself gets its own value back
    values = torch.randn(150, 16) * 10 ** torch.linspace(-9, 6, 150)[:, None]
    values[0, :3] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 2**-25])  # ties
    qkv = torch.cat([torch.zeros(150, 32), values], dim=1)
    assert torch.equal(attend_in_steps(cpu, layer, [qkv], 16, 0, 50), values.clamp(-65504, 65504).half().float())


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_any_number_of_threads_gives_the_same_bits_job_after_job(threads):
    other = CpuBackend(usable_instruction_sets()[0], threads)
    lone = CpuBackend(usable_instruction_sets()[0], 1)
    matrices = [lone.pack(torch.randn(columns, 8)) for columns in (40, 100, 700)]
    inputs = torch.randn(1000, 2, 8)
    for x, matrix in zip(inputs, itertools.cycle(matrices)):
        assert torch.equal(other.linear(x, matrix), lone.linear(x, matrix))
