"""The engine as the server and `run-batch` use it. They get at requests and their queue only through this."""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from prometheus_client import CollectorRegistry

from headway.engine.config import EngineConfig
from headway.engine.frontend.replicas import QueuePage
from headway.engine.frontend.request_manager import EngineLoad
from headway.engine.frontend.request_state import Observer, RequestState, SequenceState
from headway.engine.observability.timeline import Timeline
from headway.engine.process.messages import EngineInfo
from headway.engine.processing.input_processor import InputProcessor
from headway.engine.processing.submission import Submission
from headway.scheduling.sequence import Tenant

__all__ = ["EngineClient", "EngineLoad", "EngineStatus", "Observer", "RequestState", "SequenceState"]

EngineStatus = Literal["loading", "ready", "restarting", "draining", "stopped"]


class EngineClient(Protocol):
    """`AsyncLLMEngine` implements it. What needs the model raises `EngineUnavailableError` unless that is loaded."""

    config: EngineConfig
    timeline: Timeline

    @property
    def registry(self) -> CollectorRegistry: ...

    @property
    def status(self) -> EngineStatus: ...

    @property
    def info(self) -> EngineInfo: ...

    @property
    def inputs(self) -> InputProcessor: ...

    @property
    def requests(self) -> Collection[RequestState]:
        """The open requests, in the order of their arrival."""

    def check_health(self) -> None: ...

    def check_ready(self) -> None:
        """Raises `EngineUnavailableError`, with the reason, unless a new request could start now."""

    def submit(self, submission: Submission, *observers: Observer) -> AbstractContextManager[RequestState]:
        """Iterate over the request for its outputs or its error, even a refusal. Leaving the block aborts it."""

    def reprioritise(self, request: RequestState, priority: int) -> None: ...

    def cancel(self, request: RequestState, reason: str) -> None: ...

    def drain(self, reason: str) -> None:
        """Takes no more requests, and lets only those finish that have started."""

    async def load_lora(self, name: str, folder: str | os.PathLike[str], *, load_inplace: bool = False) -> None: ...

    def unload_lora(self, name: str) -> None: ...

    def load(self) -> EngineLoad: ...

    def expected_wait_s(self, priority: int, tenant: Tenant) -> float: ...

    async def list_queue(self, requests: Collection[RequestState], offset: int, limit: int) -> QueuePage:
        """A page of their unfinished choices: in the scheduler's order, and then those that are being tokenized."""

    def count_refusal(self, priority: int | None, reason: str) -> None:
        """Counts an error other than an overload, which the engine counts itself. `reason` is no client's text."""
