"""A real dispatcher and a real core in one process, so that a crash and its restart cost next to nothing."""

import asyncio
import random

import pytest

from headway import EngineConfig, RequestFailedError, SamplingParams, SchedulingParams, StructuredOutputs
from headway.engine import worker
from headway.engine.black_box import BlackBox
from headway.engine.builder import OutputBuilder
from headway.engine.compiler import GrammarCompiler
from headway.engine.core import EngineCore
from headway.engine.dispatcher import Dispatcher
from headway.engine.loading import load_core
from headway.engine.messages import Started
from headway.engine.metrics import Metrics
from headway.engine.outputs import join_choices
from headway.engine.process import EngineCrash
from headway.engine.requests import RequestFactory
from headway.engine.submission import Submission
from headway.engine.tokenizer import load_tokenizer

POISON = 666
DIGITS = StructuredOutputs(regex="[0-9]{30}x")


class Crash(BaseException):
    pass


class Rig:
    """`crashes` is asked before each part of a step, with its draws."""

    def __init__(self, model, *, overlap=False):
        self.config = EngineConfig(
            model, max_num_seqs=4, max_num_batched_tokens=24, speculative_ngram=0 if overlap else 3
        )
        self._core, self._model = load_core(self.config, overlap=overlap)
        self._factory = RequestFactory(
            self.config, self._model, load_tokenizer(self._model.folder, None, optional=False)
        )
        self.metrics = Metrics(self.config, lambda: self.dispatcher)
        self.dispatcher = Dispatcher(self.config, self._model, self._factory, self.metrics)
        self.crashes, self.was_killed, self.lives = lambda draws: False, False, 0
        runner = self._core._runner.runner
        submit = runner.submit

        def submit_or_crash(plan, draws, *rest):
            if self.crashes([own[0] for own in draws.values()]):
                raise Crash
            submit(plan, draws, *rest)

        runner.submit = submit_or_crash

    def send(self, message):
        self.dispatcher.receive(message)

    def note_started(self, ids):
        self.send(Started(ids))

    def has_arrival_better_than(self, priority):
        return False

    async def answers(self, requests):
        engine = asyncio.create_task(self._run_engine())
        answers = asyncio.gather(*(self._answer(*request) for request in requests), return_exceptions=True)
        await asyncio.wait([engine, answers], return_when=asyncio.FIRST_COMPLETED)
        if not engine.cancel():
            engine.result()
        self.dispatcher.link.disconnect()
        return answers.result()

    async def _answer(self, prompt, params, priority=0, scheduling=None):
        targets = (scheduling or SchedulingParams()).to_targets(streamed=True)
        with self.dispatcher.opened(Submission([prompt], params, priority, targets)) as request:
            choices = join_choices([output async for output in request.outbox])
        return [(each.text, each.token_ids, each.logprobs, each.prompt_logprobs) for each in choices]

    async def _run_engine(self):
        while True:
            self.lives += 1
            inbox, black_box = [], BlackBox()
            self._core.reset()
            self._core.record_in(black_box)
            self._core.compiler = GrammarCompiler(self._factory.vocabulary(), black_box)
            self.dispatcher.gain_engine(inbox.append, self._model)
            try:
                while True:
                    while inbox:
                        worker.obey(inbox.pop(0), self._core, self, black_box)
                    self.send(self._core.step(self))
                    await asyncio.sleep(0)
            except Crash:
                self.dispatcher.lose_engine(EngineCrash("crashed", was_killed=self.was_killed), black_box.at_work)
                await asyncio.sleep(0)


def crowd(rng):
    def request(seed):
        params = {"n": rng.choice([1, 1, 3]), "max_tokens": rng.randint(1, 40), "seed": seed, "logprobs": 1}
        extra = [{}, {"structured_outputs": DIGITS}, {"prompt_logprobs": 1}, {"stop": ["e"]}, {"presence_penalty": 1}]
        targets = rng.choice([{}, {"ttft_slo_ms": 5000}, {"tpot_slo_ms": 20, "buffer_response": True}])
        prompt = "the lazy dog " * rng.randint(1, 9)
        return prompt, SamplingParams(**params, **rng.choice(extra)), rng.randint(-1, 1), SchedulingParams(**targets)

    return [request(seed) for seed in range(20)]


@pytest.mark.parametrize("overlap", [False, True])
async def test_crashes_at_random_change_no_answer(tiny_model, overlap):
    rig, rng = Rig(tiny_model, overlap=overlap), random.Random(0)
    requests = crowd(rng)
    expected = await rig.answers(requests)
    rig.crashes, rig.was_killed = lambda draws: bool(draws) and rng.random() < 0.04, True
    assert await rig.answers(requests) == expected
    assert rig.lives > 6
    assert rig.metrics.registry.get_sample_value(
        "headway:recomputed_tokens_total", {"model_name": tiny_model, "priority": "0"}
    )


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("after_tokens", [0, 9])
async def test_only_the_poison_fails(tiny_model, overlap, after_tokens):
    rig, requests = Rig(tiny_model, overlap=overlap), crowd(random.Random(1))
    expected = await rig.answers(requests)
    rig.crashes = lambda draws: any(
        draw.seed == POISON and draw.position - draw.prompt_length >= after_tokens for draw in draws
    )
    rig.lives, poison = 0, ("the lazy dog " * 9, SamplingParams(seed=POISON, ignore_eos=True), -1)
    *answers, error = await rig.answers([*requests, poison])
    assert answers == expected
    assert (type(error), error.code, rig.lives) == (RequestFailedError, "engine_crashed", 4)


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


@pytest.mark.parametrize(("owner", "method"), [(OutputBuilder, "advance"), (EngineCore, "add")])
async def test_exception_ends_one_request_without_a_restart(tiny_model, monkeypatch, owner, method):
    rig, original = Rig(tiny_model), getattr(owner, method)

    def raising(self, argument):
        if (argument if owner is EngineCore else self.request).seed == POISON:
            raise KeyError
        return original(self, argument)

    monkeypatch.setattr(owner, method, raising)
    answers = await rig.answers([("hello", SamplingParams(seed=seed, max_tokens=5)) for seed in (1, POISON, 2)])
    assert ([type(answer) for answer in answers], rig.lives) == ([list, RequestFailedError, list], 1)
