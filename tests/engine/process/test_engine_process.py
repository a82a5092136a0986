"""Real processes. A restart takes seconds, so test_recovery.py has the many cases."""

import asyncio
import tempfile

import psutil
import pytest
from faults import POISON, SLOW, STALL, path_with_faults
from serving import engine_process, eventually, is_gone, wait_until

from headway import AsyncLLMEngine, EngineConfig, RequestFailedError, RequestOutput, SamplingParams
from headway.engine.process import engine_process as engine_process_module
from headway.engine.process.engine_process import CHECKS_IN_A_TIMEOUT, EngineProcess


class Watchdog:
    """The clock of the check for hangs. A period passes only when the test says so."""

    def __init__(self):
        self._period = None

    async def sleep(self, seconds):
        self._period = asyncio.get_running_loop().create_future()
        await self._period

    async def let_pass(self, periods):
        """Returns whether the engine is still trusted."""
        for _ in range(periods):
            if self._period.done():
                break
            self._period.set_result(None)
            await asyncio.sleep(0)
        return not self._period.done()


@pytest.fixture
def folder(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # tmp_path may be too long for a socket
        monkeypatch.setenv("PYTHONPATH", path_with_faults(name))
        yield name


async def whole(engine, **params):
    outputs = engine.generate("hello", SamplingParams(ignore_eos=True, **params))
    return RequestOutput.join([output async for output in outputs])


async def test_only_the_request_that_crashes_the_engine_is_lost(tiny_model, folder, monkeypatch, caplog):
    watchdog = Watchdog()
    monkeypatch.setattr(engine_process_module, "sleep", watchdog.sleep)

    async with AsyncLLMEngine.on_replicas(EngineConfig(tiny_model, engine_timeout_s=10_000), [EngineProcess]) as engine:

        def restarts():
            return engine.registry.get_sample_value("headway:engine_restarts_total", {"model_name": tiny_model})

        def kill():
            """The socket learns of the death before the event loop does."""
            (process := engine_process()).kill()
            wait_until(lambda: is_gone(process))

        expected = [(await whole(engine, seed=seed)).token_ids for seed in range(3)]

        steps = asyncio.Queue()
        async with await asyncio.start_unix_server(lambda *ends: steps.put_nowait(ends), f"{folder}/layers"):
            slow = asyncio.create_task(whole(engine, seed=SLOW, max_tokens=1))
            reader, writer = await steps.get()
            for _ in range(4 * CHECKS_IN_A_TIMEOUT):
                writer.write(b".")
                await reader.readexactly(1)
                assert await watchdog.let_pass(1)  # a long step is no hang
            writer.close()
        await slow
        assert restarts() == 0

        for is_killed in (False, True):
            # The first request stops the engine by itself, so the others can't finish before the fault.
            abandoned = asyncio.create_task(whole(engine, seed=STALL))
            answers = asyncio.gather(*(whole(engine, seed=seed) for seed in range(3)))
            await eventually(lambda: engine_process().status() == psutil.STATUS_STOPPED)
            abandoned.cancel()
            if is_killed:
                kill()
            else:
                assert await watchdog.let_pass(CHECKS_IN_A_TIMEOUT - 1)
                assert not await watchdog.let_pass(3)
            assert [answer.token_ids for answer in await answers] == expected
            assert restarts() == 1 + is_killed

        answers = asyncio.gather(*(whole(engine, seed=seed) for seed in range(3)))
        with pytest.raises(RequestFailedError, match=r"alone.*signal 11"):
            await whole(engine, seed=POISON)
        assert [answer.token_ids for answer in await answers] == expected
        await eventually(lambda: restarts() == 5)
    assert "showed no sign of life" in caplog.text
    assert "ZeroDivisionError" in caplog.text
