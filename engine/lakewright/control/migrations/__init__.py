"""These are Alembic's scripts. A released revision is never edited, since users' databases were built by it."""
