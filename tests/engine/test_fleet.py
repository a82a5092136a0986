import asyncio
import contextlib

import pytest
from rig import Rig
from serving import eventually

from headway import SamplingParams
from headway.engine.submission import Submission
from headway.scheduling.sequence import Tenant
from headway.scheduling.targets import Targets

SHORT = SamplingParams(max_tokens=5, ignore_eos=True, seed=0)


def start(rig, count, priority=0, prompt="hello"):
    return asyncio.gather(*(rig.answer(prompt, SHORT, priority) for _ in range(count)))


async def placed(dispatcher, count):
    await eventually(lambda: len(dispatcher.choices) == count)
    return [sorted(each.ticket.priority for each in link.requests.values()) for link in dispatcher.fleet.links]


async def test_queue_is_shared_out_by_priority_and_listed_as_one(tiny_model):
    rig = Rig(tiny_model, replicas=2, slots=2)
    rig.frozen = {0, 1}
    async with rig.running() as dispatcher:
        bulk = start(rig, 10, priority=1)
        assert await placed(dispatcher, 10) == [[1] * 5] * 2
        assert dispatcher.fleet.wait_s(1, Tenant()) > dispatcher.fleet.wait_s(-1, Tenant()) == 0
        urgent = start(rig, 2, priority=-1)
        assert await placed(dispatcher, 12) == [[-1, 1, 1, 1, 1, 1]] * 2
        page = await dispatcher.fleet.standings(None, 1, 3)
        assert [(each.replica, each.position) for each in page] == [(1, 0), (0, 1), (1, 1)]
        rig.frozen = set()
        await asyncio.gather(bulk, urgent)
        assert [(link.sequences, link.choices, len(link.movable)) for link in dispatcher.fleet.links] == [
            (0, {}, 0)
        ] * 2


async def test_capacity_is_that_of_the_replicas_that_are_up(tiny_model):
    def capacity():
        (cache,) = (each for each in rig.metrics.registry.collect() if each.name == "vllm:cache_config_info")
        blocks = int(cache.samples[0].labels["num_gpu_blocks"])
        return [fleet.slots, blocks, fleet.prompt_tokens_per_s, fleet.output_tokens_per_s]

    rig = Rig(tiny_model, replicas=2, slots=2)
    async with rig.running() as dispatcher:
        fleet = dispatcher.fleet
        full = capacity()
        assert (full[0], all(full)) == (4, True)
        fleet.leave(fleet.links[0])
        assert (capacity(), fleet.wait_s(0, Tenant())) == ([each / 2 for each in full], 0)
        fleet.leave(fleet.links[0])
        assert (capacity(), fleet.wait_s(0, Tenant())) == ([0] * 4, 5)  # the wait is a start's time


@pytest.mark.parametrize(("dead", "slots"), [(0, 6), (1, 4), (2, 2), (3, 2)])
async def test_queue_takes_nobody_for_the_slots_of_a_dead_replica(tiny_model, dead, slots):
    rig = Rig(tiny_model, replicas=3, slots=2, max_num_queued_reqs=1)
    rig.frozen = {0, 1, 2}
    async with rig.running() as dispatcher:
        for link in dispatcher.fleet.links[:dead]:
            dispatcher.fleet.leave(link)
        with contextlib.ExitStack() as stack:
            for _ in range(9):
                stack.enter_context(dispatcher.opened(Submission(["hello"], SHORT, 0, Targets())))
            assert len(dispatcher.requests) == slots + 1


async def test_replica_that_runs_dry_takes_over_what_waits_at_a_slow_one(tiny_model):
    rig = Rig(tiny_model, replicas=2, slots=2)
    rig.frozen = {0, 1}
    async with rig.running() as dispatcher:
        answers = start(rig, 12)
        await placed(dispatcher, 12)
        rig.frozen = {0}
        assert await placed(dispatcher, 2) == [[0, 0], []]
        rig.frozen = set()
        assert len({str(answer) for answer in await answers}) == 1


async def test_prompt_returns_to_the_replica_that_has_its_prefix(tiny_model):
    rig, prompts = Rig(tiny_model, replicas=3), [[token] * 200 for token in (5, 6, 7)]
    async with rig.running():
        await asyncio.gather(*(start(rig, 1, prompt=prompt) for prompt in prompts))
        for prompt in reversed(prompts):
            await start(rig, 1, prompt=[*prompt, 9])
    assert rig.metrics.registry.get_sample_value("vllm:prefix_cache_hits_total", {"model_name": tiny_model}) == 3 * 192
