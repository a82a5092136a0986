"""What counts toward --max-store-bytes."""

from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, func, or_, select, true

from headway.store.response_tables import response_totals
from headway.store.tables import batches, files, now

ROW_BYTES = 4096  # for each record besides its data, so that empty ones are limited too


def used_bytes(db: Connection) -> int:
    """A deleted file's room is free at once, though its chunks are removed a little later."""

    def total(size: Column[Any], where: ColumnElement[bool]) -> int:
        return int(db.scalar(select(func.sum(size + ROW_BYTES)).where(where)) or 0)

    is_kept = or_(files.c.expires_at.is_(None), files.c.expires_at > now())
    return total(files.c.size_bytes, is_kept) + total(batches.c.lines_bytes, true()) + response_bytes(db)


def response_bytes(db: Connection) -> int:
    return int(db.execute(select(response_totals.c.size_bytes)).scalar_one())
