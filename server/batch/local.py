"""Answers a batch with an engine in this process, through the same adapters as the server. Nothing listens."""

import gc
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from headway.api.app import ADAPTERS
from headway.api.generation.adapter import Caller, ServedModel
from headway.api.http.bodies import parse_body, work_on_body
from headway.api.http.errors import EXPECTED_ERRORS, describe, describe_fault
from headway.api.http.keys import ANYONE, Keys
from headway.api.http.request_log import RequestLog, RequestLogEntry
from headway.api.settings import ApiSettings
from headway.batch.lines import InputLine
from headway.batch.sender import ServerReply
from headway.engine.async_engine import AsyncLLMEngine
from headway.engine.config import EngineConfig

logger = logging.getLogger(__name__)


class LocalServer:
    def __init__(self, engine: AsyncLLMEngine, settings: ApiSettings) -> None:
        self._engine = engine
        self._model = ServedModel(engine, settings)
        self._log = RequestLog(Keys([], None), settings)
        self.concurrency = 2 * engine.load().slots  # a slot that frees finds a request waiting

    async def post(self, line: InputLine, body: bytes) -> ServerReply:
        adapter_type, caller = ADAPTERS[line.route], Caller(ANYONE, line.id)
        entry = RequestLogEntry("POST", line.id, line.route)
        try:
            parsed = await parse_body([body], adapter_type.body_type)
            adapter = await work_on_body(len(body), lambda: adapter_type.from_body(parsed, self._model, caller, entry))
            with self._engine.submit(adapter.submission, entry) as request:
                reply = await adapter.whole_reply(request)
            entry.status, entry.is_complete = 200, True
            return ServerReply(200, reply, None)
        except Exception as error:
            failure = describe(error) if isinstance(error, EXPECTED_ERRORS) else describe_fault(error, entry)
            entry.status, entry.is_complete = failure.status, True
            return ServerReply(failure.status, bytes(failure.response(entry).body), failure.headers.get("Retry-After"))
        finally:
            self._log.write(entry, line.route)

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
