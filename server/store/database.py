"""The store's door: it runs transactions on threads, opens the database at first use, and names its failures."""

import asyncio
import errno
import logging
import math
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from anyio import CapacityLimiter, to_thread
from sqlalchemy import URL, Connection, Engine, exc

from headway.errors import InvalidRequestError, StoreError, StoreFullError, one_line
from headway.store import space
from headway.store.engines import open_engine, transaction

logger = logging.getLogger(__name__)

THREADS = 4  # for reads, and as many for PostgreSQL's writes
TIMEOUT_S = 30
DOWN_S = 15  # how long a failure counts, since small calls may succeed between large ones that fail
LOG_PERIOD_S = 60
# SQLite can't delete anything on a disk that is quite full, so we never fill one.
DISK_RESERVE_BYTES = 64 << 20
POSTGRESQL_DISK_FULL = "53100"

P = ParamSpec("P")
T = TypeVar("T")
Transaction = Callable[Concatenate[Connection, P], T]


class Store:
    """A database, or none if `url` is None. Its calls raise `StoreError`, and it recovers by itself.

    A write that fails or is cancelled may still have happened, so whoever repeats one must make that safe.
    """

    def __init__(self, url: URL | None = None, max_bytes: int = 0) -> None:
        self.is_full = False  # as `measure_room` last found it
        self._url = url
        self.max_bytes = max_bytes
        self._file = Path(str(url.database)) if url and url.drivername == "sqlite" else None
        self._engine: Engine | None = None
        self._opening = threading.Lock()
        self._readers, self._writers = CapacityLimiter(THREADS), CapacityLimiter(1 if self._file else THREADS)
        self._failed_s = self._logged_s = -math.inf
        self._subscribers: list[asyncio.Event] = []

    @property
    def is_enabled(self) -> bool:
        return self._url is not None

    @property
    def is_up(self) -> bool:
        return time.monotonic() > self._failed_s + DOWN_S

    async def exists(self) -> bool:
        """Whether there may be anything in it. Unlike the other calls, this doesn't create SQLite's file."""
        if self._engine or not self._file:
            return self.is_enabled
        return await asyncio.to_thread(os.path.exists, self._file)

    async def read(self, query: Transaction[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(lambda db: query(db, *args, **kwargs), writes=False)

    async def write(self, change: Transaction[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(lambda db: change(db, *args, **kwargs), writes=True)

    async def grow(self, change: Transaction[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A `write` that adds data, and so is refused when the disk is nearly full."""

        def change_if_room(db: Connection) -> T:
            if self._free_disk_bytes() <= 0:
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            return change(db, *args, **kwargs)

        return await self._run(change_if_room, writes=True)

    async def measure_room(self) -> float:
        """How many more bytes --max-store-bytes and the disk allow. It also updates `is_full`."""
        room = await self.read(lambda db: min(self.max_bytes - space.used_bytes(db), self._free_disk_bytes()))
        self.is_full = room < 0
        return room

    async def require_room(self, size_bytes: int, what: str) -> None:
        if size_bytes > (room := await self.measure_room()):
            raise StoreFullError(
                f"{what} can't be stored: there is room for only {max(room, 0):,} more bytes, on the store's disk and "
                f"within its limit of {self.max_bytes:,} (--max-store-bytes). Delete some files."
            )

    def subscribe(self) -> asyncio.Event:
        """An event that `announce` sets. Other servers' changes can only be polled for."""
        self._subscribers.append(event := asyncio.Event())
        return event

    def announce(self) -> None:
        """Says that there is new work in the store."""
        for event in self._subscribers:
            event.set()

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()

    async def _run(self, work: Callable[[Connection], T], *, writes: bool) -> T:
        if not self._url:
            raise InvalidRequestError(
                "This server has no store: it runs with --database-url none.", None, "store_disabled"
            )
        call, limiter = partial(self._transact, self._url, work, writes), self._writers if writes else self._readers
        try:
            async with asyncio.timeout(TIMEOUT_S):
                # Unlike asyncio's threads, these let the process end while the database hangs.
                return await to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
        except (exc.DBAPIError, exc.TimeoutError, sqlite3.Error, OSError, StoreError) as error:
            raise self._failure(getattr(error, "orig", error)) from None

    def _transact(self, url: URL, work: Callable[[Connection], T], writes: bool) -> T:
        if not self._engine:
            if not self._opening.acquire(timeout=TIMEOUT_S):
                raise TimeoutError
            try:
                self._engine = self._engine or open_engine(url, 2 * THREADS)
            finally:
                self._opening.release()
        with transaction(self._engine, writes=writes) as db:
            return work(db)

    def _free_disk_bytes(self) -> float:
        if not self._file:
            return math.inf
        disk = shutil.disk_usage(self._file.parent)
        return disk.free - min(DISK_RESERVE_BYTES, disk.total // 4)

    def _failure(self, cause: BaseException) -> StoreError:
        """Logs the cause, which may name hosts and paths, and returns the error for clients."""
        self._failed_s = time.monotonic()
        if self._failed_s > self._logged_s + LOG_PERIOD_S:
            self._logged_s = self._failed_s
            summary = one_line(cause).partition(" DETAIL: ")[0]  # the details may quote a row
            place = f"in {self._file.parent}" if self._file else "in PostgreSQL"
            logger.warning("Can't use the store %s: %s. Batches wait, and other requests go on", place, summary)
        if isinstance(cause, StoreError):
            return cause
        if _means_full_disk(cause):
            return StoreFullError("The store's disk is full. Delete some files.")
        return StoreError("The store can't be reached or written. The server's log has the cause.")


def _means_full_disk(cause: BaseException) -> bool:
    return (
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        or getattr(cause, "sqlstate", None) == POSTGRESQL_DISK_FULL
    )
