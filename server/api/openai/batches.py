"""OpenAI's Batch API. The routes only read and write the store, and `headway.batch.worker` does the rest."""

import re
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from headway.api.generation.adapter import ServedModel
from headway.api.http.bodies import JsonRoute
from headway.api.http.forms import refuse_other_sites
from headway.api.http.middleware import key_of
from headway.api.http.schema import ClosedBody, Priority, PriorityChange
from headway.api.http.wire import Json, JsonResponse
from headway.api.openai.stored import BULK_PRIORITY, ENDPOINTS, LIFETIMES_S, list_response, obstacle_to
from headway.errors import InvalidRequestError
from headway.store import batches, files
from headway.store.paging import StoredRow

WINDOW = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([mhd])")
UNITS_S = {"m": 60, "h": 3600, "d": 86_400}
MAX_WINDOW_DAYS = 365
MAX_PAGE_SIZE = 100
# The columns that a batch object has as they are.
PLAIN_FIELDS = (
    *("id", "status", "endpoint", "model", "priority", "input_file_id", "completion_window", "metadata"),
    *("created_at", "in_progress_at", "expires_at", "finalizing_at", "completed_at", "failed_at", "expired_at"),
    *("cancelling_at", "cancelled_at"),
)

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class ExpiresAfter(ClosedBody):
    anchor: Literal["created_at"] | None = None
    seconds: Annotated[int, Field(ge=LIFETIMES_S[0], le=LIFETIMES_S[-1])]


class BatchRequest(ClosedBody):
    input_file_id: str
    endpoint: str
    completion_window: str | None = None
    priority: Priority | None = None
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class BatchRoutes:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._store = model.store
        self._policy = model.engine.config.scheduling_policy
        self.router = APIRouter(route_class=JsonRoute)
        self.router.post("/v1/batches")(self.create_batch)
        self.router.get("/v1/batches")(self.list_batches)
        self.router.get("/v1/batches/{id}")(self.retrieve_batch)
        self.router.patch("/v1/batches/{id}")(self.reprioritise_batch)
        self.router.post("/v1/batches/{id}/cancel")(self.cancel_batch)

    async def create_batch(self, request: Request, body: BatchRequest) -> Response:
        key, window = key_of(request), "24h" if body.completion_window is None else body.completion_window
        if body.endpoint not in ENDPOINTS:
            known = ", ".join(ENDPOINTS)
            raise InvalidRequestError(f"endpoint must be one of {known}, not {body.endpoint!r:.80}.", "endpoint")
        window_s = _seconds_in(window)
        default = BULK_PRIORITY if self._policy == "priority" else 0
        batch = batches.NewBatch(
            owner=key.tenant.name,
            endpoint=body.endpoint,
            input_file_id=body.input_file_id,
            completion_window=window,
            metadata=body.metadata,
            priority=key.priority_for(default if body.priority is None else body.priority, self._policy),
            best_priority=key.best_priority,
            model=self._model.name,
            model_version=await self._model.version(),
            adapters=self._model.adapter_names(),
            output_lifetime_s=body.output_expires_after.seconds if body.output_expires_after else LIFETIMES_S[-1],
        )
        file = await self._store.read(files.find, body.input_file_id, key.viewer)
        if file.purpose != "batch":
            raise InvalidRequestError(f"The file's purpose is {file.purpose!r}, not 'batch'.", "input_file_id")
        await self._store.require_room(file.size_bytes, "The batch's own copy of the file")
        return await self._changed(await self._store.grow(batches.create, batch, window_s, key.viewer))

    async def list_batches(
        self, request: Request, after: str | None = None, limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 20
    ) -> Response:
        page = await self._store.read(batches.page, key_of(request).viewer, after, limit)
        waits = {batch.id: await self._waiting_for(batch) for batch in page.records}
        return await list_response(request, page, lambda batch: _batch_object(batch, waits[batch.id]))

    async def retrieve_batch(self, request: Request, id: str) -> Response:
        return await self._reply(await self._store.read(batches.find, id, key_of(request).viewer))

    async def reprioritise_batch(self, request: Request, id: str, body: PriorityChange) -> Response:
        key = key_of(request)
        priority = key.priority_for(body.priority, self._policy)
        return await self._changed(await self._store.write(batches.reprioritise, id, key.viewer, priority))

    async def cancel_batch(self, request: Request, id: str) -> Response:
        refuse_other_sites(request, self._model.settings.allowed_origins)
        return await self._changed(await self._store.write(batches.cancel, id, key_of(request).viewer))

    async def _changed(self, batch: StoredRow) -> Response:
        self._store.announce()
        return await self._reply(batch)

    async def _reply(self, batch: StoredRow) -> Response:
        return JsonResponse(_batch_object(batch, await self._waiting_for(batch)))

    async def _waiting_for(self, batch: StoredRow) -> str | None:
        if batch.status not in batches.ACTIVE or self._model.engine.status in ("loading", "stopped"):
            return None
        if self._store.is_full:
            return "Room in the store, which is full."
        return await obstacle_to(batch, self._model)


def _seconds_in(window: str) -> int:
    found = WINDOW.fullmatch(window)
    if not found or not 1 <= (seconds := round(float(found[1]) * UNITS_S[found[2]])) <= MAX_WINDOW_DAYS * UNITS_S["d"]:
        raise InvalidRequestError(
            f"completion_window must be like 90m, 24h or 7d, up to {MAX_WINDOW_DAYS}d, not {window!r:.80}.",
            "completion_window",
        )
    return seconds


def _batch_object(batch: StoredRow, waiting_for: str | None) -> Json:
    has_ended = batch.status not in batches.OPEN
    return {
        "object": "batch",
        **{name: getattr(batch, name) for name in PLAIN_FIELDS},
        "output_file_id": batch.output_file_id if has_ended and batch.completed else None,
        "error_file_id": batch.error_file_id if has_ended and batch.failed else None,
        "errors": batch.errors and {"object": "list", "data": batch.errors},
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": {
            "input_tokens": batch.prompt_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.prompt_tokens + batch.output_tokens,
        },
        "key": batch.owner or None,
        "estimated_end_at": batches.estimated_end_at(batch),
        "waiting_for": waiting_for,
    }
