"""The schema of stored responses, as the newest migration leaves it."""

from sqlalchemy import BigInteger, Column, ForeignKey, Index, LargeBinary, Table, Text, text

from headway.store.tables import schema

responses = Table(
    "responses",
    schema,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("worker_id", Text, ForeignKey("workers.id", ondelete="SET NULL")),  # who runs it in the background
    Column("expires_at", BigInteger, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("body", LargeBinary, nullable=False),  # the response as JSON. While it runs, as it was accepted
    Column("input_items", LargeBinary, nullable=False),  # a line of JSON for each, those of earlier responses included
    Index("responses_by_expiry", "expires_at"),
    Index(
        "running_responses",
        "worker_id",
        sqlite_where=text("worker_id IS NOT NULL"),
        postgresql_where=text("worker_id IS NOT NULL"),
    ),
)

# One row, with the sum of all their sizes. Every request asks for it, and there may be millions to add up.
response_totals = Table("response_totals", schema, Column("size_bytes", BigInteger, nullable=False))
