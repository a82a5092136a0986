import asyncio
import random

import pytest
from rig import Rig

from headway import RequestFailedError, SamplingParams, SchedulingParams, StructuredOutputs
from headway.engine.core.engine_core import EngineCore
from headway.engine.processing.output_processor import OutputProcessor

POISON = 666
DIGITS = StructuredOutputs(regex="[0-9]{30}x")


def crowd(rng):
    def request(seed):
        params = {"n": rng.choice([1, 1, 3]), "max_tokens": rng.randint(1, 40), "seed": seed, "logprobs": 1}
        extra = [{}, {"structured_outputs": DIGITS}, {"prompt_logprobs": 1}, {"stop": ["e"]}, {"presence_penalty": 1}]
        targets = rng.choice([{}, {"ttft_slo_ms": 5000}, {"tpot_slo_ms": 20, "buffer_response": True}])
        prompt = "the lazy dog " * rng.randint(1, 9)
        return prompt, SamplingParams(**params, **rng.choice(extra)), rng.randint(-1, 1), SchedulingParams(**targets)

    return [request(seed) for seed in range(20)]


@pytest.mark.parametrize(("overlap", "replicas"), [(False, 1), (True, 1), (False, 3)])
async def test_crashes_at_random_change_no_answer(tiny_model, overlap, replicas):
    rig, rng = Rig(tiny_model, overlap=overlap, replicas=replicas), random.Random(0)
    requests = crowd(rng)
    expected = await Rig(tiny_model).answers(requests)
    # Never of one alone: a suspect that dies so before its engine's first token is rightly held guilty.
    rig.crashes, rig.was_killed = lambda draws: len(draws) > 1 and rng.random() < 0.08, True
    assert await rig.answers(requests) == expected
    assert rig.lives > 6
    assert rig.engine.registry.get_sample_value(
        "headway:recomputed_tokens_total", {"model_name": tiny_model, "priority": "0"}
    )


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("after_tokens", [0, 9])
async def test_only_the_poison_fails(tiny_model, overlap, after_tokens):
    rig, requests = Rig(tiny_model, overlap=overlap), crowd(random.Random(1))
    expected = await rig.answers(requests)
    rig.crashes = lambda draws: any(
        draw.sequence.seed == POISON and draw.position - draw.sequence.prompt_length >= after_tokens for draw in draws
    )
    rig.lives, poison = 0, ("the lazy dog " * 9, SamplingParams(seed=POISON, ignore_eos=True), -1)
    *answers, error = await rig.answers([*requests, poison])
    assert answers == expected
    assert (type(error), error.code) == (RequestFailedError, "engine_crashed")
    assert 4 <= rig.lives < 10  # more than 4 if another's grammar was being compiled at the time


async def test_request_that_gains_a_token_from_each_recompute_is_still_found(tiny_model):
    rig, seen = Rig(tiny_model), set()

    def second_step_of_each_life(draws):
        is_second = rig.lives in seen
        seen.update(rig.lives for _ in draws)
        return is_second

    rig.crashes = second_step_of_each_life
    (error,) = await rig.answers([("hello", SamplingParams(ignore_eos=True, seed=0))])
    assert (type(error), rig.lives) == (RequestFailedError, 4)


async def test_kills_blame_nobody_while_tokens_come(tiny_model):
    rig, steps = Rig(tiny_model), iter(range(10**6))
    rig.crashes, rig.was_killed = lambda draws: bool(draws) and next(steps) % 2 == 1, True
    ((answer,),) = await rig.answers([("hello", SamplingParams(ignore_eos=True, max_tokens=12, seed=0))])
    assert len(answer[1]) == 12
    assert rig.lives > 6


@pytest.mark.parametrize(("owner", "method"), [(OutputProcessor, "advance"), (EngineCore, "add")])
async def test_exception_ends_one_request_without_a_restart(tiny_model, monkeypatch, owner, method):
    rig, original = Rig(tiny_model), getattr(owner, method)

    def raising(self, argument, *rest):
        if (argument if owner is EngineCore else self.request).seed == POISON:
            raise KeyError
        return original(self, argument, *rest)

    monkeypatch.setattr(owner, method, raising)
    answers = await rig.answers([("hello", SamplingParams(seed=seed, max_tokens=5)) for seed in (1, POISON, 2)])
    assert ([type(answer) for answer in answers], rig.lives) == ([list, RequestFailedError, list], 1)


async def test_request_that_gets_the_engine_killed_is_found_while_others_advance(tiny_model):
    rig = Rig(tiny_model)
    rig.crashes, rig.was_killed = lambda draws: any(draw.sequence.seed == POISON for draw in draws), True
    bystander = "hi", SamplingParams(seed=1, ignore_eos=True), -1
    answer, error = await rig.answers([bystander, ("hello", SamplingParams(seed=POISON))])
    assert (type(answer), type(error)) == (list, RequestFailedError)
    assert rig.lives <= 13


async def test_request_that_leaves_and_returns_within_a_step_gets_the_same_answer(tiny_model):
    rig, request = Rig(tiny_model, overlap=True), ("hello", SamplingParams(seed=0, max_tokens=8, ignore_eos=True))
    expected = await rig.answers([request])
    async with rig.running() as engine:
        answer = asyncio.create_task(rig.answer(*request))
        while not any(each.started for each in engine.requests):  # noqa: ASYNC110
            await asyncio.sleep(0)
        (open_request,) = engine.requests
        engine._manager().pool.withdraw(open_request)
        engine._manager().pool.place(open_request)
        assert [await answer] == expected
