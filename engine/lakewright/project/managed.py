"""Each piece of work on a project's table runs under its lease, and is recorded in the run ledger."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict

from lakewright.clock import Clock
from lakewright.config.location import identity
from lakewright.config.project import TableConfig
from lakewright.control.database import ControlDatabase
from lakewright.control.deferrals import TableDeferrals
from lakewright.control.leases import OnWait, TableLeases
from lakewright.control.ledger import OpenRun, RunKind, TableLedger
from lakewright.errors import LakewrightError
from lakewright.format.instants import Instant
from lakewright.ingest.loop import BatchResult
from lakewright.ingest.sink import TableSink
from lakewright.ingest.tables import store_policy
from lakewright.project.syncing import TableCatalog


class ManagedTable:
    def __init__(self, config: TableConfig, database: ControlDatabase, clock: Clock, run_id: str | None) -> None:
        self.config = config
        # Processes that reach one table by different spellings must meet at the same leases.
        location = identity(config.location)
        self.leases = TableLeases(database, config.name, location, clock)
        self.ledger = TableLedger(database, config.name, location, clock, run_id)
        self.deferrals = TableDeferrals(database, location, clock)
        self.sink = TableSink(config, clock)
        self.catalog = TableCatalog(self.sink, database)
        self._has_stored_policy = False

    @contextmanager
    def run(
        self, kind: RunKind, label: str | None = None, reason: str | None = None, on_wait: OnWait | None = None
    ) -> Iterator[OpenRun]:
        """Enter the block in the ledger, and then sync the catalog. With `on_wait`, it holds a writer lease.

        A catalog may be slow, so it is synced once for all of a run's commits, and after the lease is given back.
        """
        lease = self.leases.writing(label or kind, on_wait) if on_wait else nullcontext()
        with lease, self.ledger.record(kind, label, reason) as run:
            self._store_policy()
            yield run
        if not run.idle:
            self.catalog.after_commit()

    def write(self, kind: RunKind, batches: Iterator[BatchResult], on_wait: OnWait) -> Iterator[BatchResult]:
        """Commit each batch under a writer lease. None is held between batches, so a window can come in there."""
        while True:
            with self.run(kind, on_wait=on_wait) as run:
                if (batch := next(batches, None)) is None:
                    run.idle = True
                    return
                run.label, run.instant = batch.source, batch.instant.requested
                run.counts = batch_counts(batch)
            yield batch

    def _store_policy(self) -> None:
        if self._has_stored_policy:
            return
        # The work itself meets any such error next, and says which table and source it stopped.
        with suppress(LakewrightError):
            if table := self.sink.open():
                store_policy(table)
            self._has_stored_policy = True


def batch_counts(batch: BatchResult) -> dict[str, int]:
    return {"files_read": len(batch.files), "rows_quarantined": batch.quarantined} | commit_counts(batch.instant)


def commit_counts(instant: Instant) -> dict[str, int]:
    done = instant.summary
    summary = asdict(done) | {"losers_dropped": done.losers_dropped} if done else {}
    return {name: count for name, count in summary.items() if type(count) is int}
