"""Reads a request's body within limits and checks it, without stalling the event loop as FastAPI would."""

import asyncio
import contextlib
import itertools
import json
import re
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
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.api.http.keys import ANYONE, ApiKey
from headway.errors import InvalidRequestError
from headway.priority_executor import Standing, executor
from headway.scheduling.admission.rules import PriorityRules
from headway.turns import give_way

MAX_BODY_BYTES = 32 << 20
MAX_SILENCE_S = 120
# For the rest of a body that has been answered already.
MAX_DISCARD_S, MAX_DISCARD_SILENCE_S = 60, 5
MAX_BYTES_ON_THE_LOOP = 2**14
MAX_DEPTH = 256
MAX_VALUES = 5_000_000  # about as many token ids as fit a body
MAX_STRINGS_AND_CONTAINERS = 2**19  # each costs many times what a number does
SLICE_BYTES = 2**16  # a millisecond or two of work, whatever they hold

PRIORITY_HEADER = "X-Vllm-Priority"
PRIORITY_IN_A_HEADER = re.compile(r"[+-]?[0-9]{1,10}")

DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)


class LimitBody:
    """Middleware that limits the size of a body, and the pauses while it arrives."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = scope["upload"] = _Upload(Headers(scope=scope), receive, send)
        await self._app(scope, upload.receive, upload.send)
        await upload.finish()


class _Upload:
    """One body as it arrives. After an early answer the rest is still read, as most clients send before they read."""

    def __init__(self, headers: Headers, receive: Receive, send: Send) -> None:
        self.max_bytes = MAX_BODY_BYTES
        self._receive = receive
        self._send = send
        self._declared = int(headers.get("Content-Length", 0))
        self._received = 0  # a chunked body declares no length
        self._is_arriving = self._declared > 0 or "Transfer-Encoding" in headers
        self._is_end_held = False

    async def receive(self) -> Message:
        check_body_size(self._declared, self.max_bytes)
        try:
            message = await self._next(MAX_SILENCE_S)
        except TimeoutError:
            raise HTTPException(408, f"No more of the body came for {MAX_SILENCE_S} s") from None
        self._received += len(message.get("body", b""))
        check_body_size(self._received, self.max_bytes)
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


def allow_body(request: Request, max_bytes: int) -> None:
    """Gives a request another limit than `MAX_BODY_BYTES`, before its body is read."""
    request.scope["upload"].max_bytes = max_bytes


def check_body_size(body_bytes: int, max_bytes: int) -> None:
    if body_bytes > max_bytes:
        raise HTTPException(413, f"The body is larger than {max_bytes >> 20} MiB")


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


async def work_on_body(size_bytes: int, work: Callable[[], T], standing: Standing | None = None) -> T:
    """Runs work that grows with the body. For a large one, that takes turns on a thread."""
    if size_bytes <= MAX_BYTES_ON_THE_LOOP:
        return work()
    return await executor().run(standing or Standing(), work, size_bytes)


async def work_for(request: Request, work: Callable[[], T]) -> T:
    """`work_on_body` for a request whose body has been read. It stops if the client hangs up."""
    if request.state.body_bytes <= MAX_BYTES_ON_THE_LOOP:
        return work()
    return await unless_hung_up(request, work_on_body(request.state.body_bytes, work, standing_of(request)))


def standing_of(request: Request) -> Standing:
    """A request's place among others' work, as far as it is known without its body: from its key and its headers."""
    key: ApiKey = request.scope.get("api_key", ANYONE)
    header = request.headers.get(PRIORITY_HEADER, "")
    rules: PriorityRules = request.app.state.priority_rules
    claim = int(header) if PRIORITY_IN_A_HEADER.fullmatch(header) else rules.priority_for(None, request.headers.raw)
    return Standing(max(key.priority if claim is None else claim, key.best_priority), key.tenant)


async def unless_hung_up(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work and raises `ClientDisconnect` if the client hangs up. The body must have been read."""
    working, listening = asyncio.create_task(work), asyncio.create_task(wait_for_hang_up(request.receive))
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        hung_up = working.cancel()
    if hung_up:
        raise ClientDisconnect
    return working.result()


async def wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read(request: Request, schema: type[BaseModel]) -> Request:
    _require_json(request.headers.get("Content-Type"))
    chunks = [chunk async for chunk in request.stream()]
    request.state.arrival_s, request.state.body_bytes = time.monotonic(), sum(map(len, chunks))
    return _ReadRequest(request, await work_for(request, partial(_parse, chunks, schema)))


def _require_json(content_type: str | None) -> None:
    """Refuses other content types, which any web page can post to localhost without the browser asking us."""
    if (content_type or "").partition(";")[0].strip().lower() != "application/json":
        sent = f"not {content_type!r:.80}" if content_type else "but it is missing"
        raise InvalidRequestError(f"The Content-Type header must be application/json, {sent}.")


async def parse_body(chunks: list[bytes], schema: type[Model], standing: Standing) -> Model:
    check_body_size(size_bytes := sum(map(len, chunks)), MAX_BODY_BYTES)
    return await work_on_body(size_bytes, partial(_parse, chunks, schema), standing)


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
        # Only Python code can give way, which is what these hooks are for.
        return json.loads(
            raw, parse_int=_giving_way(int), parse_float=_giving_way(float), object_hook=_giving_way(lambda same: same)
        )
    except InvalidRequestError:
        raise
    except json.JSONDecodeError as error:
        raise InvalidRequestError(
            f"The body is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos}."
        ) from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None


def _giving_way(convert: Callable[[Any], T]) -> Callable[[Any], T]:
    is_due = itertools.cycle([True] + 255 * [False])

    def hook(value: Any) -> T:
        if next(is_due):
            give_way()
        return convert(value)

    return hook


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
        give_way()
        piece = open_escape + raw[start : start + SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"')
        outside = runs[quotes % 2 :: 2]
        quotes += len(runs) - 1
        yield b"".join(outside), quotes // 2
