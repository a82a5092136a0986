"""The route that reports each API key's usage."""

from datetime import UTC, date, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from headway.api.generation.adapter import ServedModel
from headway.api.http.middleware import key_of
from headway.api.http.pages import page_response
from headway.api.http.wire import Json
from headway.errors import InvalidRequestError
from headway.store import usage
from headway.store.paging import StoredRow

DEFAULT_DAYS = 30
PAGE_SIZE = 10_000


def usage_router(model: ServedModel) -> APIRouter:
    router = APIRouter()

    @router.get("/usage")
    async def show_usage(
        request: Request,
        start: date | None = None,
        end: date | None = None,
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    ) -> Response:
        """Rows by day (UTC), key and priority, from `start` to `end` inclusive."""
        end = end or max(datetime.now(UTC).date(), start or date.min)
        start = start or end - min(timedelta(DEFAULT_DAYS - 1), end - date.min)
        if start > end:
            raise InvalidRequestError(f"start is {start}, which is after end, {end}.", "start")
        await model.usage.save()  # so that a client finds the request that it has just made
        page = await model.store.read(usage.between, key_of(request).viewer, start, end, offset, PAGE_SIZE)
        days = {"start": start.isoformat(), "end": end.isoformat()}
        return await page_response(request, page.records, _entry, has_more=page.has_more, **days)

    return router


def _entry(row: StoredRow) -> Json:
    counts = {name: getattr(row, name) for name in usage.Usage._fields}
    return {"day": row.day.isoformat(), "key": row.owner or None, "priority": row.priority, **counts}
