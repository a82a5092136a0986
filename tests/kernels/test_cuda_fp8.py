"""The 8-bit KV cache: its format, and the Triton kernels under the interpreter, or with --gpu on a GPU."""

import pytest
import torch
from attention_cases import assert_rows_close, attend_on_device, make_layer, poisoned_cache, random_context

from headway.engine.runner.batches import make_batch
from headway.scheduling.plan import Chunk
from headway_kernels import fp8
from headway_kernels.layers import Heads
from headway_kernels.reference import ReferenceBackend

FINITE_CODES = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)


@pytest.fixture
def reference():
    return ReferenceBackend(threads=1, kv_dtype=fp8.DTYPE)


def cached(ops, layer, qkv):
    """The slots after `rotate_and_cache`, with the block's unused ones."""
    cache, batch = poisoned_cache(ops, layer.heads, 16), make_batch([Chunk(0, 0, (0,) * len(qkv), (0,), False)], 16)
    ops.rotate_and_cache(qkv.to(ops.device, copy=True), cache, layer, batch.moved(lambda each: each.to(ops.device)))
    return cache.cpu().reshape(16, -1)


@pytest.mark.parametrize("magnitude", [0, 1e-6, 1, 6e4])
def test_vectors_of_any_magnitude_keep_four_bits(magnitude):
    torch.manual_seed(0)
    heads, vectors = Heads(3, 3, 24), torch.randn(5, 6, 24) * magnitude
    decoded = fp8.decode(fp8.encode(vectors, heads), heads)
    torch.testing.assert_close(decoded, vectors, rtol=2**-4, atol=magnitude * 1e-5)


def test_kernel_rounds_as_torch_does_at_every_code_and_every_tie(open_cuda, dtype):
    exact = FINITE_CODES.view(fp8.DTYPE).float().sort().values
    ties = ((exact[1:] + exact[:-1]) / 2).to(dtype)
    beside_ties = [torch.nextafter(ties, torch.full_like(ties, limit)) for limit in (-448, 448)]
    numbers = torch.cat([exact.to(dtype), ties, *beside_ties, torch.zeros(3, dtype=dtype)]).view(8, 127)
    values = torch.cat([numbers, torch.full((8, 1), 448, dtype=dtype)], dim=1)  # so that each scale is 1
    cuda, heads = open_cuda(fp8_cache=True), Heads(1, 1, 128)
    slots = cached(cuda, make_layer(heads, device=cuda.device), values.repeat(1, 3))
    assert torch.equal(fp8.decode(slots[:8], heads)[:, 1], values.to(fp8.DTYPE).float())


def test_kernel_reads_every_code_exactly(open_cuda, dtype):
    heads, values = Heads(1, 1, 128), FINITE_CODES.view(fp8.DTYPE).float().view(2, 1, 127)
    vectors = torch.cat([values, torch.full((2, 1, 1), 448)], dim=2).repeat(1, 2, 1)
    cache = fp8.encode(vectors, heads).repeat(1, 16)
    batch = make_batch([Chunk(block, 0, (0,), (block,), False) for block in range(2)], 16)  # one key has all the weight
    qkv = torch.zeros(2, 3 * 128, dtype=dtype)
    actual = attend_on_device(open_cuda(fp8_cache=True), qkv, cache, make_layer(heads), batch)
    assert torch.equal(actual.float(), vectors[:, 1])


def test_kernel_caches_what_the_reference_caches(open_cuda, reference, dtype):
    cuda, heads = open_cuda(fp8_cache=True), Heads(6, 3, 24)
    qkv = (torch.randn(5, 12 * 24) * torch.tensor([0, 1e-3, 1, 30, 3000])[:, None]).to(dtype)
    slots = cached(cuda, make_layer(heads, norms=True, device=cuda.device), qkv)
    expected = fp8.decode(cached(reference, make_layer(heads, norms=True), qkv.float())[:5], heads)
    # A last bit of float32 may tip a rounding.
    assert torch.isclose(fp8.decode(slots[:5], heads), expected, rtol=1e-5, atol=0).logical_not().sum() <= 1
    assert slots[5:].eq(255).all()


@pytest.mark.parametrize("options", [{}, {"splits_by_length": True}, {"deterministic": True}], ids=str)
def test_attention_matches_the_reference(open_cuda, reference, dtype, options):
    layer = make_layer(Heads(6, 2, 24), softcap=5.0)
    qkv, cache, batch = random_context(reference, layer.heads, [(0, 1), (60, 75), (549, 550)], dtype)
    actual = attend_on_device(open_cuda(fp8_cache=True, **options), qkv, cache, layer, batch)
    assert_rows_close(actual, reference.attend(qkv.float(), cache, layer, batch), dtype)
