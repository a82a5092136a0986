"""The app of `headway serve`, called in this process. Nothing listens."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from headway.api.app import create_app
from headway.api.http.keys import Keys
from headway.api.settings import ApiSettings
from headway.batch.sender import NoReplyError, ServerReply
from headway.engine.async_engine import AsyncLLMEngine
from headway.engine.config import EngineConfig
from headway.errors import one_line

logger = logging.getLogger(__name__)


class LocalServer:
    def __init__(self, engine: AsyncLLMEngine, app: ASGIApp) -> None:
        self._engine = engine
        self._app = app
        self.concurrency = 2 * engine.load().slots  # a slot that frees finds a request waiting

    async def request(self, method: str, route: str, headers: Mapping[str, str], body: bytes) -> ServerReply:
        scope = {"type": "http", "method": method, "path": route, "query_string": b"", "headers": Headers(headers).raw}
        incoming: asyncio.Queue[Message] = asyncio.Queue()  # after the body, the app waits here for a hang-up
        incoming.put_nowait({"type": "http.request", "body": body})
        outgoing: list[Message] = []

        async def send(message: Message) -> None:
            outgoing.append(message)

        try:
            await self._app(scope, incoming.get, send)
        except Exception as error:
            logger.exception("A request to %s failed", route)
            raise NoReplyError(one_line(error)) from error
        start, *parts = outgoing
        retry_after = Headers(raw=start["headers"]).get("Retry-After")
        return ServerReply(start["status"], b"".join(part.get("body", b"") for part in parts), retry_after)

    async def watch(self) -> None:
        await self._engine.wait_closed()

    async def wait_until_back(self) -> None:
        self._engine.check_health()


@asynccontextmanager
async def load(config: EngineConfig, settings: ApiSettings) -> AsyncIterator[LocalServer]:
    logging.getLogger("headway.api").setLevel(logging.WARNING)  # it logs every request
    engine = AsyncLLMEngine(config)
    app = create_app(engine, Keys([], None), 0, settings)
    logger.info("Loading %s", config.model)
    async with engine:
        gc.freeze()  # else every full collection walks all of transformers
        yield LocalServer(engine, app)
