"""Keeps an engine process running."""

import asyncio
import importlib
import logging
import time
from dataclasses import replace
from typing import NoReturn

from headway.engine.config import EngineConfig
from headway.engine.dispatcher import Dispatcher
from headway.engine.messages import Failed, Ready
from headway.engine.metrics import Metrics
from headway.engine.process import EngineCrash, EngineProcess
from headway.engine.requests import RequestFactory
from headway.engine.tokenizer import load_tokenizer, read_chat_template
from headway.errors import EngineUnavailableError, StartupError, starting

logger = logging.getLogger(__name__)

MOST_REFUSED_STARTS = 3
MOST_BARREN_LIVES = 12  # in a row; more than the above, since someone else may be killing the process
PROVEN_S = 60  # an engine that has lived so long had nothing wrong with it, even if it had nothing to do
RETRY_S = 1
SLOWEST_RESTART = 10  # times the first start


class Supervisor:
    """Call `start`, then `run`, and `close` in any case."""

    def __init__(self, config: EngineConfig, metrics: Metrics) -> None:
        self._config = config
        self._metrics = metrics
        self._process: EngineProcess | None = None
        self._barren_lives = 0

    async def start(self) -> Dispatcher:
        began_s = time.monotonic()
        chat_template = read_chat_template(self._config.chat_template)
        try:
            process = await self._launch(self._config)
            # This import takes seconds, which pass while the other process reads the weights.
            with starting("import transformers"):
                await asyncio.to_thread(importlib.import_module, "transformers.models.auto.tokenization_auto")
            model = await _loaded(process)
            is_dummy = self._config.load_format == "dummy"
            tokenizer = await asyncio.to_thread(
                load_tokenizer,
                model.folder,
                chat_template,
                optional=is_dummy,
                trust_remote_code=self._config.trust_remote_code,
            )
            factory = RequestFactory(self._config, model, tokenizer)
            self._dispatcher = Dispatcher(self._config, model, factory, self._metrics)
            await self._connect(process, model)
        except EngineCrash as crash:
            raise StartupError(str(crash)) from None
        self._start_s = time.monotonic() - began_s
        for level, line in model.log:
            logger.log(level, line)
        return self._dispatcher

    async def run(self) -> NoReturn:
        """Raises `EngineUnavailableError` if the engine can't be brought back."""
        while True:
            began_s, process = time.monotonic(), self._process
            assert process
            try:
                while True:
                    self._dispatcher.receive(await process.receive())
            except EngineCrash as crash:
                logger.error("%s Restarting it; %d requests are open.", crash, len(self._dispatcher.requests))
                was_of_use = self._dispatcher.lose_engine(crash, process.black_box.at_work)
                if was_of_use or time.monotonic() - began_s > PROVEN_S:
                    self._barren_lives = 0
                await self._restart(str(crash))

    async def close(self) -> None:
        process, self._process = self._process, None
        if process:
            await process.close()

    async def _restart(self, reason: str) -> None:
        refusals = 0
        while refusals < MOST_REFUSED_STARTS and self._barren_lives < MOST_BARREN_LIVES:
            self._barren_lives += 1
            await self.close()
            try:
                async with asyncio.timeout(self._config.engine_timeout_s + SLOWEST_RESTART * self._start_s):
                    process = await self._launch(self._same_again())
                    await self._connect(process, await _loaded(process))
            except (EngineCrash, StartupError, TimeoutError) as error:
                refusals += not isinstance(error, EngineCrash)
                reason = str(error) or "The engine process hung while loading."
                logger.error("The restart failed: %s", reason)
                await asyncio.sleep(RETRY_S)
            else:
                self._metrics.record_restart()
                logger.info("The engine is back")
                return
        raise EngineUnavailableError(f"The engine can't be brought back. {reason}")

    def _same_again(self) -> EngineConfig:
        """The very files, whatever the hub has by now, on the same kind of device."""
        model = self._dispatcher.model
        return replace(self._config, model=model.folder, revision=None, device="cuda" if model.on_gpu else "cpu")

    async def _launch(self, config: EngineConfig) -> EngineProcess:
        with starting("start the engine process"):
            self._process = EngineProcess()
            await self._process.start(config)
        return self._process

    async def _connect(self, process: EngineProcess, model: Ready) -> None:
        first = self._dispatcher.model
        if model.vocab_size != first.vocab_size:
            raise StartupError(f"The model in {model.folder!r} has been replaced.")
        if model.max_model_len < first.max_model_len:
            raise StartupError(f"There is memory for a context of only {model.max_model_len} tokens now.")
        process.send(self._dispatcher.factory.vocabulary())
        await process.receive()  # the report of an empty step, which follows when grammars can be compiled
        process.watch_for_hangs(self._config.engine_timeout_s)
        self._dispatcher.gain_engine(process.send, model)


async def _loaded(process: EngineProcess) -> Ready:
    model = await process.receive()
    if isinstance(model, Failed):
        raise StartupError(model.reason)
    assert isinstance(model, Ready)
    return model
