"""What applies to every route. Plain ASGI, because `BaseHTTPMiddleware` hides hang-ups."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Collection
from http import HTTPMethod
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request
from starlette._utils import get_route_path
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.api.http.errors import ErrorInfo, internal_error
from headway.api.http.keys import ANYONE, ApiKey, Keys
from headway.api.http.request_log import RequestLogEntry, log_entry_of, new_request_id
from headway.api.http.schema import Body
from headway.api.settings import ApiSettings
from headway.engine.client import EngineClient

LABEL_HEADER = "X-Request-Id"
# Probes and scrapers carry no key, and the page holds no data.
OPEN_PATHS = ("/health", "/ping", "/ready", "/metrics", "/ui", "/")


class IdentifyRequest:
    """Middleware that gives every response an X-Request-Id: the client's own, or else the one in its log line."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        label = Headers(scope=scope).get(LABEL_HEADER) if scope["type"] == "http" else None

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = log_entry_of(scope).request_id if "record" in scope else new_request_id()  # a preflight has none
                MutableHeaders(scope=message)[LABEL_HEADER] = label or own
            await send(message)

        await self._app(scope, receive, send_with_id)


class Authenticate:
    """Runs before the body is read, so a caller without a key costs next to nothing."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = scope["api_key"] = self._keys.find(secret_of(scope))
        log_entry_of(scope).key = (key.tenant.name or None) if key else None
        if key or route_path(scope) in OPEN_PATHS:
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or unknown. Send it as the header 'Authorization: Bearer KEY'."
            failure = ErrorInfo(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            await failure.response(scope)(scope, receive, send)


def declare_keys(app: FastAPI) -> None:
    """Says in /openapi.json what `Authenticate` asks for."""
    describe = app.openapi

    def describe_with_keys() -> dict[str, Any]:
        spec = describe()
        spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in spec["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in OPEN_PATHS else [{"key": []}]
        return spec

    app.openapi = describe_with_keys  # type: ignore[method-assign]


def secret_of(scope: Scope) -> str | None:
    """What the request offers as its key."""
    scheme, _, secret = Headers(scope=scope).get("Authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else None


def label_of(request: Request) -> str | None:
    """The X-Request-Id that the client sent. Headers are read as Latin-1, but clients send UTF-8."""
    label = request.headers.get(LABEL_HEADER)
    try:
        return label and label.encode("latin-1").decode()
    except UnicodeDecodeError:
        return label


def key_of(request: Request) -> ApiKey:
    key: ApiKey = request.scope["api_key"]
    return key


class RestorePrefix:
    """Middleware that puts back the prefix if a proxy has stripped it, since ASGI wants it in every path."""

    def __init__(self, app: ASGIApp, prefix: str, routes: Collection[str]) -> None:
        self._app = app
        self._prefix = prefix.rstrip("/")
        self._routes = routes
        self._first_segments = set(map(_first_segment, routes))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = self._prefix
        if not self._has_prefix(scope["path"]):
            scope["path"] = self._prefix + scope["path"]
            if raw_path := scope.get("raw_path"):
                scope["raw_path"] = quote(self._prefix).encode() + raw_path
        await self._app(scope, receive, send)

    def _has_prefix(self, path: str) -> bool:
        """A prefix may look like the start of a route. Under /v1, both /v1/models and /v1/v1/models list the models."""
        if path in self._routes or not f"{path}/".startswith(f"{self._prefix}/"):
            return False
        rest = path.removeprefix(self._prefix)
        return _first_segment(rest) in self._first_segments or _first_segment(path) not in self._first_segments


def route_path(scope: Scope) -> str:
    """The path without the prefix. It is the router's own reading, so that keys guard what is really served."""
    return get_route_path(scope) or "/"


def _first_segment(path: str) -> str:
    return path.removeprefix("/").partition("/")[0]


MAX_BODY_BYTES = 32 << 20
MAX_SILENCE_S = 120
# For the rest of a body that has been answered already.
MAX_DISCARD_S, MAX_DISCARD_SILENCE_S = 60, 5


class LimitBody:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = _Upload(Headers(scope=scope), receive, send)
        await self._app(scope, upload.receive, upload.send)
        await upload.finish()


class _Upload:
    """Most clients send their whole body before they read. Closing on them would lose an answer that came early."""

    def __init__(self, headers: Headers, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._declared = int(headers.get("Content-Length", 0))
        self._received = 0  # a chunked body declares no length
        self._is_arriving = self._declared > 0 or "Transfer-Encoding" in headers
        self._is_end_held = False

    async def receive(self) -> Message:
        self._check_size(self._declared)
        try:
            message = await self._next(MAX_SILENCE_S)
        except TimeoutError:
            raise HTTPException(408, f"No more of the body came for {MAX_SILENCE_S} s") from None
        self._received += len(message.get("body", b""))
        self._check_size(self._received)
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

    def _check_size(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB")


logger = logging.getLogger("headway.api.request_log")

GENERATION_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
POLLED_PATHS = (*OPEN_PATHS, "/load", "/scheduler/timeline")


class LogRequests:
    """Also answers for a fault of ours, which uvicorn would log with its message."""

    def __init__(self, app: ASGIApp, engine: EngineClient, keys: Keys, settings: ApiSettings) -> None:
        self._app = app
        self._engine = engine
        self._keys = keys
        self._settings = settings
        logger.setLevel(logging.INFO if settings.enable_log_requests else logging.NOTSET)  # for run-batch

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        record = scope["record"] = RequestLogEntry(method, label_of(Request(scope)))

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            elif not message.get("more_body"):  # before it is sent, so that whoever has the reply finds the line
                record.is_complete = True
                self._conclude(record, scope)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as error:
            record.note_fault(error)
            response = internal_error().response(scope)
            if record.status is None:
                await response(scope, receive, send_and_note)
        finally:
            if not record.is_complete:
                self._conclude(record, scope)

    def _conclude(self, record: RequestLogEntry, scope: Scope) -> None:
        record.route = _route_of(scope)
        generates = record.method == "POST" and record.route in GENERATION_PATHS
        if generates and record.error_reason and record.error_status != 429:  # the engine counts those
            self._engine.count_refusal(record.priority, record.error_reason)
        if record.error_status == 500:  # whatever the flags say, since the reply sends its reader to the log
            self._log(logging.ERROR, record, scope)
        elif self._is_wanted(record, scope) and logger.isEnabledFor(logging.INFO):
            self._log(logging.INFO, record, scope)

    def _is_wanted(self, record: RequestLogEntry, scope: Scope) -> bool:
        is_poll = (record.method == "GET" and record.route in POLLED_PATHS) or record.route == "/ping"
        if is_poll and record.status in (200, 304, 307, 503):
            return False
        unwanted = self._settings.disable_access_log_for_endpoints
        return self._settings.logs_requests and route_path(scope) not in unwanted and scope["path"] not in unwanted

    def _log(self, level: int, record: RequestLogEntry, scope: Scope) -> None:
        record.param = record.param and loggable_param(record.param)
        record.path = loggable_path(scope, self._keys) if record.error_status == 404 else None
        logger.log(level, "%s", record.line(), extra={"fields": record.fields()})


def _route_of(scope: Scope) -> str | None:
    """As we spell it. A request without a key never reaches the router."""
    if route := scope.get("route"):
        return str(route.path)
    path = route_path(scope)
    is_ours = path in (*GENERATION_PATHS, *POLLED_PATHS, scope["app"].openapi_url)
    return path if is_ours or path in scope["app"].openapi()["paths"] else None


MAX_PATH_CHARACTERS = 200
MAX_SCANNED_CHARACTERS = 2000  # beyond the logged part, so that a key at its end is still seen whole
MIN_SECRET_CHARACTERS = 8  # a placeholder such as "x" or "none" occurs in paths by chance
HIDDEN = "[key]"
PARAM_STEP = re.compile(r"\[\d{1,10}\]|\.?[^.\[]+|.")
# A segment of a path, and then a word in one.
PLACES_FOR_A_KEY = (re.compile(r"[^/]+"), re.compile(r"[\w.~+-]+"))


def loggable_param(param: str) -> str:
    """It ends before the first name that the client chose, such as a key of `logit_bias`."""
    fields = _field_names(Body)
    known, *steps = PARAM_STEP.findall(param)
    for step in steps:
        if not (re.fullmatch(r"\[\d+\]", step) or step.removeprefix(".") in fields):
            break
        known += step
    return str(known)


def _field_names(model: type[Body]) -> set[str]:
    """Of this model and all that derive from it. Building the OpenAPI schema for them would stall the loop."""
    return {field.alias or name for name, field in model.model_fields.items()}.union(
        *map(_field_names, model.__subclasses__())
    )


def loggable_path(scope: Scope, keys: Keys) -> str:
    """A base URL that was put together wrongly may hold a key, or a query whose ? was escaped."""

    def hide_if_key(match: re.Match[str]) -> str:
        key = keys.find(match[0])
        return HIDDEN if key and key is not ANYONE else match[0]

    path: str = scope["path"]
    if len(secret := secret_of(scope) or "") >= MIN_SECRET_CHARACTERS:
        path = path.replace(secret, HIDDEN)
    path = path.partition("?")[0][:MAX_SCANNED_CHARACTERS]
    for place in PLACES_FOR_A_KEY:
        path = place.sub(hide_if_key, path)
    return path[:MAX_PATH_CHARACTERS]
