"""Attention in both directions within an image, and multimodal rope, against the reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from attention_cases import assert_rows_close, attend_on_device, make_layer, poisoned_cache, random_context

from headway.engine.runner.batches import make_batch
from headway.scheduling.plan import Chunk
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import BUILDS, usable_builds
from headway_kernels.layers import Heads
from headway_kernels.reference import ReferenceBackend

HEADS = Heads(4, 1, 24)
WINDOWS = pytest.mark.parametrize("window", [None, 20])


def context_with_runs(reference, spans, runs, dtype):
    qkv, cache, batch = random_context(reference, HEADS, spans, dtype)
    last_keys = batch.positions.clone()
    for start, end in runs:
        last_keys[(start <= last_keys) & (last_keys < end)] = end - 1
    return qkv / 2, cache, replace(batch, last_keys=last_keys)


def shifted_batch():
    shifts = torch.tensor([[0, 0, 0], [-1, -9, -4], [-7, -7, -7]])
    return replace(make_batch([Chunk(0, 14, (0, 0, 0), (0, 1), False)], 16), rotary_shifts=shifts)


@WINDOWS
@pytest.mark.parametrize("build", usable_builds())
def test_cpu_attends_both_ways_across_spans_with_the_same_bits_from_any_start(build, window):
    torch.manual_seed(0)
    layer, qkv = make_layer(HEADS, window, both_ways=True), torch.randn(600, 6 * HEADS.size)
    last_keys = torch.arange(600)
    last_keys[5:40], last_keys[40:41], last_keys[200:530] = 39, 40, 529
    batch = replace(make_batch([Chunk(0, 0, (0,) * 600, range(38), False)], 16), last_keys=last_keys)

    def attend(ops, rows):
        ops.rotate_and_cache(rotated := qkv.clone(), cache := poisoned_cache(ops, HEADS, 608), layer, batch)
        return ops.attend(rotated[rows], cache, layer, batch.of_rows(rows))

    whole, expected = (attend(ops, torch.arange(600)) for ops in (CpuBackend(build, threads=1), ReferenceBackend(1)))
    torch.testing.assert_close(whole, expected, rtol=0, atol=0.06 if BUILDS[build].bfloat16_dots else 3e-3)
    for rows in torch.arange(251, 540), torch.arange(250, 251):
        assert torch.equal(attend(CpuBackend(build, threads=3), rows), whole[rows])


@WINDOWS
@pytest.mark.parametrize("deterministic", [False, True], ids=["plain", "deterministic"])
def test_cuda_attends_both_ways_across_tiles(open_cuda, monkeypatch, dtype, window, deterministic):
    from headway_kernels.cuda.attention import launcher

    monkeypatch.setattr(launcher, "INVARIANT_SPAN_KEYS", 64)
    cuda, reference = open_cuda(deterministic=deterministic), ReferenceBackend(1, dtype)
    qkv, cache, batch = context_with_runs(reference, [(25, 72), (69, 70)], [(10, 28), (30, 70)], dtype)
    for both_ways in True, False:
        layer = make_layer(HEADS, window, both_ways=both_ways)
        expected = reference.attend(qkv.float(), cache, layer, batch)
        assert_rows_close(attend_on_device(cuda, qkv, cache, layer, batch), expected, dtype)


@pytest.mark.parametrize("sections", [None, (3, 1)])
@pytest.mark.parametrize(
    "batch", [shifted_batch(), replace(shifted_batch(), rotary_shifts=None)], ids=["image", "text"]
)
def test_cuda_rotates_each_pair_by_its_own_axis(open_cuda, dtype, sections, batch):
    cuda, reference = open_cuda(), ReferenceBackend(1, dtype)
    qkv = torch.randn(3, 6 * HEADS.size).to(dtype)
    results = []
    for ops, rows in (cuda, qkv.to(cuda.device, copy=True)), (reference, qkv.float()):
        layer, cache = (
            make_layer(HEADS, device=ops.device, rotary=20, sections=sections),
            poisoned_cache(ops, HEADS, 32),
        )
        ops.rotate_and_cache(rows, cache, layer, batch.moved(partial(torch.Tensor.to, device=ops.device)))
        cached = reference._decode(cache.cpu().reshape(32, -1)[batch.slots], HEADS).flatten(1)
        results.append(torch.cat([rows[:, : 4 * HEADS.size].float().cpu(), cached], dim=1))
    assert_rows_close(*results, dtype)
