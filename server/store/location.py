"""Turns --data-dir and --database-url into the URL of a database. No message quotes that, since it has a password."""

from importlib.util import find_spec
from pathlib import Path

import platformdirs
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from headway.errors import StartupError

SQLITE_FILE = "headway.db"
POSTGRESQL_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")
FORMS = "postgresql://USER:PASSWORD@HOST/DATABASE, sqlite:///FILE or none"


def database_url_of(data_dir: Path | None, database_url: str | None) -> URL | None:
    """None stands for no store. It touches neither the disk nor the network."""
    if database_url is None:
        return _sqlite_url((data_dir or platformdirs.user_state_path("headway")) / SQLITE_FILE)
    if database_url.strip().lower() == "none":
        return None
    try:
        url = make_url(database_url.strip())
    except (ArgumentError, ValueError):
        url = None
    if url and url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return _sqlite_url(Path(str(url.database)))
    # After a bare @ in a password, the rest would pass for a name, and be quoted in errors.
    if not url or url.drivername not in POSTGRESQL_SCHEMES or "@" in f"{url.host}{url.database}":
        raise StartupError(f"--database-url must be {FORMS}. In a password, write @ as %40.")
    if not find_spec("psycopg"):
        raise StartupError("PostgreSQL needs psycopg. Install Headway with its extra: pip install '.[postgres]'.")
    return url.set(drivername="postgresql+psycopg")


def _sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path.expanduser().absolute()))
