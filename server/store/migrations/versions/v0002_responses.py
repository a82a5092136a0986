"""Creates the tables for stored responses."""

from alembic import op
from sqlalchemy import BigInteger, Column, ForeignKey, LargeBinary, Text, text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "responses",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("owner", "status")),
        Column("worker_id", Text, ForeignKey("workers.id", ondelete="SET NULL")),
        *(Column(name, BigInteger, nullable=False) for name in ("expires_at", "size_bytes")),
        *(Column(name, LargeBinary, nullable=False) for name in ("body", "input_items")),
    )
    op.create_index("responses_by_expiry", "responses", ["expires_at"])
    is_running = text("worker_id IS NOT NULL")
    op.create_index(
        "running_responses", "responses", ["worker_id"], sqlite_where=is_running, postgresql_where=is_running
    )
    totals = op.create_table("response_totals", Column("size_bytes", BigInteger, nullable=False))
    op.bulk_insert(totals, [{"size_bytes": 0}])
