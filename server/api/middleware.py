"""What applies to every route. Plain ASGI, because `BaseHTTPMiddleware` hides hang-ups."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LABEL_HEADER = "X-Request-Id"
MAX_BODY_BYTES = 32 << 20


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
