"""Real supervisors, on engines that are only a script."""

import asyncio

import pytest
from msgspec.structs import replace
from serving import eventually

from headway import AsyncLLMEngine, EngineConfig, EngineUnavailableError
from headway.engine.core.startup.loading import load_core
from headway.engine.process import supervisor
from headway.engine.process.engine_process import EngineCrash
from headway.engine.process.messages import Failed, Fetched, StepReport


class Host:
    """Also the engine of the moment. It loads when `may_load` is set."""

    is_local = True

    def __init__(self, model):
        self.model, self.configs, self.may_load = model, [], asyncio.Event()
        self.may_load.set()

    def __call__(self):
        return self

    async def start(self, config):
        self.configs.append(config)
        self.messages = asyncio.Queue()
        await self.may_load.wait()
        self.messages.put_nowait(Fetched(config.model))
        self.messages.put_nowait(self.model)

    def send(self, message):
        self.messages.put_nowait(StepReport([], self.model.load))

    async def receive(self):
        if isinstance(message := await self.messages.get(), EngineCrash):
            raise message
        return message

    def crash(self):
        self.messages.put_nowait(EngineCrash("It crashed."))

    def watch_for_hangs(self):
        pass

    async def close(self):
        pass


@pytest.fixture
def model(tiny_model, monkeypatch):
    for name in ("RETRY_S", "SLOW_RETRY_S"):
        monkeypatch.setattr(supervisor, name, 0.001)
    return load_core(EngineConfig(tiny_model))[1]


async def test_server_gives_up_only_when_no_replica_can_come_back(tiny_model, model):
    broken, slow = Host(model), Host(model)
    async with AsyncLLMEngine.on_replicas(EngineConfig(tiny_model), [broken, slow]) as engine:
        broken.model = Failed("It is broken.")
        slow.may_load.clear()
        for host in (broken, slow):
            host.crash()
        await eventually(lambda: len(broken.configs) > 10)
        slow.may_load.set()
        await eventually(lambda: engine.status == "ready")
        slow.model = broken.model
        slow.crash()
        with pytest.raises(EngineUnavailableError, match=r"can't be brought back\. It is broken"):
            await engine.wait_closed()


async def test_cache_that_barely_holds_the_context_keeps_its_size_in_a_restart(tiny_model, model):
    tight, roomy = Host(replace(model, blocks=model.max_model_len // 16, cache_bytes=12345)), Host(model)
    async with AsyncLLMEngine.on_replicas(EngineConfig(tiny_model), [tight, roomy]):
        for host in (tight, roomy):
            host.crash()
        await eventually(lambda: len(tight.configs) == len(roomy.configs) == 2)
    assert [host.configs[1].kv_cache_memory_bytes for host in (tight, roomy)] == [12345, None]
