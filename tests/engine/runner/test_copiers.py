"""Copies between the device and swap, on a fake device whose streams keep no order but that of their events."""

import random
from functools import partial

import pytest
import torch
from block_traffic import queue_block_traffic
from two_streams import ORDERS, TwoStreamGpu

from headway.engine.models.caches import KVSpec
from headway.engine.runner import copiers
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.kv_cache import KVCache
from headway.scheduling.plan import StepPlan, Transfer
from headway_kernels.layers import Heads
from headway_kernels.reference import ReferenceBackend

BLOCKS, HOST_BLOCKS = 12, 20


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(copiers, "STAGING_PARTS", 2)


def make_cache(gpu, staging_blocks):
    backend = ReferenceBackend(threads=1)
    cache = KVCache(backend, plan_layout([KVSpec(Heads(1, 1, 2))] * 3, backend.kv_bytes_per_slot, 16, 16), BLOCKS)
    cache.add_swap(HOST_BLOCKS, gpu, staging_blocks=staging_blocks)
    return cache


def reads_are_right(order, seed, staging_blocks):
    gpu = TwoStreamGpu(order, seed)
    compute = gpu.compute.run if staging_blocks else lambda work: work()
    sizes = {"host_blocks": HOST_BLOCKS, "longest_run": 7, "steps": 30}
    seen, expected = queue_block_traffic(make_cache(gpu, staging_blocks), random.Random(seed), compute, **sizes)
    gpu.synchronize()
    return [each.tolist() for each in seen] == expected


def transfer(cache, blocks, to_host):
    cache.transfer(StepPlan((cache.scratch_chunk(1),), tuple(Transfer(each, each, to_host) for each in blocks)))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("staging_blocks", [0, 1, 7, 64], ids="staging for {}".format)
def test_steps_read_what_transfers_in_the_plans_order_would_give(monkeypatch, order, staging_blocks):
    monkeypatch.setattr(copiers, "SLAB_BYTES", 5000)  # so that runs of neighbours cross slabs
    assert all(reads_are_right(order, seed, staging_blocks) for seed in range(3))


@pytest.mark.parametrize("move", ["_move_out", "_move_in"])
@pytest.mark.parametrize("stream", ["_compute_stream", "_copy_stream"])
def test_each_wait_is_needed_and_the_fake_device_notices_its_absence(monkeypatch, move, stream):
    complete = getattr(copiers.StreamCopier, move)

    def without_the_wait(copier, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(getattr(copier, stream), "wait", lambda event: None)
            return complete(copier, *arguments)

    monkeypatch.setattr(copiers.StreamCopier, move, without_the_wait)
    assert not all(reads_are_right(order, 0, staging_blocks=7) for order in ORDERS)


def test_computing_waits_for_no_copy_out_that_fits_the_staging_buffer():
    gpu = TwoStreamGpu("compute first")
    transfer(make_cache(gpu, staging_blocks=BLOCKS), range(BLOCKS), to_host=True)
    gpu.finish(gpu.compute)
    assert (gpu.copy.done, gpu.copy.queued > 0) == (0, True)


def test_copy_in_begins_while_the_step_before_still_runs():
    gpu = TwoStreamGpu("copies first")
    cache = make_cache(gpu, staging_blocks=BLOCKS)
    gpu.compute.run(lambda: None)
    transfer(cache, range(BLOCKS), to_host=False)
    gpu.finish(gpu.copy)
    assert (gpu.compute.done, gpu.copy.done > 0) == (0, True)


def test_staging_buffer_is_safe_from_the_allocator_s_earlier_and_later_tenants():
    gpu = TwoStreamGpu("copies first")
    gpu.compute.run(lambda: staging.fill_(-1))  # its memory was freed while this was queued
    cache = make_cache(gpu, staging_blocks=2)
    (staging,) = gpu.copy.kept
    transfer(cache, [0], to_host=False)
    gpu.synchronize()
    assert not any(layer.memory[0].any() for layer in cache.layers)


@pytest.mark.parametrize("to_host", [True, False])
def test_neighbours_in_swap_move_with_one_launch_on_each_stream(monkeypatch, to_host):
    gpu, copies, copy = TwoStreamGpu("at random"), [], torch.Tensor.copy_
    cache = make_cache(gpu, staging_blocks=2 * BLOCKS)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *tensors, **_: copies.append(copy(*tensors)))
    transfer(cache, random.Random(0).sample(range(BLOCKS), BLOCKS), to_host)
    launches = sum(map(callable, gpu.compute.queue))
    gpu.synchronize()
    assert (launches, len(copies)) == (1, 1)


def test_steps_of_copies_alone_are_queued_at_most_two_deep():
    gpu, waited_for = TwoStreamGpu("at random"), []
    cache, marks = make_cache(gpu, staging_blocks=2), iter(range(9))
    gpu.mark = lambda: partial(waited_for.append, next(marks))
    for _ in range(3):
        cache.transfer(StepPlan((), (Transfer(0, 0, False),)))
    assert waited_for == [0, 1]
