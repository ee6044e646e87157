"""Windows record here the services that they have deferred, and for how long."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase, table_id, try_insert
from lakewright.control.models import waits


@dataclass(frozen=True, slots=True)
class Deferral:
    """This many `windows` have had no time for a service, the first of them at `since`."""

    since: datetime
    windows: int


class TableDeferrals:
    def __init__(self, database: ControlDatabase, location: str, clock: Clock) -> None:
        self._database, self._table_id, self._clock = database, table_id(location), clock
        self._ours = waits.c.table_id == self._table_id

    def by_service(self) -> dict[str, Deferral]:
        rows = self._database.rows(waits.select().where(self._ours))
        return {row.service: Deferral(row.since, row.windows) for row in rows}

    def add_window(self, services: Collection[str]) -> None:
        """Count one more window for each. It is done when the window plans, so a killed window counts too."""
        now = self._clock.now()
        for service in services:
            # Another window may insert the same row at this moment, and has then counted it.
            with self._database.transaction() as connection:
                longer = waits.update().where(self._ours, waits.c.service == service)
                if not connection.execute(longer.values(windows=waits.c.windows + 1)).rowcount:
                    try_insert(connection, waits, table_id=self._table_id, service=service, since=now, windows=1)

    def end(self, services: Collection[str]) -> None:
        self._database.execute(waits.delete().where(self._ours, waits.c.service.in_(services)))
