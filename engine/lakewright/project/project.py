"""The facade over one project file: its tables, their writers, their windows and their history."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Self, TypeVar

from lakewright import CleaningReport, CompactionReport, Instant, MigrationReport, RollbackReport, Table
from lakewright.clock import Clock
from lakewright.config.project import ProjectConfig, TableConfig, WindowConfig, load_project
from lakewright.control.database import ControlDatabase
from lakewright.control.ledger import Run
from lakewright.errors import ConfigError
from lakewright.ingest.batches import BatchResult, ingest_table, load_chunks, load_table
from lakewright.ingest.tables import open_if_created, open_table
from lakewright.project import migration, windows
from lakewright.project.managed import ManagedTable
from lakewright.project.windows import OnStep, TableMaintenance, WindowReport

_Entry = TypeVar("_Entry")

# A migration takes as long as it takes. If its process dies, the pause expires like any other.
_LONGEST_MIGRATION = timedelta(days=365)


class Project:
    """Use it in a `with` block. The control database is opened by the first call that needs it.

    Wherever a method takes `on_step`, it is called with a line for people as the work moves on or has to wait.
    """

    def __init__(self, config: ProjectConfig, *, run_id: str | None = None, clock: Clock | None = None) -> None:
        self.config = config
        self._run_id = run_id
        self._clock = clock or Clock()

    @classmethod
    def open(cls, path: str | os.PathLike[str], run_id: str | None = None, *, clock: Clock | None = None) -> Self:
        """Read a project file. `run_id` is the Dagster run to name in the ledger; `clock` times leases and runs."""
        return cls(load_project(path), run_id=run_id, clock=clock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if database := vars(self).pop("_database", None):
            database.close()

    def table_config(self, name: str) -> TableConfig:
        return self._find("table", name, self.config.tables)

    def window_config(self, name: str) -> WindowConfig:
        return self._find("window", name, self.config.windows)

    def table(self, name: str) -> Table:
        """The table itself. Writes made through it take no lease, so a window does not pause them."""
        return open_table(self.table_config(name))

    def load_chunks(self, name: str) -> list[str]:
        """Stable ids of the parts of the initial load."""
        return load_chunks(self.table_config(name))

    def load(
        self, name: str, chunks: Sequence[str] | None = None, on_step: OnStep | None = None
    ) -> Iterator[BatchResult]:
        """Run the initial load, or some chunks of it. Each `next` waits out any pause, then commits one batch."""
        managed = self._managed(name)
        return managed.write("load", load_table(managed.config, chunks), on_step or _unheard)

    def ingest(self, name: str, on_step: OnStep | None = None) -> Iterator[BatchResult]:
        """Take what the sources have. Each `next` waits out any pause, then commits one batch."""
        managed = self._managed(name)
        return managed.write("ingest", ingest_table(managed.config), on_step or _unheard)

    def maintain(
        self, window: str, table: str, on_step: OnStep | None = None, *, started_at: datetime | None = None
    ) -> TableMaintenance:
        """Run one table's share of a window. Its `duration` counts from `started_at`, which defaults to now."""
        config, managed, now = self.window_config(window), self._managed(table), self._clock.now()
        if table not in config.tables:
            raise ConfigError(f"Table {table!r} is not in window {window!r}. Add it to the window's `tables`.")
        return windows.maintain(
            managed, config, self.config.cleaning, started_at=started_at or now, now=now, on_step=on_step or _unheard
        )

    def run_window(self, name: str, on_step: OnStep | None = None) -> WindowReport:
        """Maintain the window's tables in turn. A table's failure is reported, not raised, and spares the others."""
        tables, started_at = self.window_config(name).tables, self._clock.now()
        self._database.check()
        done, failures = [], {}
        for table in tables:
            try:
                done.append(self.maintain(name, table, _about(table, on_step or _unheard), started_at=started_at))
            except Exception as error:
                failures[table] = error
        return WindowReport(name, tuple(done), failures)

    def compact(self, name: str, *, dry_run: bool = False) -> CompactionReport:
        """Compact beside the writers, with no pause."""
        table = self.table(name)
        return table.maintenance.compact(dry_run=True) if dry_run else self._managed(name).compact(table)

    def clean(
        self, name: str, *, retain_commits: int | None = None, retain: timedelta | None = None, dry_run: bool = False
    ) -> CleaningReport | None:
        """Clean with the project's retention, unless another is given. None if the table has not been created yet."""
        if (table := open_if_created(self.table_config(name))) is None:
            return None
        if retain_commits is None and retain is None:
            retain_commits, retain = self.config.cleaning.retain_commits, self.config.cleaning.retain
        if dry_run:
            return table.maintenance.clean(retain_commits=retain_commits, retain=retain, dry_run=True)
        return self._managed(name).clean(table, retain_commits, retain)

    def rollback(self, name: str, *, dry_run: bool = False) -> RollbackReport:
        """Remove the writes whose process has died, with no pause. A live one is left alone."""
        table = self.table(name)
        return table.maintenance.rollback(dry_run=True) if dry_run else self._managed(name).rollback(table)

    def migrate(
        self,
        name: str,
        to: str | os.PathLike[str] | None = None,
        *,
        forget_deletes: bool = False,
        dry_run: bool = False,
        on_step: OnStep | None = None,
    ) -> MigrationReport:
        """Build a new table under the project file's contract and `columns`, with the old one's writers paused."""
        config, on_step = self.table_config(name), on_step or _unheard
        folder = migration.destination(self.config, config, to)
        if dry_run:
            return migration.migrate(config, folder, forget_deletes=forget_deletes, dry_run=True)
        on_step("Pausing the writers")
        with self._managed(name).leases.paused("a migration", self._clock.now() + _LONGEST_MIGRATION, on_step):
            on_step("Copying and comparing")
            return migration.migrate(config, folder, forget_deletes=forget_deletes, dry_run=False)

    def stuck_instants(self, name: str) -> list[Instant]:
        """The instants that have been incomplete for longer than `alerts.stuck_after`."""
        table = open_if_created(self.table_config(name))
        return table.maintenance.stuck_instants(self.config.alerts.stuck_after) if table else []

    def paused_by(self, name: str) -> str | None:
        """Describe the window or migration that has paused the table's writers, if one has."""
        return self._managed(name).leases.paused_by()

    def runs(self, name: str, limit: int = 100) -> list[Run]:
        """The table's latest entries in the run ledger, oldest first."""
        return self._managed(name).ledger.runs(limit)

    def check_control(self) -> str:
        """Raise if the control database cannot be used, else name it. Creates and changes nothing."""
        self._database.check()
        return self._database.name

    @cached_property
    def _database(self) -> ControlDatabase:
        setting = self.config.control
        return ControlDatabase(setting.get_secret_value() if setting else None, self.config.file.parent)

    def _managed(self, name: str) -> ManagedTable:
        return ManagedTable(self.table_config(name), self._database, self._clock, self._run_id)

    def _find(self, kind: str, name: str, entries: Mapping[str, _Entry]) -> _Entry:
        if name in entries:
            return entries[name]
        nearest = ", ".join(difflib.get_close_matches(name, entries, n=5, cutoff=0))
        remedy = f"The nearest names are: {nearest}." if nearest else f"Add one under `{kind}s`."
        raise ConfigError(f"{self.config.file} has no {kind} {name!r}. {remedy}")


def _unheard(step: str) -> None:
    pass


def _about(table: str, on_step: OnStep) -> OnStep:
    return lambda step: on_step(f"{table}: {step}")
