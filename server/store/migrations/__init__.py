"""Alembic's scripts. One that has been released never changes: CONTRIBUTING.md says how to add another."""
