"""What the routes for files and batches share: their lists, their lifetimes and their place among other work."""

from collections.abc import Callable
from functools import partial

from fastapi import Request, Response

from headway.api.http.bodies import standing_of
from headway.api.http.middleware import key_of
from headway.api.http.wire import Json, JsonResponse
from headway.priority_executor import Standing, executor
from headway.store.paging import Page, Record

BULK_PRIORITY = 10  # a batch's default, and that of moving files in and out
LIFETIMES_S = range(3600, 30 * 86_400 + 1)  # of a file. The longest is the default
CHARACTERS_PER_RECORD = 20  # writing one out takes about as long as tokenizing so many


def bulk_standing(request: Request) -> Standing:
    key = key_of(request)
    return Standing(max(BULK_PRIORITY, key.best_priority), key.tenant)


async def list_response(request: Request, page: Page, to_object: Callable[[Record], Json]) -> Response:
    records = page.records
    content = {
        "object": "list",
        "data": [partial(to_object, record) for record in records],
        "first_id": records[0].id if records else None,
        "last_id": records[-1].id if records else None,
        "has_more": page.has_more,
    }
    return await executor().run(
        standing_of(request), partial(JsonResponse, content), len(records) * CHARACTERS_PER_RECORD
    )
