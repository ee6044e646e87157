"""A window records the outside writers that it has stopped. The row stays until they have been restarted."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase, table_id, try_insert
from lakewright.control.heartbeat import LEASE_TIME
from lakewright.control.ledger import storable
from lakewright.control.models import stops


class OwedRestart(NamedTuple):
    """No process has seen to this restart since `left_at`. With no `error`, the one that would have has died."""

    table_id: str
    window: str
    since: datetime
    left_at: datetime
    error: str | None


def owed_restarts(connection: sa.Connection, now: datetime) -> list[OwedRestart]:
    """List the restarts that nobody is making, and those that have failed, even while they are tried again."""
    rows = connection.execute(stops.select().where((stops.c.expires_at <= now) | stops.c.error.is_not(None)))
    return [OwedRestart(row.table_id, row.window_name, row.since, row.expires_at, row.error) for row in rows]


class WriterStop:
    """One process holds the stop of a table's outside writers, under one window's hooks."""

    def __init__(self, database: ControlDatabase, location: str, window: str, token: str, clock: Clock) -> None:
        self._database, self._token, self._clock = database, token, clock
        self._key = {"table_id": table_id(location), "window_name": window}
        self._of_table = stops.c.table_id == self._key["table_id"]
        self._its_row = self._of_table & (stops.c.window_name == window)
        self._ours = self._its_row & (stops.c.token == token)
        self._update = stops.update().where(self._ours)

    def take(self, *, only_if_owed: bool) -> bool:
        """Take the stop, with any restart that is owed. Return False if another process has it."""
        now = self._clock.now()
        held = {"token": self._token, "expires_at": now + LEASE_TIME}
        with self._database.transaction() as connection:
            is_free = (stops.c.expires_at <= now) | (stops.c.token == self._token)
            was_owed = connection.execute(stops.update().where(self._its_row, is_free).values(held)).rowcount
            if not was_owed and (only_if_owed or not try_insert(connection, stops, **self._key, **held, since=now)):
                return False
        # As with leases: each commits its own row first, so of two windows the later sees the other.
        with self._database.transaction() as connection:
            others = stops.select().where(self._of_table, ~self._its_row, stops.c.expires_at > now)
            if connection.execute(others).first() is None:
                return True
            undo = stops.update().values(expires_at=now) if was_owed else stops.delete()
            connection.execute(undo.where(self._ours))
        return False

    def renew(self) -> bool:
        return self._database.execute(self._update.values(expires_at=self._clock.now() + LEASE_TIME)) == 1

    def restarted(self) -> None:
        self._database.execute(stops.delete().where(self._ours))

    def failed(self, cause: str) -> None:
        self._database.execute(self._update.values(expires_at=self._clock.now(), error=storable(cause)))
