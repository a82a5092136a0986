"""Sends requests, and tells a miss from a problem that makes measuring pointless."""

import asyncio
import errno
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp.http import HttpProcessingError

from headway.bench.errors import BenchError
from headway.bench.record import Record, Status
from headway.bench.replies import BadStreamError, error_message, read_stream
from headway.bench.settings import Endpoint
from headway.errors import one_line

FIRST_CONTACT_TIMEOUT_S = 30
REFUSALS = (429, 503)
# How an overloaded server fails to accept. Any other way means that it is gone, or that the client ran out of sockets.
SIGNS_OF_OVERLOAD = (errno.ETIMEDOUT, errno.ECONNRESET)


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    endpoint: Endpoint
    model: str

    async def send(self, record: Record, clock_s: Callable[[], float]) -> None:
        """Streams one request, and writes what happens into its record."""
        timeout_s = max(self.endpoint.timeout_s, (record.request_class.total_ms or 0) / 1000)
        status: Status
        try:
            async with asyncio.timeout(timeout_s):
                status, reason = await self._exchange(record, clock_s)
        except TimeoutError:
            status, reason = "failed", f"timed out after {timeout_s:g} s"
        except BadStreamError as error:
            status, reason = "failed", str(error)
        except (aiohttp.ClientError, HttpProcessingError) as error:
            if isinstance(error, aiohttp.ClientConnectorError) and error.errno not in SIGNS_OF_OVERLOAD:
                raise _unreachable(self.endpoint, error) from None
            status, reason = "failed", f"the connection broke ({type(error).__name__})"
        record.end(clock_s(), status, reason)

    async def _exchange(self, record: Record, clock_s: Callable[[], float]) -> tuple[Status, str | None]:
        dialect, request_class = self.endpoint.dialect, record.request_class
        url, body = f"{self.endpoint.url}/{dialect.route}", dialect.body(self.model, request_class)
        async with self.http.post(url, json=body, allow_redirects=False) as reply:
            if reply.status == 200:
                await read_stream(reply.content, request_class.tokens_out, lambda: record.add_token(clock_s()))
                return "completed", None
            answer = f"{reply.status}: {error_message(await reply.read())}"
        if reply.status in REFUSALS:
            return "refused", answer
        if reply.status >= 500 or reply.status == 408:
            return "failed", answer
        raise BenchError(f"{url} answered a request of class {request_class.name!r} with {answer}")


@asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        # A limit would close the loop, and a reused connection may just have been closed by the server.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else None,
    ) as http:
        yield Client(http, endpoint, await _choose_model(http, endpoint))


async def _choose_model(http: aiohttp.ClientSession, endpoint: Endpoint) -> str:
    """Asks even if the model is known, to find out early whether anyone is there."""
    url = f"{endpoint.url}/models"
    try:
        async with asyncio.timeout(FIRST_CONTACT_TIMEOUT_S), http.get(url, allow_redirects=False) as reply:
            body = await reply.read()
    except TimeoutError:
        raise BenchError(f"{url} gave no answer within {FIRST_CONTACT_TIMEOUT_S} s.") from None
    except (aiohttp.ClientError, UnicodeError) as error:
        raise _unreachable(endpoint, error) from None
    if endpoint.model is not None:
        return endpoint.model
    if reply.status != 200:
        raise BenchError(f"{url} answered with {reply.status}: {error_message(body)}")
    try:
        return str(json.loads(body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"{url} lists no model. Name one with --model.") from None


def _unreachable(endpoint: Endpoint, error: Exception) -> BenchError:
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    return BenchError(f"Can't reach {endpoint.url}: {one_line(cause)}.")
