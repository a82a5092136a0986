"""Answers a batch through a server that is already running (`--url`)."""

import asyncio
import logging
from asyncio import timeout
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp

from headway.api.http.listener import max_connections
from headway.batch.lines import InputLine
from headway.batch.sender import NoReplyError, ServerReply
from headway.errors import BatchError, one_line

logger = logging.getLogger(__name__)

CONCURRENCY = 256
PROBE_PERIOD_S = 2.0


class RemoteServer:
    """A server at a URL. Requests may rightly wait for hours, so probes, not timeouts, tell whether it is there."""

    def __init__(self, http: aiohttp.ClientSession, url: str, patience_s: float) -> None:
        self.concurrency = min(CONCURRENCY, max_connections())
        self._url = url
        self._http = http
        self._patience_s = patience_s
        self._is_back = asyncio.Event()

    async def post(self, line: InputLine, body: bytes) -> ServerReply:
        headers = {"Content-Type": "application/json", "X-Request-Id": line.id}
        return await self._request("POST", line.route, headers, body)

    async def _request(self, method: str, route: str, headers: Mapping[str, str], body: bytes) -> ServerReply:
        url = self._url + route
        try:
            async with self._http.request(method, url, headers=headers, data=body or None, allow_redirects=False) as r:
                reply = ServerReply(r.status, await r.read(), r.headers.get("Retry-After"))
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
            raise NoReplyError(one_line(cause)) from None
        if reply.status == 401:
            raise BatchError(f"{self._url} answered 401: the API key is missing or unknown. See --api-key.")
        return reply

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(PROBE_PERIOD_S)
            # A probe that was under way when a request failed says nothing of the time since.
            is_back, self._is_back = self._is_back, asyncio.Event()
            await self.reach(keep_trying=True)
            is_back.set()

    async def wait_until_back(self) -> None:
        await self._is_back.wait()

    async def reach(self, *, keep_trying: bool) -> None:
        problem = None
        try:
            async with timeout(self._patience_s):
                if not (problem := await self._probe()):
                    return
                if not keep_trying:
                    raise BatchError(f"Can't reach {self._url}: {problem}.")
                logger.warning("Lost %s (%s). Waiting for up to %g s", self._url, problem, self._patience_s)
                while await self._probe():  # noqa: ASYNC110 (the state is in another process)
                    await asyncio.sleep(PROBE_PERIOD_S)
        except TimeoutError:
            waited = f"{self._patience_s:g} s (--server-timeout-s)"
            raise BatchError(f"Can't reach {self._url}: {problem or 'no reply'}, for {waited}.") from None

    async def _probe(self) -> str | None:
        """What is wrong, if anything."""
        try:
            reply = await self._request("GET", "/v1/models", {}, b"")
        except NoReplyError as error:
            return str(error)
        # These come from a proxy that has nobody behind it. A server that is loading says when to come back.
        return f"status {reply.status}" if reply.status in (502, 503, 504) and not reply.retry_after else None


@asynccontextmanager
async def connect(url: str, api_key: str | None, patience_s: float) -> AsyncIterator[RemoteServer]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)  # less than uvicorn's 5 s, after which it hangs up
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()) as http:
        server = RemoteServer(http, url, patience_s)
        await server.reach(keep_trying=False)
        yield server
