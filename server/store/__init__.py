"""The database: files, batches, usage and responses, in SQLite or PostgreSQL.

Start at database.py, whose `Store` runs transactions off the event loop. Most other modules have the transactions of
one subject, as plain functions of a connection. tables.py is the schema, and every change to it needs a migration.
"""
