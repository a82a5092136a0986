"""Encoders' Triton kernels against the torch reference: under the interpreter, or with --gpu on a GPU."""

from dataclasses import replace

import pytest
import torch
from attention_cases import assert_rows_close
from encoder_cases import attend, encode, random_layers

from headway_kernels.encoder_layers import AttentionSlice, FullAttention, LayerNorm, Nonlinearity
from headway_kernels.reference import ReferenceBackend

LENGTHS = [1, 63, 0, 3, 130, 64]


@pytest.fixture
def cuda(open_cuda):
    return open_cuda()


@pytest.fixture
def reference():
    return ReferenceBackend(threads=1)


@pytest.mark.parametrize("plain", [False, True], ids=["bias and residual", "neither"])
def test_layer_norm_matches_the_reference(cuda, reference, dtype, plain):
    x, residual = (torch.randn(2, 3, 72) * 300 + 500).to(dtype)  # their squares overflow float16
    weight, bias = torch.randn(2, 72)

    def run(ops, dtype):
        norm = LayerNorm(weight.to(ops.device), None if plain else bias.to(ops.device), 1e4)
        return ops.layer_norm(x.to(ops.device, dtype), norm, None if plain else residual.to(ops.device, dtype))

    assert_rows_close(run(cuda, dtype), run(reference, torch.float32), dtype)


@pytest.mark.parametrize("nonlinearity", Nonlinearity, ids=lambda each: each.name)
def test_nonlinearity_matches_the_reference(cuda, reference, dtype, nonlinearity):
    # The second row is mostly negative, where errors are largest beside the results.
    x, weight = torch.tensor([[-4.0], [2.0]]), torch.linspace(-2, 0.125, 1100).to(dtype)[:, None]
    actual = cuda.activated_linear(x.to(cuda.device, dtype), cuda.pack(weight.to(cuda.device)), nonlinearity)
    assert_rows_close(actual, reference.activated_linear(x, reference.pack(weight), nonlinearity), dtype)


@pytest.mark.parametrize(("size", "scale", "reach"), [(8, 0.7, 5), (72, None, None)])
def test_attention_matches_the_reference(cuda, reference, dtype, size, scale, reach):
    layer = FullAttention(2, size, scale, reach and torch.randn(2, 2 * reach + 1))
    moved = replace(layer, distance_bias=reach and layer.distance_bias.to(cuda.device))
    qkv = torch.randn(sum(LENGTHS), 3 * layer.width).to(dtype)
    actual = attend(cuda, qkv.to(cuda.device), moved, LENGTHS)
    assert_rows_close(actual, attend(reference, qkv.float(), layer, LENGTHS), dtype)


def test_attention_has_the_same_bits_alone_in_a_batch_and_in_slices(cuda, dtype):
    layer, qkv = FullAttention(2, 16), torch.randn(63 + 130, 96).to(cuda.device, dtype)
    whole = attend(cuda, qkv, layer, [63, 130])
    assert torch.equal(attend(cuda, qkv[63:], layer, [130]), whole[63:])

    expected = torch.full_like(whole, torch.nan)
    expected[129:192, 16:], expected[:64, :16] = whole[129:192, 16:], whole[:64, :16]
    slices = [AttentionSlice(range(129, 192), range(1, 2)), AttentionSlice(range(64), range(1))]
    torch.testing.assert_close(attend(cuda, qkv, layer, [63, 130], slices), expected, rtol=0, atol=0, equal_nan=True)


def test_layers_match_the_reference(cuda, reference, dtype):
    x = torch.randn(5, 40).to(dtype)
    actual = encode(cuda.join_encoder_layers(random_layers(cuda)), x.to(cuda.device), [2, 3])
    assert_rows_close(actual, encode(reference.join_encoder_layers(random_layers(reference)), x.float(), [2, 3]), dtype)
