"""This module inspects and moves a table's sources. Whatever commits holds a writer's lease, and is in the ledger."""

from collections.abc import Callable, Iterator

from lakewright.control.leases import OnWait
from lakewright.ingest.late_load import awaits_load
from lakewright.ingest.positions import MoveReport, SourcePosition, move_source, source_positions
from lakewright.ingest.quarantine.replay import QuarantineReport, drop_quarantine, quarantined_rows, replay_quarantine
from lakewright.ingest.quarantine.store import QuarantinedRow
from lakewright.ingest.tables import open_if_created
from lakewright.ingest.verification import Repair, Verification
from lakewright.project.managed import ManagedTable
from lakewright.project.verifying import CatchUp, Verifier


class TableSources:
    """`Project.sources` gives this for one table. Where `source` is left out, the only one is meant, or all."""

    def __init__(self, managed: ManagedTable, on_wait: OnWait, verifier: Verifier) -> None:
        self._managed, self._config, self._on_wait, self._verifier = managed, managed.config, on_wait, verifier

    def positions(self) -> list[SourcePosition]:
        """Tell where each source stands, how far behind it is, and how many rows it has set aside."""
        return source_positions(self._config)

    def awaits_load(self) -> bool:
        """Tell whether the table has an initial load that has not run to its end."""
        return bool(self._config.initial_load) and awaits_load(self._config, open_if_created(self._config))

    def move(self, to: str, source: str | None = None, *, dry_run: bool = False) -> MoveReport:
        """Skip input, or go back to take it again."""
        if dry_run:
            return move_source(self._config, source, to, dry_run=True)
        with self._managed.run("ingest", "checkpoint move", on_wait=self._on_wait) as run:
            report = move_source(self._config, source, to)
            run.instant = report.instant.requested if report.instant else None
        return report

    def quarantined(self, source: str | None = None) -> Iterator[QuarantinedRow]:
        return quarantined_rows(self._config, source)

    def replay(self, source: str | None = None) -> list[QuarantineReport]:
        """Try the quarantined rows again. Those that are still bad stay."""
        return self._release("quarantine replay", lambda: replay_quarantine(self._config, source))

    def drop(self, source: str | None = None) -> list[QuarantineReport]:
        """Give the quarantined rows up."""
        return self._release("quarantine drop", lambda: drop_quarantine(self._config, source))

    def verify(self, limit: int = 100, *, catch_up: CatchUp | None = None) -> Verification:
        """Compare the table with its database, and list at most `limit` keys that have drifted.

        If any key differs, it waits for the table to take its input, or calls `catch_up` to have that done.
        """
        return self._verifier.verify(limit, catch_up)

    def repair(self, limit: int = 100, *, catch_up: CatchUp | None = None) -> Repair:
        """Mend the keys that have drifted, unless most rows would be deleted. By default `catch_up` ingests."""
        return self._verifier.repair(limit, catch_up)

    def resync(self, limit: int = 100) -> Repair:
        """Make the table equal its database, whatever that deletes, and however far behind its sources are."""
        return self._verifier.resync(limit)

    def _release(self, label: str, work: Callable[[], list[QuarantineReport]]) -> list[QuarantineReport]:
        with self._managed.run("ingest", label, on_wait=self._on_wait) as run:
            reports = work()
            run.instant = max((instant.requested for report in reports for instant in report.instants), default=None)
            run.counts = {"rows_released": sum(report.released for report in reports)}
            run.idle = run.instant is None
        return reports
