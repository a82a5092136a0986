"""Attention's variants and the gated delta rule against the reference: under the interpreter, or with --gpu."""

from dataclasses import replace

import pytest
import torch
from attention_cases import assert_rows_close, attend_on_device, make_layer, poisoned_cache, random_context
from layer_cases import ATTENTION_VARIANTS, DELTA_HEADS, delta_in_steps, make_delta_layer

from headway.engine.runner.batches import make_batch
from headway.scheduling.plan import Chunk
from headway_kernels import fp8
from headway_kernels.layers import Heads
from headway_kernels.reference import ReferenceBackend

MODES = {"plain": {}, "key splits": {"splits_by_length": True}, "deterministic, FP8": {"deterministic": True}}
VARIANTS = ATTENTION_VARIANTS | {
    "latent, with more queries than a tile": (Heads(40, 1, 576, latent=512), {"rotary": 64, "extras": ["sinks"]}),
    "shared KV": (Heads(4, 2, 24), {"shares_kv": True, "norms": True, "gated": True}),
}


def layers_of(variant, device):
    heads, options = VARIANTS[variant]
    return make_layer(heads, device=device, **options), make_layer(heads, **options)


@pytest.mark.parametrize("fp8_cache", [False, True], ids=["16 bits", "FP8"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_rotates_and_caches_as_the_reference_does(open_cuda, dtype, variant, fp8_cache):
    cuda, reference = open_cuda(fp8_cache=fp8_cache), ReferenceBackend(1, fp8.DTYPE if fp8_cache else dtype)
    (ours, layer), batch = layers_of(variant, cuda.device), make_batch([Chunk(0, 15, (0, 0), (2, 1), False)], 16)
    qkv = torch.randn(2, sum(layer.row_parts)).to(dtype)
    actual, expected = qkv.to(cuda.device, copy=True), qkv.float()
    caches = [poisoned_cache(ops, layer.heads, 48) for ops in (cuda, reference)]
    cuda.rotate_and_cache(actual, caches[0], ours, batch.moved(lambda tensor: tensor.to(cuda.device)))
    reference.rotate_and_cache(expected, caches[1], layer, batch)

    kept, written = sum(layer.row_parts[:2]), [] if layer.shares_kv else batch.slots.tolist()
    assert_rows_close(actual[:, :kept], expected[:, :kept], dtype)
    slots = [cache.cpu().reshape(48, -1) for cache in caches]
    assert slots[0].ne(255).any(dim=1).nonzero().flatten().tolist() == sorted(written)
    if written:
        assert_rows_close(*(reference._decode(each[written], layer.heads).flatten(1) for each in slots), torch.bfloat16)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_attends_as_the_reference_does(gpu, open_cuda, monkeypatch, dtype, variant, mode):
    from headway_kernels.cuda.attention import launcher

    monkeypatch.setattr(launcher, "SPAN_KEYS", 64)  # so that a short sequence leaves parts to merge
    monkeypatch.setattr(launcher, "INVARIANT_SPAN_KEYS", 64)
    cuda = open_cuda(**MODES[mode], fp8_cache="FP8" in mode)
    reference = ReferenceBackend(1, fp8.DTYPE if "FP8" in mode else dtype)
    ours, layer = layers_of(variant, cuda.device)
    _, cache, batch = random_context(reference, layer.heads, [(3, 5), (66, 67)], dtype)
    qkv = (torch.randn(3, sum(layer.row_parts)) / 2).to(dtype)
    expected = reference.attend(qkv.float(), cache, layer, batch)
    assert_rows_close(attend_on_device(cuda, qkv, cache, ours, batch), expected, dtype)


@pytest.mark.parametrize("mode", MODES)
def test_blocks_before_the_window_are_never_read(open_cuda, dtype, mode):
    cuda = open_cuda(**MODES[mode], fp8_cache="FP8" in mode)
    reference = ReferenceBackend(1, fp8.DTYPE if "FP8" in mode else dtype)
    layer = make_layer(Heads(2, 1, 16), window=20)
    qkv, cache, batch = random_context(reference, layer.heads, [(115, 120), (115, 116)], dtype)
    expected = reference.attend(qkv.float(), cache, layer, batch)
    cache[batch.block_tables[:, :6].flatten()] = 255  # the windows begin at 96, in the middle of a tile
    assert_rows_close(attend_on_device(cuda, qkv, cache, layer, batch), expected, dtype)


@pytest.mark.parametrize(
    ("heads", "message"),
    [(Heads(2, 1, 514), "up to 512 dimensions, not 514"), (Heads(2, 1, 640, 512), "64 rotary dimensions, not 128")],
)
def test_heads_that_are_too_large_are_refused(open_cuda, heads, message):
    with pytest.raises(ValueError, match=message):
        open_cuda().kv_bytes_per_slot(heads)


@pytest.mark.parametrize("heads", DELTA_HEADS, ids=str)
def test_delta_rule_matches_the_reference_with_the_same_bits_in_any_chunks(open_cuda, dtype, heads):
    cuda, layer = open_cuda(deterministic=True), make_delta_layer(heads)
    sequences = [torch.randn(length, sum(layer.row_parts)).to(dtype) for length in (1, 6)]
    first, second = (delta_in_steps(cuda, make_delta_layer(heads, cuda.device), sequences, seed, 5) for seed in (1, 2))
    exact = [rows.float() for rows in sequences]
    assert_rows_close(first, delta_in_steps(ReferenceBackend(1), layer, exact, 0, 5), dtype)
    assert torch.equal(first, second)


def test_slow_decay_keeps_its_digits(open_cuda, dtype):
    """softplus(-17) is lost when it is added to 1."""
    cuda, heads = open_cuda(), replace(DELTA_HEADS[0], keys=1, values=1)
    ours, layer = (make_delta_layer(heads, device) for device in (cuda.device, "cpu"))
    for each in (ours, layer):
        each.decay_biases.fill_(-17)
        each.decay_rates.fill_(-1e7)
    rows = torch.randn(4, sum(layer.row_parts)).to(dtype)
    expected = delta_in_steps(ReferenceBackend(1), layer, [rows.float()], 0, 4)
    assert_rows_close(delta_in_steps(cuda, ours, [rows], 0, 4), expected, dtype)
