import asyncio
import contextlib

import pytest
from rig import Rig
from serving import eventually

from headway import SamplingParams
from headway.engine.processing.submission import Submission
from headway.scheduling.sequence import Tenant
from headway.scheduling.targets import Targets

SHORT = SamplingParams(max_tokens=5, ignore_eos=True, seed=0)


def start(rig, count, priority=0, prompt="hello"):
    return asyncio.gather(*(rig.answer(prompt, SHORT, priority) for _ in range(count)))


async def placed(engine, count):
    """The priorities of the requests on each of two replicas, once there are so many."""
    await eventually(lambda: sum(each.replica is not None for each in engine.requests) == count)
    return [sorted(each.priority for each in engine.requests if each.replica == number) for number in range(2)]


async def test_expected_wait_counts_a_shared_prompt_once(tiny_model):
    async def wait_behind(prompts):
        rig = Rig(tiny_model, replicas=1, slots=2)
        rig.frozen = {0}
        async with rig.running() as engine:
            answers = asyncio.gather(*(rig.answer(prompt, SHORT, 0) for prompt in prompts))
            await placed(engine, len(prompts))
            wait_s, rig.frozen = engine.expected_wait_s(0, Tenant()), set()
            await answers
        return wait_s

    text = "the lazy dog " * 60
    shared = await wait_behind([f"{text}{number}" for number in range(8)])
    assert 0 < shared < await wait_behind([f"{number}{text}" for number in range(8)]) / 2


async def test_queue_is_shared_out_by_priority_and_listed_as_one(tiny_model):
    rig = Rig(tiny_model, replicas=2, slots=2)
    rig.frozen = {0, 1}
    async with rig.running() as engine:
        bulk = start(rig, 10, priority=1)
        assert await placed(engine, 10) == [[1] * 5] * 2
        assert engine.expected_wait_s(1, Tenant()) > engine.expected_wait_s(-1, Tenant()) == 0
        urgent = start(rig, 2, priority=-1)
        assert await placed(engine, 12) == [[-1, 1, 1, 1, 1, 1]] * 2
        page = await engine.list_queue(engine.requests, 1, 3)
        assert [(each.replica, each.position) for _, each in page] == [(1, 0), (0, 1), (1, 1)]
        rig.frozen = set()
        await asyncio.gather(bulk, urgent)
        replicas = engine._manager().pool.replicas.values()
        assert [(each.sequences, each.sequence_states, len(each.movable)) for each in replicas] == [(0, {}, 0)] * 2


async def test_capacity_is_that_of_the_replicas_that_are_up(tiny_model):
    def capacity():
        (cache,) = (each for each in rig.engine.registry.collect() if each.name == "vllm:cache_config_info")
        blocks = int(cache.samples[0].labels["num_gpu_blocks"])
        load = engine.load()
        return [load.slots, blocks, load.prompt_tokens_per_s, load.output_tokens_per_s]

    rig = Rig(tiny_model, replicas=2, slots=2)
    async with rig.running() as engine:
        full = capacity()
        assert (full[0], all(full)) == (4, True)
        await rig.kill(0)
        assert (capacity(), engine.expected_wait_s(0, Tenant())) == ([each / 2 for each in full], 0)
        await rig.kill(1)
        assert (capacity(), engine.expected_wait_s(0, Tenant())) == ([0] * 4, engine._manager().pool.start_s)
        assert engine.expected_wait_s(0, Tenant()) > 0


@pytest.mark.parametrize(("dead", "slots"), [(0, 6), (1, 4), (2, 2), (3, 2)])
async def test_queue_takes_nobody_for_the_slots_of_a_dead_replica(tiny_model, dead, slots):
    rig = Rig(tiny_model, replicas=3, slots=2, max_num_queued_reqs=1)
    rig.frozen = {0, 1, 2}
    async with rig.running() as engine:
        await rig.kill(*range(dead))
        with contextlib.ExitStack() as stack:
            for _ in range(9):
                stack.enter_context(engine.submit(Submission(["hello"], SHORT, 0, Targets())))
            assert len(engine.requests) == slots + 1


async def test_replica_that_runs_dry_takes_over_what_waits_at_a_slow_one(tiny_model):
    rig = Rig(tiny_model, replicas=2, slots=2)
    rig.frozen = {0, 1}
    async with rig.running() as engine:
        answers = start(rig, 12)
        await placed(engine, 12)
        rig.frozen = {0}
        assert await placed(engine, 2) == [[0, 0], []]
        rig.frozen = set()
        assert len({str(answer) for answer in await answers}) == 1


async def test_prompt_returns_to_the_replica_that_has_its_prefix(tiny_model):
    rig, prompts = Rig(tiny_model, replicas=3), [[token] * 200 for token in (5, 6, 7)]
    async with rig.running():
        await asyncio.gather(*(start(rig, 1, prompt=prompt) for prompt in prompts))
        for prompt in reversed(prompts):
            await start(rig, 1, prompt=[*prompt, 9])
    assert rig.engine.registry.get_sample_value("vllm:prefix_cache_hits_total", {"model_name": tiny_model}) == 3 * 192
