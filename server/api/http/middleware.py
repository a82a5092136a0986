"""The middleware for the root path, request ids, the log and keys.

It is plain ASGI, because `BaseHTTPMiddleware` hides hang-ups. app.py gives the order.
"""

from collections.abc import Collection
from http import HTTPMethod
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request
from starlette._utils import get_route_path
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.api.http.errors import ErrorInfo, describe, describe_fault
from headway.api.http.keys import ApiKey, Keys
from headway.api.http.request_log import RequestLog, RequestLogEntry, log_entry_of, new_request_id
from headway.api.settings import ApiSettings
from headway.engine.client import EngineClient
from headway.errors import HeadwayError

LABEL_HEADER = "X-Request-Id"
KEY_HEADER = "X-Api-Key"
NO_KEY = "The API key is missing or unknown. Send it as the header 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'."
# Probes and scrapers carry no key, and the pages hold no data.
OPEN_PATHS = ("/health", "/ping", "/ready", "/metrics", "/ui", "/docs", "/")
POLLED_PATHS = (*OPEN_PATHS, "/load", "/scheduler/timeline", "/v1/batches", "/v1/batches/{id}")
COUNTED_BY_THE_ENGINE = ("queue_full", "queue_timeout")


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


def _first_segment(path: str) -> str:
    return path.removeprefix("/").partition("/")[0]


class IdentifyRequest:
    """Middleware that gives every response an X-Request-Id: the client's own, or else the one in its log line."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        label = Headers(scope=scope).get(LABEL_HEADER) if scope["type"] == "http" else None

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                # A CORS preflight has no entry.
                own = log_entry_of(scope).request_id if "log_entry" in scope else new_request_id()
                MutableHeaders(scope=message)[LABEL_HEADER] = label or own
            await send(message)

        await self._app(scope, receive, send_with_id)


class LogRequests:
    """Middleware that logs each request, and counts a refusal. It also answers for a bug, which uvicorn would quote."""

    def __init__(
        self, app: ASGIApp, engine: EngineClient, keys: Keys, settings: ApiSettings, model_paths: Collection[str]
    ) -> None:
        self._app = app
        self._engine = engine
        self._log = RequestLog(keys, settings)
        self._unwanted_paths = settings.disable_access_log_for_endpoints
        self._model_paths = model_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        entry = scope["log_entry"] = RequestLogEntry(method, label_of(Request(scope)))

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
            elif not message.get("more_body"):  # before it is sent, so that whoever has the reply finds the line
                entry.is_complete = True
                self._conclude(entry, scope)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as error:
            # One of ours gets this far only from a download that had begun.
            failure = describe(error) if isinstance(error, HeadwayError) else describe_fault(error, entry)
            response = failure.response_to(scope)
            if entry.status is None:
                await response(scope, receive, send_and_note)
        finally:
            if not entry.is_complete:
                self._conclude(entry, scope)

    def _conclude(self, entry: RequestLogEntry, scope: Scope) -> None:
        entry.route = self._route_of(scope)
        runs_the_model = entry.method == "POST" and entry.route in self._model_paths
        if runs_the_model and entry.error_reason and entry.error_reason not in COUNTED_BY_THE_ENGINE:
            self._engine.count_refusal(entry.priority, entry.error_reason)
        self._log.write(entry, scope["path"], secrets_of(scope), is_wanted=self._is_wanted(entry, scope))

    def _is_wanted(self, entry: RequestLogEntry, scope: Scope) -> bool:
        is_poll = (entry.method == "GET" and entry.route in POLLED_PATHS) or entry.route == "/ping"
        if is_poll and entry.status in (200, 304, 307, 503):
            return False
        return route_path(scope) not in self._unwanted_paths and scope["path"] not in self._unwanted_paths

    def _route_of(self, scope: Scope) -> str | None:
        """The route as we spell it. A request without a key never reaches the router."""
        if route := scope.get("route"):
            return str(route.path)
        path = route_path(scope)
        is_ours = path in (*self._model_paths, *POLLED_PATHS, scope["app"].openapi_url)
        return path if is_ours or path in scope["app"].openapi()["paths"] else None


class Authenticate:
    """Middleware that checks the key. It runs before the body is read, so a stranger costs next to nothing."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = scope["api_key"] = next(filter(None, map(self._keys.find, secrets_of(scope))), None)
        entry = log_entry_of(scope)
        entry.key = (key.tenant.name or None) if key else None
        if key or route_path(scope) in OPEN_PATHS:
            await self._app(scope, receive, send)
        else:
            failure = ErrorInfo(401, NO_KEY, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            await failure.response_to(scope)(scope, receive, send)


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


def route_path(scope: Scope) -> str:
    """The path without the prefix. It is the router's own reading, so that keys guard what is really served."""
    return get_route_path(scope) or "/"


def secrets_of(scope: Scope) -> tuple[str, str]:
    """What the request offers as its key, in either header. Some clients send both, with a placeholder in one."""
    headers = Headers(scope=scope)
    scheme, _, secret = headers.get("Authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else "", headers.get(KEY_HEADER, "").strip()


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
