"""This module compares a project's table with its database, tells the monitor what it found, and repairs the table."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from lakewright.clock import Clock
from lakewright.control.database import warn_on_failure
from lakewright.format.instants import Instant
from lakewright.ingest.alterations import follow_settings
from lakewright.ingest.loop import ingest_table
from lakewright.ingest.verification import Repair, Verification, verify_table
from lakewright.ingest.verification.comparison import Comparison, Waiting
from lakewright.ingest.verification.repair import (
    check_repairable,
    commit_corrections,
    forget_gaps,
    refuse_to_delete_most,
)
from lakewright.monitoring.monitor import Monitor
from lakewright.project.managed import ManagedTable, commit_counts
from lakewright.snapshot.snapshot import Snapshot

REPAIR = "repair"  # its label in the ledger

CatchUp = Callable[[], object]


@dataclass(frozen=True)
class Verifier:
    """`TableSources` explains its methods."""

    managed: ManagedTable
    monitor: Monitor
    clock: Clock
    on_step: Callable[[str], None]

    def verify(self, limit: int, catch_up: CatchUp | None) -> Verification:
        return self._recorded(verify_table(self.managed.config, limit, Waiting(catch_up, self.clock, self.on_step)))

    def repair(self, limit: int, catch_up: CatchUp | None) -> Repair:
        waiting = Waiting(catch_up or self._ingest, self.clock, self.on_step)
        return self._repair(limit, waiting, lambda found: refuse_to_delete_most(self._recorded(found)))

    def resync(self, limit: int) -> Repair:
        return self._repair(limit, None, lambda found: None)

    def _ingest(self) -> None:
        deque(self.managed.write("ingest", ingest_table(self.managed.sink), self.on_step), maxlen=0)

    def _repair(self, limit: int, waiting: Waiting | None, review: Callable[[Verification], None]) -> Repair:
        with Comparison(config := self.managed.config) as comparison:
            check_repairable(config, table := comparison.table)
            self._commit(lambda: follow_settings(config, table))
            began = Snapshot.load(table.context.storage)
            review(before := comparison.run(limit, waiting, keeps_rows=True))
            commits = commit_corrections(table, comparison.reading, comparison.corrections())
            instants = tuple(iter(lambda: self._commit(lambda: next(commits, None)), None))
        after = self.verify(limit, waiting.catch_up if waiting else None) if instants else self._recorded(before)
        if after.is_equal:
            self._commit(lambda: forget_gaps(config, table, began))
        return Repair(before, instants, after)

    def _commit(self, work: Callable[[], Instant | None]) -> Instant | None:
        """No lease is held between commits, so a window can come in there."""
        with self.managed.run("ingest", REPAIR, on_wait=self.on_step) as run:
            if instant := work():
                run.instant, run.counts = instant.requested, commit_counts(instant)
            run.idle = instant is None
        return instant

    def _recorded(self, found: Verification) -> Verification:
        if found.is_equal or not found.backlog:
            with warn_on_failure(f"The check `drift` of table {found.table!r} was not updated."):
                self.monitor.verified(found.table, None if found.is_equal else found.summary)
        return found
