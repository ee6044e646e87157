"""A comparison reads both sides once if they are equal. Otherwise it reads them again, to tell lag from drift."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pyarrow as pa

from lakewright.clock import Clock
from lakewright.config.project import VERIFY, TableConfig
from lakewright.errors import BusyError, ConfigError
from lakewright.execution.memory import release_free_memory
from lakewright.execution.sql import Workspace
from lakewright.ingest.subscriptions import error_context
from lakewright.ingest.tables import open_table
from lakewright.ingest.verification.backlog import await_backlog, source_delay
from lakewright.ingest.verification.digests import Compared, DetailedDigests, Digests
from lakewright.ingest.verification.grouping import Differences
from lakewright.ingest.verification.readings import Reading, last_commit, read_both
from lakewright.ingest.verification.reports import Verification
from lakewright.snapshot.snapshot import Snapshot
from lakewright.text import format_duration

_Rows = tuple[Iterator[pa.RecordBatch], bool]


@dataclass(frozen=True)
class Waiting:
    """This says how to let the table catch up. With no `catch_up`, another process must ingest."""

    catch_up: Callable[[], object] | None = None
    clock: Clock = field(default_factory=Clock)
    on_step: Callable[[str], None] = lambda step: None


class Comparison(ExitStack):
    """Its scratch files last until the block ends."""

    def __init__(self, config: TableConfig) -> None:
        super().__init__()
        if config.verify is None:
            raise ConfigError(
                f"Table {config.name!r} names no database to compare with. Give it `verify: {{database: {{url: ..., "
                "table: ...}}`, or an `initial_load` from a database."
            )
        self.config, self.table, self._files = config, open_table(config), count()
        self._corrections: list[_Rows] = []
        self._space = self.enter_context(closing(Workspace(config.folder)))

    def run(self, limit: int, waiting: Waiting | None, *, keeps_rows: bool = False) -> Verification:
        """With no `waiting`, a change that is still on its way counts as a difference."""
        self.reading = first = self._read(lambda compared: Digests(compared, self._new_file()))
        if first.is_equal:
            return self._totals()
        seen = last_commit(Snapshot.load(self.table.context.storage))
        if not self.config.sources:  # Nothing can be on its way.
            waiting = None
        with Differences(self._space.scratch) as differences:
            suspects = differences.suspect(first)
            backlog = self._wait(waiting) if waiting else {}
            second = self._read(lambda compared: DetailedDigests(compared, self._new_file(), suspects, keeps_rows))
            if set(second.columns) != set(first.columns):
                name = self.config.name
                raise BusyError(f"The columns of table {name!r} changed during the comparison. Run it again.")
            self.reading, lagging = second, differences.confirm(second, seen if waiting else None)
            if keeps_rows:
                self._corrections = _corrections(second, differences)
            return differences.described(second, self._totals(lagging, backlog), limit)

    def corrections(self) -> Iterator[tuple[pa.RecordBatch, bool]]:
        """After a run that kept rows, yield those that would make the table equal, and whether they are deletes."""
        release_free_memory()
        return ((batch, is_delete) for batches, is_delete in self._corrections for batch in batches)

    def _wait(self, waiting: Waiting) -> dict[str, int | None]:
        if delay := source_delay(self.config):
            waiting.on_step(f"waiting {format_duration(delay)} for changes that are on their way")
            waiting.clock.sleep(delay.total_seconds())
        waiting.on_step("waiting for the table to take its input")
        if not waiting.catch_up:
            return await_backlog(self.config, self.table, waiting.clock)
        waiting.catch_up()
        return {}

    def _read(self, digests: Callable[[Compared], Digests]) -> Reading:
        with error_context(self.config, VERIFY):
            return read_both(self.config, self.table, digests, self._space)

    def _new_file(self) -> Path:
        return self._space.scratch / f"{next(self._files)}.parquet"

    def _totals(self, lagging: int = 0, backlog: dict[str, int | None] | None = None) -> Verification:
        reading, unstorable = self.reading, self.reading.unstorable
        return Verification(
            self.config.name,
            tuple(reading.columns.names),
            reading.theirs.total.rows + len(unstorable),
            reading.ours.total.rows,
            unstorable=len(unstorable),
            first_unstorable=next((f"{row.position}, {row.reason}" for row in unstorable), None),
            lagging=lagging,
            backlog=backlog or {},
        )


def _corrections(reading: Reading, differences: Differences) -> list[_Rows]:
    theirs, ours = reading.theirs, reading.ours
    assert isinstance(theirs, DetailedDigests)
    assert isinstance(ours, DetailedDigests)
    upserts = theirs.rows(differences.rows_to_write("their_row", theirs.count)), False
    if None in reading.unstorable_keys:  # A row that seems extra may be the one whose key could not be told.
        return [upserts]
    return [(ours.rows(differences.rows_to_write("our_row", ours.count)), True), upserts]


def verify_table(config: TableConfig, limit: int = 100, waiting: Waiting | None = None) -> Verification:
    """List at most `limit` keys. With no `waiting`, a change that is still on its way counts as a difference."""
    with Comparison(config) as comparison:
        return comparison.run(limit, waiting)
