"""Sends one request's outputs to its client, whole or streamed, for as long as the client listens."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from headway.api.errors import describe
from headway.api.formats import Json, ReplyFormat
from headway.api.wire import END_OF_STREAM, JsonResponse, event
from headway.engine.outputs import RequestOutput
from headway.errors import HeadwayError

logger = logging.getLogger(__name__)


class Reply(Response):
    """Nothing is sent before the first token, so an error up to then gets its own status code."""

    def __init__(
        self, outputs: AsyncGenerator[RequestOutput, None], form: ReplyFormat, *, stream: bool, label: str | None
    ) -> None:
        super().__init__()
        self._outputs = outputs
        self._form = form
        self._stream = stream
        self._name = form.id if label is None else f"{form.id} (X-Request-Id {label[:200]!a})"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replying = asyncio.create_task(self._reply(scope, receive, send))
        listening = asyncio.create_task(_wait_for_hang_up(receive))
        try:
            await asyncio.wait([replying, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            hung_up = replying.cancel()
        if hung_up:
            logger.info("%s: the client hung up", self._name)
        else:
            replying.result()

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._outputs) as outputs:  # closing them aborts the request
            first = await anext(outputs)
            headers = {"X-Headway-Priority": str(first.priority), "X-Headway-Queue-Ms": f"{first.queue_ms:.1f}"}
            if self._stream:
                await self._send_stream(first, headers, send)
            else:
                whole = RequestOutput.join([first, *[output async for output in outputs]])
                self._log(whole)
                await JsonResponse(self._form.whole(whole), headers=headers)(scope, receive, send)

    async def _send_stream(self, output: RequestOutput, headers: dict[str, str], send: Send) -> None:
        async def send_events(events: Iterable[Json]) -> None:
            if body := b"".join(map(event, events)):
                await send({"type": "http.response.body", "body": body, "more_body": True})

        headers |= {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        await send_events(self._form.opening_events() + self._form.events(output))
        try:
            while not output.finish_reason:
                output = await anext(self._outputs)
                await send_events(self._form.events(output))
            self._log(output)
        except HeadwayError as error:
            await send_events([describe(error).body()])
        await send({"type": "http.response.body", "body": END_OF_STREAM})

    def _log(self, last: RequestOutput) -> None:
        logger.info(
            "%s: priority %d, %d tokens in, %d out (%s), first after %.0f ms, %d preemptions",
            self._name,
            last.priority,
            last.prompt_tokens,
            last.completion_tokens,
            last.finish_reason,
            last.ttft_ms,
            last.preemptions,
        )


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
