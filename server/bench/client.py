"""The HTTP client: it sends requests, reads their streams, and tells a miss from a fault that ends the benchmark."""

import asyncio
import errno
import json
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from headway.bench.record import BenchRecord, BenchStatus
from headway.bench.settings import BenchError, Endpoint
from headway.errors import one_line

FIRST_CONTACT_TIMEOUT_S = 30
REFUSALS = (429, 503)
# How an overloaded server fails to accept. Any other way means that it is gone, or that the client ran out of sockets.
SIGNS_OF_OVERLOAD = (errno.ETIMEDOUT, errno.ECONNRESET)
MAX_MESSAGE_CHARS = 300


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    endpoint: Endpoint
    model: str

    async def send(self, record: BenchRecord, clock_s: Callable[[], float]) -> None:
        """Streams one request, and writes what happens into its record."""
        timeout_s = max(self.endpoint.timeout_s, (record.request_class.total_ms or 0) / 1000)
        status: BenchStatus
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

    async def _exchange(self, record: BenchRecord, clock_s: Callable[[], float]) -> tuple[BenchStatus, str | None]:
        request_format, request_class = self.endpoint.request_format, record.request_class
        url, body = f"{self.endpoint.url}/{request_format.route}", request_format.body(self.model, request_class)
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


class BadStreamError(Exception):
    """A stream didn't deliver the whole reply."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        delta = self.delta
        return bool(self.text or (delta and (delta.content or delta.reasoning or delta.reasoning_content)))


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


async def read_stream(lines: AsyncIterable[bytes], tokens_wanted: int, on_token: Callable[[], None]) -> None:
    """Calls `on_token` as each event with text arrives, and raises unless the reply is whole."""
    tokens_seen, tokens_reported, is_finished = 0, None, False
    async for line in lines:
        field, _, data = line.partition(b":")
        if field != b"data" or not data.strip():
            continue
        if data.strip() == b"[DONE]":
            is_finished = True
            break
        event = _parse_event(data)
        choices = event.choices or []
        if any(choice.has_token for choice in choices):
            on_token()
            tokens_seen += 1
        is_finished |= any(choice.finish_reason for choice in choices)
        if event.usage and event.usage.completion_tokens is not None:
            tokens_reported = event.usage.completion_tokens

    if not is_finished:
        raise BadStreamError("the stream was cut off")
    if not tokens_seen:
        raise BadStreamError("the stream held no text")
    if (tokens_seen if tokens_reported is None else tokens_reported) < tokens_wanted:
        raise BadStreamError(f"the reply had fewer than the {tokens_wanted} tokens asked for")


def _parse_event(data: bytes) -> _Event:
    try:
        event = _decode_event(data)
    except ValueError:
        raise BadStreamError("the stream held a malformed event") from None
    if event.error:
        raise BadStreamError(f"error in the stream: {error_message(data)}")
    return event


def error_message(body: bytes) -> str:
    """The server's own words, as one line that is safe to print."""
    text = body.decode(errors="replace")
    try:
        found = json.loads(text)
    except ValueError:
        found = text
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    printable = "".join(char if char.isprintable() else " " for char in str(found))
    return " ".join(printable.split())[:MAX_MESSAGE_CHARS] or "(no message)"
