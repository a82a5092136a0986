"""The background tasks of a server that has a store. Their failures are retried, and never reach a request."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from operator import countOf

from headway.api.generation.adapter import ServedModel
from headway.api.http.keys import Keys
from headway.api.openai.stored import BULK_PRIORITY, obstacle_to
from headway.batch.worker import closing
from headway.batch.worker.dispatcher import Dispatcher
from headway.batch.worker.metrics import BatchGauges
from headway.batch.worker.validation import Validation
from headway.errors import HeadwayError, one_line, whereabouts
from headway.store import batches, files, responses, usage, workers
from headway.store.paging import StoredRow
from headway.store.tables import new_id, now
from headway.throttling import throttle

logger = logging.getLogger(__name__)

ROUND_S = 1  # the longest that a result, or another server's change, waits
HEARTBEAT_S = 3
PURGE_S = 60
RETRY_S = 5  # before a validation that failed starts again
GOODBYE_S = 3
MAX_CHORES, MAX_CHORES_OF_A_KEY = 8, 2  # validations at once, and as many closings


@asynccontextmanager
async def working_on_batches(model: ServedModel, keys: Keys) -> AsyncIterator[None]:
    """Runs a `BatchWorker` for the length of the block. The model must have loaded."""
    if not model.store.is_enabled:
        yield
        return
    worker = BatchWorker(model, keys)
    task = asyncio.create_task(worker.run())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        await worker.leave()


class BatchWorker:
    def __init__(self, model: ServedModel, keys: Keys) -> None:
        self._id = new_id("worker_")
        self._model = model
        self._store = model.store
        self._round_is_due = self._store.subscribe()
        self._dispatcher = Dispatcher(model, keys, self._id, self._round_is_due.set)
        self._validations: dict[str, str] = {}  # the owner of each batch
        self._closings: dict[str, str] = {}
        self._tasks = asyncio.TaskGroup()
        self._gauges = BatchGauges(model)

    async def run(self) -> None:
        self._model.engine.registry.register(self._gauges)
        try:
            with _contained():
                await self._model.version()  # now, since its files may be replaced while we serve
            async with self._tasks:
                self._tasks.create_task(self._repeat(self._round, ROUND_S, self._round_is_due))
                self._tasks.create_task(self._repeat(self._heartbeat, HEARTBEAT_S, asyncio.Event()))
                self._tasks.create_task(self._repeat(self._purge, PURGE_S, self._store.subscribe()))
        finally:
            self._model.engine.registry.unregister(self._gauges)

    async def leave(self) -> None:
        """Saves what is finished and gives back the rest, so that nobody has to wait for the leases to run out."""
        with suppress(HeadwayError, TimeoutError):
            async with asyncio.timeout(GOODBYE_S):
                await self._dispatcher.exchange([])
                if await self._store.exists():
                    await self._store.write(workers.leave, self._id)

    async def _repeat(self, step: Callable[[], Awaitable[None]], period_s: float, is_due: asyncio.Event) -> None:
        while True:
            is_due.clear()
            with _contained():
                if await self._store.exists():
                    await step()
            with suppress(TimeoutError):
                async with asyncio.timeout(period_s):  # in Python 3.11, `wait_for` can swallow a cancellation
                    await is_due.wait()

    async def _round(self) -> None:
        """Moves every open batch on, as its status asks."""
        runnable = []
        for batch in await self._store.read(batches.open_batches):
            if batch.status in batches.CLOSING:
                self._begin(self._closings, batch, partial(closing.close, self._store))
            elif batch.expires_at <= now():
                await self._store.write(batches.expire, batch.id)
                self._round_is_due.set()
            elif await obstacle_to(batch, self._model):
                continue
            elif batch.status == "in_progress":
                runnable.append(batch)
            elif batch.worker_id in (None, self._id):
                self._begin(self._validations, batch, self._validate)
        self._gauges.runnable = runnable
        await self._dispatcher.exchange(runnable)

    def _begin(self, busy: dict[str, str], batch: StoredRow, chore: Callable[[StoredRow], Awaitable[None]]) -> None:
        """Starts a long chore beside the rounds, unless it has been started or has to wait for others."""

        async def run() -> None:
            with _contained():
                await chore(batch)
            del busy[batch.id]

        has_room = len(busy) < MAX_CHORES and countOf(busy.values(), batch.owner) < MAX_CHORES_OF_A_KEY
        if batch.id not in busy and has_room:
            busy[batch.id] = batch.owner
            self._tasks.create_task(run())

    async def _validate(self, batch: StoredRow) -> None:
        if not await self._store.write(batches.claim_for_validation, batch.id, self._id):
            return
        try:
            await Validation(batch, self._model, self._id).run()
        except Exception:
            await self._store.write(batches.release_claim, batch.id, self._id)  # another server may do better
            await asyncio.sleep(RETRY_S)
            raise
        self._store.announce()

    async def _heartbeat(self) -> None:
        if self._validations or self._dispatcher.holds_lines:
            await self._store.write(workers.renew, self._id)
        await self._store.write(workers.remove_silent)
        if self._gauges.runnable:
            await self._check_room()

    async def _check_room(self) -> None:
        was_full = self._store.is_full
        if await self._store.measure_room() < 0 and not was_full:
            logger.warning("Batches are paused: the store's disk is full, or it has reached --max-store-bytes")

    async def _purge(self) -> None:
        for purge_some in (files.purge_some, responses.purge_some):
            while await throttle(BULK_PRIORITY, self._store.write(purge_some)):
                pass
        await self._store.write(batches.forget_old)
        await self._store.write(usage.forget_old_meters)


@contextmanager
def _contained() -> Iterator[None]:
    try:
        yield
    except HeadwayError:  # the store logs its own failures, and the others say that the work is no longer ours
        pass
    except OSError as error:
        logger.warning("Work on batches has failed, and will be tried again: %s", one_line(error))
    except Exception as error:
        logger.error("A fault in the work on batches: %s", whereabouts(error))
