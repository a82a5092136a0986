"""Stored files. Their content moves in small pieces, each a transaction, so none holds memory or locks for long."""

import asyncio
from collections.abc import AsyncIterator
from itertools import accumulate
from typing import IO, Any

from sqlalchemy import ColumnElement, Connection, Select, delete, func, insert, select, update

from headway.errors import NotFoundError
from headway.store.database import Store
from headway.store.paging import Page, StoredRow, Viewer, find_by_id, page_of, visible_to
from headway.store.tables import batches, file_chunks, files, new_id, now

PIECE_BYTES = 1 << 18
MAX_CHUNKS_IN_A_PIECE = 500
ABANDONED_AFTER_S = 300  # an upload that makes no progress has lost its server


def find(db: Connection, id: str, viewer: Viewer) -> StoredRow:
    return find_by_id(db, files, _seen_by(viewer), id, "file")


def find_even_if_deleted(db: Connection, id: str) -> StoredRow:
    """For a batch's input, which is kept until the batch has been validated."""
    return find_by_id(db, files, select(files), id, "file")


def page(db: Connection, viewer: Viewer, purpose: str | None, after: str | None, limit: int, newest: bool) -> Page:
    rows = _seen_by(viewer).where(files.c.purpose == purpose) if purpose else _seen_by(viewer)
    return page_of(db, files, rows, after, limit, newest=newest)


def _seen_by(viewer: Viewer) -> Select[Any]:
    return select(files).where(files.c.is_complete, files.c.expires_at > now(), visible_to(files, viewer))


def begin(db: Connection, owner: str, purpose: str, filename: str, size_bytes: int, expires_at: int | None) -> str:
    """Adds a file that nobody sees until `complete`, and returns its id."""
    id = new_id("file-")
    facts = {"owner": owner, "purpose": purpose, "filename": filename, "size_bytes": size_bytes}
    db.execute(insert(files).values(id=id, is_complete=False, created_at=now(), expires_at=expires_at, **facts))
    return id


def complete(db: Connection, id: str, lifetime_s: int) -> StoredRow:
    created_at = now()
    change = update(files).values(is_complete=True, created_at=created_at, expires_at=created_at + lifetime_s)
    return db.execute(change.where(files.c.id == id).returning(files)).one()


def discard(db: Connection, id: str) -> None:
    """Makes it expire. `purge_some` then removes it."""
    db.execute(update(files).where(files.c.id == id).values(expires_at=0))


def append(db: Connection, id: str, chunks: dict[int, bytes]) -> None:
    """Adds numbered chunks to a file whose size wasn't known at its beginning."""
    if chunks:
        db.execute(insert(file_chunks), [{"file_id": id, "number": n, "data": data} for n, data in chunks.items()])
        grown = files.c.size_bytes + sum(map(len, chunks.values()))
        db.execute(update(files).where(files.c.id == id).values(size_bytes=grown))


def add_uploaded_piece(db: Connection, id: str, number: int, data: bytes) -> None:
    db.execute(update(files).where(files.c.id == id).values(expires_at=now() + ABANDONED_AFTER_S))
    db.execute(insert(file_chunks).values(file_id=id, number=number, data=data))


async def pieces_of(file: IO[bytes]) -> AsyncIterator[bytes]:
    while piece := await asyncio.to_thread(file.read, PIECE_BYTES):
        yield piece


async def content_of(store: Store, file: StoredRow) -> AsyncIterator[bytes]:
    after, left_bytes = -1, file.size_bytes
    while left_bytes:
        after, piece = await store.read(_piece_after, file.id, after)
        if not piece:
            raise NotFoundError("The file was deleted while it was being read.", "id", "file_not_found")
        left_bytes -= len(piece)
        yield piece


def _piece_after(db: Connection, id: str, after: int) -> tuple[int, bytes]:
    """The next chunks joined, with the number of the last."""
    chunks = select(file_chunks.c.number, file_chunks.c.data).where(_next_chunks(db, id, after))
    rows = db.execute(chunks.order_by(file_chunks.c.number)).all()
    return rows[-1].number if rows else after, b"".join(row.data for row in rows)


def _next_chunks(db: Connection, id: str, after: int) -> ColumnElement[bool]:
    """The condition for a piece's worth of chunks: at least one, if any is left."""
    number = file_chunks.c.number
    later = (file_chunks.c.file_id == id) & (number > after)
    sizes = select(number, func.length(file_chunks.c.data)).where(later).order_by(number).limit(MAX_CHUNKS_IN_A_PIECE)
    rows = db.execute(sizes).all()
    starts = accumulate((size for _, size in rows), initial=0)
    last = max((row.number for row, start in zip(rows, starts, strict=False) if start < PIECE_BYTES), default=after)
    return later & (number <= last)


def purge_some(db: Connection) -> bool:
    """Removes a piece of an expired file. Returns whether there was any."""
    still_needed = select(batches.c.input_file_id).where(batches.c.status == "validating")
    expired = select(files.c.id).where(files.c.expires_at <= now(), files.c.id.not_in(still_needed))
    if not (id := db.scalar(expired.limit(1).with_for_update(skip_locked=True))):
        return False
    if not db.execute(delete(file_chunks).where(_next_chunks(db, id, -1))).rowcount:
        db.execute(delete(files).where(files.c.id == id))
    return True
