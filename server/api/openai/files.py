"""OpenAI's Files API, for the input and output of batches."""

from collections import Counter
from contextlib import suppress
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import FormData, UploadFile

from headway.api.generation.adapter import ServedModel
from headway.api.http.bodies import check_body_size
from headway.api.http.forms import read_form, refuse_other_sites
from headway.api.http.middleware import key_of
from headway.api.http.wire import Json, JsonResponse
from headway.api.openai.stored import BULK_PRIORITY, LIFETIMES_S, list_response
from headway.errors import InvalidRequestError, OverloadedError, StoreError
from headway.store import files
from headway.store.paging import StoredRow
from headway.store.tables import now
from headway.text import well_formed
from headway.throttling import throttled

MAX_FILE_BYTES = 1 << 30
FORM_BYTES = 1 << 16  # what may surround the file
MAX_NAME_CHARACTERS = 1024
MAX_UPLOADS = 32  # of one key at once, since each fills a temporary file
MAX_PAGE_SIZE = 10_000
STORED_PURPOSES = ("batch", "batch_output")
UPLOAD_FIELDS = {
    "file": {"type": "string", "format": "binary"},
    "purpose": {"type": "string", "enum": ["batch"]},
    "expires_after[anchor]": {"type": "string", "enum": ["created_at"]},
    "expires_after[seconds]": {"type": "integer", "minimum": LIFETIMES_S[0], "maximum": LIFETIMES_S[-1]},
}
UPLOAD_SCHEMA = {"type": "object", "properties": UPLOAD_FIELDS, "required": ["file", "purpose"]}


class FileRoutes:
    def __init__(self, model: ServedModel) -> None:
        self._store = model.store
        self._allowed_origins = model.settings.allowed_origins
        self._uploads: Counter[str] = Counter()
        self.router = APIRouter()
        form = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": UPLOAD_SCHEMA}}}}
        self.router.post("/v1/files", openapi_extra=form)(self.upload_file)
        self.router.get("/v1/files")(self.list_files)
        self.router.get("/v1/files/{id}")(self.retrieve_file)
        self.router.get("/v1/files/{id}/content")(self.download_file)
        self.router.delete("/v1/files/{id}")(self.delete_file)

    async def upload_file(self, request: Request) -> Response:
        refuse_other_sites(request, self._allowed_origins)
        declared_bytes = max(int(request.headers.get("Content-Length", 0)) - FORM_BYTES, 0)
        check_body_size(declared_bytes, MAX_FILE_BYTES)  # before it is sent
        await self._store.require_room(declared_bytes, "The file")
        if self._uploads[owner := key_of(request).tenant.name] >= MAX_UPLOADS:
            raise OverloadedError(f"A key may have at most {MAX_UPLOADS} uploads at once.", "too_many_uploads", 5)
        self._uploads[owner] += 1
        try:
            async with read_form(request, MAX_FILE_BYTES + FORM_BYTES, BULK_PRIORITY) as form:
                file = await self._save(request, _upload_in(form), _lifetime_s_in(form))
        finally:
            self._uploads[owner] -= 1
        return JsonResponse(_file_object(file))

    async def list_files(
        self,
        request: Request,
        purpose: str | None = None,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = MAX_PAGE_SIZE,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        if purpose and purpose not in STORED_PURPOSES:
            purpose = "other"  # no file has it, and PostgreSQL refuses some text
        page = await self._store.read(files.page, key_of(request).viewer, purpose, after, limit, order == "desc")
        return await list_response(request, page, _file_object)

    async def retrieve_file(self, request: Request, id: str) -> Response:
        return JsonResponse(_file_object(await self._find(request, id)))

    async def download_file(self, request: Request, id: str) -> Response:
        file = await self._find(request, id)
        headers = {
            "Content-Length": str(file.size_bytes),  # so that a client notices if it is cut off
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
            "X-Content-Type-Options": "nosniff",
        }
        content = throttled(BULK_PRIORITY, files.content_of(self._store, file))
        return StreamingResponse(content, headers=headers, media_type="application/octet-stream")

    async def delete_file(self, request: Request, id: str) -> Response:
        file = await self._find(request, id)
        await self._store.write(files.discard, file.id)
        self._store.announce()
        return JsonResponse({"id": file.id, "object": "file", "deleted": True})

    async def _find(self, request: Request, id: str) -> StoredRow:
        return await self._store.read(files.find, id, key_of(request).viewer)

    async def _save(self, request: Request, upload: UploadFile, lifetime_s: int) -> StoredRow:
        store, size_bytes, name = self._store, upload.size or 0, well_formed(upload.filename or "")
        await store.require_room(size_bytes, "The file")
        owner, abandoned_at = key_of(request).tenant.name, now() + files.ABANDONED_AFTER_S
        id = await store.grow(files.begin, owner, "batch", name, size_bytes, abandoned_at)
        try:
            number = 0
            async for piece in throttled(BULK_PRIORITY, files.pieces_of(upload.file)):
                await store.grow(files.add_uploaded_piece, id, number := number + 1, piece)
            return await store.write(files.complete, id, lifetime_s)
        except StoreError:
            with suppress(StoreError):  # then it expires by itself
                await store.write(files.discard, id)
                store.announce()
            raise


def _upload_in(form: FormData) -> UploadFile:
    if (purpose := form.get("purpose")) != "batch":
        found = f"not {purpose!r:.80}" if isinstance(purpose, str) else "but it is missing"
        raise InvalidRequestError(
            f"purpose must be 'batch', {found}. This server has no other use for files.", "purpose"
        )
    if not isinstance(upload := form.get("file"), UploadFile):
        raise InvalidRequestError("The form must have a part named 'file', with a file name.", "file")
    if not upload.size:
        raise InvalidRequestError("The file is empty.", "file")
    check_body_size(upload.size, MAX_FILE_BYTES)
    if len(name := upload.filename or "") > MAX_NAME_CHARACTERS or "\0" in name:
        raise InvalidRequestError(f"A file's name may have {MAX_NAME_CHARACTERS} characters, and no NUL.", "file")
    return upload


def _lifetime_s_in(form: FormData) -> int:
    seconds = str(form.get("expires_after[seconds]", LIFETIMES_S[-1]))
    is_in_range = seconds.isascii() and seconds.isdigit() and int(seconds) in LIFETIMES_S
    if not is_in_range or form.get("expires_after[anchor]", "created_at") != "created_at" or "expires_after" in form:
        raise InvalidRequestError(
            f"expires_after[seconds] must be from {LIFETIMES_S[0]} to {LIFETIMES_S[-1]}, and expires_after[anchor] "
            "must be 'created_at'.",
            "expires_after",
        )
    return int(seconds)


def _file_object(file: StoredRow) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size_bytes,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }
