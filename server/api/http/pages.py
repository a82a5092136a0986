"""The reply for a page of a list, which may be too long to write out on the event loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from fastapi import Request, Response

from headway.api.http.bodies import standing_of
from headway.api.http.wire import Json, JsonResponse
from headway.priority_executor import executor

CHARACTERS_PER_ENTRY = 20  # writing one out takes about as long as tokenizing so many

T = TypeVar("T")


async def page_response(
    request: Request, entries: Sequence[T], to_object: Callable[[T], Json], **others: object
) -> Response:
    content = {"object": "list", "data": [partial(to_object, entry) for entry in entries], **others}
    return await executor().run(
        standing_of(request), partial(JsonResponse, content), len(entries) * CHARACTERS_PER_ENTRY
    )
