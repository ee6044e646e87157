"""`project.monitor` checks the tables and the windows, keeps their alerts, and sends them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

import sqlalchemy as sa

from lakewright.clock import Clock
from lakewright.config.location import identity
from lakewright.config.project import ProjectConfig
from lakewright.config.upkeep import WindowConfig
from lakewright.control.database import ControlDatabase, table_id
from lakewright.control.leases import TableLeases
from lakewright.control.ledger import Run, TableLedger
from lakewright.control.models import alerts, monitors, waits
from lakewright.control.stops import owed_restarts
from lakewright.control.syncs import TableSyncs
from lakewright.errors import ConfigError
from lakewright.format.instants import parse_time
from lakewright.monitoring import delivery, windows
from lakewright.monitoring.checks import Evaluation
from lakewright.monitoring.delivery import Backlog, Delivery
from lakewright.monitoring.destination import Destination
from lakewright.monitoring.formatting import one_line
from lakewright.monitoring.parallel import Steps, TimeLimits, in_parallel
from lakewright.monitoring.probe import Observation, probe_table
from lakewright.monitoring.status import Alert, TableStatus
from lakewright.monitoring.store import MonitorStore, Sample
from lakewright.text import format_duration, get_logger

_log = get_logger(__name__)

_NEVER = datetime.fromtimestamp(0, UTC)
_WINDOW_RUNS_READ = 20
_MAX_TABLES_NAMED = 20
# Another project with the same root may be the one that still has the table or window.
_ORPHANED_AFTER = timedelta(hours=1)


class Monitor:
    """Any number of processes may monitor one project at once. A broken table is a result here, not an error."""

    def __init__(
        self,
        config: ProjectConfig,
        database: ControlDatabase,
        clock: Clock,
        window_runs: Callable[[str, int], Sequence[Run]],
    ) -> None:
        self.config, self.clock = config, clock
        self.destinations = [Destination(number, url) for number, url in enumerate(config.alerts.notify, 1)]
        self._database, self._window_runs = database, window_runs

    def sweep(self, budget: timedelta | None = None, tables: Iterable[str] | None = None) -> list[TableStatus]:
        """Check these tables, or all, the least recently checked first. Store their figures, and queue their alerts.

        With a `budget`, no probe starts after it or is waited for longer than `alerts.check_timeout`. A probe that is
        still at work goes on, and a later sweep of this process takes its result.
        """
        known = self.latest()
        names = sorted(self._table_names(tables), key=lambda name: known[name].checked_at if name in known else _NEVER)
        observed = self._observe(names, known, budget, removes_strays=True)
        checked = [self._evaluate_and_save(name, found) for name, found in observed]
        self._clear_orphans()
        return checked

    def check(self, table: str) -> TableStatus:
        return self.sweep(tables=[table])[0]

    def verified(self, table: str, drift: str | None) -> None:
        """Record what a comparison with its database found, or None for nothing. `drift` must hold no row's value."""
        status = self.latest([table]).get(table) if self._database.may_exist else None
        if drift == (status.memory.drift if status else None):
            return
        status, id = status or self.check(table), self._table_ids[table]
        with self._store.locked() as connection:
            status = self._store.status(connection, id) or status
            self._store.save_status(connection, id, replace(status, memory=replace(status.memory, drift=drift)))
        self.check(table)

    def preview(self, known: dict[str, TableStatus], tables: Iterable[str] | None = None) -> Iterator[TableStatus]:
        """Yield what a sweep would find after the `known` statuses, without using the control database."""
        for name, observation in self._observe(self._table_names(tables), known, None):
            before = known.get(name)
            paused_by = before.paused_by if before else None
            yield Evaluation(self.config, self.config.tables[name], observation, before, paused_by).status

    def latest(self, tables: Iterable[str] | None = None) -> dict[str, TableStatus]:
        """Return the last stored status of each of these tables, or of all, that has been checked."""
        ids = {name: self._table_ids[name] for name in self._table_names(tables)}
        stored = self._store.statuses(set(ids.values()))
        return {name: replace(stored[id], table=name) for name, id in ids.items() if id in stored}

    def history(self, table: str) -> list[Sample]:
        """Return the table's figures over the last two weeks, oldest first."""
        return self._store.samples(self._table_ids[table])

    def alerts(self) -> list[Alert]:
        """Return the open alerts, oldest first."""
        if not self._database.may_exist:
            return []
        with self._database.transaction() as connection:
            return self._store.open_alerts(connection)

    def run_failed(self, job: str, cause: str, *, run_id: str | None = None, table: str | None = None) -> None:
        """Open the alert of this job, or of its work on one table, unless it is open. `cause` must hold no secret."""
        remedy = "Read the run's log, fix the cause, and run the job again. What it committed before it failed stands."
        alert = Alert("run_failed", _job_subject(job), table, one_line(cause), remedy, self.clock.now(), run_id=run_id)
        with self._store.locked() as connection:
            if table in self._table_ids and (status := self._store.status(connection, self._table_ids[table])):
                alert = replace(alert, instant=status.memory.last_write)
            previous = self._store.open_alerts(connection, alerts.c.subject == alert.subject, alerts.c.key == alert.key)
            self._store.reconcile(connection, previous, [alert])

    def run_succeeded(self, job: str, tables: Iterable[str] | None = None, *, as_a_whole: bool = True) -> None:
        """Clear the alerts of the job's work on these tables or on all. With `as_a_whole`, clear the job's own too."""
        succeeded = None if tables is None else {*tables, *([None] if as_a_whole else [])}

        def to_clear(connection: sa.Connection) -> list[Alert]:
            found = self._store.open_alerts(connection, alerts.c.subject == _job_subject(job))
            return [alert for alert in found if succeeded is None or alert.table in succeeded]

        # Nearly always there is nothing to clear, and then the lock is not needed.
        with self._database.transaction() as connection:
            if not to_clear(connection):
                return
        with self._store.locked() as connection:
            self._store.reconcile(connection, to_clear(connection), [])

    def check_windows(self) -> None:
        """Queue the alerts of windows that were missed, overran, or left outside writers stopped."""
        for window in self.config.windows.values():
            now, runs = self.clock.now(), self._window_runs(window.name, _WINDOW_RUNS_READ)
            with self._store.locked() as connection:
                previous = self._store.open_alerts(connection, alerts.c.subject == f"window {window.name}")
                self._store.reconcile(connection, previous, list(self._window_alerts(connection, window, runs, now)))

    def deliver(self, budget: timedelta = timedelta(seconds=20)) -> Delivery:
        """Send what is queued and due. What fails stays queued for a later call."""
        return delivery.deliver(self._store, self.config.alerts, self.destinations, budget)

    def backlogs(self) -> list[Backlog]:
        return delivery.backlogs(self._store, self.destinations)

    def _table_names(self, tables: Iterable[str] | None) -> list[str]:
        names = list(dict.fromkeys(self.config.tables if tables is None else tables))
        for name in names:
            if name not in self.config.tables:
                raise ConfigError(f"{self.config.file} has no table {name!r}. Name one of its `tables`.")
        return names

    def _observe(
        self,
        names: Sequence[str],
        known: dict[str, TableStatus],
        budget: timedelta | None,
        removes_strays: bool = False,
    ) -> Iterator[tuple[str, Observation]]:
        tables, settings = self.config.tables, self.config.alerts

        def probe(name: str) -> Steps[Observation]:
            until = known[name].memory.rollbacks_until if name in known else None
            return probe_table(tables[name], settings, until, self.clock.now(), removes_strays)

        def key(name: str) -> Hashable:
            return self.config.file, tables[name].location, *tables[name].sources

        return in_parallel(names, probe, None if budget is None else TimeLimits(budget, settings.check_timeout, key))

    def _evaluate_and_save(self, name: str, observation: Observation) -> TableStatus:
        table, id, store = self.config.tables[name], self._table_ids[name], self._store
        paused_by = TableLeases(self._database, name, identity(table.location), self.clock).paused_by()
        sync = TableSyncs(self._database, table, self.clock).state() if table.catalog else None
        ledger = TableLedger(self._database, name, identity(table.location), self.clock)
        failures = {source: ledger.failed_ingestion(source) for source, each in observation.sources.items() if each.lag}
        with store.locked() as connection:
            previous = store.status(connection, id)
            # Another process has stored a later check. One that lies in the future came from a clock that was wrong.
            if previous and observation.at < previous.checked_at <= self.clock.now():
                return previous
            evaluation = Evaluation(self.config, table, observation, previous, paused_by, sync, failures)
            store.save_status(connection, id, evaluation.status)
            self._update_alerts(connection, id, evaluation)
        return evaluation.status

    def _update_alerts(self, connection: sa.Connection, id: str, evaluation: Evaluation) -> None:
        previous = self._store.open_alerts(connection, alerts.c.subject == evaluation.subject)
        open_keys = {alert.key for alert in previous}
        # The alert of a check that could not be made stays open.
        current = [alert for alert in previous if alert.kind not in evaluation.findings]
        for alert in evaluation.alerts():
            current.append(alert if alert.key in open_keys else self._with_run_id(connection, id, alert))
        self._store.reconcile(connection, previous, current)
        rollbacks = [self._with_run_id(connection, id, alert) for alert in evaluation.rollback_alerts()]
        self._store.enqueue(connection, rollbacks)
        for alert in evaluation.stray_alerts():
            _log.warning("Table %r: %s", alert.table, alert.cause)
            self._store.enqueue(connection, [alert])

    def _with_run_id(self, connection: sa.Connection, id: str, alert: Alert) -> Alert:
        """Link an alert to the run that left its instant, if a run did, or else to the table's last run."""
        run_id = None
        if alert.instant and alert.kind in ("stuck_instant", "rollback"):
            with suppress(ValueError):  # another engine's instant need not spell a time
                run_id = self._store.run_at(connection, id, parse_time(alert.instant))
        return replace(alert, run_id=run_id or self._store.run_at(connection, id, None))

    def _window_alerts(
        self, connection: sa.Connection, window: WindowConfig, runs: Sequence[Run], now: datetime
    ) -> Iterator[Alert]:
        subject, again = f"window {window.name}", f"`lakewright window {window.name}`"
        known_since = self._schedule_known_since(connection, window, now)
        if cause := windows.why_missed(window, runs, known_since, self.config.alerts.missed_after, now):
            remedy = f"See that Dagster's daemon is up and the window's schedule is on. {again} runs it now."
            cause = f"{cause} Its tables: {_name_some(window.tables)}."
            last_run = runs[-1].dagster_run_id if runs else None
            yield Alert("window_missed", subject, None, cause, remedy, now, run_id=last_run)
        if overrun := windows.last_overrun(window, runs, now):
            run, cause = overrun
            deferred = set(connection.scalars(sa.select(waits.c.table_id)))
            if left := [name for name in window.tables if self._table_ids[name] in deferred]:
                cause = f"{cause} Work is left on: {_name_some(left)}."
            remedy = f"Give it a longer `duration`, or fewer tables. The next run takes the work up, as does {again}."
            yield Alert("window_overrun", subject, None, cause, remedy, now, run_id=run.dagster_run_id)
        owed = {each.table_id: each for each in owed_restarts(connection, now) if each.window == window.name}
        for name in window.tables if owed and window.outside_writers else ():
            if restart := owed.get(self._table_ids[name]):
                why = restart.error or "The process that was to restart them has died."
                age = format_duration(now - restart.since)
                cause = f"The outside writers of table {name} were stopped {age} ago. {why}"
                remedy = f"Fix the `restart` hook if it fails, then run `lakewright resume {name}`."
                yield Alert("restart_failed", subject, name, cause, remedy, now)

    def _schedule_known_since(self, connection: sa.Connection, window: WindowConfig, now: datetime) -> datetime:
        """Return when the window's present schedule was first seen, and record it if that is now."""
        its_row, schedule = self._store.in_project(monitors), f"{window.cron} {window.timezone}"
        schedules = connection.execute(sa.select(monitors.c.schedules).where(its_row)).scalar_one()
        if schedules.get(window.name, [None])[0] != schedule:
            schedules[window.name] = [schedule, now.isoformat()]
            connection.execute(monitors.update().where(its_row).values(schedules=schedules))
        return datetime.fromisoformat(schedules[window.name][1])

    def _clear_orphans(self) -> None:
        """Clear the alerts of tables and windows that have left the project file."""
        with self._store.locked() as connection:
            old = self._store.open_alerts(connection, alerts.c.seen_at < self.clock.now() - _ORPHANED_AFTER)
            self._store.reconcile(connection, list(filter(self._is_orphan, old)), [])

    def _is_orphan(self, alert: Alert) -> bool:
        kind, _, name = alert.subject.partition(" ")
        return name not in self.config.windows if kind == "window" else alert.table not in (None, *self.config.tables)

    @cached_property
    def _table_ids(self) -> dict[str, str]:
        return {name: table_id(identity(table.location)) for name, table in self.config.tables.items()}

    @cached_property
    def _store(self) -> MonitorStore:
        destinations = list(dict.fromkeys(each.id for each in self.destinations))
        return MonitorStore(self._database, table_id(identity(self.config.root)), destinations, self.clock)


def _job_subject(name: str) -> str:
    return f"job {one_line(name)[:200]}"


def _name_some(tables: Sequence[str]) -> str:
    more = len(tables) - _MAX_TABLES_NAMED
    return ", ".join(tables[:_MAX_TABLES_NAMED]) + (f" and {more:,} more" if more > 0 else "")
