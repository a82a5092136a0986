"""Sends one request's outputs to its client, whole or streamed, for as long as the client listens."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from headway.api.generation.adapter import ReplyFormat, size_of
from headway.api.http.errors import ErrorInfo, describe, internal_error
from headway.api.http.request_log import log_entry_of
from headway.api.http.wire import END_OF_STREAM, KEEP_ALIVE, JsonResponse, event
from headway.engine.client import EngineClient
from headway.engine.processing.outputs import RequestOutput, RequestSummary
from headway.engine.processing.submission import Submission
from headway.errors import HeadwayError

STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
KEEP_ALIVE_S = 1, 10  # the time between them is the hold's, within these bounds
MAX_SIZE_ON_THE_LOOP = 4000  # writing out more tokens and alternatives would hold up every stream
MAX_EVENTS_IN_A_WRITE = 64  # a write costs more than an event, but only a write notices a slow reader

T = TypeVar("T")


class GenerationResponse(Response):
    """Nothing is sent before the first token, so an error up to then gets its own status code.

    A stream that has waited for `hold_s` begins all the same, so that no proxy or client takes it for dead.
    """

    def __init__(self, engine: EngineClient, submission: Submission, form: ReplyFormat, hold_s: float) -> None:
        super().__init__()
        self._engine = engine
        self._submission = submission
        self._form = form
        self._hold_s = hold_s
        self._last_sent_s: float | None = None
        self._size = 0  # so far

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._record = log_entry_of(scope)
        self._record.id = self._form.id
        with self._engine.submit(self._submission, self._record) as self._request:
            replying = asyncio.create_task(self._reply(scope, receive, send))
            listening = asyncio.create_task(_wait_for_hang_up(receive))
            try:
                await asyncio.wait([replying, listening], return_when=asyncio.FIRST_COMPLETED)
            finally:
                listening.cancel()
                hung_up = replying.cancel()
        if not hung_up:
            replying.result()

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._submission.targets.streamed:
                await self._send_stream(send)
            else:
                response = await self._whole_response()
                await response(scope, receive, send)
        except HeadwayError as error:
            await self._fail(describe(error), scope, receive, send)
        except Exception as error:
            self._record.note_fault(error)
            await self._fail(internal_error(), scope, receive, send)

    async def _fail(self, failure: ErrorInfo, scope: Scope, receive: Receive, send: Send) -> None:
        if self._last_sent_s is None:
            await failure.response(scope)(scope, receive, send)
            return
        failure.record(scope)
        try:
            error_event = self._form.encode(self._form.error_event(failure))
        except Exception:  # the format may be what is broken
            error_event = event(failure.body())
        await self._send_to_stream(error_event + END_OF_STREAM, send, is_last=True)

    async def _whole_response(self) -> Response:
        async for output in self._request:
            self._count(output)
            self._form.add(output)
        summary = self._request.summary
        assert summary
        headers = self._scheduling_headers(summary)
        return await _encode(lambda: JsonResponse(self._form.whole(summary), headers=headers), self._size)

    async def _send_stream(self, send: Send) -> None:
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            events: list[bytes] = []
            async for output in self._request:
                size = self._count(output)
                # A response's last events repeat all of it.
                events += await _encode(partial(self._events, output), self._size if output.finish_reason else size)
                if len(events) >= MAX_EVENTS_IN_A_WRITE or not self._request.stream.has_due:
                    await self._send_to_stream(b"".join(events), send, output)
                    events = []
        finally:
            keeping_alive.cancel()
        await self._send_to_stream(END_OF_STREAM, send, is_last=True)

    def _count(self, output: RequestOutput) -> int:
        self._size += (size := size_of(output))
        return size

    def _events(self, output: RequestOutput) -> list[bytes]:
        return list(map(self._form.encode, self._form.events(output, self._request.summary)))

    async def _keep_alive(self, send: Send) -> None:
        period_s = min(max(self._hold_s, KEEP_ALIVE_S[0]), KEEP_ALIVE_S[1])
        if self._request.tokenizing:  # so that a bad prompt gets its 400, however short the hold
            await asyncio.wait([self._request.tokenizing], timeout=period_s)
        while True:
            held_until_s = self._submission.arrival_s + self._hold_s
            due_in_s = (held_until_s if self._last_sent_s is None else self._last_sent_s + period_s) - time.monotonic()
            if due_in_s > 0:
                await asyncio.sleep(min(due_in_s, period_s))
            else:
                await self._send_to_stream(KEEP_ALIVE, send)

    async def _send_to_stream(
        self, body: bytes, send: Send, output: RequestOutput | None = None, *, is_last: bool = False
    ) -> None:
        if self._last_sent_s is None:
            self._last_sent_s = time.monotonic()
            headers = self._scheduling_headers(output) | STREAM_HEADERS
            raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        if body:
            self._last_sent_s = time.monotonic()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

    def _scheduling_headers(self, output: RequestOutput | RequestSummary | None) -> dict[str, str]:
        if not output:
            return {"X-Headway-Priority": str(self._request.priority)}
        return {"X-Headway-Priority": str(output.priority), "X-Headway-Queue-Ms": f"{output.queue_ms:.1f}"}


async def _encode(work: Callable[[], T], size: int) -> T:
    return work() if size <= MAX_SIZE_ON_THE_LOOP else await asyncio.to_thread(work)


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
