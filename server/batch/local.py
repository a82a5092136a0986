"""Answers a batch with an engine in this process, through the same adapters as the server. Nothing listens."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from headway.api.app import ADAPTERS
from headway.api.generation.adapter import Caller, ServedModel
from headway.api.http.bodies import parse_body, work_on_body
from headway.api.http.errors import EXPECTED_ERRORS, describe, describe_fault
from headway.api.http.keys import ANYONE, Keys
from headway.api.http.request_log import RequestLog, RequestLogEntry
from headway.api.pooling import POOLING_ADAPTERS
from headway.api.settings import ApiSettings
from headway.batch.lines import InputLine
from headway.batch.sender import ServerReply
from headway.engine.async_engine import AsyncLLMEngine
from headway.engine.client import Observer
from headway.engine.config import EngineConfig
from headway.priority_executor import Standing

logger = logging.getLogger(__name__)


async def answer(
    model: ServedModel,
    log: RequestLog,
    route: str,
    body: bytes,
    caller: Caller,
    standing: Standing,
    *observers: Observer,
) -> ServerReply:
    """What a POST to that route would get."""
    adapter_type, entry = ADAPTERS[route], RequestLogEntry("POST", caller.label, route, caller.key.tenant.name or None)
    try:
        parsed = await parse_body([body], adapter_type.body_type, standing)
        adapter = await work_on_body(len(body), lambda: adapter_type.from_body(parsed, model, caller, entry), standing)
        submission = replace(adapter.submission, calling_choices=None)  # no tool's result will follow
        with model.engine.submit(submission, entry, *observers) as request:
            reply = await adapter.whole_reply(request)
        entry.status, entry.is_complete = 200, True
        return ServerReply(200, reply, None, is_verbatim=route in POOLING_ADAPTERS)
    except asyncio.CancelledError:  # else the log would say that a client hung up
        entry.error_status, entry.error_reason = 410, "line_withdrawn"
        raise
    except Exception as error:
        failure = describe(error) if isinstance(error, EXPECTED_ERRORS) else describe_fault(error, entry)
        entry.status, entry.is_complete = failure.status, True
        return ServerReply(failure.status, bytes(failure.response(entry).body), failure.headers.get("Retry-After"))
    finally:
        log.write(entry, route)


class LocalServer:
    """The engine that `run-batch` has loaded for itself."""

    def __init__(self, engine: AsyncLLMEngine, settings: ApiSettings) -> None:
        self._engine = engine
        self._model = ServedModel(engine, settings)
        self._log = RequestLog(Keys([], None), settings)
        self.concurrency = 2 * engine.load().slots  # a slot that frees finds a request waiting

    async def post(self, line: InputLine, body: bytes) -> ServerReply:
        return await answer(self._model, self._log, line.route, body, Caller(ANYONE, line.id), Standing(line.priority))

    async def watch(self) -> None:
        await self._engine.wait_closed()

    async def wait_until_back(self) -> None:
        self._engine.check_health()


@asynccontextmanager
async def load(config: EngineConfig, settings: ApiSettings) -> AsyncIterator[LocalServer]:
    logging.getLogger("headway.api").setLevel(logging.WARNING)  # it logs every request
    logger.info("Loading %s", config.model)
    async with AsyncLLMEngine(config) as engine:
        gc.freeze()  # else every full collection walks all of transformers
        yield LocalServer(engine, settings)
