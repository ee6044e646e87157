"""One table of a project, with each piece of work on it under its lease and in the run ledger."""

from collections.abc import Iterator
from dataclasses import asdict

from lakewright.clock import Clock
from lakewright.config.location import identity
from lakewright.config.project import TableConfig
from lakewright.control.database import ControlDatabase
from lakewright.control.leases import OnWait, TableLeases
from lakewright.control.ledger import RunKind, TableLedger
from lakewright.control.waits import TableWaits
from lakewright.ingest.loop import BatchResult
from lakewright.ingest.sink import TableSink
from lakewright.project.syncing import TableCatalog


class ManagedTable:
    def __init__(self, config: TableConfig, database: ControlDatabase, clock: Clock, run_id: str | None) -> None:
        self.config = config
        # Processes that reach one table by different spellings must meet at the same leases.
        location = identity(config.location)
        self.leases = TableLeases(database, config.name, location, clock)
        self.ledger = TableLedger(database, config.name, location, clock, run_id)
        self.waits = TableWaits(database, location, clock)
        self.sink = TableSink(config, clock)
        self.catalog = TableCatalog(self.sink, database)

    def write(self, kind: RunKind, batches: Iterator[BatchResult], on_wait: OnWait) -> Iterator[BatchResult]:
        """Commit each batch under a writer lease. None is held between batches, so a window can come in there."""
        while True:
            with self.leases.writing(kind, on_wait), self.ledger.record(kind) as run:
                batch = next(batches, None)
                if batch is None:
                    run.idle = True
                    return
                run.label, run.instant = batch.source, batch.instant.requested
                run.counts = batch_counts(batch)
            self.catalog.after_commit()
            yield batch


def batch_counts(batch: BatchResult) -> dict[str, int]:
    done = batch.instant.summary
    summary = asdict(done) | {"losers_dropped": done.losers_dropped} if done else {}
    ours = {"files_read": len(batch.files), "rows_quarantined": batch.quarantined}
    return ours | {name: count for name, count in summary.items() if type(count) is int}
