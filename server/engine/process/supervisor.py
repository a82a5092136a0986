"""Runs one engine process, and restarts it when it crashes or hangs."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeVar

from headway.engine.config import EngineConfig
from headway.engine.process.engine_process import EngineCrash, EngineHandle, EngineLauncher
from headway.engine.process.messages import EngineInfo, Failed, Fetched, FromEngine, ToEngine, Vocabulary
from headway.errors import EngineUnavailableError, StartupError, starting

logger = logging.getLogger(__name__)

MAX_REFUSED_STARTS = 3
MAX_FAILED_RESTARTS = 12  # in a row; more than the above, since someone else may be killing the process
PROVEN_S = 60  # an engine that has lived so long had nothing wrong with it, even if it had nothing to do
RETRY_S = 1
SLOW_RETRY_S = 30
SLOWEST_RESTART = 10  # times the first start

T = TypeVar("T")


class EngineHandler(Protocol):
    """The frontend, as a supervisor reports to it. `number` is the replica's."""

    @property
    def requests(self) -> Sized: ...

    def vocabulary_for(self, info: EngineInfo) -> Vocabulary:
        """Raises `StartupError` if such an engine can't serve the requests that were accepted."""

    def on_connect(self, number: int, info: EngineInfo, send: Callable[[ToEngine], None]) -> None: ...

    def on_message(self, number: int, message: FromEngine) -> None: ...

    def on_crash(self, number: int, crash: EngineCrash) -> bool:
        """Returns whether the engine got anywhere: it gave tokens, or showed which request crashes it."""

    def on_restart(self) -> None: ...


class EngineSupervisor:
    """Keeps one replica's engine up. Start it with `launch`, the two waits and `connect`, and then `run` it."""

    def __init__(self, number: int, launcher: EngineLauncher, config: EngineConfig) -> None:
        self._number = number
        self._launcher = launcher
        self._config = config
        self._engine: EngineHandle | None = None
        self._born_s = time.monotonic()
        self._failed_restarts = 0
        self._has_given_up = False

    async def launch(self) -> None:
        """Starts the process, unless it has been started."""
        if self._engine:
            return
        with starting("start the engine process"):
            self._engine = self._launcher()
            await self._engine.start(self._config)

    async def wait_until_fetched(self) -> str:
        """Returns the model's folder or GGUF file, on the engine's machine."""
        fetched = await self._next_stage()
        assert isinstance(fetched, Fetched)
        return fetched.folder

    async def wait_until_loaded(self) -> EngineInfo:
        info = await self._next_stage()
        assert isinstance(info, EngineInfo)
        return info

    async def connect(self, handler: EngineHandler, info: EngineInfo) -> None:
        assert self._engine
        self._engine.send(handler.vocabulary_for(info))
        await self._engine.receive()  # the report of an empty step, which follows when grammars can be compiled
        self._engine.watch_for_hangs()
        self._config = _config_for_restart(self._config, info, is_local=self._engine.is_local)
        handler.on_connect(self._number, info, self._engine.send)

    async def run(self, handler: EngineHandler, everyone: "list[EngineSupervisor]") -> NoReturn:
        """Raises `EngineUnavailableError` if the engine can't be brought back, nor can any of the others."""
        limit_s = self._config.engine_timeout_s + SLOWEST_RESTART * (time.monotonic() - self._born_s)
        name = f"Replica {self._number}: " if len(everyone) > 1 else ""
        while True:
            reason = await self._forward_messages(handler)
            logger.error("%s%s Restarting it; %d requests are open.", name, reason, len(handler.requests))
            while failure := await self._restart(handler, reason, limit_s):
                self._has_given_up = True
                if all(each._has_given_up for each in everyone):
                    raise EngineUnavailableError(f"The engine can't be brought back. {failure}")
                await asyncio.sleep(SLOW_RETRY_S)
                self._failed_restarts = 0
            self._has_given_up = False
            handler.on_restart()
            logger.info("%sThe engine is back", name)

    async def close(self) -> None:
        """Ends the process. Call it in any case, even after a failed start."""
        engine, self._engine = self._engine, None
        if engine:
            await engine.close()

    async def _next_stage(self) -> FromEngine:
        assert self._engine
        if isinstance(message := await self._engine.receive(), Failed):
            raise StartupError(message.reason)
        return message

    async def _forward_messages(self, handler: EngineHandler) -> str:
        """Returns how the engine crashed."""
        assert self._engine
        began_s = time.monotonic()
        try:
            while True:
                handler.on_message(self._number, await self._engine.receive())
        except EngineCrash as crash:
            if handler.on_crash(self._number, crash) or time.monotonic() - began_s > PROVEN_S:
                self._failed_restarts = 0
            return str(crash)

    async def _restart(self, handler: EngineHandler, reason: str, limit_s: float) -> str | None:
        """Returns the last reason, if it gives up. A restart counts as failed until its engine gets anywhere."""
        refusals = 0
        while refusals < MAX_REFUSED_STARTS and self._failed_restarts < MAX_FAILED_RESTARTS:
            self._failed_restarts += 1
            await self.close()
            try:
                async with asyncio.timeout(limit_s):
                    await self.launch()
                    await self.wait_until_fetched()
                    await self.connect(handler, await self.wait_until_loaded())
                return None
            except (EngineCrash, StartupError, TimeoutError) as error:
                refusals += not isinstance(error, EngineCrash)
                reason = str(error) or f"The engine process wasn't ready within {limit_s:.0f} s."
                logger.error("The restart failed: %s", reason)
                await asyncio.sleep(RETRY_S)
        return reason


def _config_for_restart(config: EngineConfig, info: EngineInfo, *, is_local: bool) -> EngineConfig:
    """A config that names the very same files, whatever the hub has by now, and the same kind of device."""
    config = replace(config, device="cuda" if info.on_gpu else "cpu")
    if info.blocks < 2 * info.limits.cache.least_blocks(info.max_model_len, config.block_size):
        # Fitted afresh to a little less memory, the cache would no longer hold the requests that we have accepted.
        config = replace(config, kv_cache_memory_bytes=info.cache_bytes)
    if is_local:
        return replace(config, model=info.folder, revision=None)
    return replace(config, revision=commit_of(config, Path(info.folder)))  # the next may be on another machine


def commit_of(config: EngineConfig, path: Path) -> str | None:
    """The hub's commit that an engine loaded, or None for a model that isn't from the hub."""
    folders = path.parents if path.suffix.lower() == ".gguf" else [path]  # a GGUF may lie in a subfolder
    commit = next((each.name for each in folders if each.parent.name == "snapshots"), None)
    return None if commit in Path(config.model).parts else commit


async def run_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs them side by side. The first error ends the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
