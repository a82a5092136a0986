"""The schema, as the newest migration leaves it. Times are Unix seconds, and an `owner` is an API key's name."""

import secrets
import time

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Date,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite

schema = MetaData()

files = Table(
    "files",
    schema,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("filename", Text, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("is_complete", Boolean, nullable=False),  # until then, no user sees it
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),  # null while its batch runs. Deleting a file sets it to 0
    Index("files_by_owner", "owner", "id"),
    Index("files_by_expiry", "expires_at"),
)

# A file is its chunks in order. In a batch's output each is one result, under the number of its line.
file_chunks = Table(
    "file_chunks",
    schema,
    Column("file_id", Text, ForeignKey("files.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# The servers that hold leases. Deleting a row gives back all that the server held.
workers = Table(
    "workers",
    schema,
    Column("id", Text, primary_key=True),
    Column("seen_at", BigInteger, nullable=False),  # by the database's clock, since servers' may differ
)

batches = Table(
    "batches",
    schema,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("endpoint", Text, nullable=False),
    Column("completion_window", Text, nullable=False),
    Column("metadata", JSON(none_as_null=True)),
    Column("priority", Integer, nullable=False),
    Column("best_priority", Integer, nullable=False),  # its key's, for lines that name their own
    Column("model", Text, nullable=False),
    Column("model_version", Text, nullable=False),
    Column("adapters", JSON, nullable=False),  # the LoRA adapters that its lines use, or until validated could
    Column("input_file_id", Text, nullable=False),
    Column("output_file_id", Text, nullable=False),
    Column("error_file_id", Text, nullable=False),
    Column("output_lifetime_s", Integer, nullable=False),
    Column("errors", JSON(none_as_null=True)),  # why its file was refused
    Column("worker_id", Text, ForeignKey("workers.id", ondelete="SET NULL")),  # who validates it
    Column("lines_bytes", BigInteger, nullable=False),  # the room that it holds in `batch_lines`
    *(Column(name, Integer, nullable=False, default=0) for name in ("total", "completed", "failed")),
    *(
        Column(f"{kind}_tokens", BigInteger, nullable=False, default=0)
        for kind in ("prompt", "cached", "output", "reasoning")
    ),
    Column("recent_results", Double, nullable=False, default=0),  # a decaying count, as of `recent_at`
    Column("recent_at", Double, nullable=False, default=0),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    *(
        Column(f"{status}_at", BigInteger)
        for status in ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
    ),
    Index("batches_by_owner", "owner", "id"),
    Index("batches_by_status", "status"),
)

# The queue: the lines that have no result yet.
batch_lines = Table(
    "batch_lines",
    schema,
    Column("batch_id", Text, ForeignKey("batches.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("worker_id", Text, ForeignKey("workers.id", ondelete="SET NULL")),  # who has leased it
    Column("priority", Integer),  # null if it follows its batch's
    Column("prefix_key", LargeBinary, nullable=False),  # sorts lines that begin alike together
    Column("size_bytes", Integer, nullable=False),  # what it counts for in the store and in a window
    Column("choices", Integer, nullable=False),  # how many places it takes in the engine's queue
    Column("result_id", Text, nullable=False),
    Column("custom_id", JSON, nullable=False),  # PostgreSQL's text can't hold every string
    Column("body", LargeBinary, nullable=False),  # with its seed
    Index(
        "free_lines_in_order",
        *("batch_id", "priority", "prefix_key", "number"),
        sqlite_where=text("worker_id IS NULL"),
        postgresql_where=text("worker_id IS NULL"),
    ),
    Index(
        "leased_lines",
        "worker_id",
        sqlite_where=text("worker_id IS NOT NULL"),
        postgresql_where=text("worker_id IS NOT NULL"),
    ),
)

usage = Table(
    "usage",
    schema,
    Column("day", Date, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("priority", Integer, primary_key=True),
    *(
        Column(name, BigInteger, nullable=False)
        for name in ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
    ),
)

# How many tallies each server has added to `usage`, so that one that is sent again counts once.
usage_meters = Table(
    "usage_meters",
    schema,
    Column("id", Text, primary_key=True),
    Column("tallies", BigInteger, nullable=False),
    Column("saved_at", BigInteger, nullable=False),
)


def now() -> int:
    return int(time.time())


def new_id(prefix: str) -> str:
    """An id that sorts by its age, so that it still marks a place in a list after its row has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def upsert(db: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that can have an ON CONFLICT clause, which SQLAlchemy offers only for each database by itself."""
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)
