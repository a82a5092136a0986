"""Limits on a body while it arrives."""

import asyncio
import contextlib

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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
