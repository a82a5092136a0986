import asyncio
import itertools
import math
import random
import threading
from unittest.mock import Mock

import pytest
from faults import STALL, path_with_faults
from in_process import stepped_engine
from serving import engine_processes, eventually
from traffic import record_calls

from headway import (
    AsyncLLMEngine,
    EngineConfig,
    EngineUnavailableError,
    InvalidRequestError,
    LLMEngine,
    OverloadedError,
    RequestFailedError,
    RequestOutput,
    SamplingParams,
    SchedulingParams,
    StartupError,
    priority_executor,
)
from headway.engine.client import Observer
from headway.engine.frontend import output_stream
from headway.engine.process.messages import AddChoices
from headway.engine.processing.input_processor import InputProcessor
from headway.engine.processing.output_processor import OutputProcessor
from headway.engine.processing.outputs import join_choices
from headway.engine.processing.submission import Submission
from headway.scheduling.sequence import Tenant
from headway.scheduling.targets import Targets
from headway.turns import give_way

LONG = SamplingParams(ignore_eos=True)


async def whole(engine, *arguments, **options):
    return RequestOutput.join([output async for output in engine.generate(*arguments, **options)])


async def choices(engine, *arguments, **options):
    return join_choices([output async for output in engine.generate(*arguments, **options)])


async def test_it_answers_like_the_engine_in_process_and_cleans_up(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", path_with_faults(tmp_path))
    config = EngineConfig(tiny_model, max_num_seqs=2)
    params = SamplingParams(n=3, max_tokens=30, seed=2**64 - 1, logprobs=2, logit_bias={9: 2}, stop=["\ud83d", "e"])
    prompts = ["hello", [4, 5], "the lazy dog " * 20]
    async with AsyncLLMEngine(config) as engine:
        actual = await asyncio.gather(*(choices(engine, each, params, priority=-i) for i, each in enumerate(prompts)))
        unfinished = engine.generate("hello", SamplingParams(ignore_eos=True, seed=STALL))
        await anext(unfinished)
    with pytest.raises(EngineUnavailableError, match="shut down"):
        [output async for output in unfinished]
    assert not engine_processes()
    for ours, expected in zip(itertools.chain(*actual), LLMEngine(config).generate(prompts, params), strict=True):
        assert (ours.text, ours.logprobs, ours.finish_reason) == (
            expected.text,
            expected.logprobs,
            expected.finish_reason,
        )


async def test_abandoned_and_stopped_requests_free_their_slot(tiny_model):
    async with stepped_engine(EngineConfig(tiny_model, max_num_seqs=1)) as engine:
        abandoned = engine.generate("hello", LONG)
        await anext(abandoned)
        await abandoned.aclose()
        # Each is more urgent than the last, and so would preempt it if it were still there.
        stopped = await whole(engine, "hello", SamplingParams(ignore_eos=True, seed=0, stop="e"), priority=-1)
        await whole(engine, "hello", SamplingParams(max_tokens=1), priority=-2)
        assert (stopped.finish_reason, stopped.completion_tokens < 100) == ("stop", True)
        assert engine.registry.get_sample_value("vllm:num_preemptions_total", {"model_name": tiny_model}) == 0


async def test_long_prompts_are_tokenized_by_priority_then_arrival(tiny_model, monkeypatch):
    monkeypatch.setattr(priority_executor, "INLINE_SIZE", 10)
    monkeypatch.setattr(priority_executor, "SHORT_JOB_S", math.inf)  # however slow the machine, none overruns
    calls = record_calls(monkeypatch, InputProcessor, "create")
    one_token, long = SamplingParams(max_tokens=1), "the lazy dog " * 20
    async with stepped_engine(EngineConfig(tiny_model)) as engine:
        requests = [*[(long, 1)] * 30, (long, 0), (long, 0)]
        await asyncio.gather(*(whole(engine, text, one_token, priority=rank) for text, rank in requests))
    order = [request_id for request_id, _ in calls if request_id]  # the first had begun
    assert order == [30, 31, *range(1, 30)]


async def test_tokenizing_moves_with_its_priority_and_stops_with_its_request(tiny_model, monkeypatch):
    threads = []

    def endless(*_):
        threads.append(threading.current_thread())
        while True:
            give_way()

    async with stepped_engine(EngineConfig(tiny_model)) as engine:
        monkeypatch.setattr(engine.inputs, "create", endless)
        with engine.submit(Submission(["long " * 1000], LONG, 0, Targets())) as request:
            await eventually(lambda: threads)
            monkeypatch.undo()
            for priority in range(1, 9):
                engine.reprioritise(request, priority)
                await whole(engine, "hello", SamplingParams(max_tokens=1))
            assert [thread.is_alive() for thread in threads] == [True]
        await eventually(lambda: not threads[0].is_alive())


async def test_tokens_wait_in_order_for_the_logprobs_of_their_prompt(tiny_model, monkeypatch):
    gate, prepare = threading.Event(), OutputProcessor.prepare_prompt
    params, prompt = SamplingParams(max_tokens=5, prompt_logprobs=2, seed=0, ignore_eos=True), [*range(4, 204)]
    (expected,) = LLMEngine(EngineConfig(tiny_model)).generate([prompt], params)
    monkeypatch.setattr(OutputProcessor, "prepare_prompt", lambda *arguments: gate.wait(60) and prepare(*arguments))
    async with stepped_engine(EngineConfig(tiny_model)) as engine:
        scoring = asyncio.create_task(whole(engine, prompt, params))
        await eventually(lambda: [len(each.tokens) for each in engine._manager()._held.values()] == [5])
        await whole(engine, "hello", SamplingParams(max_tokens=1))
        gate.set()
        actual = await scoring
    assert (actual.token_ids, actual.prompt_logprobs) == (expected.token_ids, expected.prompt_logprobs)


async def test_reader_that_stops_holds_up_nobody_and_loses_nothing(tiny_model, monkeypatch):
    monkeypatch.setattr(output_stream, "PAUSE_AT", 8)
    monkeypatch.setattr(output_stream, "RESUME_AT", 4)
    params = SamplingParams(n=2, max_tokens=250, ignore_eos=True, seed=1)
    config = EngineConfig(tiny_model, max_num_seqs=1, max_num_queued_reqs=1)
    async with stepped_engine(config, messages_per_step=1) as engine:
        stalled = engine.generate("hello", params, priority=-1)
        outputs = [await anext(stalled)]
        await eventually(lambda: engine.expected_wait_s(1, Tenant()) == 0)
        expected = await choices(engine, "hello", params, priority=1)
        entries = await engine.list_queue(engine.requests, 0, 9)
        assert [(each.state, each.reason) for _, each in entries] == [
            ("preempted", "slow_reader"),
            ("waiting", "slow_reader"),
        ]
        outputs += [output async for output in stalled]
    assert [each.token_ids for each in join_choices(outputs)] == [each.token_ids for each in expected]


@pytest.mark.parametrize("priority", [-1, 1])
async def test_choices_do_not_preempt_each_other_when_their_priority_changes(tiny_model, priority):
    async with stepped_engine(EngineConfig(tiny_model, max_num_seqs=1), messages_per_step=1) as engine:
        outputs = engine.generate("hello", SamplingParams(n=2, max_tokens=9, ignore_eos=True))
        await anext(outputs)
        engine.reprioritise(*engine.requests, priority)
        endings = [(each.index, each.priority, each.preemptions) async for each in outputs if each.finish_reason]
    assert endings == [(0, priority, 0), (1, priority, 0)]


async def test_request_that_cannot_be_sent_fails_alone_and_leaves_nothing(tiny_model, monkeypatch):
    async with stepped_engine(EngineConfig(tiny_model)) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(AddChoices, "pack", Mock(side_effect=TypeError))
            with pytest.raises(RequestFailedError):
                await whole(engine, "hello")
        assert (list(engine.requests), engine.expected_wait_s(0, Tenant())) == ([], 0)
        assert (await whole(engine, "hello", SamplingParams(max_tokens=1))).finish_reason


async def test_request_that_has_ended_can_no_longer_be_changed(tiny_model):
    async with stepped_engine(EngineConfig(tiny_model)) as engine:
        with engine.submit(Submission(["hello"], SamplingParams(max_tokens=1), 0, Targets())) as request:
            await anext(request)
            engine.reprioritise(request, 5)
            engine.cancel(request, "Too late.")
        assert (request.status, request.priority, request.error) == ("finished", 0, None)


async def test_observer_sees_each_change_of_status(tiny_model):
    seen, observer = [], Observer()
    observer.on_status = lambda request: seen.append(request.status)
    async with stepped_engine(EngineConfig(tiny_model, max_num_seqs=1)) as engine:
        with engine.submit(Submission(["hello"], LONG, 1, Targets()), observer) as request:
            await anext(request)
            await whole(engine, "hello", SamplingParams(max_tokens=2, ignore_eos=True))
            await eventually(lambda: request.status == "running")
    assert seen == ["tokenizing", "waiting", "running", "preempted", "running", "abandoned"]


async def test_each_request_of_a_crowd_gets_one_outcome_and_leaves_nothing(tiny_model, monkeypatch):
    monkeypatch.setattr(priority_executor, "INLINE_SIZE", 10)
    rng, settings = random.Random(0), {"max_num_seqs": 2, "max_num_queued_reqs": 20, "max_num_queued_tokens": 400}

    async def client(engine):
        await asyncio.sleep(rng.random())
        prompt = rng.choice(["hi", "the lazy dog " * 9, [-1]])
        params = SamplingParams(n=rng.choice([1, 1, 3]), max_tokens=40, ignore_eos=True)
        targets = rng.choice(
            [{}, {"max_queue_ms": rng.choice([0.1, 20])}, {"ttft_slo_ms": 200, "buffer_response": True}]
        )
        async with asyncio.timeout(rng.choice([None, None, 0.01])):
            outputs = await choices(
                engine, prompt, params, priority=rng.randint(0, 3), scheduling=SchedulingParams(**targets)
            )
        assert [output.completion_tokens for output in outputs] == [40] * params.n

    async with stepped_engine(EngineConfig(tiny_model, **settings)) as engine:
        clients = asyncio.gather(*(client(engine) for _ in range(600)), return_exceptions=True)
        while not (await asyncio.wait([clients], timeout=0.003))[0]:
            for request in list(engine.requests)[-1:]:
                engine.reprioritise(request, rng.randint(0, 3))
        outcomes = {(type(each), getattr(each, "code", None)) for each in clients.result()}
        admission, (replica,) = engine._manager().admission, engine._manager().pool.replicas.values()
        await eventually(lambda: (load := replica.load).running + load.waiting + load.kv_usage == 0)
        assert not any([engine.requests, replica.sequence_states, len(admission), admission.queued_tokens])
        assert not any(engine.load()[:4])
        assert engine.expected_wait_s(9, Tenant()) == 0
    refusals = {(OverloadedError, "queue_full"), (OverloadedError, "queue_timeout"), (InvalidRequestError, None)}
    assert outcomes == refusals | {(type(None), None), (TimeoutError, None)}


async def test_choices_all_get_the_parameters_and_drafts_are_counted(tiny_model):
    async with stepped_engine(EngineConfig(tiny_model, speculative_ngram=4)) as engine:
        forced = {"n": 3, "logit_bias": {7: 100}, "max_tokens": 60}
        for stops, length in (((), 60), ((7,), 1)):
            outputs = [each async for each in engine.generate("hello", SamplingParams(stop_token_ids=stops, **forced))]
            assert [choice.token_ids for choice in join_choices(outputs)] == [(7,) * length] * 3
        labels = {"model_name": engine.config.model_name}
        drafted, accepted = (
            engine.registry.get_sample_value(f"vllm:spec_decode_num_{name}_tokens_total", labels)
            for name in ("draft", "accepted")
        )
    assert 0 < accepted == drafted < 3 * 60


async def test_failed_start_raises_the_reason_and_leaves_no_process(tmp_path):
    engine = AsyncLLMEngine(EngineConfig(tmp_path))
    with pytest.raises(EngineUnavailableError, match="not started"):
        await whole(engine, "hello")
    with pytest.raises(StartupError, match=r"has no config\.json"):
        await engine.start()
    assert not engine_processes()
