"""The queue of batches' lines: filling it, leasing from it, and replacing each line by exactly one result."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, tuple_, update

from headway.store import batches, files, usage
from headway.store.paging import StoredRow
from headway.store.tables import batch_lines
from headway.store.usage import Tally, Usage

LINES_IN_A_SLICE = 50  # for removing them, in a few milliseconds

_of = batch_lines.c
_IN_ORDER = _of.priority, _of.prefix_key, _of.number  # as the index of free lines has them


class NewLine(NamedTuple):
    number: int
    priority: int | None
    prefix_key: bytes
    size_bytes: int
    choices: int
    result_id: str
    custom_id: str | None
    body: bytes


class LineResult(NamedTuple):
    number: int
    text: bytes  # its line in the output file or the error file
    succeeded: bool
    used: Usage = Usage()
    reasoning_tokens: int = 0
    priority: int = 0  # under which its usage is filed


def add(db: Connection, batch_id: str, worker_id: str, lines: Sequence[NewLine]) -> None:
    batches.require_claim(db, batch_id, worker_id)
    db.execute(insert(batch_lines), [{"batch_id": batch_id, **line._asdict()} for line in lines])


def discard_some(db: Connection, batch_id: str, worker_id: str | None) -> bool:
    """Removes lines that an unfinished validation left, unless another worker has it now. Says if there were any."""
    batch = batches.lock(db, batch_id)
    if batch.in_progress_at or batch.worker_id != worker_id:
        return False
    some = select(_of.number).where(_of.batch_id == batch_id).order_by(_of.number).limit(LINES_IN_A_SLICE)
    return bool(db.execute(delete(batch_lines).where(_of.batch_id == batch_id, _of.number.in_(some))).rowcount)


def lease(db: Connection, batch: StoredRow, worker_id: str, choices: int, size_bytes: int) -> list[StoredRow]:
    """Leases the best free lines, in order. It stops with the one that reaches either amount."""
    free = (
        select(_of.number, _of.priority, _of.size_bytes, _of.choices)
        .where(_of.batch_id == batch.id, _of.worker_id.is_(None))
        .order_by(*_IN_ORDER)
        .limit(choices)
        .with_for_update(skip_locked=True)
    )
    # Two queries, since no index can sort by a priority that may be the batch's.
    found = [
        row for kind in (_of.priority.is_not(None), _of.priority.is_(None)) for row in db.execute(free.where(kind))
    ]
    numbers = []
    for row in sorted(found, key=lambda row: batch.priority if row.priority is None else row.priority):
        if choices > 0 and size_bytes > 0:
            numbers.append(row.number)
            choices, size_bytes = choices - row.choices, size_bytes - row.size_bytes
    if not numbers:
        return []
    taking = update(batch_lines).where(_of.batch_id == batch.id, _of.number.in_(numbers)).values(worker_id=worker_id)
    taken = {row.number: row for row in db.execute(taking.returning(batch_lines))}
    return [taken[number] for number in numbers]


def release_all_but(db: Connection, worker_id: str, kept: Collection[tuple[str, int]]) -> None:
    """Gives back the worker's other lines, including any from a lease whose reply was lost."""
    is_ours = _of.worker_id == worker_id
    held = db.execute(select(_of.batch_id, _of.number).where(is_ours))
    if unwanted := [line for line in map(tuple, held) if line not in kept]:
        is_unwanted = tuple_(_of.batch_id, _of.number).in_(unwanted)
        db.execute(update(batch_lines).where(is_ours, is_unwanted).values(worker_id=None))


def some_free(db: Connection, batch_id: str) -> Sequence[StoredRow]:
    """Lines that nobody has leased, without their bodies."""
    free = select(_of.number, _of.result_id, _of.custom_id).where(_of.batch_id == batch_id, _of.worker_id.is_(None))
    return db.execute(free.order_by(*_IN_ORDER).limit(LINES_IN_A_SLICE)).all()


def save_results(db: Connection, by_batch: Mapping[str, Sequence[LineResult]]) -> None:
    """Keeps each result whose line is still queued, whoever has leased it, and drops the others as repeats."""
    tally = Tally()
    # All the batches' locks come first, and in one order, so that servers can't deadlock.
    for batch in [batches.lock(db, id) for id in sorted(by_batch)]:
        _save_results_of(db, batch, by_batch[batch.id], tally)
    usage.save(db, tally)


def _save_results_of(db: Connection, batch: StoredRow, results: Sequence[LineResult], tally: Tally) -> None:
    batch_id = batch.id
    answered = delete(batch_lines).where(_of.batch_id == batch_id, _of.number.in_([each.number for each in results]))
    freed_bytes = {row.number: row.size_bytes for row in db.execute(answered.returning(_of.number, _of.size_bytes))}
    if not (results := [each for each in results if each.number in freed_bytes]):
        return
    files.append(db, batch.output_file_id, {each.number: each.text for each in results if each.succeeded})
    files.append(db, batch.error_file_id, {each.number: each.text for each in results if not each.succeeded})
    added, at = Counter(lines_bytes=-sum(freed_bytes.values())), time.time()
    for each in results:
        added["completed" if each.succeeded else "failed"] += 1
        added.update(each.used.tokens(), reasoning_tokens=each.reasoning_tokens)
        if each.succeeded:
            tally.add(batch.owner, each.priority, each.used)
    totals = {name: getattr(batch, name) + count for name, count in added.items()}
    recent = batches.recent_results(batch, at) + len(results)
    batch = batches.change(db, batch_id, recent_results=recent, recent_at=at, **totals)
    if batch.status == "in_progress" and not batches.pending_lines(batch):
        batches.set_status(db, batch_id, "finalizing")
