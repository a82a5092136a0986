"""Creates the tables for files, batches and usage."""

from alembic import op
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Date,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    Text,
    text,
)

revision = "0001"
down_revision = None


def upgrade() -> None:
    _create_files()
    _create_batches()
    _create_batch_lines()
    op.create_table(
        "usage",
        Column("day", Date, primary_key=True),
        Column("owner", Text, primary_key=True),
        Column("priority", Integer, primary_key=True),
        Column("requests", BigInteger, nullable=False),
        *(Column(f"{kind}_tokens", BigInteger, nullable=False) for kind in ("prompt", "cached", "output")),
    )
    op.create_table(
        "usage_meters",
        Column("id", Text, primary_key=True),
        *(Column(name, BigInteger, nullable=False) for name in ("tallies", "saved_at")),
    )


def _create_files() -> None:
    op.create_table(
        "files",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("owner", "purpose", "filename")),
        Column("size_bytes", BigInteger, nullable=False),
        Column("is_complete", Boolean, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger),
    )
    op.create_index("files_by_owner", "files", ["owner", "id"])
    op.create_index("files_by_expiry", "files", ["expires_at"])
    op.create_table(
        "file_chunks",
        Column("file_id", Text, ForeignKey("files.id"), primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )


def _create_batches() -> None:
    op.create_table("workers", Column("id", Text, primary_key=True), Column("seen_at", BigInteger, nullable=False))
    texts = ("owner", "status", "endpoint", "completion_window", "model", "model_version")
    integers = ("priority", "best_priority", "output_lifetime_s", "total", "completed", "failed")
    statuses = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
    op.create_table(
        "batches",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in texts),
        *(Column(f"{kind}_file_id", Text, nullable=False) for kind in ("input", "output", "error")),
        *(Column(name, Integer, nullable=False) for name in integers),
        *(Column(name, BigInteger, nullable=False) for name in ("lines_bytes", "created_at", "expires_at")),
        *(Column(f"{kind}_tokens", BigInteger, nullable=False) for kind in ("prompt", "cached", "output", "reasoning")),
        *(Column(name, Double, nullable=False) for name in ("recent_results", "recent_at")),
        *(Column(f"{status}_at", BigInteger) for status in statuses),
        Column("worker_id", Text, ForeignKey("workers.id", ondelete="SET NULL")),
        Column("adapters", JSON, nullable=False),
        Column("metadata", JSON),
        Column("errors", JSON),
    )
    op.create_index("batches_by_owner", "batches", ["owner", "id"])
    op.create_index("batches_by_status", "batches", ["status"])


def _create_batch_lines() -> None:
    op.create_table(
        "batch_lines",
        Column("batch_id", Text, ForeignKey("batches.id"), primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("worker_id", Text, ForeignKey("workers.id", ondelete="SET NULL")),
        Column("priority", Integer),
        Column("prefix_key", LargeBinary, nullable=False),
        Column("size_bytes", Integer, nullable=False),
        Column("choices", Integer, nullable=False),
        Column("result_id", Text, nullable=False),
        Column("custom_id", JSON, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    for name, columns, condition in (
        ("free_lines_in_order", ["batch_id", "priority", "prefix_key", "number"], text("worker_id IS NULL")),
        ("leased_lines", ["worker_id"], text("worker_id IS NOT NULL")),
    ):
        op.create_index(name, "batch_lines", columns, sqlite_where=condition, postgresql_where=condition)
