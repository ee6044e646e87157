"""The run ledger records what ran on a table, when, and how it ended."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from typing import Any, Literal

import sqlalchemy as sa

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase, table_id, warn_on_failure
from lakewright.control.heartbeat import LEASE_TIME, heartbeat
from lakewright.control.models import runs
from lakewright.errors import LakewrightError

RunKind = str  # load, ingest, window, pause, resume, or the `ledger_kind` of a service
RunStatus = Literal["running", "succeeded", "failed", "interrupted", "lost"]

_MAX_TEXT_LENGTH = 4000
_RETENTION = timedelta(days=400)
_BATCH_RETENTION = timedelta(days=14)

# Every batch runs these statements, and building one costs as much as running it.
_IS_SILENT = runs.c.outcome == "running", runs.c.expires_at <= sa.bindparam("now")
_START, _END = runs.insert(), runs.update().where(runs.c.id == sa.bindparam("run_id"))
_MARK_LOST = runs.update().where(runs.c.table_id == sa.bindparam("of_table"), *_IS_SILENT).values(outcome="lost")


@dataclass(frozen=True, slots=True)
class Run:
    """A run is one entry, whose `label` names the source or the window. It is `lost` if its process went silent."""

    table: str
    kind: RunKind
    label: str | None
    dagster_run_id: str | None
    started_at: datetime
    ended_at: datetime | None
    outcome: RunStatus
    instant: str | None
    counts: Mapping[str, int]
    error: str | None
    reason: str | None = None  # why it ran


@dataclass(slots=True)
class OpenRun:
    """The work fills this in before it ends. A run that turns out `idle` leaves no entry."""

    label: str | None
    instant: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    idle: bool = False
    outcome: RunStatus = "succeeded"  # unless the block raises
    error: str | None = None


@dataclass(frozen=True)
class TableLedger:
    """This reads and writes the entries of one table."""

    database: ControlDatabase
    name: str
    location: str
    clock: Clock
    dagster_run_id: str | None = None
    lease_time: timedelta = LEASE_TIME

    @contextmanager
    def record(self, kind: RunKind, label: str | None = None, reason: str | None = None) -> Iterator[OpenRun]:
        """Enter the block as a run, with the outcome that the block has."""
        run = OpenRun(label)
        run_id = self._start(kind, label, reason)

        def renew() -> None:
            # A run that was only stalled may have been marked as lost meanwhile.
            alive = runs.update().values(outcome="running", expires_at=self._expiry())
            self.database.execute(alive.where(runs.c.id == run_id, runs.c.ended_at.is_(None)))

        try:
            with heartbeat(renew, self.lease_time):
                yield run
        except Exception as error:
            # Only our own messages are known to hold no secret.
            cause = str(error) if isinstance(error, LakewrightError) else type(error).__name__
            self._end(run_id, run, "failed", cause)
            raise
        except BaseException:
            self._end(run_id, run, "interrupted")
            raise
        self._end(run_id, run, run.outcome, run.error)

    def runs(self, limit: int, kinds: Collection[RunKind] = ()) -> list[Run]:
        """Return the latest `limit` runs, of these kinds or of any, oldest first."""
        latest = runs.select().where(self._of_table()).order_by(runs.c.id.desc()).limit(limit)
        if kinds:
            latest = latest.where(runs.c.kind.in_(kinds))
        return [self._as_run(row) for row in reversed(self.database.rows(latest))]

    def failed_ingestion(self, source: str) -> Run | None:
        """Return the last failure of ingestion, unless the source has committed since, or was moved.

        A run that fails on its way to a commit has no label, and so counts for every source.
        """
        has_failed = (runs.c.outcome == "failed") & ((runs.c.label == source) | runs.c.label.is_(None))
        went_on = (runs.c.outcome == "succeeded") & runs.c.label.in_([source, "checkpoint move"])
        latest = runs.select().where(self._of_table(), runs.c.kind == "ingest", has_failed | went_on)
        rows = self.database.rows(latest.order_by(runs.c.id.desc()).limit(1))
        return next((self._as_run(row) for row in rows if row.outcome == "failed"), None)

    def forget_old(self) -> None:
        """Delete old entries. A streaming table adds thousands a day, so those of batches go sooner than the rest."""
        now = self.clock.now()
        is_old_batch = (runs.c.kind == "ingest") & (runs.c.started_at < now - _BATCH_RETENTION)
        is_old = is_old_batch | (runs.c.started_at < now - _RETENTION)
        self.database.execute(runs.delete().where(self._of_table(), is_old))

    def _start(self, kind: RunKind, label: str | None, reason: str | None) -> int:
        row = {"table_id": table_id(self.location), "table_name": self.name, "dagster_run_id": self.dagster_run_id}
        entry = {**row, "kind": kind, "label": label, "reason": reason and storable(reason)}
        times = {"started_at": self.clock.now(), "expires_at": self._expiry()}
        with self.database.statements() as connection:
            # This is for those who read the ledger in SQL. `runs` works it out for itself.
            connection.execute(_MARK_LOST, {"of_table": row["table_id"], "now": self.clock.now()})
            key = connection.execute(
                _START, {**entry, **times, "outcome": "running", "counts": {}}
            ).inserted_primary_key
        assert key is not None
        return int(key[0])

    def _end(self, run_id: int, run: OpenRun, outcome: RunStatus, error: str | None = None) -> None:
        reported = {"label": run.label, "instant": run.instant, "counts": run.counts, "outcome": outcome}
        ending = {"ended_at": self.clock.now(), "error": error and storable(error)}
        # A commit that landed must not be reported as failed for want of a line of history.
        with warn_on_failure(f"The end of a run on table {self.name!r} was not recorded."):
            if run.idle:
                self.database.execute(runs.delete().where(runs.c.id == run_id))
            else:
                self.database.execute(_END, run_id=run_id, **reported, **ending)

    def _as_run(self, row: Any) -> Run:
        stored = {each.name: getattr(row, each.name) for each in fields(Run) if each.name != "table"}
        if row.outcome == "running" and row.expires_at <= self.clock.now():
            stored["outcome"] = "lost"
        return Run(table=row.table_name, **stored)

    def _of_table(self) -> sa.ColumnElement[bool]:
        return runs.c.table_id == table_id(self.location)

    def _expiry(self) -> datetime:
        return self.clock.now() + self.lease_time


def storable(text: str) -> str:
    """Shorten text, and escape NUL and lone surrogates, which databases refuse."""
    return text[:_MAX_TEXT_LENGTH].replace("\0", "\\0").encode(errors="backslashreplace").decode()
