import asyncio

import pytest
from in_process import STEP_S, stepped_engine
from traffic import TINY_TOKEN_BYTES

from headway import EngineConfig, OverloadedError, SamplingParams, SchedulingParams
from headway.engine.observability.metrics import priority_label


def test_any_priority_has_one_of_a_few_labels():
    labels = {priority_label(priority) for priority in (*range(-1000, 1000), 2**31 - 1)}
    assert labels == {"<-10", *map(str, range(-10, 11)), ">10"}


async def test_series_tell_priorities_apart(tiny_model):
    settings = {"max_num_seqs": 1, "max_num_queued_reqs": 1, "kv_cache_memory_bytes": 300 * TINY_TOKEN_BYTES}
    async with stepped_engine(EngineConfig(tiny_model, enable_prefix_caching=False, **settings)) as engine:

        def value(name, priority, **labels):
            labels |= {"model_name": tiny_model, "priority": priority}
            return engine.registry.get_sample_value(f"headway:{name}", labels)

        async def run(prompt_tokens, tokens, priority, **targets):
            params, scheduling = SamplingParams(max_tokens=tokens, ignore_eos=True), SchedulingParams(**targets)
            outputs = engine.generate([5] * prompt_tokens, params, priority=priority, scheduling=scheduling)
            return [output async for output in outputs]

        requests = [asyncio.create_task(run(9, 2, priority, ttft_slo_ms=0.001)) for priority in (0, 20)]
        await asyncio.sleep(STEP_S / 2)
        assert value("num_requests_waiting", ">10") == 1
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
        (victim,) = (each for each in engine.timeline.index(None).select(0).tracks if each.priority == 1)
        assert [change.state for change in victim.history] == ["waiting", "running", "preempted", "running"]


async def test_vllm_histograms_have_the_buckets_of_vllm(tiny_model):
    async with stepped_engine(EngineConfig(tiny_model, max_model_len=200)) as engine:
        bounds = {
            family.name.removeprefix("vllm:"): " ".join(
                each.labels["le"] for each in family.samples if "le" in each.labels
            )
            for family in engine.registry.collect()
            if family.type == "histogram" and family.name.startswith("vllm:")
        }
    request = "0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0 120.0 240.0 480.0 960.0 1920.0 7680.0"
    first = "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75"
    first += " 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0 160.0 640.0 2560.0"
    gap = "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0"
    length = "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0"
    expected = {
        "e2e_request_latency_seconds": request,
        **{f"request_{phase}_time_seconds": request for phase in ("queue", "prefill", "decode", "inference")},
        "time_to_first_token_seconds": first,
        "inter_token_latency_seconds": gap,
        "time_per_output_token_seconds": gap,
        "request_time_per_output_token_seconds": gap,
        **{f"request_{kind}_tokens": length for kind in ("prompt", "generation", "max_num_generation")},
        "iteration_tokens_total": "1.0 8.0 16.0 32.0 64.0 128.0 256.0 512.0 1024.0 2048.0 4096.0 8192.0 16384.0",
    }
    assert bounds == {name: f"{finite} +Inf" for name, finite in expected.items()}
