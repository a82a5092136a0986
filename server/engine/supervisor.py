"""Starts the engine processes, and the frontend that they serve."""

import asyncio
import importlib
import logging
import time
from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from headway.engine import checkpoint
from headway.engine.config import EngineConfig
from headway.engine.dispatcher import Dispatcher
from headway.engine.fleet import Fleet
from headway.engine.keeper import Host, Keeper, commit_of
from headway.engine.messages import Ready
from headway.engine.metrics import Metrics
from headway.engine.process import EngineCrash
from headway.engine.requests import RequestFactory
from headway.engine.tokenizer import load_tokenizer, read_chat_template
from headway.errors import StartupError, starting

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Supervisor:
    """Call `start`, then `run`, and `close` in any case."""

    def __init__(self, config: EngineConfig, metrics: Metrics, hosts: Sequence[Host]) -> None:
        self._config = config
        self._metrics = metrics
        self._keepers = [Keeper(number, host, config, metrics) for number, host in enumerate(hosts)]

    async def start(self) -> Dispatcher:
        chat_template = read_chat_template(self._config.chat_template)
        began_s = time.monotonic()
        try:
            await _all(keeper.launch() for keeper in self._keepers)
            # This import takes seconds, which pass while the other processes read the weights.
            with starting("import transformers"):
                await asyncio.to_thread(importlib.import_module, "transformers.models.auto.tokenization_auto")
            models = await _all(keeper.loaded() for keeper in self._keepers)
            model = await asyncio.to_thread(self._with_local_files, min(models, key=lambda each: each.max_model_len))
            is_dummy = self._config.load_format == "dummy"
            tokenizer = await asyncio.to_thread(
                load_tokenizer,
                model.folder,
                chat_template,
                optional=is_dummy,
                trust_remote_code=self._config.trust_remote_code,
            )
            factory = RequestFactory(self._config, model, tokenizer)
            fleet = Fleet(models, start_s=time.monotonic() - began_s)
            dispatcher = Dispatcher(self._config, model, fleet, factory, self._metrics)
            await _all(keeper.connect(dispatcher, own) for keeper, own in zip(self._keepers, models, strict=True))
        except EngineCrash as crash:
            raise StartupError(str(crash)) from None
        for level, line in model.log:
            logger.log(level, line)
        return dispatcher

    async def run(self, dispatcher: Dispatcher) -> None:
        """Until no engine is left, which raises `EngineUnavailableError`."""
        given_up: set[int] = set()
        await _all(keeper.run(dispatcher, given_up) for keeper in self._keepers)

    async def close(self) -> None:
        await asyncio.gather(*(keeper.close() for keeper in self._keepers))

    def _with_local_files(self, model: Ready) -> Ready:
        """The tokenizer's, which an engine on another machine hasn't left here."""
        if Path(model.folder).is_dir():
            return model
        if not (commit := commit_of(self._config, model)):
            raise StartupError(f"The folder {model.folder!r} has to be on this machine too, for its tokenizer.")
        with starting(f"fetch the tokenizer of {self._config.model!r}"):
            source = self._config.model, commit, self._config.download_dir
            folder = checkpoint.fetch_files(*source, with_weights=False, with_code=self._config.trust_remote_code)
        return replace(model, folder=str(folder))


async def _all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first error ends the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
