"""The routes under /v1/responses: creating a response, and reading, cancelling and deleting a stored one."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from headway.api.generation.adapter import ServedModel
from headway.api.generation.routes import STREAM_HEADERS, GenerationResponse, caller_of
from headway.api.http.bodies import JsonRoute, standing_of, unless_hung_up, work_for, work_on_body
from headway.api.http.forms import refuse_other_sites
from headway.api.http.middleware import key_of
from headway.api.http.request_log import log_entry_of
from headway.api.http.wire import JsonResponse, encode_json
from headway.api.openai.responses.adapter import ResponsesAdapter
from headway.api.openai.responses.request import ResponsesRequest
from headway.api.openai.responses.stored.adapter import BackgroundAdapter, StoringAdapter
from headway.api.openai.responses.stored.background import BackgroundRunner
from headway.api.openai.responses.stored.inputs import InputLoader, decode_items, decode_response
from headway.errors import InvalidRequestError
from headway.store import responses
from headway.store.database import Store
from headway.store.paging import StoredRow
from headway.store.response_tables import responses as table

MAX_PAGE_SIZE = 100
LOST = {"code": "server_error", "message": "Its server stopped, or lost the store, before the response had ended."}


class ResponseRoutes:
    def __init__(self, model: ServedModel, stream_hold_s: float) -> None:
        self._model = model
        self._stream_hold_s = stream_hold_s
        self._background = BackgroundRunner(model)
        self.router = APIRouter(route_class=JsonRoute)
        self.router.post(ResponsesAdapter.path)(self.create_response)
        self.router.get("/v1/responses/{id}")(self.retrieve_response)
        self.router.get("/v1/responses/{id}/input_items")(self.list_input_items)
        self.router.post("/v1/responses/{id}/cancel")(self.cancel_response)
        self.router.delete("/v1/responses/{id}")(self.delete_response)

    async def create_response(self, body: ResponsesRequest, request: Request) -> Response:
        adapter_type, entry = ResponsesAdapter, log_entry_of(request.scope)
        if self._model.settings.enable_response_store:
            adapter_type = BackgroundAdapter if body.background else StoringAdapter
            if body.store:  # so that it isn't generated in vain
                await self._store.require_room(0, "The response")
            loader = InputLoader(self._store, _owner_of(request), standing_of(request))
            body = await unless_hung_up(request, loader.completed(body))
            request.state.body_bytes += loader.loaded_bytes  # which decides whether work on it needs a thread
        adapter = await work_for(request, partial(adapter_type.from_body, body, self._model, caller_of(request), entry))
        if not isinstance(adapter, BackgroundAdapter):
            return GenerationResponse(self._model, adapter, self._stream_hold_s)
        response, reply = await unless_hung_up(request, self._background.start(adapter, entry))
        headers = {"X-Headway-Priority": str(response.request.priority)}
        if body.stream:
            return StreamingResponse(response.stream(reply), headers=headers | STREAM_HEADERS)
        return Response(reply, headers=headers, media_type=JsonResponse.media_type)

    async def retrieve_response(self, request: Request, id: str, stream: bool = False) -> Response:
        if stream:
            message = "A stored response can't be streamed again. Ask for it without stream, until it has ended."
            raise InvalidRequestError(message, "stream", "unsupported_parameter")
        return await _reply(request, await self._store.read(responses.find, id, _owner_of(request), table.c.body))

    async def list_input_items(
        self,
        request: Request,
        id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        stored = (await self._store.read(responses.find, id, _owner_of(request), table.c.input_items)).input_items
        page = partial(_page_of_items, stored, after, limit, newest=order == "desc")
        return await work_on_body(len(stored), page, standing_of(request))

    async def cancel_response(self, request: Request, id: str) -> Response:
        """Cancelling one that has ended changes nothing."""
        refuse_other_sites(request, self._model.settings.allowed_origins)
        record = await self._store.write(responses.cancel, id, _owner_of(request))
        self._background.stop(id)
        return await _reply(request, record)

    async def delete_response(self, request: Request, id: str) -> Response:
        await self._store.write(responses.remove, id, _owner_of(request))
        self._background.stop(id)
        return JsonResponse({"id": id, "object": "response", "deleted": True})

    @property
    def _store(self) -> Store:
        if not self._model.settings.enable_response_store:
            message = "This server stores no responses: it runs without --enable-response-store."
            raise InvalidRequestError(message, None, "store_disabled")
        return self._model.store


def _owner_of(request: Request) -> str:
    """Even an admin reads only its own conversations."""
    return key_of(request).tenant.name


async def _reply(request: Request, record: StoredRow) -> Response:
    body = record.body
    if record.status not in ("completed", "incomplete", "failed"):  # then only the row's status is up to date
        news = {"status": "failed", "error": LOST} if record.status == responses.LOST else {"status": record.status}
        body = await work_on_body(
            len(body), lambda: encode_json(decode_response(record.body) | news), standing_of(request)
        )
    return Response(body, media_type=JsonResponse.media_type)


def _page_of_items(stored: bytes, after: str | None, limit: int, *, newest: bool) -> Response:
    items = decode_items(stored)[:: -1 if newest else 1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise InvalidRequestError(f"after must be an id from the list, not {after!r:.100}.", "after")
    start = ids.index(after) + 1 if after else 0
    page, has_more = items[start : start + limit], start + limit < len(items)
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return JsonResponse({"object": "list", "data": page, **ends, "has_more": has_more})
