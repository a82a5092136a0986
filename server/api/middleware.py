"""What applies to every route. Plain ASGI, because `BaseHTTPMiddleware` hides hang-ups."""

from typing import Any

from fastapi import FastAPI, Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.api.errors import Failure
from headway.api.keys import ApiKey, Keys
from headway.api.record import new_request_id, record_of
from headway.api.root_path import route_path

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
                own = record_of(scope).request_id if "record" in scope else new_request_id()  # a preflight has none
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
        record_of(scope).key = (key.tenant.name or None) if key else None
        if key or route_path(scope) in OPEN_PATHS:
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or unknown. Send it as the header 'Authorization: Bearer KEY'."
            failure = Failure(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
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
