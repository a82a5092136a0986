"""The engine for asyncio callers: text is handled here, and steps run in a process of their own."""

import asyncio
import importlib
import logging
import os
import time
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from headway.engine.client import EngineLoad, EngineStatus, Observer, RequestState
from headway.engine.config import EngineConfig
from headway.engine.frontend.replicas import QueuePage, ReplicaPool
from headway.engine.frontend.request_manager import RequestManager
from headway.engine.observability.metrics import Metrics
from headway.engine.observability.timeline import Timeline
from headway.engine.observability.tracing import Sender, Tracing
from headway.engine.process.engine_process import EngineCrash, EngineLauncher, EngineProcess
from headway.engine.process.messages import EngineInfo
from headway.engine.process.supervisor import EngineSupervisor, commit_of, run_all
from headway.engine.processing.input_processor import InputProcessor
from headway.engine.processing.loras import check_lora_modules
from headway.engine.processing.outputs import RequestOutput
from headway.engine.processing.pooling.jobs import Embedding, EmbeddingInputs, NamedTexts, PoolingJob, Scoring, Texts
from headway.engine.processing.pooling.params import EmbeddingOutput, PoolingParams, ScoreOutput
from headway.engine.processing.pooling.processors import PoolingSubmission, input_processor_for, outputs_in_order
from headway.engine.processing.submission import Prompt, Submission, check_priority
from headway.engine.processing.tokenizer import read_chat_template, tokenizer_for
from headway.engine.weights import checkpoint
from headway.errors import EngineUnavailableError, RequestCancelledError, StartupError, one_line, starting
from headway.priority_executor import executor
from headway.sampling.params import SamplingParams
from headway.scheduling.sequence import Tenant
from headway.scheduling.targets import SchedulingParams

logger = logging.getLogger(__name__)

T = TypeVar("T")


class AsyncLLMEngine:
    """The asynchronous engine. Use it in `async with`, or call `start` and `close` yourself."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.timeline = Timeline()
        self._metrics = Metrics(config, lambda: self._running)
        self._supervisors = [EngineSupervisor(0, EngineProcess, config)]
        self._running: RequestManager | None = None
        self._has_stopped = False
        self._unavailable = "The engine was not started."
        self._life: asyncio.Task[None] | None = None

    @classmethod
    def on_replicas(cls, config: EngineConfig, launchers: Sequence[EngineLauncher]) -> Self:
        """An engine with a replica for each launcher, in place of one child process. Not part of the public API."""
        engine = cls(config)
        engine._supervisors = [EngineSupervisor(number, each, config) for number, each in enumerate(launchers)]
        return engine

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
        return self.info.max_model_len

    def check_health(self) -> None:
        """Raises `EngineUnavailableError`, with the reason, unless requests are taken. In a restart, they are."""
        self._manager()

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

    async def launch(self) -> None:
        """Starts the engine processes ahead of `start`, to import beside the caller. Not part of the public API."""
        await run_all(each.launch() for each in self._supervisors)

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
        trace_headers: Mapping[str, str] | None = None,
        lora: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield an output for each token. Lower priorities go first. Closing the generator aborts the request."""
        check_priority(priority, self.config.scheduling_policy)
        targets = self.config.targets_for(scheduling or SchedulingParams(), streamed=True)
        submission = Submission(
            [prompt],
            params or SamplingParams(),
            priority,
            targets,
            cache_salt=cache_salt,
            trace_headers=trace_headers or {},
            lora=self.inputs.loras.find(lora),
        )
        with self.submit(submission) as request:
            async for output in request:
                yield output

    async def embed(
        self,
        inputs: EmbeddingInputs,
        params: PoolingParams | None = None,
        *,
        priority: int = 0,
        scheduling: SchedulingParams | None = None,
        cache_salt: str | None = None,
        trace_headers: Mapping[str, str] | None = None,
    ) -> list[EmbeddingOutput]:
        """An embedding for each text or list of token ids. Cancelling the call aborts the request."""
        job = Embedding(self.info.pooling, inputs, params or PoolingParams(), "inputs")
        return await self._pool(job, priority, scheduling, cache_salt, trace_headers)

    async def score(
        self,
        queries: Texts,
        documents: Texts,
        params: PoolingParams | None = None,
        *,
        priority: int = 0,
        scheduling: SchedulingParams | None = None,
        cache_salt: str | None = None,
        trace_headers: Mapping[str, str] | None = None,
    ) -> list[ScoreOutput]:
        """A score for each document, against one query for all or one for each."""
        texts = NamedTexts.of("queries", queries), NamedTexts.of("documents", documents)
        job = Scoring.by(self.info.pooling, *texts, params or PoolingParams())
        return await self._pool(job, priority, scheduling, cache_salt, trace_headers)

    async def load_lora(self, name: str, folder: str | os.PathLike[str], *, load_inplace: bool = False) -> None:
        """Load a PEFT adapter for requests to name. With `load_inplace`, it may replace one of the same name."""
        lora = await asyncio.to_thread(self.inputs.loras.read, name, os.fspath(folder), Path(folder))
        self._manager().loras.load(lora, replace=load_inplace)

    def unload_lora(self, name: str) -> None:
        """Free an adapter's name. The requests that are open finish with it."""
        self._manager().loras.unload(name)

    # The rest of `EngineClient`, which describes these. They are for the server, and not part of the public API.

    @property
    def status(self) -> EngineStatus:
        if not self._running:
            return "stopped" if self._has_stopped else "loading"
        return "draining" if self._running.unavailable else "ready" if self._running.pool.replicas else "restarting"

    @property
    def info(self) -> EngineInfo:
        return self._manager().info

    @property
    def inputs(self) -> InputProcessor:
        return self._manager().inputs

    @property
    def requests(self) -> Collection[RequestState]:
        return self._manager().requests.values()

    def check_ready(self) -> None:
        if self.status != "ready":
            raise EngineUnavailableError(self._manager().unavailable or "The engine is restarting.")

    def submit(self, submission: Submission, *observers: Observer) -> AbstractContextManager[RequestState]:
        return self._manager().submit(submission, *observers)

    def reprioritise(self, request: RequestState, priority: int) -> None:
        self._manager().reprioritise(request, priority)

    def cancel(self, request: RequestState, reason: str) -> None:
        self._manager().fail(request, RequestCancelledError(reason))

    def drain(self, reason: str) -> None:
        self._manager().drain(reason)

    def load(self) -> EngineLoad:
        return self._manager().load()

    def expected_wait_s(self, priority: int, tenant: Tenant) -> float:
        return self._manager().pool.wait_s(priority, tenant)

    async def list_queue(self, requests: Collection[RequestState], offset: int, limit: int) -> QueuePage:
        return await self._manager().list_queue(requests, offset, limit)

    def count_refusal(self, priority: int | None, reason: str) -> None:
        self._metrics.count_refusal(priority, reason)

    async def _pool(
        self,
        job: PoolingJob[T],
        priority: int,
        scheduling: SchedulingParams | None,
        cache_salt: str | None,
        trace_headers: Mapping[str, str] | None,
    ) -> list[T]:
        check_priority(priority, self.config.scheduling_policy)
        submission = PoolingSubmission(
            job=job,
            priority=priority,
            targets=self.config.targets_for(scheduling or SchedulingParams(), streamed=False),
            cache_salt=cache_salt,
            trace_headers=trace_headers or {},
            arrival_s=time.monotonic(),
        )
        with self.submit(submission) as request:
            outputs = await outputs_in_order(request)
            return await executor().run(request, partial(job.results, outputs), job.results_size)

    def _manager(self) -> RequestManager:
        if not self._running:
            raise EngineUnavailableError(self._unavailable)
        return self._running

    async def _live(self, started: asyncio.Future[None]) -> None:
        """Starts the engine processes and supervises them. However it ends, every request is told and they are gone."""
        supervisors, tracing = self._supervisors, None
        try:
            if self.config.otlp_traces_endpoint is not None:
                tracing = Tracing(span_sender_for(self.config.otlp_traces_endpoint), self.config.model_name)
            observers = filter(None, (self._metrics, self.timeline, tracing))
            manager = self._running = await _start_engines(self.config, supervisors, *observers)
            self._metrics.add_length_series(manager.info.max_model_len)
            started.set_result(None)
            await run_all(each.run(manager, supervisors) for each in supervisors)
        except asyncio.CancelledError:
            self._unavailable = "The engine was shut down."
            raise
        except (StartupError, EngineUnavailableError) as error:
            self._unavailable = str(error)
        except Exception as error:
            logger.exception("The engine's frontend failed")
            self._unavailable = f"The engine failed: {one_line(error)}."
        finally:
            if self._running:
                self._running.fail_all(self._unavailable)
            self._running, self._has_stopped = None, True
            await asyncio.gather(*(each.close() for each in (*supervisors, tracing) if each))


def span_sender_for(endpoint: str) -> Sender:
    """Raises `StartupError` if OpenTelemetry is missing, or its settings are bad."""
    try:
        from headway.engine.observability.otlp import SpanSender  # imported late: it is an extra
    except ImportError as error:
        raise StartupError(
            f"--otlp-traces-endpoint needs OpenTelemetry ({one_line(error)}). "
            "Install Headway with its extra: pip install '.[otel]'."
        ) from None
    return SpanSender(endpoint)


async def _start_engines(
    config: EngineConfig, supervisors: Sequence[EngineSupervisor], *observers: Observer
) -> RequestManager:
    """Starts the engine processes, loads the tokenizer meanwhile, and connects them to a new `RequestManager`."""
    chat_template, began_s = read_chat_template(config.chat_template), time.monotonic()
    try:
        await run_all(each.launch() for each in supervisors)
        await asyncio.to_thread(check_lora_modules, config)
        # This import takes seconds, which pass while the other processes import torch.
        with starting("import transformers"):
            await asyncio.to_thread(importlib.import_module, "transformers.models.auto.tokenization_auto")
        folders = await run_all(each.wait_until_fetched() for each in supervisors)
        folder = await asyncio.to_thread(_local_copy, config, folders[0])
        tokenizer = await asyncio.to_thread(tokenizer_for, config, folder, chat_template)
        infos = await run_all(each.wait_until_loaded() for each in supervisors)
        info = replace(min(infos, key=lambda each: each.max_model_len), folder=folder)
        inputs = await asyncio.to_thread(input_processor_for, config, info, tokenizer)  # it reads the adapters
        manager = RequestManager(config, info, ReplicaPool(infos, time.monotonic() - began_s), inputs, *observers)
        await run_all(each.connect(manager, own) for each, own in zip(supervisors, infos, strict=True))
    except EngineCrash as crash:
        raise StartupError(str(crash)) from None
    for level, line in info.log:
        logger.log(level, line)
    return manager


def _local_copy(config: EngineConfig, folder: str) -> str:
    """Fetches the tokenizer's files, if the engine is on another machine and so hasn't left them here."""
    if Path(folder).exists():
        return folder
    if not (commit := commit_of(config, Path(folder))):
        raise StartupError(f"The folder {folder!r} has to be on this machine too, for its tokenizer.")
    with starting(f"fetch the tokenizer of {config.model!r}"):
        source = checkpoint.locate(config.model, commit, config.download_dir, config.load_format)
        return str(checkpoint.fetch_files(*source, with_weights=False, with_code=config.trust_remote_code))
