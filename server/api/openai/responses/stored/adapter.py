"""The adapter of a server that stores responses."""

import asyncio
import functools
import logging
from collections.abc import Iterator

from headway.api.generation.adapter import ServedModel, size_of, work_on_reply
from headway.api.http.errors import ErrorInfo
from headway.api.http.wire import Json, encode_json
from headway.api.openai.responses.adapter import ResponsesAdapter
from headway.api.openai.responses.request import ResponsesRequest
from headway.api.openai.responses.stored.inputs import encode_items
from headway.engine.client import RequestState
from headway.engine.processing.outputs import RequestOutput, RequestSummary
from headway.engine.processing.submission import Submission
from headway.errors import InvalidRequestError, StoreError, StoreFullError
from headway.store import responses, space

logger = logging.getLogger(__name__)

UNASKED_WAIT_S = 5  # for the store, if the request didn't itself ask to be stored
MAX_RESPONSE_BYTES = 64 << 20
MAX_SHARE_OF_THE_STORE = 0.5  # they pile up unasked, and must not pause batches


class StoringAdapter(ResponsesAdapter):
    """Stores the response before its end is sent, so that the client can refer to it at once.

    Its body must have come through an `InputLoader`.
    """

    def __init__(self, body: ResponsesRequest, model: ServedModel, submission: Submission) -> None:
        super().__init__(body, model, submission)
        self.ttl_s = 3600 * model.settings.response_ttl_hours
        self._is_asked = bool(body.store or body.background)
        self._settings["store"] = body.store is not False
        self._input_items = encode_items(body.input, self.id) if self._settings["store"] else b""
        self._size = 0

    def events(self, output: RequestOutput, summary: RequestSummary | None) -> list[Json]:
        self._size += size_of(output)
        return super().events(output, summary)

    async def whole_reply(self, request: RequestState) -> bytes:
        reply = await super().whole_reply(request)
        return reply if await self._keep(reply) else await self.encoded_response(request)

    async def ending(self, request: RequestState) -> bytes:
        if self._settings["store"]:
            await self._keep(await self.encoded_response(request))
        return await self.encoded_last_event(request) + self.end_of_stream

    async def encoded_response(self, request: RequestState) -> bytes:
        summary = request.summary
        assert summary
        return await work_on_reply(request, self._size, lambda: encode_json(self.whole(summary)))

    async def encoded_last_event(self, request: RequestState) -> bytes:
        summary = request.summary
        assert summary
        return await work_on_reply(request, self._size, lambda: self._numbered_event(self._last_event(summary)))

    def _check_storage(self, body: ResponsesRequest) -> None:
        if body.background and body.store is False:
            raise InvalidRequestError("A background response must be stored: leave out store: false.", "store")

    def _events_at_the_end(self, summary: RequestSummary) -> Iterator[Json]:
        """`ending` sends the last event."""
        yield from ()

    async def _keep(self, reply: bytes) -> bool:
        """Returns whether what the reply says of `store` is true. If not, the next one says otherwise."""
        if self._is_asked:
            await self._add(self.status, reply)
        elif self._settings["store"]:
            self._settings["store"] = await self._try_to_add(reply)
            return bool(self._settings["store"])
        return True

    async def _try_to_add(self, reply: bytes) -> bool:
        if not self._model.store.is_up:
            return False
        try:
            async with asyncio.timeout(UNASKED_WAIT_S):
                await self._add(self.status, reply)
        except (StoreError, InvalidRequestError, TimeoutError) as error:
            _log_once(type(error).__name__)
            return False
        return True

    async def _add(self, status: str, body: bytes, worker_id: str | None = None) -> None:
        store, owner = self._model.store, self.submission.tenant.name
        size_bytes = responses.stored_bytes(checked_response(body), self._input_items)
        await store.require_room(size_bytes, "The response")
        if await store.read(space.response_bytes) + size_bytes > store.max_bytes * MAX_SHARE_OF_THE_STORE:
            raise StoreFullError("Responses take half of --max-store-bytes. Delete some, or wait until they expire.")
        await store.grow(responses.add, self.id, owner, status, body, self._input_items, self.ttl_s, worker_id)


class BackgroundAdapter(StoringAdapter):
    """Its response is stored as soon as it is accepted."""

    opening_events = ("in_progress",)

    def __init__(self, body: ResponsesRequest, model: ServedModel, submission: Submission) -> None:
        super().__init__(body, model, submission)
        self._settings["background"] = True

    async def accept(self, worker_id: str) -> bytes:
        """Returns the reply to the request: the queued response, or a stream's first events."""
        response = self._response("queued")
        await self._add("queued", body := encode_json(response), worker_id)
        self._input_items = b""  # they needn't wait in memory
        if not self.submission.targets.streamed:
            return body
        stages = ({"type": f"response.{stage}", "response": response} for stage in ("created", "queued"))
        return b"".join(map(self._numbered_event, stages))

    def cut_short(self, failure: ErrorInfo) -> tuple[str, bytes]:
        """The status and the response to store."""
        response = self._response("cancelled") if failure.code == "request_cancelled" else self._failed(failure.body())
        return response["status"], encode_json(response | {"output": []})


@functools.cache
def _log_once(cause: str) -> None:
    logger.warning("Answering without storing the response, after a %s. This is logged only once", cause)


def checked_response(body: bytes) -> bytes:
    if len(body) > MAX_RESPONSE_BYTES:
        raise InvalidRequestError(f"A stored response may have at most {MAX_RESPONSE_BYTES >> 20} MiB.", "store")
    return body
