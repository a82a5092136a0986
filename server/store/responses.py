"""Stored responses. One that runs in the background is leased to its server, and has failed if that lease runs out."""

from collections.abc import Collection
from itertools import accumulate
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, case, delete, func, insert, select, update

from headway.store import workers
from headway.store.paging import StoredRow, find_by_id
from headway.store.response_tables import response_totals, responses
from headway.store.space import ROW_BYTES
from headway.store.tables import now

UNFINISHED = ("queued", "in_progress")
LOST = "lost"  # no row has this status, but `find` reports it
MAX_ROWS_IN_A_PURGE, MAX_BYTES_IN_A_PURGE = 500, 1 << 22

_status = case(
    (responses.c.status.in_(UNFINISHED) & responses.c.worker_id.is_(None), LOST), else_=responses.c.status
).label("status")


def add(
    db: Connection, id: str, owner: str, status: str, body: bytes, input_items: bytes, ttl_s: int, worker_id: str | None
) -> None:
    if worker_id:
        workers.renew(db, worker_id)
    size_bytes = stored_bytes(body, input_items)
    facts = {"id": id, "owner": owner, "status": status, "worker_id": worker_id, "size_bytes": size_bytes}
    db.execute(insert(responses).values(body=body, input_items=input_items, expires_at=now() + ttl_s, **facts))
    _count(db, size_bytes)


def stored_bytes(body: bytes, input_items: bytes) -> int:
    return len(body) + len(input_items) + ROW_BYTES


def find(db: Connection, id: str, owner: str, *columns: Column[Any]) -> StoredRow:
    """Its status, and those columns."""
    return find_by_id(db, responses, select(_status, *columns).where(_seen_by(owner)), id, "response")


def cancel(db: Connection, id: str, owner: str) -> StoredRow:
    """One that has ended stays as it is. Its server stops the other at its next `check_in`."""
    find(db, id, owner)
    is_running = (responses.c.id == id) & responses.c.worker_id.is_not(None)
    db.execute(update(responses).where(is_running).values(status="cancelled", worker_id=None))
    return find(db, id, owner, responses.c.body)


def remove(db: Connection, id: str, owner: str) -> None:
    find(db, id, owner)
    _delete(db, [id])


def check_in(db: Connection, worker_id: str, started_ids: Collection[str]) -> set[str]:
    """Renews a server's lease, and returns the ids of the responses that it should still run."""
    workers.renew(db, worker_id)
    is_its_own = responses.c.worker_id == worker_id
    db.execute(update(responses).where(is_its_own, responses.c.id.in_(started_ids)).values(status="in_progress"))
    return set(db.scalars(select(responses.c.id).where(is_its_own, responses.c.expires_at > now())))


def finish(db: Connection, id: str, worker_id: str, status: str, body: bytes, ttl_s: int) -> bool:
    """Returns whether it now has that status. One that was cancelled, deleted or given up meanwhile stays so."""
    is_its_own = (responses.c.id == id) & (responses.c.worker_id == worker_id)
    old_bytes = db.scalar(select(func.length(responses.c.body)).where(is_its_own).with_for_update())
    if old_bytes is not None:
        growth = len(body) - old_bytes
        ended = {"status": status, "body": body, "worker_id": None, "expires_at": now() + ttl_s}
        db.execute(update(responses).where(is_its_own).values(size_bytes=responses.c.size_bytes + growth, **ended))
        _count(db, growth)
    return bool(db.scalar(select(responses.c.status).where(responses.c.id == id)) == status)


def give_up(db: Connection, ids: Collection[str]) -> None:
    db.execute(update(responses).where(responses.c.id.in_(ids)).values(worker_id=None))


def purge_some(db: Connection) -> bool:
    """Removes some that have expired. Returns whether there were any."""
    expired = select(responses.c.id, responses.c.size_bytes).where(responses.c.expires_at <= now())
    rows = db.execute(expired.limit(MAX_ROWS_IN_A_PURGE).with_for_update(skip_locked=True)).all()
    starts = accumulate((row.size_bytes for row in rows), initial=0)
    if rows:
        _delete(db, [row.id for row, start in zip(rows, starts, strict=False) if start < MAX_BYTES_IN_A_PURGE])
    return bool(rows)


def _seen_by(owner: str) -> ColumnElement[bool]:
    return (responses.c.owner == owner) & (responses.c.expires_at > now())


def _delete(db: Connection, ids: list[str]) -> None:
    sizes = db.scalars(delete(responses).where(responses.c.id.in_(ids)).returning(responses.c.size_bytes))
    _count(db, -sum(sizes))


def _count(db: Connection, size_bytes: int) -> None:
    """Call it last in a transaction, since all writers wait for this row."""
    db.execute(update(response_totals).values(size_bytes=response_totals.c.size_bytes + size_bytes))
