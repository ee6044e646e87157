"""Bring a control database to this release's schema, once, however many processes start together."""

import threading

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

_ADVISORY_LOCK = int.from_bytes(b"lakewrig")
# Each lock lasts to the end of the transaction, and both databases roll back a half-done migration.
_LOCK_STATEMENTS = {"sqlite": "BEGIN IMMEDIATE", "postgresql": f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})"}
# Alembic keeps the running migration in module globals.
_alembic_in_use = threading.Lock()


def alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", "lakewright.control:migrations")
    return config


def upgrade(connection: sa.Connection) -> None:
    """Run the missing migrations in the connection's transaction, which must be unused so far."""
    config = alembic_config()
    config.attributes["connection"] = connection
    with _alembic_in_use:
        if statement := _LOCK_STATEMENTS.get(connection.dialect.name):
            connection.exec_driver_sql(statement)
        command.upgrade(config, "head")
