import asyncio

from rig import Rig
from serving import eventually

from headway import SamplingParams
from headway.scheduling.sequence import Tenant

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
    async with Rig(tiny_model, replicas=2, slots=2).running() as dispatcher:
        fleet, seen = dispatcher.fleet, []
        for link in list(fleet.links):
            fleet.leave(link)
            seen.append((fleet.slots, len(fleet.speeds), fleet.wait_s(0, Tenant())))
    assert seen == [(2, 1, 0), (4, 2, 5)]  # with none up: what will be back, and when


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
