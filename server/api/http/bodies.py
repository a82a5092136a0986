"""Reads a request's body within limits and checks it, without stalling the event loop as FastAPI would."""

import asyncio
import contextlib
import itertools
import json
import time
from array import array
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any, TypeVar, get_type_hints

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.errors import InvalidRequestError
from headway.priority_executor import PriorityExecutor

MAX_BODY_BYTES = 32 << 20
MAX_SILENCE_S = 120
# For the rest of a body that has been answered already.
MAX_DISCARD_S, MAX_DISCARD_SILENCE_S = 60, 5
MAX_BYTES_ON_THE_LOOP = 2**17
MAX_DEPTH = 256
MAX_VALUES = 5_000_000  # about as many token ids as fit a body
MAX_STRINGS_AND_CONTAINERS = 2**19  # each costs many times what a number does
SLICE_BYTES = 2**18  # a few milliseconds of work, whatever they hold

DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
_large_bodies = PriorityExecutor()


class LimitBody:
    """Middleware that limits the size of a body, and the pauses while it arrives."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = _Upload(Headers(scope=scope), receive, send)
        await self._app(scope, upload.receive, upload.send)
        await upload.finish()


class _Upload:
    """One body as it arrives. After an early answer the rest is still read, as most clients send before they read."""

    def __init__(self, headers: Headers, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._declared = int(headers.get("Content-Length", 0))
        self._received = 0  # a chunked body declares no length
        self._is_arriving = self._declared > 0 or "Transfer-Encoding" in headers
        self._is_end_held = False

    async def receive(self) -> Message:
        _check_size(self._declared)
        try:
            message = await self._next(MAX_SILENCE_S)
        except TimeoutError:
            raise HTTPException(408, f"No more of the body came for {MAX_SILENCE_S} s") from None
        self._received += len(message.get("body", b""))
        _check_size(self._received)
        return message

    async def send(self, message: Message) -> None:
        if self._is_arriving and message["type"] == "http.response.start":
            MutableHeaders(scope=message)["Connection"] = "close"
        elif self._is_arriving and not message.get("more_body"):
            message, self._is_end_held = {**message, "more_body": True}, True
        await self._send(message)

    async def finish(self) -> None:
        if self._is_end_held:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(MAX_DISCARD_S):
                    while self._is_arriving:
                        await self._next(MAX_DISCARD_SILENCE_S)
            await self._send({"type": "http.response.body"})

    async def _next(self, silence_s: float) -> Message:
        async with asyncio.timeout(silence_s if self._is_arriving else None):
            message = await self._receive()
        self._is_arriving = message.get("more_body", False)
        return message


def _check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB")


class JsonRoute(APIRoute):
    """A route that parses and checks its function's `body` itself."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not (schema := get_type_hints(self.endpoint).get("body")):
            return handle

        async def read_and_handle(request: Request) -> Response:
            return await handle(await _read(request, schema))

        return read_and_handle


class _ReadRequest(Request):
    """A request whose body has been checked. FastAPI passes an instance of the schema on as it is."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._checked_body = body

    async def body(self) -> bytes:
        return b"{}"  # the real bytes needn't live as long as the request

    async def json(self) -> BaseModel:
        return self._checked_body


async def work_on_body(size_bytes: int, work: Callable[[], T]) -> T:
    """Runs work that grows with the body. Large ones take turns on a thread, and wait for none much larger."""
    return work() if size_bytes <= MAX_BYTES_ON_THE_LOOP else await _large_bodies.run(size_bytes.bit_length(), work)


async def _read(request: Request, schema: type[BaseModel]) -> Request:
    _require_json(request.headers.get("Content-Type"))
    chunks = [chunk async for chunk in request.stream()]
    request.state.arrival_s, request.state.body_bytes = time.monotonic(), sum(map(len, chunks))
    return _ReadRequest(request, await parse_body(chunks, schema))


def _require_json(content_type: str | None) -> None:
    """Refuses other content types, which any web page can post to localhost without the browser asking us."""
    if (content_type or "").partition(";")[0].strip().lower() != "application/json":
        sent = f"not {content_type!r:.80}" if content_type else "but it is missing"
        raise InvalidRequestError(f"The Content-Type header must be application/json, {sent}.")


async def parse_body(chunks: list[bytes], schema: type[Model]) -> Model:
    _check_size(size_bytes := sum(map(len, chunks)))
    return await work_on_body(size_bytes, partial(_parse, chunks, schema))


def _parse(chunks: list[bytes], schema: type[Model]) -> Model:
    try:
        return schema.model_validate(read_json(b"".join(chunks) or b"null"))
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
    raise refusal_for(problem["loc"], problem["type"], problem["msg"])


def refusal_for(path: tuple[int | str, ...], kind: str, message: str) -> InvalidRequestError:
    """Puts one of pydantic's errors in our words."""
    is_not_an_object = kind in ("model_type", "model_attributes_type", "dict_type")
    reason = "must be a JSON object" if is_not_an_object else message.removeprefix("Value error, ")
    if path:
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in path).removeprefix(".")
        return InvalidRequestError(f"{param}: {reason}.", param)
    if kind == "string_unicode":
        return InvalidRequestError("A key in the body is not valid Unicode.")
    return InvalidRequestError(f"The body {reason}.")


def read_json(raw: bytes) -> Any:
    """Takes what `json.loads` takes, such as NaN and half a surrogate pair. A large body belongs on a thread."""
    try:
        if (encoding := json.detect_encoding(raw)) != "utf-8":
            raw = raw.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
        if _checked_size_without_strings(raw) <= SLICE_BYTES:
            with contextlib.suppress(msgspec.DecodeError, ValueError):  # it is far quicker on long text, but stricter
                return msgspec.json.decode(raw)
        # The GIL changes hands only in Python code, which is what these hooks are for.
        return json.loads(raw, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))
    except InvalidRequestError:
        raise
    except json.JSONDecodeError as error:
        raise InvalidRequestError(
            f"The body is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos}."
        ) from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None


def _checked_size_without_strings(raw: bytes) -> int:
    size = depth = commas = containers = 0
    for structure, strings in _without_strings(raw):
        steps = structure.translate(DEPTH_STEPS, NOT_BRACKETS)
        depths = list(itertools.accumulate(array("b", steps), initial=depth))
        size, depth = size + len(structure), depths[-1]
        commas += structure.count(b",")
        containers += steps.count(1)
        if max(depths) > MAX_DEPTH:
            raise InvalidRequestError(f"The body's JSON is nested too deeply: the limit is {MAX_DEPTH} levels.")
        if commas >= MAX_VALUES:
            raise InvalidRequestError(f"The body's JSON may have at most {MAX_VALUES} values.")
        if strings + containers > MAX_STRINGS_AND_CONTAINERS:
            raise InvalidRequestError(
                f"The body's JSON may have at most {MAX_STRINGS_AND_CONTAINERS} strings, keys, lists and objects."
            )
    return size


def _without_strings(raw: bytes) -> Iterator[tuple[bytes, int]]:
    """What each slice has outside strings, and the number of strings so far."""
    quotes, open_escape = 0, b""
    for start in range(0, len(raw), SLICE_BYTES):
        piece = open_escape + raw[start : start + SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"')
        outside = runs[quotes % 2 :: 2]
        quotes += len(runs) - 1
        yield b"".join(outside), quotes // 2
