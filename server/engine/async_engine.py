"""The engine for asyncio callers: text is handled here, and steps run in a process of their own."""

import asyncio
import importlib
import logging
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Self

from prometheus_client import CollectorRegistry

from headway.engine.config import EngineConfig
from headway.engine.line import Line
from headway.engine.messages import Abort, Failed, NewToken, Ready, StepReport
from headway.engine.metrics import Metrics
from headway.engine.outputs import OutputBuilder, RequestOutput
from headway.engine.process import EngineProcess
from headway.engine.requests import Prompt, RequestFactory, check_priority, prompt_size
from headway.engine.tokenizer import load_tokenizer, read_chat_template
from headway.errors import EngineUnavailableError, StartupError, one_line, starting
from headway.sampling.params import SamplingParams

logger = logging.getLogger(__name__)

INLINE_PROMPT_SIZE = 2000  # about a millisecond of tokenizing; more goes to a thread


@dataclass(slots=True)
class _Stream:
    builder: OutputBuilder
    outputs: asyncio.Queue[RequestOutput | None] = field(default_factory=asyncio.Queue)  # None: the engine is gone
    last_token_s: float = 0.0


@dataclass(frozen=True, slots=True)
class _Loaded:
    process: EngineProcess
    factory: RequestFactory
    max_model_len: int


class AsyncLLMEngine:
    """Use it as `async with AsyncLLMEngine(config) as engine`, or call `start` and `close` yourself."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._tokenizing = Line()
        self._metrics = Metrics(config.model_name, self._tokenizing)
        self._streams: dict[int, _Stream] = {}
        self._loaded: _Loaded | None = None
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
        return self._require_loaded().max_model_len

    def check_health(self) -> None:
        """Raises `EngineUnavailableError`, with the reason, unless requests are being served."""
        self._require_loaded()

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
        """Return when `close` has been called, or raise `EngineUnavailableError` if the engine dies first."""
        if self._life:
            await asyncio.wait([self._life])
            if not self._life.cancelled():
                raise EngineUnavailableError(self._unavailable)

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, *, priority: int = 0
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield an output for each token. Lower priorities go first. Closing the generator aborts the request."""
        check_priority(priority, self.config.scheduling_policy)
        arguments = prompt, params or SamplingParams(), priority, time.monotonic()  # it arrives before tokenizing
        async with self._tokenizing.turn(priority):
            create = self._require_loaded().factory.create
            is_short = prompt_size(prompt) <= INLINE_PROMPT_SIZE
            stream = _Stream(create(*arguments) if is_short else await asyncio.to_thread(create, *arguments))
        request = stream.builder.request
        self._require_loaded().process.send(request)
        self._streams[request.request_id] = stream
        try:
            while output := await stream.outputs.get():
                yield output
                if output.finish_reason:
                    return
            raise EngineUnavailableError(self._unavailable)
        finally:
            self._abort(request.request_id)

    async def _live(self, started: asyncio.Future[None]) -> None:
        """The engine process's whole life. However it ends, every request is told and the process is gone."""
        process = None
        try:
            chat_template = read_chat_template(self.config.chat_template)
            with starting("start the engine process"):
                process = EngineProcess()
                await process.start(self.config)
            self._loaded = await self._load(process, chat_template)
            started.set_result(None)
            while isinstance(report := await process.receive(), StepReport):
                self._metrics.record_load(report.load)
                for token in report.tokens:
                    self._deliver(token)
        except asyncio.CancelledError:
            self._unavailable = "The engine was shut down."
            raise
        except (StartupError, EngineUnavailableError) as error:
            self._unavailable = str(error)
        except Exception as error:
            logger.exception("The engine's frontend failed")
            self._unavailable = f"The engine failed: {one_line(error)}."
        finally:
            self._fail_all_requests()
            if process:
                await process.close()

    async def _load(self, process: EngineProcess, chat_template: str | None) -> _Loaded:
        # This import takes seconds, which pass while the other process reads the weights.
        with starting("import transformers"):
            await asyncio.to_thread(importlib.import_module, "transformers.models.auto.tokenization_auto")
        model = await process.receive()
        if isinstance(model, Failed):
            raise StartupError(model.reason)
        assert isinstance(model, Ready)
        is_dummy = self.config.load_format == "dummy"
        tokenizer = await asyncio.to_thread(load_tokenizer, model.folder, chat_template, optional=is_dummy)
        for level, line in model.log:
            logger.log(level, line)
        return _Loaded(process, RequestFactory(self.config, model, tokenizer), model.max_model_len)

    def _deliver(self, token: NewToken) -> None:
        if not (stream := self._streams.get(token.request_id)):
            return  # it was aborted while this token was on its way
        output = stream.builder.advance(token)
        now_s = time.monotonic()
        age_s = now_s - stream.builder.request.arrival_s
        self._metrics.record_token(output, gap_s=now_s - stream.last_token_s, age_s=age_s)
        stream.last_token_s = now_s
        stream.outputs.put_nowait(output)
        if token.finish_reason:
            del self._streams[token.request_id]
        elif output.finish_reason:  # a stop string, of which the core knows nothing
            self._abort(token.request_id)

    def _abort(self, request_id: int) -> None:
        if self._streams.pop(request_id, None) and self._loaded:
            self._loaded.process.send(Abort(request_id))

    def _fail_all_requests(self) -> None:
        self._loaded = None
        for stream in self._streams.values():
            stream.outputs.put_nowait(None)
        self._streams.clear()
        self._metrics.record_engine_gone()

    def _require_loaded(self) -> _Loaded:
        if not self._loaded:
            raise EngineUnavailableError(self._unavailable)
        return self._loaded
