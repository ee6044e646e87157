"""Alembic's scripts. A released revision is never edited: users' databases were built by it."""
