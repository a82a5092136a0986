"""Alembic's entry point. It migrates within the transaction that `engines.open_engine` hands it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="headway_schema")
context.run_migrations()
