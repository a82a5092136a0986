"""Ends a batch that is finalizing or cancelling. Any server can, whatever its model."""

import logging

from headway.batch.lines import InputLine, Problem, Result
from headway.store import batches, lines
from headway.store.database import Store
from headway.store.paging import StoredRow
from headway.throttling import throttle

logger = logging.getLogger(__name__)

CANCELLED = Problem("batch_cancelled", "The batch was cancelled before this request had its answer.")
EXPIRED = Problem("batch_expired", "The batch's completion window ended before this request had its answer.")


async def close(store: Store, batch: StoredRow) -> None:
    """Gives each unanswered line an error. Lines that a server still holds are left for a later call."""
    while await throttle(batch.priority, _settle_some(store, batch)):
        pass
    if ended := await store.write(batches.close, batch.id):
        logger.info("%s is %s: %d lines succeeded, %d failed", ended.id, ended.status, ended.completed, ended.failed)


async def _settle_some(store: Store, batch: StoredRow) -> bool:
    if not batch.in_progress_at:  # its lines were never accepted
        return await store.write(lines.discard_some, batch.id, None)
    problem = CANCELLED if batch.cancelling_at else EXPIRED
    results = [
        lines.LineResult(row.number, Result(InputLine(*row), problem=problem).encode(), succeeded=False)
        for row in await store.read(lines.some_free, batch.id)
    ]
    if results:
        await store.write(lines.save_results, {batch.id: results})
    return bool(results)
