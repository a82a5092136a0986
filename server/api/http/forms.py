"""Reads a multipart upload into a temporary file, and keeps other sites' pages from posting to routes without JSON."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from fastapi import Request
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

from headway.api.http.bodies import allow_body
from headway.errors import InvalidRequestError, StoreFullError
from headway.throttling import empty, throttled

MAX_FIELDS = 20
MAX_FIELD_BYTES = 2**12


@asynccontextmanager
async def read_form(request: Request, max_bytes: int, priority: int) -> AsyncIterator[FormData]:
    """A form with at most one file, which is gone after the block. `max_bytes` limits the whole body."""
    content_type = request.headers.get("Content-Type", "")
    if content_type.partition(";")[0].strip().lower() != "multipart/form-data":
        raise InvalidRequestError(f"The Content-Type header must be multipart/form-data, not {content_type!r:.80}.")
    allow_body(request, max_bytes)
    pieces = throttled(priority, request.stream())
    parser = MultiPartParser(request.headers, pieces, max_files=1, max_fields=MAX_FIELDS, max_part_size=MAX_FIELD_BYTES)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise InvalidRequestError(f"The form can't be read. {error.message}") from None
    except OSError as error:
        raise StoreFullError(f"The server's temporary folder can't hold the upload: {error.strerror}.") from None
    try:
        yield form
        for upload in form.values():
            if isinstance(upload, UploadFile):
                await empty(priority, upload.file)
    finally:
        await form.close()


def refuse_other_sites(request: Request, allowed_origins: Collection[str]) -> None:
    """Any page can make a browser post a form to localhost. It can't add a key or send JSON without our leave."""
    origin, headers = request.headers.get("Origin"), request.headers
    if origin is None or "Authorization" in headers or {"*", origin} & set(allowed_origins):
        return
    # Browsers send the first header only over HTTPS and to localhost, and a proxy may have changed the second.
    if headers.get("Sec-Fetch-Site") != "same-origin" and origin.partition("://")[2] != headers.get("Host"):
        raise HTTPException(403, "A page of another site may not do this, unless --allowed-origins names it")
