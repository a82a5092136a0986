"""Real processes. A restart takes seconds, so test_recovery.py has the many cases."""

import asyncio
import time

import psutil
import pytest
from serving import engine_process, eventually

from headway import AsyncLLMEngine, EngineConfig, RequestFailedError, RequestOutput, SamplingParams

POISON, SLOW = 666, 777
FAULTS = f"""
import ctypes, os, sys, time

if "headway.engine.worker" in sys.orig_argv:
    from headway.engine.cpu_runner import CpuRunner

    def submit(self, plan, draws, scorings, between_layers, submit=CpuRunner.submit):
        seeds = [own[0].seed for own in draws.values()]
        if {POISON} in seeds:
            if not os.path.exists(marker := __file__ + ".raised"):
                open(marker, "w").close()
                raise ZeroDivisionError
            ctypes.string_at(0)
        for _ in range(40 if {SLOW} in seeds else 0):
            time.sleep(0.1)
            between_layers()
        submit(self, plan, draws, scorings, between_layers)

    CpuRunner.submit = submit
"""


async def whole(engine, **params):
    outputs = engine.generate("hello", SamplingParams(ignore_eos=True, **params))
    return RequestOutput.join([output async for output in outputs])


async def test_only_the_request_that_crashes_the_engine_is_lost(tiny_model, tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    async with AsyncLLMEngine(EngineConfig(tiny_model, engine_timeout_s=2)) as engine:

        def count(name):
            return engine.registry.get_sample_value(name, {"model_name": tiny_model})

        expected = [(await whole(engine, seed=seed)).token_ids for seed in range(3)]
        await whole(engine, seed=SLOW, max_tokens=1)
        assert count("headway:engine_restarts_total") == 0  # a long step is no hang

        for fault in (psutil.Process.suspend, psutil.Process.kill):
            abandoned = engine.generate("hello", SamplingParams(ignore_eos=True))
            answers = asyncio.gather(*(whole(engine, seed=seed) for seed in range(3)))
            await anext(abandoned)
            fault(engine_process())
            time.sleep(0.3)  # noqa: ASYNC251  so that the socket learns of a death before the event loop does
            await abandoned.aclose()
            assert [answer.token_ids for answer in await answers] == expected
        assert count("headway:engine_restarts_total") == 2

        answers = asyncio.gather(*(whole(engine, seed=seed) for seed in range(3)))
        with pytest.raises(RequestFailedError, match=r"alone.*signal 11"):
            await whole(engine, seed=POISON)
        assert [answer.token_ids for answer in await answers] == expected
        await eventually(lambda: count("headway:engine_restarts_total") == 5)
    assert "ZeroDivisionError" in caplog.text
