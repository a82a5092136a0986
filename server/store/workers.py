"""The servers that work on batches. One that stops renewing its row loses its leases."""

from sqlalchemy import BigInteger, Connection, cast, delete, extract, func

from headway.store.tables import upsert, workers

LEASE_S = 10

_database_now = cast(extract("epoch", func.now()), BigInteger)


def renew(db: Connection, id: str) -> None:
    row = upsert(db, workers).values(id=id, seen_at=_database_now)
    db.execute(row.on_conflict_do_update(index_elements=["id"], set_={"seen_at": _database_now}))


def leave(db: Connection, id: str) -> None:
    db.execute(delete(workers).where(workers.c.id == id))


def remove_silent(db: Connection) -> None:
    """If one of them is alive after all, some lines run twice, and only the first result of each is kept."""
    db.execute(delete(workers).where(workers.c.seen_at < _database_now - LEASE_S))
