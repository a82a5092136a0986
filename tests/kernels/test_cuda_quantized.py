"""Products with quantised weights against the torch reference: under the interpreter, or with --gpu on a GPU."""

from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
from attention_cases import assert_rows_close
from quantized_cases import KINDS, random_quantized
from torch.nn import functional
from traffic import record_calls

from headway.engine.weights.rounding import ROUNDINGS
from headway_kernels import fp8
from headway_kernels.quantized import Factor, Quantized

FP8_KINDS = ["FP8 by channel", "FP8 in blocks"]
# An H100 keeps fewer bits in the sums of FP8 products, and rounds a few activations the other way.
FP8_ERROR = 0.01


@pytest.fixture
def weight_only(gpu, open_cuda, monkeypatch):
    """The back end of a GPU without FP8 products."""
    from headway_kernels.cuda.products import weight_only

    monkeypatch.setattr(gpu, "capability", 80)
    monkeypatch.setattr(weight_only, "TILINGS", weight_only.TILINGS[:1])  # on a GPU, compiling takes most of the time
    return open_cuda()


@pytest.fixture
def exact_bfloat16(gpu, monkeypatch):
    """Gives the interpreter, which keeps a bfloat16 as its bits, the arithmetic that decoding needs."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def handle(tensor):
        return TensorHandle(tensor.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def binary_op(builder, left, right, op, original=InterpreterBuilder.binary_op):
        if left.dtype.scalar != tl.bfloat16:
            return original(builder, left, right, op)
        numbers = (torch.tensor(each.data).view(torch.bfloat16).float().numpy() for each in (left, right))
        return handle(torch.tensor(op(*numbers)))

    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", lambda _, value: handle(torch.tensor([value])), raising=False)


@pytest.fixture
def open_with_fp8(gpu, open_cuda):
    if gpu.capability < 89:
        pytest.skip("this GPU has no FP8 products")
    return open_cuda


def activations(cuda, dtype, rows, inputs):
    return (torch.randn(rows, inputs) / 16).to(cuda.device, dtype)


def product(x, weight):
    return x.cpu().float() @ weight.dequantize().T


def worst_error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


def in_fp8(x, group_size):
    groups = functional.pad(x.cpu().float(), [0, -x.shape[1] % group_size]).unflatten(1, (-1, group_size))
    scales = groups.abs().amax(dim=2, keepdim=True) / fp8.LARGEST
    return ((groups / scales).to(fp8.DTYPE).float() * scales).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_and_a_part_of_it_match_the_reference(weight_only, dtype, kind):
    cuda, whole = weight_only, random_quantized(kind, 48, 320)
    for weight in (whole, whole[slice(3, 44), slice(7, 141)]):
        (outputs, inputs), bias = weight.shape, torch.randn(weight.shape[0]).to(dtype)
        matrix, x = cuda.pack(weight.to(cuda.device), bias=bias.to(cuda.device)), activations(cuda, dtype, 3, inputs)
        assert_rows_close(cuda.linear(x, matrix), product(x, weight) + bias, dtype)
        token_ids = torch.randint(outputs, (9,))
        assert_rows_close(cuda.embed(token_ids.to(cuda.device), matrix), weight.dequantize()[token_ids], dtype)


@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K", "IQ4_XS", "MXFP4", "W8 by channel", "FP8 by channel"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_code_has_exactly_its_value(weight_only, exact_bfloat16, dtype, kind):
    like = random_quantized(kind, 1, 256)
    codes = (torch.arange(256) % 2**like.bits).byte()
    codes = codes.masked_fill(like.is_fp8 & (codes % 128 == 127), 0).view(like.codes.dtype)
    weight = replace(like, codes=codes[None], scales=(), output_scales=None)
    row = weight_only.embed(torch.tensor([0], device=weight_only.device), weight_only.pack(weight))
    assert torch.equal(row.cpu().float(), weight.dequantize())


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_weights_rounded_at_load_match_the_reference(weight_only, dtype, name):
    cuda, plain = weight_only, torch.randn(40, 160) * torch.rand(160) / 20
    weight, x = ROUNDINGS[name].round(plain.to(cuda.device), 1), activations(cuda, dtype, 2, 160)
    matrix, on_host = cuda.pack(weight), weight.to(torch.device("cpu"))
    assert_rows_close(cuda.linear(x, matrix), product(x, on_host), dtype)
    assert_rows_close(cuda.embed(torch.arange(40, device=cuda.device), matrix), on_host.dequantize(), dtype)


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_scales_outside_the_activations_range_are_kept(weight_only, dtype, scale):
    cuda, like = weight_only, random_quantized("Q8_0", 8, 128)
    scales = Factor(like.scales[0].values.float() * scale, 32)
    weight, x = (
        replace(like, scales=(scales,), output_scales=torch.full([8], 1 / scale)),
        activations(cuda, dtype, 2, 128),
    )
    assert_rows_close(cuda.linear(x, cuda.pack(weight)), product(x, weight), dtype)


@pytest.mark.parametrize("size", [48, 256, 300])
def test_groups_of_other_sizes_and_offsets_by_channel(weight_only, dtype, size):
    scales, offsets = (Factor(torch.rand(8, -(-300 // size)) / 50, size) for _ in range(2))
    weight = Quantized(codes=torch.randint(16, (8, 300)).byte(), bits=4, scales=(scales,), offsets=(offsets,))
    x = activations(weight_only, dtype, 2, 300)
    assert_rows_close(weight_only.linear(x, weight_only.pack(weight)), product(x, weight), dtype)


@pytest.mark.parametrize("kind", FP8_KINDS)
def test_fp8_products_round_activations_by_row_or_by_group(open_with_fp8, dtype, kind):
    cuda, weight, bias = open_with_fp8(), random_quantized(kind, 70, 300), torch.randn(70).to(dtype)
    matrix, x = cuda.pack(weight.to(cuda.device), bias=bias.to(cuda.device)), activations(cuda, dtype, 4, 300)
    x[0] = 0
    x[1, :128] *= 37
    rounded = in_fp8(x, weight.group_size or 300).nan_to_num()
    expected = product(rounded, weight) + bias
    assert worst_error(cuda.linear(x, matrix).cpu(), expected) < FP8_ERROR
    assert_rows_close(cuda.embed(torch.arange(70, device=cuda.device), matrix), weight.dequantize(), dtype)


def test_fp8_blocks_that_a_rank_cuts_are_multiplied_weight_only(open_with_fp8, dtype):
    cuda, weight = open_with_fp8(), random_quantized("FP8 in blocks", 8, 384)[slice(None), slice(192, None)]
    x = activations(cuda, dtype, 2, 192)
    assert_rows_close(cuda.linear(x, cuda.pack(weight)), product(x, weight), dtype)


@pytest.mark.parametrize("kind", ["W4 with zero points", *FP8_KINDS])
def test_split_sums_add_up_launch_after_launch(gpu, open_with_fp8, monkeypatch, dtype, kind):
    monkeypatch.setattr(gpu, "multiprocessors", 132)
    on_gpu = gpu.device.type == "cuda"
    outputs, inputs = (4096, 4224) if on_gpu else (70, 1664)
    split, whole, weight = open_with_fp8(), open_with_fp8(deterministic=True), random_quantized(kind, outputs, inputs)
    matrix = split.pack(weight.to(gpu.device), bias=torch.randn(outputs, device=gpu.device))
    for rows in (1, 17, 100, 300) * 20 if on_gpu else (1, 3):
        x = activations(split, dtype, rows, inputs)
        actual, expected = (cuda.linear(x, matrix).float() for cuda in (split, whole))
        assert worst_error(actual, expected) < 2 * FP8_ERROR
    exact = product(in_fp8(x, weight.group_size or inputs) if weight.is_fp8 else x, weight) + matrix.bias.cpu()
    assert worst_error(actual.cpu(), exact) < 2 * FP8_ERROR


def test_long_step_multiplies_by_widened_weights_a_piece_at_a_time(weight_only, monkeypatch, dtype):
    from headway_kernels.cuda.products import weight_only as module

    monkeypatch.setattr(module, "MAX_FUSED_ROWS", 4)
    monkeypatch.setattr(module, "MAX_WIDENED_BYTES", 32 * 200 * 2)
    cuda, weight, bias = weight_only, random_quantized("W4 in activation order", 70, 200), torch.randn(70).to(dtype)
    matrix, x = cuda.pack(weight, bias=bias.to(cuda.device)), activations(cuda, dtype, 5, 200)
    pieces = record_calls(monkeypatch, module.WeightOnlyMatmul, "_widen")
    assert_rows_close(cuda.linear(x, matrix), product(x, weight) + bias, dtype)
    assert [len(outputs) for outputs, _ in pieces] == [32, 32, 6]


@pytest.mark.usefixtures("invariant_dot")
@pytest.mark.parametrize("kind", ["Q4_K", *FP8_KINDS])
def test_deterministic_row_has_the_same_bits_in_any_batch(gpu, open_cuda, monkeypatch, dtype, kind):
    on_gpu = gpu.device.type == "cuda"
    monkeypatch.setattr(gpu, "multiprocessors", 132 if on_gpu else 1)
    monkeypatch.setattr("headway_kernels.cuda.products.weight_only.MAX_FUSED_ROWS", 4)
    monkeypatch.setattr("headway_kernels.cuda.products.tiles.MIN_SPLIT_CHUNKS", 1)
    outputs, inputs, counts = (4100, 4112, (2050, 300, 40, 1)) if on_gpu else (20, 200, (65, 17, 1))
    cuda, weight = open_cuda(deterministic=True), random_quantized(kind, outputs, inputs)
    matrix, x = cuda.pack(weight.to(cuda.device)), activations(cuda, dtype, counts[0], inputs)
    together, *others = (cuda.linear(x[-count:], matrix) for count in counts)
    assert [torch.equal(own, together[-len(own) :]) for own in others] == [True] * len(others)


def test_matrices_of_different_types_are_multiplied_as_one(weight_only, dtype):
    cuda, parts = weight_only, [random_quantized(kind, 21, 256) for kind in ("Q4_K", "Q4_K", "Q6_K")]
    parts.append(torch.randn(21, 256).to(cuda.device, dtype))
    x, addend, bias = activations(cuda, dtype, 3, 256), activations(cuda, dtype, 3, 84) * 16, torch.randn(84)
    exact = torch.cat([*(product(x, each) for each in parts[:3]), x.cpu().float() @ parts[3].cpu().float().T], dim=1)
    actual = cuda.linear(x, cuda.pack(*parts, bias=bias.to(cuda.device)), addend)
    assert_rows_close(actual, exact + bias + addend.cpu(), dtype)
    for first in range(3):
        gate, up = (exact[:, 21 * first :][:, :42] + addend[:, :42].cpu()).chunk(2, dim=1)
        actual = cuda.gated_linear(x, cuda.pack_gated(*parts[first : first + 2]), addend[:, :42]).cpu()
        expected = functional.silu(gate) * up
        assert (actual - expected).norm() < 6 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        ("Q4_0", 4.5),
        ("Q4_K", 5),
        ("Q6_K", 7),
        ("NVFP4", 5),
        ("W4 by channel", 4),
        ("W4 with zero points", 4.5),
        ("FP8 in blocks", 8.25),
    ],
)
def test_packed_weights_stay_small(weight_only, kind, bits):
    assert 8 * (weight_only.pack(random_quantized(kind, 64, 512)).nbytes - 4 * 64) == bits * 64 * 512


@pytest.mark.parametrize(
    ("rows", "outputs", "grid"),
    [(1, 4096, (1, 64, 8)), (1, 28672, (1, 448, 1)), (128, 4096, (1, 32, 4)), (2048, 4096, (8, 32, 1))],
)
def test_programs_fill_an_h100(gpu, monkeypatch, rows, outputs, grid):
    from headway_kernels.cuda.products.fp8_matmul import TILINGS
    from headway_kernels.cuda.products.tiles import TileLauncher

    monkeypatch.setattr(gpu, "multiprocessors", 132)
    launcher, kernel = TileLauncher(gpu, torch.float16, deterministic=False), MagicMock()
    launcher.launch(kernel, launcher.choose(TILINGS, rows, outputs), rows, torch.empty(32, outputs, 0))
    kernel.__getitem__.assert_called_once_with(grid)
