"""A table's sink: it types, transforms and quarantines a batch of changes, and commits it with its checkpoint."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from lakewright.clock import Clock
from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.execution.spool import Spool
from lakewright.execution.threads import Executor
from lakewright.format.instants import Instant
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.quarantine.store import Quarantine, QuarantinedRow
from lakewright.ingest.reader import BatchReader
from lakewright.ingest.subscriptions import StoredCheckpoint, all_sources
from lakewright.ingest.tables import create_table, new_schema, open_if_created, open_unchecked
from lakewright.ingest.tasks import ReadReport, ReadTask
from lakewright.ingest.typing.evolution import with_declared
from lakewright.sources.rows import Rejected
from lakewright.sources.source import ChangeBatch, Checkpoint, Source
from lakewright.storage import Storage
from lakewright.table import Table
from lakewright.write.dispatch import Dispatcher
from lakewright.write.splits import SplitInput, Stager
from lakewright.write.stage import Chunk

# A load's rows count as having arrived before every change.
BEFORE_EVERY_CHANGE = ""


@dataclass(frozen=True, slots=True)
class ReadResult:
    """What reading a whole batch found beside its good rows."""

    rejected: Sequence[Rejected]
    digests: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Commit:
    instant: Instant
    checkpoint: Checkpoint
    quarantined: int


class TableSink:
    """Writes batches to one table of a project. `storage` stands in for the table's location, as in a simulation."""

    def __init__(self, config: TableConfig, clock: Clock | None = None, storage: Storage | None = None) -> None:
        self.config = config
        self.clock = clock or Clock()
        self._storage = storage

    def open(self) -> Table | None:
        """Return the table as it is now, or None before it has been created."""
        table = open_if_created(self.config, self.clock, self._storage)
        if table and (conventions := table.contract.conventions) != self.config.contract.conventions:
            # Only an adopted table knows which rows fit its folders, and the others must be quarantined.
            self.config = replace(self.config, contract=self.config.contract.under(**dict(conventions)))
        return table

    def read_side_file(self, name: str) -> bytes:
        return open_unchecked(self.config, storage=self._storage).read_side_file(name)

    def create(self, source: Source) -> Table | None:
        """Create the table with the columns of all its sources. Return None if there is no row to infer them from."""
        with all_sources(self.config, source) as sources:
            schema = new_schema(self.config, sources, needed=source.name)
        return None if schema is None else create_table(self.config, schema, self.clock, self._storage)

    def commit(self, table: Table, source: Source, batch: ChangeBatch, stored: StoredCheckpoint) -> Commit:
        """Commit the batch that follows `stored`, with its checkpoint and the rows that it adds to the quarantine."""
        is_load = batch.is_load or (source.name == INITIAL_LOAD and not source.config.is_change_stream)

        def checkpoint(read: ReadResult) -> Checkpoint:
            assert batch.checkpoint
            return source.with_digests(batch.checkpoint, read.digests)

        def moves(read: ReadResult) -> list[CheckpointMove]:
            return [*stored.moves_to(checkpoint(read)), *self._quarantine(table, source.name, read.rejected, is_load)]

        arrived_after = BEFORE_EVERY_CHANGE if is_load else None
        instant, read = self.write(table, source.config, batch, moves, arrived_after, limits_rejects=True)
        return Commit(instant, checkpoint(read), len(read.rejected))

    def write(
        self,
        table: Table,
        source: SourceConfig,
        batch: ChangeBatch,
        moves: Callable[[ReadResult], list[CheckpointMove]],
        arrived_after: str | None,
        limits_rejects: bool = False,
    ) -> tuple[Instant, ReadResult]:
        """Write the batch's rows in one commit, with the checkpoints that `moves` makes of what was read."""
        reader = BatchReader(self.config, source, batch)
        is_load = arrived_after == BEFORE_EVERY_CHANGE and not batch.notes
        write = table.bulk_insert if is_load else partial(table.upsert, truncate_below=batch.truncate_below)

        def attempt(schema: pa.Schema) -> tuple[Instant, ReadResult]:
            task = replace(reader.task(schema), limits_rejects=limits_rejects)
            reads: list[ReadResult] = []
            made: list[CheckpointMove] = []

            def finish(reports: Iterable[ReadReport]) -> None:
                rejects, digests = Rejects(source if limits_rejects else None), dict[str, str]()
                for report in reports:
                    report.add_to(rejects)
                    digests |= report.digests
                rejects.check()
                reads.append(ReadResult(rejects.rows, digests))
                made.extend(moves(reads[-1]))

            def here() -> Generator[pa.RecordBatch, None, None]:
                reports: list[ReadReport] = []
                for rows in _collecting(task.over(batch.splits, 0), reports):
                    yield from rows.to_batches()
                finish(reports)

            def on_cluster(stager: Stager, dispatcher: Dispatcher) -> list[list[Chunk]]:
                tasks = reader.pack(task, dispatcher.min_size)
                staged = list(dispatcher.stream(partial(_stage, each, stager, dispatcher.scratch) for each in tasks))
                finish(report for _, report in staged)
                return [chunks for chunks, _ in staged]

            with closing(here()) as batches:
                rows = pa.RecordBatchReader.from_batches(task.written_schema, batches)
                data = SplitInput(rows, reader.nbytes, on_cluster) if reader.nbytes else rows
                return write(data, checkpoint=made, arrived_after=arrived_after), reads[-1]

        return reader.with_fitting_schema(with_declared(self.config, table.schema), attempt)

    def _quarantine(
        self, table: Table, source: str, rejected: Sequence[Rejected], is_load: bool
    ) -> list[CheckpointMove]:
        if not rejected:
            return []
        after, now = BEFORE_EVERY_CHANGE if is_load else _last_commit(table), self.clock.now()
        rows = [QuarantinedRow(source, each, after, now) for each in rejected]
        return [Quarantine(source, table.checkpoints(), table.read_side_file).adding(rows)]


def _collecting(task: ReadTask, reports: list[ReadReport]) -> Iterator[pa.Table]:
    reports.append((yield from task.read()))


def _stage(task: ReadTask, stager: Stager, spool: Spool) -> tuple[list[Chunk], ReadReport]:
    task.check_reach()
    reports: list[ReadReport] = []
    return stager.stage(_collecting(task, reports), spool, Executor(1)), reports[0]


def _last_commit(table: Table) -> str:
    return max((instant.requested for instant in table.history() if instant.state == "completed"), default="0")
