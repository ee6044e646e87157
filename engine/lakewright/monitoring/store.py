"""The control database holds a project's statuses, their history, its open alerts and the queue of messages."""

import json
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import sqlalchemy as sa
from pydantic import TypeAdapter

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase, try_insert
from lakewright.control.models import alerts, destinations, monitors, notices, runs, samples, statuses
from lakewright.monitoring.status import Alert, TableStatus

STATUS, ALERT = TypeAdapter(TableStatus), TypeAdapter(Alert)

# One sample in five minutes is kept for a day, and one in an hour for two weeks, which makes 600 for each table.
_SAMPLE_MINUTES, _FINE_RETENTION, _HOURLY_RETENTION = 5, timedelta(days=1), timedelta(days=14)

Sample = tuple[datetime, dict[str, float]]


@dataclass(frozen=True)
class MonitorStore:
    """Every change is made under `locked`, which one process has at a time, so an alert starts and clears once."""

    database: ControlDatabase
    project_id: str
    destination_ids: Sequence[str]
    clock: Clock

    @contextmanager
    def locked(self) -> Iterator[sa.Connection]:
        """Open a transaction that holds the project's row, and create that row if it is missing."""
        now = self.clock.now()
        touch = monitors.update().where(self.in_project(monitors)).values(changed_at=now)
        while True:
            with self.database.transaction() as connection:
                if connection.execute(touch).rowcount:
                    self._register_destinations(connection)
                    yield connection
                    return
                try_insert(connection, monitors, project_id=self.project_id, changed_at=now, schedules={})

    def in_project(self, table: sa.Table) -> sa.ColumnElement[bool]:
        return table.c.project_id == self.project_id

    def statuses(self, table_ids: Container[str]) -> dict[str, TableStatus]:
        """Return the stored statuses of these tables, by their ids."""
        query = sa.select(statuses.c.table_id, sa.cast(statuses.c.status, sa.Text)).where(self.in_project(statuses))
        rows = self.database.rows(query)
        return {id: STATUS.validate_python(json.loads(status)) for id, status in rows if id in table_ids}

    def status(self, connection: sa.Connection, table_id: str) -> TableStatus | None:
        query = sa.select(statuses.c.status).where(self.in_project(statuses), statuses.c.table_id == table_id)
        return STATUS.validate_python(found) if (found := connection.scalar(query)) else None

    def save_status(self, connection: sa.Connection, table_id: str, status: TableStatus) -> None:
        connection.execute(statuses.delete().where(self.in_project(statuses), statuses.c.table_id == table_id))
        row = {"project_id": self.project_id, "table_id": table_id, "status": STATUS.dump_python(status, mode="json")}
        connection.execute(statuses.insert(), row)
        self._save_sample(connection, table_id, status)

    def _save_sample(self, connection: sa.Connection, table_id: str, status: TableStatus) -> None:
        """Sample the figures once in each slot of five minutes. The first sample of an hour is kept longer."""
        now, of_table = status.checked_at, samples.c.table_id == table_id
        last: datetime | None = connection.scalar(sa.select(sa.func.max(samples.c.taken_at)).where(of_table))
        hour = now.replace(minute=0, second=0, microsecond=0)
        slot = hour.replace(minute=now.minute - now.minute % _SAMPLE_MINUTES)
        if status.figures and (last is None or last < slot):
            expiry = now + (_FINE_RETENTION if last and last >= hour else _HOURLY_RETENTION)
            connection.execute(samples.delete().where(of_table, samples.c.expires_at <= now))
            sample = {"table_id": table_id, "taken_at": now, "expires_at": expiry, "figures": status.figures}
            connection.execute(samples.insert(), sample)

    def samples(self, table_id: str) -> list[Sample]:
        """Return a table's sampled figures, oldest first."""
        query = sa.select(samples.c.taken_at, samples.c.figures).where(samples.c.table_id == table_id)
        return [(row.taken_at, row.figures) for row in self.database.rows(query.order_by(samples.c.taken_at))]

    def open_alerts(self, connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Alert]:
        found = connection.scalars(sa.select(alerts.c.alert).where(self.in_project(alerts), *conditions))
        return sorted(map(ALERT.validate_python, found), key=lambda alert: (alert.started_at, alert.subject))

    def reconcile(self, connection: sa.Connection, previous: Collection[Alert], current: Collection[Alert]) -> None:
        """Replace the alerts that were open by the current ones, and queue a notice of each that starts or clears."""
        before, after = {alert.key: alert for alert in previous}, {alert.key: alert for alert in current}
        for key, alert in before.items():
            its_row = self.in_project(alerts), alerts.c.subject == alert.subject, alerts.c.key == key
            connection.execute(alerts.delete().where(*its_row))
        for key, alert in after.items():
            if key in before:
                alert = replace(alert, started_at=before[key].started_at, run_id=alert.run_id or before[key].run_id)
            row = {"project_id": self.project_id, "subject": alert.subject, "key": key, "seen_at": self.clock.now()}
            connection.execute(alerts.insert(), row | {"alert": ALERT.dump_python(alert, mode="json")})
        self.enqueue(connection, [alert for key, alert in before.items() if key not in after], cleared=True)
        self.enqueue(connection, [alert for key, alert in after.items() if key not in before])

    def enqueue(
        self, connection: sa.Connection, changed: Iterable[Alert], *, cleared: bool = False, to: Sequence[str] = ()
    ) -> None:
        """Queue a notice of each alert for the destinations in `to`, or for all."""
        common = {"project_id": self.project_id, "queued_at": self.clock.now(), "cleared": cleared}
        rows = [
            common | {"destination": destination, "alert": ALERT.dump_python(alert, mode="json")}
            for alert in changed
            for destination in to or self.destination_ids
        ]
        if rows:
            connection.execute(notices.insert(), rows)

    def run_at(self, connection: sa.Connection, table_id: str, time: datetime | None) -> str | None:
        """Find the Dagster run that was at work on the table at `time`, or with no time the last one that was."""
        query = sa.select(runs.c.dagster_run_id).where(runs.c.table_id == table_id, runs.c.dagster_run_id.is_not(None))
        if time:
            # A run that died has no end, but stopped renewing its entry.
            query = query.where(runs.c.started_at <= time, sa.func.coalesce(runs.c.ended_at, runs.c.expires_at) >= time)
        return connection.scalars(query.order_by(runs.c.id.desc()).limit(1)).first()

    def _register_destinations(self, connection: sa.Connection) -> None:
        """A new destination, such as one whose URL was corrected, hears of what is open already."""
        known = set(connection.scalars(sa.select(destinations.c.destination).where(self.in_project(destinations))))
        for destination in set(self.destination_ids) - known:
            row = {"project_id": self.project_id, "destination": destination, "failures": 0, "last_sent": {}}
            connection.execute(destinations.insert(), row | {"free_at": self.clock.now()})
            self.enqueue(connection, self.open_alerts(connection), to=[destination])
