"""The routes that show the queue and change it."""

import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.exceptions import HTTPException

from headway.api.generation.adapter import ServedModel
from headway.api.http.bodies import JsonRoute
from headway.api.http.keys import ApiKey
from headway.api.http.middleware import key_of
from headway.api.http.schema import PriorityChange
from headway.api.http.wire import Json, JsonResponse
from headway.engine.client import RequestState
from headway.errors import InvalidRequestError
from headway.scheduling.listing import QueueEntry

MAX_PAGE_SIZE = 1000


@dataclass
class Filters:
    request_id: str | None = None  # the X-Request-Id that the requests were sent with
    key: str | None = None  # an API key's name


async def filters_of(request: Request, request_id: str | None = None, key: str | None = None) -> Filters:
    # A parameter that we passed over would widen what is cancelled.
    known = ("request_id", "key", "offset", "limit") if request.method == "GET" else ("request_id", "key")
    for name in request.query_params:
        if name not in known:
            raise InvalidRequestError(f"Unknown query parameter {name!r:.80}. The known ones are {', '.join(known)}.")
        if len(request.query_params.getlist(name)) > 1:
            raise InvalidRequestError(f"The query parameter {name} may be given only once.", name)
    return Filters(request_id, key)


Filtered = Annotated[Filters, Depends(filters_of)]


class QueueRoutes:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._engine = model.engine
        self.router = APIRouter(route_class=JsonRoute)
        self.router.get("/load")(self.load)
        self.router.get("/scheduler/requests")(self.list_requests)
        self.router.patch("/scheduler/requests")(self.reprioritise_requests)
        self.router.delete("/scheduler/requests")(self.cancel_requests)
        self.router.get("/scheduler/requests/{id}")(self.retrieve_request)
        self.router.patch("/scheduler/requests/{id}")(self.reprioritise_request)
        self.router.delete("/scheduler/requests/{id}")(self.cancel_request)

    async def load(
        self, request: Request, priority: Annotated[int | None, Query(ge=-(2**31), lt=2**31)] = None
    ) -> Response:
        load, key = self._engine.load(), key_of(request)
        priority = self._applied(priority, key)
        capacity = {
            "replicas": load.replicas,
            "slots": load.slots,
            "max_queued_reqs": load.max_queued_reqs,
            "prompt_tokens_per_s": round(load.prompt_tokens_per_s, 1),
            "output_tokens_per_s": round(load.output_tokens_per_s, 1),
        }
        wait_s = self._engine.expected_wait_s(priority, key.tenant)
        forecast = {"priority": priority, "expected_wait_ms": round(1000 * wait_s, 1)}
        counts = {"running": load.running, "waiting": load.waiting, "kv_usage": load.kv_usage}
        return JsonResponse(counts | {"capacity": capacity} | forecast)

    async def list_requests(
        self,
        request: Request,
        filters: Filtered,
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 100,
    ) -> Response:
        matches = self._matching(key_of(request), filters)
        total = sum(match.unfinished for match in matches)
        page = await self._page(matches, offset, limit)
        return JsonResponse({"object": "list", "data": page, "total": total, "has_more": offset + limit < total})

    async def retrieve_request(self, request: Request, id: str) -> Response:
        if not (page := await self._page(self._named(key_of(request), id), 0, 1)):
            raise _not_found(id)
        return JsonResponse(page[0])

    async def reprioritise_requests(self, request: Request, filters: Filtered, body: PriorityChange) -> Response:
        return self._reprioritise(self._job(key_of(request), filters), body, key_of(request))

    async def reprioritise_request(self, request: Request, id: str, body: PriorityChange) -> Response:
        return self._reprioritise(self._named(key_of(request), id), body, key_of(request))

    async def cancel_requests(self, request: Request, filters: Filtered) -> Response:
        return self._cancel(self._job(key_of(request), filters))

    async def cancel_request(self, request: Request, id: str) -> Response:
        return self._cancel(self._named(key_of(request), id))

    def _reprioritise(self, matches: list[RequestState], body: PriorityChange, key: ApiKey) -> Response:
        priority = self._applied(body.priority, key)
        for match in matches:
            self._engine.reprioritise(match, priority)
        return JsonResponse(_changed(matches) | {"priority": priority})

    def _cancel(self, matches: list[RequestState]) -> Response:
        for match in matches:
            self._engine.cancel(match, "The request was cancelled through /scheduler/requests.")
        return JsonResponse(_changed(matches))

    def _applied(self, claim: int | None, key: ApiKey) -> int:
        return self._model.priority_for(key, claim)

    def _matching(self, key: ApiKey, filters: Filters) -> list[RequestState]:
        if not key.admin and filters.key not in (None, key.tenant.name):
            raise HTTPException(403, "Only an admin key may reach another key's requests")
        owner = filters.key if key.admin else key.tenant.name
        return [
            each
            for each in self._engine.requests
            if owner in (None, each.submission.tenant.name) and filters.request_id in (None, each.submission.label)
        ]

    def _job(self, key: ApiKey, filters: Filters) -> list[RequestState]:
        if not (filters.request_id or filters.key):
            raise InvalidRequestError("Say which requests: by an id in the path, by ?request_id= or by ?key=.")
        return self._matching(key, filters)

    def _named(self, key: ApiKey, name: str) -> list[RequestState]:
        if not (matches := [each for each in self._matching(key, Filters()) if each.submission.name == name]):
            raise _not_found(name)
        return matches

    async def _page(self, matches: list[RequestState], offset: int, limit: int) -> list[Json]:
        return [_entry(*each) for each in await self._engine.list_queue(matches, offset, limit)]


def _entry(request: RequestState, entry: QueueEntry) -> Json:
    submission, now_s = request.submission, time.monotonic()
    sequence = request.sequences.get(entry.sequence_id)
    return {
        "id": submission.name,
        "index": entry.sequence_id - request.id,
        "request_id": submission.label,
        "key": submission.tenant.name or None,
        "priority": request.priority,
        "replica": entry.replica,
        "position": entry.position,
        "state": entry.state,
        "reason": entry.reason,
        "age_ms": round(1000 * (now_s - submission.arrival_s), 1),
        "due_in_ms": None if entry.due_s is None else round(1000 * (entry.due_s - now_s), 1),
        "prompt_tokens": sequence.processor.request.prompt_length if sequence else None,
        "completion_tokens": sequence.processor.completion_tokens if sequence else 0,
        "preemptions": entry.preemptions,
    }


def _changed(matches: list[RequestState]) -> Json:
    return {"count": len(matches), "ids": [match.submission.name for match in matches]}


def _not_found(name: str) -> InvalidRequestError:
    return InvalidRequestError(f"No open request has the id {name!r:.100}.", "id", "request_not_found")
