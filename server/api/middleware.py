"""What applies to every route. Plain ASGI, because `BaseHTTPMiddleware` hides hang-ups."""

from fastapi import Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.api.errors import Failure
from headway.api.keys import ApiKey, Keys
from headway.errors import InvalidRequestError

LABEL_HEADER = "X-Request-Id"
MAX_BODY_BYTES = 32 << 20
OPEN_PATHS = ("/health", "/ready", "/metrics", "/ui")  # probes and scrapers carry no key, and the page holds no data


class EchoLabel:
    """Repeats the client's X-Request-Id on the response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        label = Headers(scope=scope).get(LABEL_HEADER) if scope["type"] == "http" else None

        async def send_with_label(message: Message) -> None:
            if label and message["type"] == "http.response.start":
                MutableHeaders(scope=message)[LABEL_HEADER] = label
            await send(message)

        await self._app(scope, receive, send_with_label if label else send)


class Authenticate:
    """Runs before the body is read, so a caller without a key costs next to nothing."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, secret = Headers(scope=scope).get("Authorization", "").partition(" ")
        key = scope["api_key"] = self._keys.find(secret.strip() if scheme.lower() == "bearer" else None)
        if key or scope["path"] in OPEN_PATHS:
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or unknown. Send it as the header 'Authorization: Bearer KEY'."
            failure = Failure(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            await failure.response()(scope, receive, send)


class LimitBody:
    """Counts the bytes as they come, since a chunked body declares no length."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB")
            return message

        await self._app(scope, receive_within_limit, send)


def label_of(request: Request) -> str | None:
    """Headers are read as Latin-1, but clients send UTF-8."""
    label = request.headers.get(LABEL_HEADER)
    try:
        return label and label.encode("latin-1").decode()
    except UnicodeDecodeError:
        return label


def key_of(request: Request) -> ApiKey:
    key: ApiKey = request.scope["api_key"]
    return key


async def require_json(request: Request) -> None:
    """Any web page can post other types to localhost without the browser asking us first."""
    content_type = request.headers.get("Content-Type")
    media_type = (content_type or "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        sent = f"not {content_type!r:.80}" if content_type else "but it is missing"
        raise InvalidRequestError(f"The Content-Type header must be application/json, {sent}.")
