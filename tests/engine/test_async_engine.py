import asyncio

import psutil
import pytest

from headway import (
    AsyncLLMEngine,
    EngineConfig,
    EngineUnavailableError,
    LLMEngine,
    RequestOutput,
    SamplingParams,
    StartupError,
)
from headway.engine import async_engine

LONG = SamplingParams(ignore_eos=True)


async def whole(engine, *arguments, **options):
    return RequestOutput.join([output async for output in engine.generate(*arguments, **options)])


def engine_processes():
    return [child for child in psutil.Process().children() if "headway.engine.worker" in child.cmdline()]


async def test_it_answers_like_the_engine_in_process_and_cleans_up(tiny_model):
    config = EngineConfig(tiny_model, max_num_seqs=2)
    params = SamplingParams(max_tokens=30, seed=2**64 - 1, logprobs=2, logit_bias={9: 2}, stop=["\ud83d", "e"])
    prompts = ["hello", [4, 5], "the lazy dog " * 20]
    async with AsyncLLMEngine(config) as engine:
        actual = await asyncio.gather(*(whole(engine, each, params, priority=-i) for i, each in enumerate(prompts)))
        unfinished = engine.generate("hello", LONG)
        await anext(unfinished)
    with pytest.raises(EngineUnavailableError, match="shut down"):
        [output async for output in unfinished]
    assert not engine_processes()
    for ours, expected in zip(actual, LLMEngine(config).generate(prompts, params), strict=True):
        assert (ours.text, ours.logprobs, ours.finish_reason) == (
            expected.text,
            expected.logprobs,
            expected.finish_reason,
        )


async def test_abandoned_and_stopped_requests_free_their_slot(tiny_model):
    async with AsyncLLMEngine(EngineConfig(tiny_model, max_num_seqs=1)) as engine:
        abandoned = engine.generate("hello", LONG)
        await anext(abandoned)
        await abandoned.aclose()
        # Each is more urgent than the last, and so would preempt it if it were still there.
        stopped = await whole(engine, "hello", SamplingParams(ignore_eos=True, seed=0, stop="e"), priority=-1)
        await whole(engine, "hello", SamplingParams(max_tokens=1), priority=-2)
        assert (stopped.finish_reason, stopped.completion_tokens < 100) == ("stop", True)
        assert engine.registry.get_sample_value("vllm:num_preemptions_total", {"model_name": tiny_model}) == 0


async def test_long_prompts_are_tokenized_by_priority_then_arrival(tiny_model, monkeypatch):
    monkeypatch.setattr(async_engine, "INLINE_PROMPT_SIZE", 10)
    one_token, long = SamplingParams(max_tokens=1), "the lazy dog " * 20
    async with AsyncLLMEngine(EngineConfig(tiny_model)) as engine:
        requests = [*[(long, 1)] * 30, (long, 0), ("short", 0)]
        outputs = await asyncio.gather(*(whole(engine, text, one_token, priority=rank) for text, rank in requests))
    *bulk, urgent_long, urgent_short = (output.request_id for output in outputs)  # given out after tokenizing
    assert urgent_long < urgent_short < bulk[1]
    assert bulk[1:] == sorted(bulk[1:])


async def test_requests_fail_when_the_engine_process_dies(tiny_model):
    async with AsyncLLMEngine(EngineConfig(tiny_model, max_num_seqs=1)) as engine:
        requests = [asyncio.create_task(whole(engine, "hello", LONG)) for _ in range(50)]
        await asyncio.sleep(0)
        engine_processes()[0].kill()
        for request in [*requests, whole(engine, "later"), engine.wait_closed()]:
            with pytest.raises(EngineUnavailableError, match="was killed"):
                await request


async def test_failed_start_raises_the_reason_and_leaves_no_process(tmp_path):
    engine = AsyncLLMEngine(EngineConfig(tmp_path))
    with pytest.raises(EngineUnavailableError, match="not started"):
        await whole(engine, "hello")
    with pytest.raises(StartupError, match=r"has no config\.json"):
        await engine.start()
    assert not engine_processes()
