"""What the routes for files and batches share with each other, and with the worker that runs the batches."""

from collections.abc import Callable

from fastapi import Request, Response

from headway.api.generation.adapter import ServedModel
from headway.api.generation.paths import EMBEDDING_PATHS, SCORING_PATHS
from headway.api.http.pages import page_response
from headway.api.http.wire import Json
from headway.store.paging import Page, StoredRow

BULK_PRIORITY = 10  # a batch's default, and that of moving files in and out
LIFETIMES_S = range(3600, 30 * 86_400 + 1)  # of a file. The longest is the default
# Those that a batch may use.
ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", *EMBEDDING_PATHS, *SCORING_PATHS)


async def list_response(request: Request, page: Page, to_object: Callable[[StoredRow], Json]) -> Response:
    ids = [record.id for record in page.records] or [None]
    return await page_response(
        request, page.records, to_object, first_id=ids[0], last_id=ids[-1], has_more=page.has_more
    )


async def obstacle_to(batch: StoredRow, model: ServedModel) -> str | None:
    """What this server lacks to answer the batch, if anything."""
    if (batch.model, batch.model_version) != (model.name, version := await model.version()):
        return f"A server of {batch.model} ({batch.model_version}). This one has {model.name} ({version})."
    if batch.status == "in_progress" and (missing := set(batch.adapters).difference(model.adapter_names())):
        return f"A server with the LoRA adapter {min(missing)}."
    return None
