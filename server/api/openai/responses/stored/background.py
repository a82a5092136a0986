"""Runs background responses, which outlive the HTTP requests that started them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from functools import partial
from itertools import islice

from headway.api.generation.adapter import ServedModel, size_of, work_on_reply
from headway.api.generation.routes import KEEP_ALIVE_S
from headway.api.http.errors import ErrorInfo, describe
from headway.api.http.request_log import RequestLogEntry
from headway.api.openai.responses.stored.adapter import BackgroundAdapter, checked_response
from headway.engine.client import RequestState
from headway.engine.processing.outputs import RequestOutput
from headway.errors import HeadwayError, RequestCancelledError, StoreError, whereabouts
from headway.store import responses, workers
from headway.store.tables import new_id

logger = logging.getLogger(__name__)

CHECK_IN_S = 1  # the longest that another server's cancellation waits
TRIES_TO_FINISH = workers.LEASE_S // CHECK_IN_S  # for as long as the lease may last
MAX_IDS_IN_A_QUERY = 1000
CANCELLED = "The response was cancelled, deleted or given up."


class BackgroundResponse:
    """One submitted request, and the events for its client, for as long as that listens."""

    def __init__(self, adapter: BackgroundAdapter, request: RequestState) -> None:
        self.adapter = adapter
        self.request = request
        self.is_stored = False
        self.is_queued_in_store = True
        self._events: asyncio.Queue[bytes] | None = asyncio.Queue() if adapter.submission.targets.streamed else None

    async def stream(self, opening: bytes) -> AsyncIterator[bytes]:
        events = self._events
        assert events
        try:
            chunk = opening
            while chunk:
                yield chunk
                try:
                    chunk = await asyncio.wait_for(events.get(), KEEP_ALIVE_S[1])
                except TimeoutError:
                    chunk = self.adapter.keep_alive
        finally:
            self._events = None

    async def generate(self) -> bytes:
        """Returns the finished response."""
        size_so_far = 0
        async for output in self.request:
            size_so_far += size_of(output)
            size = size_so_far if output.finish_reason else size_of(output)  # the last events repeat their item
            self._send(await work_on_reply(self.request, size, partial(self._encoded_events, output)))
        return checked_response(await self.adapter.encoded_response(self.request))

    async def end_stream(self, failure: ErrorInfo | None) -> None:
        if events := self._events:
            adapter = self.adapter
            try:
                if failure:
                    self._send(adapter.encode(adapter.error_event(failure)) + adapter.end_of_stream)
                else:
                    self._send(await adapter.encoded_last_event(self.request) + adapter.end_of_stream)
            finally:
                events.put_nowait(b"")

    def _encoded_events(self, output: RequestOutput) -> bytes:
        events = self.adapter.events(output, None)
        return b"".join(map(self.adapter.encode, events)) if self._events else b""

    def _send(self, chunk: bytes) -> None:
        if self._events and chunk:
            self._events.put_nowait(chunk)


class BackgroundRunner:
    """This server's background responses. While there are any, it renews its lease and looks for cancellations."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._store = model.store
        self._worker_id = new_id("worker_")
        self._running: dict[str, BackgroundResponse] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._checking_in: asyncio.Task[None] | None = None

    async def start(self, adapter: BackgroundAdapter, entry: RequestLogEntry) -> tuple[BackgroundResponse, bytes]:
        """Returns it with the reply once it is admitted and stored, so that a refusal gets its own status code."""
        with contextlib.ExitStack() as stack:
            request = stack.enter_context(self._model.submit(adapter.submission, entry))
            if request.tokenizing:
                await asyncio.wait([request.tokenizing])
            if request.error:
                raise request.error
            # It is listed first, or else a check-in that finds its new row would give it up.
            response = self._running[adapter.id] = BackgroundResponse(adapter, request)
            stack.callback(self._running.pop, adapter.id)
            reply = await adapter.accept(self._worker_id)
            response.is_stored = True
            self._tasks.add(task := asyncio.create_task(self._run(response, stack.pop_all())))
            task.add_done_callback(self._tasks.discard)
        if not self._checking_in or self._checking_in.done():
            self._checking_in = asyncio.create_task(self._check_in_regularly())
        return response, reply

    def stop(self, id: str) -> None:
        """Stops a response if this server runs it."""
        if response := self._running.get(id):
            self._model.engine.cancel(response.request, CANCELLED)

    async def _run(self, response: BackgroundResponse, submitted: contextlib.ExitStack) -> None:
        """The request is released last, since a server that shuts down waits for that."""
        with submitted:
            try:
                body = await response.generate()
                status, failure = response.adapter.status, None
            except Exception as error:
                if not isinstance(error, HeadwayError):
                    logger.error("A fault in the background response %s: %s", response.adapter.id, whereabouts(error))
                status, body = response.adapter.cut_short(failure := describe(error))
            try:
                if not await self._finish(response.adapter, status, body):
                    failure = failure or describe(RequestCancelledError(CANCELLED))
            except StoreError as error:
                failure = describe(error)
            await response.end_stream(failure)

    async def _finish(self, adapter: BackgroundAdapter, status: str, body: bytes) -> bool:
        async def finish() -> bool:
            return await self._store.grow(responses.finish, adapter.id, self._worker_id, status, body, adapter.ttl_s)

        for _ in range(TRIES_TO_FINISH - 1):
            with contextlib.suppress(StoreError):
                return await finish()
            await asyncio.sleep(CHECK_IN_S)
        return await finish()

    async def _check_in_regularly(self) -> None:
        while self._running:
            await asyncio.sleep(CHECK_IN_S)
            with contextlib.suppress(StoreError):  # the store logs it
                await self._check_in()

    async def _check_in(self) -> None:
        stored = {id: each for id, each in self._running.items() if each.is_stored}
        started = (id for id, each in stored.items() if each.is_queued_in_store and each.request.started)
        started_ids = list(islice(started, MAX_IDS_IN_A_QUERY))
        wanted = await self._store.write(responses.check_in, self._worker_id, started_ids)
        for id in started_ids:
            stored[id].is_queued_in_store = False
        for id in stored.keys() - wanted:
            self.stop(id)
        # Those whose end we couldn't store would otherwise seem to run for as long as any other does.
        if unfinished := list(islice(wanted - self._running.keys(), MAX_IDS_IN_A_QUERY)):
            await self._store.write(responses.give_up, unfinished)
