"""`Project` is the facade over one project file: its tables, their writers, their windows and their history."""

import difflib
import os
import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from lakewright import Health, MigrationReport, Table
from lakewright.catalog.sync import SyncReport
from lakewright.clock import Clock
from lakewright.config.location import identity
from lakewright.config.project import ProjectConfig, TableConfig, load_project
from lakewright.config.services import find_service
from lakewright.config.upkeep import WindowConfig
from lakewright.control import liveness
from lakewright.control.database import ControlDatabase
from lakewright.control.leases import TableLeases
from lakewright.control.ledger import Run, RunKind, TableLedger
from lakewright.errors import ConfigError, HookError
from lakewright.ingest.gaps import Gaps
from lakewright.ingest.loop import BatchResult, ingest_table, load_chunks, load_table
from lakewright.ingest.source_columns import vanished_columns
from lakewright.ingest.tables import open_if_created, open_table
from lakewright.monitoring.monitor import Monitor
from lakewright.project import migration
from lakewright.project.managed import ManagedTable
from lakewright.project.parallel import map_tables
from lakewright.project.runner import WORKERS, IngestEvent, ingest_many
from lakewright.project.sources import TableSources
from lakewright.project.verifying import Verifier
from lakewright.project.windows.hooks import outside_writers
from lakewright.project.windows.hooks.outside_writers import hooks_of, owed_hooks
from lakewright.project.windows.planner import WindowPlan
from lakewright.project.windows.run import WindowReport, WindowRun
from lakewright.project.windows.table_run import OnStep
from lakewright.services.runner import ON_REQUEST, ServiceResult, ServiceRunner
from lakewright.services.service import Service
from lakewright.snapshot.reading import sharing_one_reading
from lakewright.snapshot.snapshot import Snapshot
from lakewright.text import get_logger

_Entry = TypeVar("_Entry")
_OnStep = OnStep | None

_NO_END = timedelta(days=36_500)

_log = get_logger(__name__)


class Project:
    """Use it in a `with` block. The control database is opened by the first call that needs it.

    Wherever a method takes `on_step`, it is called with a line for people as the work moves on or has to wait.
    """

    def __init__(self, config: ProjectConfig, *, run_id: str | None = None, clock: Clock | None = None) -> None:
        self.config, self._run_id, self._clock = config, run_id, clock or Clock()

    @classmethod
    def open(cls, path: str | os.PathLike[str], run_id: str | None = None, *, clock: Clock | None = None) -> Self:
        """Read a project file. `run_id` is the Dagster run to name in the ledger; `clock` times leases and runs."""
        return cls(load_project(path), run_id=run_id, clock=clock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        vars(self).pop("monitor", None)
        if database := vars(self).pop("_database", None):
            database.close()

    def table_config(self, name: str) -> TableConfig:
        return self._find("table", name, self.config.tables)

    def window_config(self, name: str) -> WindowConfig:
        return self._find("window", name, self.config.windows)

    def table(self, name: str) -> Table:
        """Open the table itself. Writes made through it take no lease, so a window does not pause them."""
        return open_table(self.table_config(name))

    def load_chunks(self, name: str) -> list[str]:
        """Return the stable ids of the parts of the initial load."""
        return load_chunks(self.table_config(name))

    def load(self, name: str, chunks: Sequence[str] | None = None, on_step: _OnStep = None) -> Iterator[BatchResult]:
        """Run the initial load, or some chunks of it. Each `next` waits out any pause, then commits one batch."""
        managed = self._managed(name)
        return managed.write("load", load_table(managed.sink, chunks), on_step or _ignore_step)

    def ingest(self, name: str, on_step: _OnStep = None) -> Iterator[BatchResult]:
        """Take what the sources have. Each `next` waits out any pause, then commits one batch."""
        managed = self._managed(name)
        managed.catalog.retry()
        return managed.write("ingest", ingest_table(managed.sink), on_step or _ignore_step)

    def ingest_many(
        self,
        names: Sequence[str] | None = None,
        *,
        continuous: bool = False,
        duration: timedelta | None = None,
        stop: threading.Event | None = None,
        workers: int = WORKERS,
        on_step: _OnStep = None,
        patience: timedelta | None = None,
    ) -> Generator[IngestEvent, None, None]:
        """Ingest these tables, or all, side by side. Yield a BatchResult for each commit, or a SourceFailure.

        It ends when each has taken what it had or, if `continuous`, only after `duration` or once `stop` is set.
        After `patience`, a table that is paused is passed over.
        """
        tables = [self._managed(name) for name in dict.fromkeys(self.config.tables if names is None else names)]
        stop = stop or threading.Event()
        return ingest_many(tables, continuous, duration, stop, workers, on_step or _ignore_step, patience, self._clock)

    def sources(self, name: str, on_step: _OnStep = None) -> TableSources:
        """Give access to the table's checkpoints and quarantine, and to its comparison with its database."""
        managed, on_step = self._managed(name), on_step or _ignore_step
        return TableSources(managed, on_step, Verifier(managed, self.monitor, self._clock, on_step))

    def plan_window(self, name: str) -> WindowPlan:
        """Plan what the window would do if it began now, and what it would carry to the next."""
        return self.window_run(name).preview(has_history=self._database.may_exist)

    def run_window(self, name: str, on_step: _OnStep = None) -> WindowReport:
        """Maintain the window's tables in turn. A table's failure is reported, not raised, and spares the others."""
        run = self.window_run(name)
        for table in set(self.owed_restarts()).intersection(run.window.tables):
            try:
                self.restart_outside_writers(table)
            except HookError as error:
                _log.warning("%s", error)
        return run.run(on_step or _ignore_step)

    def window_run(self, name: str, due: datetime | None = None) -> WindowRun:
        """Start a run of the window, to be taken step by step. One that was `due` earlier still ends on time."""
        window, ledger = self.window_config(name), self._window_ledger(name)
        hooks, deadline = partial(hooks_of, self.config, name), (due or self._clock.now()) + window.duration
        return WindowRun(window, self._managed, hooks, self._services, ledger, self._clock, deadline)

    def owed_restarts(self, retry_after: timedelta = timedelta(0)) -> list[str]:
        """Name the tables whose outside writers a window has left stopped, less those tried within `retry_after`."""
        owed = owed_hooks(self.config, self._database, self._clock, retry_after)
        return list(dict.fromkeys(hooks.table for hooks in owed))

    def restart_outside_writers(self, name: str) -> bool:
        """Run the `restart` hook that a window owes the table, and say whether one did."""
        owed = owed_hooks(self.config, self._database, self._clock, timedelta(0))
        return sum(outside_writers.restart(hooks) for hooks in owed if hooks.table == name) > 0

    def window_runs(self, name: str, limit: int = 100) -> list[Run]:
        """Return the latest runs of the window as a whole, oldest first."""
        return self._window_ledger(name).runs(limit)

    def upkeep(self, name: str) -> ServiceRunner:
        """Return the runner of the table's services, which run beside its writers and are entered in the ledger."""
        return self._services(self.table(name), self._managed(name))

    def sync(self, name: str, *, dry_run: bool = False, compare: bool = True, on_step: _OnStep = None) -> SyncReport:
        """Bring the table's catalog up to date. Without `compare`, look only at the commits since the last sync."""
        return self._managed(name).catalog.sync(on_step or _ignore_step, dry_run=dry_run, compare=compare)

    def due_syncs(self) -> list[str]:
        """Name the tables whose catalog was behind at their last check, or was last compared a day ago."""
        written = {name: status.memory.last_write for name, status in self.monitor.latest().items()}
        ours = (name for name, commit in written.items() if commit and self.config.tables[name].catalog)
        return [name for name in ours if self._managed(name).catalog.is_due(written[name])]

    def health(self, name: str) -> Health | None:
        """Measure the table's health, or return None if it does not exist yet."""
        config, limits = self.table_config(name), self.config.alerts.limits(name)
        if not (table := open_if_created(config)):
            return None
        with sharing_one_reading(table.context.storage, self._clock):
            health = table.maintenance.health(stuck_after=limits.stuck_after)
            snapshot = Snapshot.load(table.context.storage)
            by_source = vanished_columns(snapshot, config)
            logs = () if "log_gaps" in limits.ignore else config.sources
            gaps = tuple(cause for source in logs for cause in Gaps.read(snapshot, source).describe(config))
        vanished = {path for paths in by_source.values() for path in paths if "vanished_columns" not in limits.ignore}
        return replace(health, vanished_columns=tuple(sorted(vanished)), log_gaps=gaps)

    def health_of_tables(self, names: Iterable[str] | None = None) -> dict[str, Health | Exception | None]:
        """Measure the health of these tables, or of all. A broken one has its error instead."""
        return map_tables(self.health, self.config.tables if names is None else names)

    def pause(self, name: str, reason: str = "", duration: timedelta | None = None, on_step: _OnStep = None) -> None:
        """Stop the table's writers until `resume`, or for `duration`, and wait for their last batch."""
        managed, now = self._managed(name), self._clock.now()
        holder = f"an operator since {now:%Y-%m-%d %H:%MZ}" + (f" ({reason})" if reason else "")
        with managed.ledger.record("pause", reason=reason or ON_REQUEST):
            managed.leases.pause_by_hand(holder, now + (duration or _NO_END), on_step or _ignore_step)

    def resume(self, name: str) -> bool:
        """End a pause by hand, and say whether there was one. A window's pause is the window's to end."""
        managed = self._managed(name)
        with managed.ledger.record("resume", reason=ON_REQUEST) as run:
            run.idle = not managed.leases.resume()
        return not run.idle

    def paused(self, name: str, activity: str, on_step: _OnStep = None) -> AbstractContextManager[object]:
        """Pause the table's writers for a `with` block. If this process dies, the pause expires."""
        return self._managed(name).leases.paused(activity, self._clock.now() + _NO_END, on_step or _ignore_step)

    def pauses(self, names: Iterable[str], *, by_hand: bool = False) -> dict[str, str]:
        """Say what has paused each of these tables that is paused. `by_hand` counts only an operator's pauses."""
        holder_of = TableLeases.paused_by_hand if by_hand else TableLeases.paused_by
        holders = {name: holder_of(self._managed(name).leases) for name in names} if self._database.may_exist else {}
        return {name: holder for name, holder in holders.items() if holder}

    def present(self) -> AbstractContextManager[None]:
        """Count the Dagster run that this project was opened for among `live_runs`, for a `with` block."""
        return liveness.showing_alive(self._database, self._run_id, self._clock) if self._run_id else nullcontext()

    def live_runs(self) -> set[str]:
        return liveness.live_runs(self._database, self._clock)

    def migrate(
        self,
        name: str,
        to: str | os.PathLike[str] | None = None,
        *,
        forget_deletes: bool = False,
        dry_run: bool = False,
        on_step: _OnStep = None,
    ) -> MigrationReport:
        """Build a new table under the project file's contract and `columns`, with the old one's writers paused."""
        config, on_step = self.table_config(name), on_step or _ignore_step
        folder = migration.destination(self.config, config, to)
        if dry_run:
            return migration.migrate(config, folder, forget_deletes=forget_deletes, dry_run=True)
        on_step("Pausing the writers")
        with self.paused(name, "a migration", on_step):
            on_step("Copying and comparing")
            return migration.migrate(config, folder, forget_deletes=forget_deletes, dry_run=False)

    def paused_by(self, name: str) -> str | None:
        """Describe the window, operator or other work that has paused the table's writers, if one has."""
        return self._managed(name).leases.paused_by()

    def runs(self, name: str, limit: int = 100, kinds: Collection[RunKind] = ()) -> list[Run]:
        """Return the table's latest entries in the run ledger, of these kinds or of any, oldest first."""
        return self._managed(name).ledger.runs(limit, kinds)

    def check_control(self) -> str:
        """Raise if the control database cannot be used, else name it. Creates and changes nothing."""
        self._database.check()
        return self._database.name

    @cached_property
    def monitor(self) -> Monitor:
        """The monitor checks the tables and windows, and sends their alerts."""
        return Monitor(self.config, self._database, self._clock, self.window_runs)

    @cached_property
    def _database(self) -> ControlDatabase:
        setting = self.config.control
        return ControlDatabase(setting.get_secret_value() if setting else None, self.config.file.parent)

    def _managed(self, name: str) -> ManagedTable:
        return ManagedTable(self.table_config(name), self._database, self._clock, self._run_id)

    def _services(self, table: Table, managed: ManagedTable) -> ServiceRunner:
        return _RecordingRunner(table.context, managed=managed)

    def _window_ledger(self, name: str) -> TableLedger:
        """A window's runs as a whole belong to no table."""
        place = f"{identity(self.config.root)}#window={self.window_config(name).name}"
        return TableLedger(self._database, "", place, self._clock, self._run_id)

    def _find(self, kind: str, name: str, entries: Mapping[str, _Entry]) -> _Entry:
        if name in entries:
            return entries[name]
        nearest = ", ".join(difflib.get_close_matches(name, entries, n=5, cutoff=0))
        remedy = f"The nearest names are: {nearest}." if nearest else f"Add one under `{kind}s`."
        raise ConfigError(f"{self.config.file} has no {kind} {name!r}. {remedy}")


def _ignore_step(step: str) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class _RecordingRunner(ServiceRunner):
    """This runner enters each service in the run ledger, with why it ran."""

    managed: ManagedTable

    def _execute(self, name: str, reason: str, service: Service[Any]) -> ServiceResult:
        entry = find_service(name)
        with self.managed.run(entry.ledger_kind, reason=reason) as run:
            result = super()._execute(name, reason, service)
            run.instant, run.counts = result.instant_time, result.counts
        if entry.prunes_ledger:
            self.managed.ledger.forget_old()
        return result
