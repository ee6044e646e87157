"""A table's sink types, transforms and quarantines a batch of changes, and commits it with its checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Final, NamedTuple

import pyarrow as pa

from lakewright.clock import Clock
from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.context import TableContext
from lakewright.format.instants import Instant
from lakewright.ingest.alterations import retype_for
from lakewright.ingest.carried import listed_renames
from lakewright.ingest.change_logs import screened
from lakewright.ingest.delete_marker import change_marker
from lakewright.ingest.gaps import Gaps
from lakewright.ingest.late_load import LateLoad
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.quarantine.store import QuarantinedRow
from lakewright.ingest.quarantine.updates import quarantine_moves
from lakewright.ingest.reader import BatchReader
from lakewright.ingest.source_columns import SourceColumns
from lakewright.ingest.subscriptions import StoredCheckpoint, all_sources
from lakewright.ingest.tables import create_table, new_schema, open_if_created, storage_of
from lakewright.ingest.typing.evolution import with_declared
from lakewright.ingest.typing.inference import SchemaOutgrownError
from lakewright.ingest.typing.spellings import Spellings
from lakewright.ingest.unknown_columns import check_first_changes
from lakewright.schema.evolve import widen_schema
from lakewright.snapshot.snapshot import Snapshot
from lakewright.sources.rows import Rejected
from lakewright.sources.source import ChangeBatch, Source
from lakewright.storage import Storage
from lakewright.table import Table

# A load's rows count as having arrived before every change.
BEFORE_EVERY_CHANGE = ""


class ReadResult(NamedTuple):
    """Reading a whole batch found this beside its good rows."""

    rejected: Sequence[Rejected]
    digests: Mapping[str, str]


class TableSink:
    """A sink writes batches to one table. `storage` stands in for the table's location, as in a simulation."""

    def __init__(self, config: TableConfig, clock: Clock | None = None, storage: Storage | None = None) -> None:
        self.config, self.clock = config, clock or Clock()
        self._late_load = LateLoad()
        if storage:
            self.storage = storage

    @cached_property
    def storage(self) -> Storage:
        """While this handle lives, each commit and key file is read once, however often the table is opened."""
        return storage_of(self.config)

    def drop_caches(self) -> None:
        vars(self).pop("storage", None)

    def open(self) -> Table | None:
        """Return the table as it is now, or None before it has been created."""
        table = open_if_created(self.config, self.clock, self.storage)
        if table and (conventions := table.contract.conventions) != self.config.contract.conventions:
            # Only an adopted table knows which rows fit its folders, and the others must be quarantined.
            self.config = replace(self.config, contract=self.config.contract.under(**dict(conventions)))
        return table

    def read_side_file(self, name: str) -> bytes:
        """Read a checkpoint's side file, with no request to open the table first."""
        return Table(TableContext(self.storage), self.config.contract).read_side_file(name)

    def create(self, source: Source) -> Table | None:
        """Create the table with the columns of all its sources. Return None if there is no row to infer them from."""
        with all_sources(self.config, source) as sources:
            schema = new_schema(self.config, sources, needed=source.name)
        return None if schema is None else create_table(self.config, schema, self.clock, self.storage)

    def commit(
        self, table: Table, source: Source, batch: ChangeBatch, stored: StoredCheckpoint
    ) -> tuple[Instant, ReadResult]:
        """Commit the batch that follows `stored`, with its checkpoint and the rows that it adds to the quarantine."""
        is_load = batch.is_load or (source.name == INITIAL_LOAD and not source.config.is_change_stream)
        arrived_after = BEFORE_EVERY_CHANGE if is_load else batch.arrived_after

        def moves(read: ReadResult) -> list[CheckpointMove]:
            assert batch.checkpoint
            of_source = stored.moves_to(source.with_digests(batch.checkpoint, read.digests))
            rows = []
            if read.rejected:
                commits = (instant.requested for instant in table.history() if instant.state == "completed")
                after, now = max(commits, default="0") if arrived_after is None else arrived_after, self.clock.now()
                rows = [QuarantinedRow(source.name, each, after, now) for each in read.rejected]
            return [*of_source, *quarantine_moves(table, stored, rows, batch.superseded)]

        return self.write(table, source.config, batch, moves, arrived_after, limits_rejects=True)

    def write(
        self,
        table: Table,
        source: SourceConfig,
        batch: ChangeBatch,
        moves: Callable[[ReadResult], list[CheckpointMove]],
        arrived_after: str | None,
        limits_rejects: bool = False,
        later_replays: Sequence[str] = (),
    ) -> tuple[Instant, ReadResult]:
        """Write the batch's rows in one commit, with the checkpoints that `moves` makes of what was read."""
        if table.contract.delete_marker != self.config.contract.delete_marker:
            change_marker(table, self.config)
            table = self.open() or table
        snapshot = Snapshot.load(table.context.storage)
        batch = screened(self.config, source, batch, snapshot)
        reader = BatchReader(self.config, source, batch, spellings := Spellings.of(snapshot))
        columns, renames = (
            SourceColumns.expected(snapshot, self.config, source.name),
            listed_renames(self.config, spellings),
        )
        # Old rows say nothing of the source's present columns.
        is_replay = batch.checkpoint is None or batch.arrived_after is not None
        reader.taken_from = columns.taken_from(renames.dropped & columns.returned if is_replay else renames.dropped)
        read_for, last_commit = snapshot.schema, max(snapshot.timeline.commits, default="")
        operation: Final = "bulk_insert" if arrived_after == BEFORE_EVERY_CHANGE and not batch.notes else "upsert"

        def attempt(schema: pa.Schema) -> tuple[Instant, ReadResult]:
            nonlocal read_for, last_commit
            if retype_for(table, read_for, schema):
                altered = Snapshot.load(table.context.storage)
                read_for, last_commit = altered.schema, max(altered.timeline.commits, default="")
                raise SchemaOutgrownError(widen_schema(read_for, schema))
            task = replace(reader.task(schema), limits_rejects=limits_rejects)
            rejects = Rejects(source if limits_rejects else None)
            with table.open_write(
                operation, task.written_schema, arrived_after=arrived_after, later_replays=later_replays
            ) as write:
                reports = write.stage(list(reader.pack(task, write.split_bytes(reader.nbytes))))
                digests, spellings, runs = reader.gather(reports, schema, rejects)
                if not is_replay and (taken_from := columns.taken_from(renames.dropped, runs)) != reader.taken_from:
                    reader.taken_from = taken_from
                    raise SchemaOutgrownError(schema)
                rejects.check()
                if source.name != INITIAL_LOAD and arrived_after != BEFORE_EVERY_CHANGE:
                    self._late_load.check(self.config, table, schema, runs)
                check_first_changes(self.config, source, snapshot, spellings, runs)
                read = ReadResult(rejects.rows, digests)
                all_moves = [*moves(read), *spellings.moves(snapshot)]
                if not is_replay:
                    all_moves += columns.after(runs, self.config, renames, schema, last_commit).moves()
                    all_moves += Gaps.read(snapshot, source.name).after(batch, source, snapshot, schema).moves()
                return write.commit(all_moves, truncate_below=batch.truncate_below, read_for=read_for), read

        return reader.with_fitting_schema(with_declared(self.config, snapshot.schema), attempt)
