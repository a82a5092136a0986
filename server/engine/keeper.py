"""Keeps one engine process running."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from headway.engine.config import EngineConfig
from headway.engine.dispatcher import Dispatcher
from headway.engine.intake import Intake
from headway.engine.link import EngineLink
from headway.engine.messages import Failed, Ready
from headway.engine.metrics import Metrics
from headway.engine.process import Engine, EngineCrash
from headway.errors import EngineUnavailableError, StartupError, starting

logger = logging.getLogger(__name__)

MOST_REFUSED_STARTS = 3
MOST_BARREN_LIVES = 12  # in a row; more than the above, since someone else may be killing the process
PROVEN_S = 60  # an engine that has lived so long had nothing wrong with it, even if it had nothing to do
RETRY_S = 1
SLOW_RETRY_S = 30
SLOWEST_RESTART = 10  # times the first start

Host = Callable[[], Engine]
"""A place where engines can be started."""


class Keeper:
    """Call `launch`, `loaded`, `connect` and `run`, and `close` in any case."""

    def __init__(self, number: int, host: Host, config: EngineConfig, metrics: Metrics) -> None:
        self._number = number
        self._host = host
        self._config = config
        self._metrics = metrics
        self._engine: Engine | None = None
        self._intake: Intake | None = None
        self._born_s = time.monotonic()
        self._barren_lives = 0

    async def launch(self) -> None:
        with starting("start the engine process"):
            self._engine = self._host()
            await self._engine.start(self._config)

    async def loaded(self) -> Ready:
        assert self._engine
        model = await self._engine.receive()
        if isinstance(model, Failed):
            raise StartupError(model.reason)
        assert isinstance(model, Ready)
        return model

    async def connect(self, dispatcher: Dispatcher, model: Ready) -> None:
        assert self._engine
        if model.vocab_size != dispatcher.model.vocab_size:
            raise StartupError(f"The model in {model.folder!r} has been replaced.")
        if model.max_model_len < dispatcher.model.max_model_len:
            raise StartupError(f"There is memory for a context of only {model.max_model_len} tokens now.")
        self._engine.send(dispatcher.factory.vocabulary())
        await self._engine.receive()  # the report of an empty step, which follows when grammars can be compiled
        self._engine.watch_for_hangs()
        self._config = _same_again(self._config, model, is_local=self._engine.is_local)
        link = EngineLink(self._number, self._engine.send, model, fcfs=dispatcher.room.fcfs)
        self._intake = Intake(dispatcher, link, self._metrics)
        dispatcher.fleet.join(link)

    async def run(self, dispatcher: Dispatcher, given_up: set[int]) -> NoReturn:
        """Raises `EngineUnavailableError` if the engine can't be brought back, nor can any other."""
        limit_s = self._config.engine_timeout_s + SLOWEST_RESTART * (time.monotonic() - self._born_s)
        name = f"Replica {self._number}: " if dispatcher.fleet.size > 1 else ""
        while True:
            reason = await self._serve()
            logger.error("%s%s Restarting it; %d requests are open.", name, reason, len(dispatcher.requests))
            while failure := await self._restart(dispatcher, reason, limit_s):
                given_up.add(self._number)
                if len(given_up) == dispatcher.fleet.size:
                    raise EngineUnavailableError(f"The engine can't be brought back. {failure}")
                await asyncio.sleep(SLOW_RETRY_S)
                self._barren_lives = 0
            given_up.discard(self._number)
            self._metrics.record_restart()
            logger.info("%sThe engine is back", name)

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            await engine.close()

    async def _serve(self) -> str:
        """Returns how it ended."""
        assert self._engine
        assert self._intake
        began_s = time.monotonic()
        try:
            while True:
                self._intake.receive(await self._engine.receive())
        except EngineCrash as crash:
            if self._intake.note_crash(crash) or time.monotonic() - began_s > PROVEN_S:
                self._barren_lives = 0
            return str(crash)

    async def _restart(self, dispatcher: Dispatcher, reason: str, limit_s: float) -> str | None:
        """Returns the last reason, if it gives up."""
        refusals = 0
        while refusals < MOST_REFUSED_STARTS and self._barren_lives < MOST_BARREN_LIVES:
            self._barren_lives += 1
            await self.close()
            try:
                async with asyncio.timeout(limit_s):
                    await self.launch()
                    await self.connect(dispatcher, await self.loaded())
                return None
            except (EngineCrash, StartupError, TimeoutError) as error:
                refusals += not isinstance(error, EngineCrash)
                reason = str(error) or f"The engine process wasn't ready within {limit_s:.0f} s."
                logger.error("The restart failed: %s", reason)
                await asyncio.sleep(RETRY_S)
        return reason


def _same_again(config: EngineConfig, model: Ready, *, is_local: bool) -> EngineConfig:
    """The very files, whatever the hub has by now, on the same kind of device."""
    config = replace(config, device="cuda" if model.on_gpu else "cpu")
    if model.blocks * config.block_size < 2 * model.max_model_len:
        # Fitted afresh to a little less memory, the cache would no longer hold the requests that we have accepted.
        config = replace(config, kv_cache_memory_bytes=model.cache_bytes)
    if is_local:
        return replace(config, model=model.folder, revision=None)
    return replace(config, revision=commit_of(config, model))  # the next may be on another machine


def commit_of(config: EngineConfig, model: Ready) -> str | None:
    """None for a model that isn't from the hub."""
    folder = Path(model.folder)
    return folder.name if folder.parent.name == "snapshots" and not config.model.endswith(folder.name) else None
