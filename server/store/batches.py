"""Batches, and the changes of their status.

    validating ──▶ in_progress ──▶ finalizing ──▶ completed or expired
        └──▶ failed          either of the first two ──▶ cancelling ──▶ cancelled

Whoever changes a batch locks its row first, so any number of servers can act on one at once.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, delete, exists, func, insert, or_, select, update

from headway.errors import InvalidRequestError, NotFoundError, OverloadedError
from headway.store import files, workers
from headway.store.paging import Page, StoredRow, Viewer, find_by_id, page_of, visible_to
from headway.store.tables import batch_lines, batches, new_id, now

ACTIVE = ("validating", "in_progress")
CLOSING = ("finalizing", "cancelling")
OPEN = (*ACTIVE, *CLOSING)
MAX_OPEN_BATCHES = 1000  # for each key
RECORD_LIFETIME_S = 90 * 86_400  # after its end, by when its files have long expired
RATE_MEMORY_S = 120  # how far back the estimate of its end looks


@dataclass(frozen=True, kw_only=True)
class NewBatch:
    owner: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    priority: int
    best_priority: int
    model: str
    model_version: str
    adapters: list[str]
    output_lifetime_s: int


def create(db: Connection, batch: NewBatch, window_s: int, viewer: Viewer) -> StoredRow:
    input_file = files.find(db, batch.input_file_id, viewer)
    open_of_owner = select(func.count()).where(batches.c.owner == batch.owner, batches.c.status.in_(OPEN))
    if (db.scalar(open_of_owner) or 0) >= MAX_OPEN_BATCHES:
        raise OverloadedError(f"A key may have at most {MAX_OPEN_BATCHES} unfinished batches.", "too_many_batches", 60)
    id, created_at = new_id("batch_"), now()
    output_file_id, error_file_id = (
        files.begin(db, batch.owner, "batch_output", f"{id}_{kind}.jsonl", 0, None) for kind in ("output", "error")
    )
    row = insert(batches).values(
        id=id,
        status="validating",
        output_file_id=output_file_id,
        error_file_id=error_file_id,
        lines_bytes=input_file.size_bytes,
        created_at=created_at,
        expires_at=created_at + window_s,
        **asdict(batch),
    )
    return db.execute(row.returning(batches)).one()


def find(db: Connection, id: str, viewer: Viewer) -> StoredRow:
    return find_by_id(db, batches, select(batches).where(visible_to(batches, viewer)), id, "batch")


def lock(db: Connection, id: str, viewer: Viewer = None) -> StoredRow:
    rows = select(batches).where(visible_to(batches, viewer)).with_for_update(key_share=True)
    return find_by_id(db, batches, rows, id, "batch")


def page(db: Connection, viewer: Viewer, after: str | None, limit: int) -> Page:
    return page_of(db, batches, select(batches).where(visible_to(batches, viewer)), after, limit, newest=True)


def open_batches(db: Connection) -> Sequence[StoredRow]:
    """The best and oldest first, without what only their owners need.

    Two more columns describe the lines that nobody has leased: `best_own_priority` among those that have one, and
    `has_plain_lines` for those that don't.
    """
    own = batch_lines.c.priority
    is_free = (batch_lines.c.batch_id == batches.c.id) & batch_lines.c.worker_id.is_(None)
    best = select(func.min(own)).where(is_free).scalar_subquery().label("best_own_priority")
    plain = exists().where(is_free, own.is_(None)).label("has_plain_lines")
    columns = (column for column in batches.c if column.name not in ("metadata", "errors"))
    rows = select(*columns, best, plain).where(batches.c.status.in_(OPEN))
    return db.execute(rows.order_by(batches.c.priority, batches.c.id)).all()


def change(db: Connection, id: str, **values: Any) -> StoredRow:
    return db.execute(update(batches).where(batches.c.id == id).values(**values).returning(batches)).one()


def set_status(db: Connection, id: str, status: str, **values: Any) -> StoredRow:
    return change(db, id, status=status, worker_id=None, **{f"{status}_at": now()}, **values)


def reprioritise(db: Connection, id: str, viewer: Viewer, priority: int) -> StoredRow:
    _require_active(lock(db, id, viewer), "given another priority")
    return change(db, id, priority=priority)


def cancel(db: Connection, id: str, viewer: Viewer) -> StoredRow:
    if (batch := lock(db, id, viewer)).cancelling_at:  # a client may repeat the request
        return batch
    _require_active(batch, "cancelled")
    return set_status(db, id, "cancelling")


def _require_active(batch: StoredRow, action: str) -> None:
    if batch.status not in ACTIVE:
        raise InvalidRequestError(f"The batch can't be {action}: its status is {batch.status}.", "id", "batch_ended")


def expire(db: Connection, id: str) -> None:
    if lock(db, id).status in ACTIVE:
        set_status(db, id, "finalizing", expired_at=now())


def claim_for_validation(db: Connection, id: str, worker_id: str) -> bool:
    workers.renew(db, worker_id)
    is_free = or_(batches.c.worker_id.is_(None), batches.c.worker_id == worker_id)
    claim = update(batches).where(batches.c.id == id, batches.c.status == "validating", is_free)
    return bool(db.execute(claim.values(worker_id=worker_id)).rowcount)


def release_claim(db: Connection, id: str, worker_id: str) -> None:
    db.execute(update(batches).where(batches.c.id == id, batches.c.worker_id == worker_id).values(worker_id=None))


def require_claim(db: Connection, id: str, worker_id: str) -> None:
    """Raises `NotFoundError` if the batch has been cancelled, has expired, or has gone to another server."""
    if lock(db, id).worker_id != worker_id:
        raise NotFoundError("This server no longer validates the batch.")


def start(db: Connection, id: str, worker_id: str, total: int, lines_bytes: int, adapters: list[str]) -> None:
    require_claim(db, id, worker_id)
    set_status(db, id, "in_progress", total=total, lines_bytes=lines_bytes, adapters=adapters)


def fail(db: Connection, id: str, worker_id: str, errors: list[dict[str, Any]]) -> None:
    """Ends a batch whose file was refused. It must have no lines."""
    require_claim(db, id, worker_id)
    _publish_files(db, set_status(db, id, "failed", errors=errors, lines_bytes=0))


def close(db: Connection, id: str) -> StoredRow | None:
    """Ends a batch that is closing, and returns it. Does nothing while a line has no result."""
    batch = lock(db, id)
    if batch.status not in CLOSING or db.scalar(select(exists().where(batch_lines.c.batch_id == id))):
        return None
    _publish_files(db, batch)
    status = "cancelled" if batch.cancelling_at else "expired" if batch.expired_at else "completed"
    return set_status(db, id, status, lines_bytes=0)


def _publish_files(db: Connection, batch: StoredRow) -> None:
    for id, count in ((batch.output_file_id, batch.completed), (batch.error_file_id, batch.failed)):
        if count:
            files.complete(db, id, batch.output_lifetime_s)
        else:
            files.discard(db, id)


def forget_old(db: Connection) -> None:
    has_ended = batches.c.status.not_in(OPEN)
    ended_at = func.coalesce(batches.c.completed_at, batches.c.failed_at, batches.c.cancelled_at, batches.c.expired_at)
    db.execute(delete(batches).where(has_ended, ended_at < now() - RECORD_LIFETIME_S))


def pending_lines(batch: StoredRow) -> int:
    return int(batch.total - batch.completed - batch.failed)


def recent_results(batch: StoredRow, at: float) -> float:
    """Its results so far, each counting for less as it ages."""
    return float(batch.recent_results * math.exp(-max(at - batch.recent_at, 0) / RATE_MEMORY_S))


def estimated_end_at(batch: StoredRow) -> int | None:
    """By the recent rate of all servers together. None before the first result, and after a long standstill."""
    at = time.time()
    if batch.status != "in_progress" or (results := recent_results(batch, at)) < 0.1:
        return None
    recent_s = -RATE_MEMORY_S * math.expm1(-max(at - batch.in_progress_at, 1) / RATE_MEMORY_S)  # aged alike
    return math.ceil(at + pending_lines(batch) * recent_s / results)
