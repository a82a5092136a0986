"""The engine for asyncio callers: text is handled here, and steps run in a process of their own."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import Self

from prometheus_client import CollectorRegistry

from headway.engine.config import EngineConfig
from headway.engine.dispatcher import Dispatcher
from headway.engine.keeper import Host
from headway.engine.metrics import Metrics
from headway.engine.outputs import RequestOutput
from headway.engine.process import EngineProcess
from headway.engine.submission import Prompt, Submission, check_priority
from headway.engine.supervisor import Supervisor
from headway.errors import EngineUnavailableError, StartupError, one_line
from headway.sampling.params import SamplingParams
from headway.scheduling.targets import SchedulingParams

logger = logging.getLogger(__name__)


class AsyncLLMEngine:
    """Use it as `async with AsyncLLMEngine(config) as engine`, or call `start` and `close` yourself."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._metrics = Metrics(config, lambda: self._dispatcher)
        self._hosts: Sequence[Host] = [EngineProcess]
        self._dispatcher: Dispatcher | None = None
        self._unavailable = "The engine was not started."
        self._life: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def registry(self) -> CollectorRegistry:
        """The engine's Prometheus metrics."""
        return self._metrics.registry

    @property
    def max_model_len(self) -> int:
        return dispatcher_of(self).model.max_model_len

    def check_health(self) -> None:
        """Raises `EngineUnavailableError`, with the reason, unless requests are taken. In a restart, they are."""
        dispatcher_of(self)

    async def start(self) -> None:
        """Load the model, or raise `StartupError`. An engine starts once."""
        if self._life:
            raise StartupError("This engine was started before.")
        self._unavailable = "The model is still loading."
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(started))
        try:
            await asyncio.wait([started, self._life], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.close()
            raise
        if not started.done():
            raise StartupError(self._unavailable)

    async def close(self) -> None:
        """End the engine process. Unfinished requests raise `EngineUnavailableError`."""
        if self._life:
            self._life.cancel()
            await asyncio.wait([self._life])

    async def wait_closed(self) -> None:
        """Return when `close` has been called, or raise `EngineUnavailableError` if the engine dies for good."""
        if self._life:
            await asyncio.wait([self._life])
            if not self._life.cancelled():
                raise EngineUnavailableError(self._unavailable)

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        priority: int = 0,
        scheduling: SchedulingParams | None = None,
        cache_salt: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield an output for each token. Lower priorities go first. Closing the generator aborts the request."""
        check_priority(priority, self.config.scheduling_policy)
        targets = self.config.targets_for(scheduling or SchedulingParams(), streamed=True)
        submission = Submission([prompt], params or SamplingParams(), priority, targets, cache_salt=cache_salt)
        with dispatcher_of(self).opened(submission) as request:
            async for output in request.outbox:
                yield output

    async def _live(self, started: asyncio.Future[None]) -> None:
        """However it ends, every request is told and the engine process is gone."""
        supervisor = Supervisor(self.config, self._metrics, self._hosts)
        try:
            self._dispatcher = await supervisor.start()
            started.set_result(None)
            await supervisor.run(self._dispatcher)
        except asyncio.CancelledError:
            self._unavailable = "The engine was shut down."
            raise
        except (StartupError, EngineUnavailableError) as error:
            self._unavailable = str(error)
        except Exception as error:
            logger.exception("The engine's frontend failed")
            self._unavailable = f"The engine failed: {one_line(error)}."
        finally:
            if self._dispatcher:
                self._dispatcher.fail_all(self._unavailable)
                self._dispatcher = None
            await supervisor.close()


def engine_on(hosts: Sequence[Host], config: EngineConfig) -> AsyncLLMEngine:
    """With a replica on each host."""
    engine = AsyncLLMEngine(config)
    engine._hosts = hosts
    return engine


def dispatcher_of(engine: AsyncLLMEngine) -> Dispatcher:
    """The HTTP server's way in, kept off the public class. Raises `EngineUnavailableError` if there is none."""
    if not engine._dispatcher:
        raise EngineUnavailableError(engine._unavailable)
    return engine._dispatcher


def metrics_of(engine: AsyncLLMEngine) -> Metrics:
    return engine._metrics
