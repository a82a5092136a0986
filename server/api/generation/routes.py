"""The route of any protocol: it submits the request, and sends its outputs for as long as the client listens."""

import asyncio
import time
from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from headway.api.generation.adapter import Adapter, BaseAdapter, Caller, ServedModel, size_of, work_on_reply
from headway.api.generation.request import ScheduledRequest
from headway.api.http.bodies import PRIORITY_HEADER, JsonRoute, wait_for_hang_up, work_for
from headway.api.http.errors import ErrorInfo, describe, describe_fault
from headway.api.http.middleware import key_of, label_of
from headway.api.http.request_log import log_entry_of
from headway.api.http.wire import event
from headway.engine.processing.outputs import RequestOutput, RequestSummary
from headway.engine.processing.submission import TRACE_HEADERS
from headway.errors import HeadwayError

STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
KEEP_ALIVE_S = 1, 10  # the time between them is the hold's, within these bounds
MAX_EVENTS_IN_A_WRITE = 64  # a write costs more than an event, but only a write notices a slow reader
MAX_BYTES_IN_A_WRITE = 2**18  # each is copied a few times, on the event loop


def model_router(adapter_type: type[BaseAdapter], model: ServedModel, stream_hold_s: float) -> APIRouter:
    async def answer(body: ScheduledRequest, request: Request) -> Response:
        caller, entry = caller_of(request), log_entry_of(request.scope)
        adapter = await work_for(request, partial(adapter_type.from_body, body, model, caller, entry))
        if isinstance(adapter, Adapter):
            return GenerationResponse(model, adapter, stream_hold_s)
        return WholeResponse(model, adapter)

    answer.__annotations__["body"] = adapter_type.body_type  # where FastAPI and `JsonRoute` look for the schema
    router = APIRouter(route_class=JsonRoute)
    for path in (adapter_type.path, *adapter_type.other_paths):
        router.post(path, name=adapter_type.operation)(answer)
    return router


def caller_of(request: Request) -> Caller:
    priority, trace_headers = request.headers.get(PRIORITY_HEADER), _trace_headers_of(request)
    return Caller(
        key_of(request), label_of(request), priority, request.state.arrival_s, trace_headers, request.headers.raw
    )


def _trace_headers_of(request: Request) -> dict[str, str]:
    """A header that is repeated counts as one list, which is valid only for `tracestate`."""
    return {name: ",".join(values) for name in TRACE_HEADERS if (values := request.headers.getlist(name))}


class WholeResponse(Response):
    """Submits a request, and sends its reply once that is whole. A client that hangs up aborts the request."""

    def __init__(self, model: ServedModel, adapter: BaseAdapter) -> None:
        super().__init__()
        self._model = model
        self._adapter = adapter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._entry = log_entry_of(scope)
        with self._model.submit(self._adapter.submission, self._entry) as self._request:
            replying = asyncio.create_task(self._reply(scope, receive, send))
            listening = asyncio.create_task(wait_for_hang_up(receive))
            try:
                await asyncio.wait([replying, listening], return_when=asyncio.FIRST_COMPLETED)
            finally:
                listening.cancel()
                hung_up = replying.cancel()
        if not hung_up:
            replying.result()

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._send_outputs(send)
        except HeadwayError as error:
            await self._fail(describe(error), scope, receive, send)
        except Exception as error:
            await self._fail(describe_fault(error, self._entry), scope, receive, send)

    async def _send_outputs(self, send: Send) -> None:
        reply = await self._adapter.whole_reply(self._request)
        headers = self._scheduling_headers(self._request.summary)
        await _begin(send, headers | {"Content-Length": str(len(reply)), "Content-Type": "application/json"})
        for start in range(0, len(reply), MAX_BYTES_IN_A_WRITE):
            end = start + MAX_BYTES_IN_A_WRITE
            if start:
                await asyncio.sleep(0)
            await send({"type": "http.response.body", "body": reply[start:end], "more_body": end < len(reply)})

    async def _fail(self, failure: ErrorInfo, scope: Scope, receive: Receive, send: Send) -> None:
        await failure.response_to(scope)(scope, receive, send)

    def _scheduling_headers(self, output: RequestOutput | RequestSummary | None) -> dict[str, str]:
        if not output:
            return {"X-Headway-Priority": str(self._request.priority)}
        return {"X-Headway-Priority": str(output.priority), "X-Headway-Queue-Ms": f"{output.queue_ms:.1f}"}


class GenerationResponse(WholeResponse):
    """Sends a generated reply, whole or streamed.

    Nothing is sent before the first token, so an error up to then gets its own status code. A stream that has waited
    for `hold_s` begins all the same, so that no proxy or client takes it for dead.
    """

    _adapter: Adapter

    def __init__(self, model: ServedModel, adapter: Adapter, hold_s: float) -> None:
        super().__init__(model, adapter)
        self._hold_s = hold_s
        self._last_sent_s: float | None = None

    async def _send_outputs(self, send: Send) -> None:
        if self._adapter.submission.targets.streamed:
            await self._send_stream(send)
        else:
            await super()._send_outputs(send)

    async def _fail(self, failure: ErrorInfo, scope: Scope, receive: Receive, send: Send) -> None:
        if self._last_sent_s is None:
            await super()._fail(failure, scope, receive, send)
            return
        failure.note_in(self._entry)
        try:
            error_event = self._adapter.encode(self._adapter.error_event(failure))
        except Exception:  # the adapter may be what is broken
            error_event = event(failure.body())
        await self._send_to_stream(error_event + self._adapter.end_of_stream, send, is_last=True)

    async def _send_stream(self, send: Send) -> None:
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            events: list[bytes] = []
            size_so_far = 0
            async for output in self._request:
                size = size_of(output)
                size_so_far += size
                # A response's last events repeat all of it.
                size = size_so_far if output.finish_reason else size
                events += await work_on_reply(self._request, size, partial(self._events, output))
                if len(events) >= MAX_EVENTS_IN_A_WRITE or not self._request.stream.has_due:
                    await self._send_to_stream(b"".join(events), send, output)
                    events = []
        finally:
            keeping_alive.cancel()
        await self._send_to_stream(await self._adapter.ending(self._request), send, is_last=True)

    def _events(self, output: RequestOutput) -> list[bytes]:
        return list(map(self._adapter.encode, self._adapter.events(output, self._request.summary)))

    async def _keep_alive(self, send: Send) -> None:
        period_s = min(max(self._hold_s, KEEP_ALIVE_S[0]), KEEP_ALIVE_S[1])
        if self._request.tokenizing:  # so that a bad prompt gets its 400, however short the hold
            await asyncio.wait([self._request.tokenizing], timeout=period_s)
        while True:
            held_until_s = self._adapter.submission.arrival_s + self._hold_s
            due_in_s = (held_until_s if self._last_sent_s is None else self._last_sent_s + period_s) - time.monotonic()
            if due_in_s > 0:
                await asyncio.sleep(min(due_in_s, period_s))
            else:
                await self._send_to_stream(self._adapter.keep_alive, send)

    async def _send_to_stream(
        self, body: bytes, send: Send, output: RequestOutput | None = None, *, is_last: bool = False
    ) -> None:
        if self._last_sent_s is None:
            self._last_sent_s = time.monotonic()
            await _begin(send, self._scheduling_headers(output) | STREAM_HEADERS)
        if body or is_last:
            self._last_sent_s = time.monotonic()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})


async def _begin(send: Send, headers: dict[str, str]) -> None:
    raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
