"""Finding and listing the rows that an API key may see."""

import re
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Select, Table, true

from headway.errors import InvalidRequestError, NotFoundError

ID = re.compile(r"[\w-]{1,100}", re.ASCII)  # PostgreSQL refuses some other text, even in a query

StoredRow = Row[*tuple[Any, ...]]
Viewer = str | None
"""Whose rows may be seen: an API key's name, or None for everyone's."""


class Page(NamedTuple):
    records: list[StoredRow]
    has_more: bool


def visible_to(table: Table, viewer: Viewer) -> ColumnElement[bool]:
    return true() if viewer is None else table.c.owner == viewer


def find_by_id(db: Connection, table: Table, rows: Select[Any], id: str, noun: str) -> StoredRow:
    """Raises `NotFoundError`, which is the same for a row that is another key's."""
    if not (record := ID.fullmatch(id) and db.execute(rows.where(table.c.id == id)).first()):
        raise NotFoundError(f"No {noun} has the id {id!r:.100}.", "id", f"{noun}_not_found")
    return record


def page_of(db: Connection, table: Table, rows: Select[Any], after: str | None, limit: int, *, newest: bool) -> Page:
    if after:
        if not ID.fullmatch(after):
            raise InvalidRequestError(f"after must be an id from the list, not {after!r:.100}.", "after")
        rows = rows.where(table.c.id < after if newest else table.c.id > after)
    records = list(db.execute(rows.order_by(table.c.id.desc() if newest else table.c.id).limit(limit + 1)))
    return Page(records[:limit], len(records) > limit)
