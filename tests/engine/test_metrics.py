import asyncio
import contextlib

import pytest
from serving import engine_process, eventually
from traffic import TINY_TOKEN_BYTES

from headway import AsyncLLMEngine, EngineConfig, OverloadedError, SamplingParams, SchedulingParams
from headway.engine.async_engine import dispatcher_of
from headway.engine.gauges import priority_label


def test_any_priority_has_one_of_a_few_labels():
    labels = {priority_label(priority) for priority in (*range(-1000, 1000), 2**31 - 1)}
    assert labels == {"<-10", *map(str, range(-10, 11)), ">10"}


async def test_series_tell_priorities_apart(tiny_model):
    settings = {"max_num_seqs": 1, "max_num_queued_reqs": 1, "kv_cache_memory_bytes": 300 * TINY_TOKEN_BYTES}
    async with AsyncLLMEngine(EngineConfig(tiny_model, enable_prefix_caching=False, **settings)) as engine:

        def value(name, priority, **labels):
            labels |= {"model_name": tiny_model, "priority": priority}
            return engine.registry.get_sample_value(f"headway:{name}", labels)

        async def run(prompt_tokens, tokens, priority, **targets):
            params, scheduling = SamplingParams(max_tokens=tokens, ignore_eos=True), SchedulingParams(**targets)
            outputs = engine.generate([5] * prompt_tokens, params, priority=priority, scheduling=scheduling)
            return [output async for output in outputs]

        with engine_stopped():
            requests = [asyncio.create_task(run(9, 2, priority, ttft_slo_ms=0.001)) for priority in (0, 20)]
            await eventually(lambda: value("num_requests_waiting", ">10") == 1)
            assert value("expected_wait_seconds", ">10") > value("expected_wait_seconds", "-1") == 0
            with pytest.raises(OverloadedError):
                await run(9, 2, 30)
        await asyncio.gather(*requests)
        assert value("refusals_total", ">10", reason="queue_full") == 1
        assert [value("targets_total", "0", result=result) for result in ("met", "missed")] == [0, 1]

        bulk = engine.generate([5] * 100, SamplingParams(ignore_eos=True), priority=1)
        await anext(bulk)
        assert (value("num_requests_running", "1"), value("num_requests_waiting", "1")) == (1, 0)
        await run(250, 3, -1, ttft_slo_ms=100_000)
        rest = [output async for output in bulk]
        assert value("targets_total", "-1", result="met") == 1
        assert [value("preemptions_total", "1", kind=kind) for kind in ("swap", "recompute")] == [0, 1]
        assert 100 <= value("recomputed_tokens_total", "1") < 100 + len(rest)
        assert value("inter_token_latency_seconds_count", "1") == len(rest)
        assert value("time_to_first_token_seconds_count", "-1") == 1
        steps, generated = (
            engine.registry.get_sample_value(f"vllm:{name}", {"model_name": tiny_model})
            for name in ("iteration_tokens_total_sum", "generation_tokens_total")
        )
        assert steps > generated + 350
        (victim,) = (each for each in dispatcher_of(engine).timeline.board(None).select(0).tracks if each.priority == 1)
        assert [phase.state for phase in victim.phases] == ["waiting", "running", "preempted", "running"]


@contextlib.contextmanager
def engine_stopped():
    process = engine_process()
    process.suspend()
    try:
        yield
    finally:
        process.resume()
