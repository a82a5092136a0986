"""Opens SQLite or PostgreSQL with the settings that the store relies on, and brings its schema up to date."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, select

from headway.errors import StoreError

WAIT_S = 10  # for a connection, a lock or a sign of life
POSTGRESQL_DEFAULTS = {
    "connect_timeout": str(WAIT_S),
    "tcp_user_timeout": str(1000 * WAIT_S),
    "client_encoding": "utf8",
}
MIGRATION_LOCK = int.from_bytes(b"headway")


def open_engine(url: URL, connections: int) -> Engine:
    engine = _open_sqlite(url, connections) if url.drivername == "sqlite" else _open_postgresql(url, connections)
    try:
        with transaction(engine, writes=True) as db:
            _migrate(db)
    except BaseException:
        engine.dispose()
        raise
    return engine


@contextmanager
def transaction(engine: Engine, *, writes: bool) -> Iterator[Connection]:
    with engine.begin() as db:
        if db.dialect.name == "sqlite":  # a reader that turns into a writer would fail, not wait, beside another
            db.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
        elif writes:  # else a server that freezes here would keep its locks, and hold up all the others
            db.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {1000 * WAIT_S}")
        yield db


def _open_postgresql(url: URL, connections: int) -> Engine:
    url = url.set(query=POSTGRESQL_DEFAULTS | dict(url.query))
    return create_engine(
        url, pool_size=connections, max_overflow=0, pool_timeout=WAIT_S, pool_pre_ping=True, hide_parameters=True
    )


def _open_sqlite(url: URL, connections: int) -> Engine:
    _create_sqlite_file(Path(str(url.database)))
    options = {"timeout": WAIT_S, "isolation_level": None}  # `transaction` says BEGIN itself
    engine = create_engine(url, pool_size=connections, max_overflow=0, connect_args=options, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = FULL")  # a commit survives a power cut
        connection.execute("PRAGMA wal_autocheckpoint = 128")  # pages. A long checkpoint would hold up a CPU's step
        connection.execute("PRAGMA secure_delete = FAST")  # some builds would write out every freed page

    return engine


def _create_sqlite_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # SQLite's own locks don't wait for a change of the journal's mode, so two first starts could collide.
    with open(f"{path}.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            os.close(os.open(path, os.O_CREAT, 0o600))  # it holds prompts
        with closing(sqlite3.connect(path, timeout=WAIT_S)) as connection:
            if not path.stat().st_size:
                connection.execute("PRAGMA auto_vacuum = FULL")  # deleting gives the disk back
            connection.execute("PRAGMA journal_mode = WAL")  # readers don't wait for the writer


def _migrate(db: Connection) -> None:
    from alembic import command, config, util  # imported late, so that the start stays quick

    if db.dialect.name == "postgresql":  # several pods start at once
        db.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
    settings = config.Config(attributes={"connection": db})
    settings.set_main_option("script_location", "headway.store:migrations")
    try:
        command.upgrade(settings, "head")
    except util.CommandError as error:
        raise StoreError(f"The store was written by a newer Headway than this one ({error}).") from None
