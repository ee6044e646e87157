"""Windows record here the services that they have deferred, and for how long."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase, table_id
from lakewright.control.models import waits


@dataclass(frozen=True, slots=True)
class Deferral:
    """This many `windows` have had no time for a service, the first of them at `since`."""

    since: datetime
    windows: int


class TableDeferrals:
    def __init__(self, database: ControlDatabase, location: str, clock: Clock) -> None:
        self._database = database
        self._table_id = table_id(location)
        self._ours = waits.c.table_id == self._table_id
        self._clock = clock

    def by_service(self) -> dict[str, Deferral]:
        rows = self._database.rows(waits.select().where(self._ours))
        return {row.service: Deferral(row.since, row.windows) for row in rows}

    def add_window(self, services: Collection[str]) -> None:
        """Count one more window for each. It is done when the window plans, so a killed window counts too."""
        for service in services:
            # Another window may insert the same row at this moment, and has then counted it.
            with self._database.transaction() as connection, suppress(sa.exc.IntegrityError):
                longer = waits.update().where(self._ours, waits.c.service == service)
                if not connection.execute(longer.values(windows=waits.c.windows + 1)).rowcount:
                    row = {"table_id": self._table_id, "service": service, "since": self._clock.now(), "windows": 1}
                    connection.execute(waits.insert().values(row))

    def end(self, services: Collection[str]) -> None:
        self._database.execute(waits.delete().where(self._ours, waits.c.service.in_(services)))
