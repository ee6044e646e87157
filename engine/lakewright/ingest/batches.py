"""The batch loop: ask a source what is new, and commit it with the source's checkpoint."""

import random
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.conventions import Conventions
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import (
    BusyError,
    CheckpointConflictError,
    ClusterError,
    CommitUnknownError,
    ConfigError,
    DataError,
    LakewrightError,
    RetryableError,
    StorageError,
    TableExistsError,
    TableNotFoundError,
    WriteConflictError,
)
from lakewright.format.instants import Instant
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.quarantine.store import Quarantine, QuarantinedRow
from lakewright.ingest.tables import create_table, kept_warm, new_schema, open_if_created, open_unchecked
from lakewright.ingest.typing.evolution import with_declared
from lakewright.schema.meta import nullable
from lakewright.sources.kafka.streamer import Standing
from lakewright.sources.registry import all_sources, error_context, open_source
from lakewright.sources.source import Batch, ChunkedSource, OutgrownError, SourceChangedError
from lakewright.table import Table
from lakewright.write.dispatch import Dispatcher
from lakewright.write.splits import SplitInput, Stager
from lakewright.write.stage import Chunk

MAX_ATTEMPTS = 100
# How long an idle source goes by the checkpoint that it last saw. Someone may have moved it, or restored the table.
TRUST_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class BatchResult:
    """One commit. `lag` is how many messages, files or chunks its source still had, if it could tell."""

    table: str
    source: str
    instant: Instant
    files: tuple[str, ...]
    quarantined: int = 0
    lag: int | None = None
    seconds: float = 0.0

    @property
    def rows(self) -> int:
        """Those that reached the write, whatever became of them there."""
        done = self.instant.summary
        return done.rows_inserted + done.rows_updated + done.rows_deleted + done.rows_ignored if done else 0


def load_chunks(config: TableConfig) -> list[str]:
    """The parts of the initial load that can be loaded apart, by ids that do not change."""
    if config.initial_load is None:
        return []
    with closing(Ingestor(config, config.initial_load)) as intake, error_context(config, INITIAL_LOAD):
        return intake.chunks()


def awaits_load(config: TableConfig) -> bool:
    """Whether its initial load has not begun, or has chunks to go. No database is asked, and no file is read."""
    if config.initial_load is None:
        return False
    table = open_if_created(config)
    if table is None or (checkpoint := table.checkpoints().get(INITIAL_LOAD)) is None:
        return True
    with closing(open_source(config, config.initial_load)) as source:
        return bool(source.lag(checkpoint, table.read_side_file))


def load_table(config: TableConfig, chunks: Sequence[str] | None = None) -> Iterator[BatchResult]:
    """Commit, one batch for each `next`, what the initial load has not yet taken of `chunks` (default: all)."""
    if config.initial_load is None:
        return
    with kept_warm([config]), closing(Ingestor(config, config.initial_load)) as intake:
        with error_context(config, INITIAL_LOAD):
            intake.narrow(chunks)
        yield from iter(intake.commit_next, None)


def ingest_table(config: TableConfig) -> Iterator[BatchResult]:
    """Commit, one batch for each `next`, what the sources have. A source that fails does not hold up the rest."""
    errors: list[LakewrightError] = []
    for source in config.sources.values():
        try:
            with kept_warm([config]), closing(Ingestor(config, source)) as intake:
                intake.source.refresh()
                yield from iter(intake.commit_next, None)
        except (ClusterError, ConfigError, DataError, RetryableError, StorageError) as error:
            errors.append(error)
    if errors:
        lines = dict.fromkeys(line for error in errors for line in error.args)
        raise errors[0] if len(errors) == 1 else type(errors[0])(*lines)


def no_match(source: SourceConfig) -> str:
    patterns = ", ".join(source.files)
    return f"no file matches {patterns} (from {source.folder}). Check `files`; empty files do not count."


def no_side_file(name: str) -> bytes:
    raise LakewrightError(f"A table that does not exist has no side file {name!r}.")


class Ingestor:
    """One source of one table. It holds on to the source between batches, and to nothing of the table."""

    def __init__(self, table: TableConfig, source: SourceConfig) -> None:
        self._config = table
        self.source = open_source(table, source)
        self._conventions = table.contract.conventions
        self._standing = Standing()
        self._checkpoint: str | None = None
        self._trusted_until = float("-inf")
        self._offered: tuple[str | None, Batch] | None = None

    def chunks(self) -> list[str]:
        assert isinstance(self.source, ChunkedSource)
        # Files name themselves, so listing them needs no table.
        checkpoint = self._known_checkpoint() if self.source.config.database else None
        return self.source.chunks(checkpoint, self._read_side_file)

    def narrow(self, chunks: Sequence[str] | None) -> None:
        assert isinstance(self.source, ChunkedSource)
        self.source.only = None if chunks is None else frozenset(chunks)
        if self.source.config.files:
            files = self.chunks()
            if unknown := set(chunks or ()).difference(files):
                raise ConfigError(f"{min(unknown)!r} is not one of its files. Was it moved or removed?")
            # Files may be cleared away once they are loaded. Before that, no match is a wrong pattern.
            if not files and self._known_checkpoint() is None:
                raise ConfigError(no_match(self.source.config))

    def has_input(self) -> bool:
        """Ask the source, and seldom the table. What it offers is kept for `commit_next`."""
        with error_context(self._config, self.source.name):
            try:
                checkpoint = self._known_checkpoint()
                batch = self.source.next_batch(checkpoint, self._read_side_file)
            except BaseException:
                self._trusted_until = float("-inf")  # the remedy may be a move of the checkpoint
                raise
        self._offered = (checkpoint, batch) if batch else None
        return batch is not None

    def drop_offer(self) -> None:
        self._offered = None

    def commit_next(self) -> BatchResult | None:
        lost, began = 0, time.monotonic()
        while True:
            try:
                with error_context(self._config, self.source.name):
                    result = self._attempt()
            except SourceChangedError:
                continue
            except (CheckpointConflictError, WriteConflictError, TableNotFoundError) as error:
                # Another run took some of our input first, or withdrew the table that it had just created.
                lost += 1
                # A checkpoint that moved is progress, however long the other run keeps ahead of this one.
                if lost >= MAX_ATTEMPTS and not isinstance(error, CheckpointConflictError):
                    raise
                time.sleep(random.uniform(0, min(2, 0.05 * lost)))
                continue
            return result and replace(result, seconds=time.monotonic() - began)

    def close(self) -> None:
        self._offered = None
        self.source.close()

    def _known_checkpoint(self) -> str | None:
        if time.monotonic() >= self._trusted_until:
            self._look()
        return self._checkpoint

    def _look(self) -> Table | None:
        table = open_if_created(self._config)
        if table and table.contract.conventions != self._conventions:
            self._follow(table.contract.conventions)
        self._standing = Standing.of(table, self._config, self.source.config)
        self._trust(self._standing.checkpoint)
        return table

    def _follow(self, conventions: Conventions) -> None:
        """Only an adopted table knows which rows fit its folders, and the source must set the others aside."""
        config, former = replace(self._config, contract=self._config.contract.under(**dict(conventions))), self.source
        self.source, self._conventions, self._offered = open_source(config, former.config), conventions, None
        if isinstance(former, ChunkedSource) and isinstance(self.source, ChunkedSource):
            self.source.only = former.only
        former.close()

    def _trust(self, checkpoint: str | None) -> None:
        self._checkpoint, self._trusted_until = checkpoint, time.monotonic() + TRUST_SECONDS

    def _read_side_file(self, name: str) -> bytes:
        return open_unchecked(self._config).read_side_file(name)

    def _attempt(self) -> BatchResult | None:
        table = self._look()
        offered, self._offered = self._offered, None
        if offered and offered[0] == self._checkpoint:
            batch: Batch | None = offered[1]
        else:
            batch = self.source.next_batch(self._checkpoint, table.read_side_file if table else no_side_file)
        if batch is None:
            return None
        return self._commit(table, batch) if table else self._create_and_commit(batch)

    def _create_and_commit(self, batch: Batch) -> BatchResult | None:
        config = self._config
        with all_sources(config, self.source) as sources:
            schema = new_schema(config, sources, needed=self.source.name)
        if schema is None:
            return None
        try:
            table = create_table(config, schema)
        except TableExistsError:
            if open_if_created(config) is None:
                raise
            raise WriteConflictError(f"Another run created table {config.name!r} first.") from None
        try:
            return self._commit(table, batch)
        except (BusyError, CheckpointConflictError, CommitUnknownError, WriteConflictError):
            raise
        except BaseException:
            # Its types came from input that has just failed, and would outlive a corrected file or project.
            with suppress(StorageError):  # the first failure is the one to report
                table.discard_if_unwritten()
            raise

    def _commit(self, table: Table, batch: Batch) -> BatchResult:
        name, ends, counts = self.source.name, [], []
        is_load = batch.is_load or (name == INITIAL_LOAD and not self.source.config.is_change_stream)

        def moves(rejects: Rejects) -> list[CheckpointMove]:
            assert batch.move
            move = batch.move()
            ends.append(move.end)
            counts.append(len(rejects.rows))
            if not rejects.rows:
                return self._standing.moves(move)
            after, now = "" if is_load else _last_commit(table), datetime.now(UTC)
            rows = [QuarantinedRow(name, rejected, after, now) for rejected in rejects.rows]
            quarantine = Quarantine(name, table.checkpoints(), table.read_side_file)
            return [*self._standing.moves(move), quarantine.adding(rows)]

        instant = write_batch(self._config, table, batch, self.source.config, moves, "" if is_load else None)
        self._trust(ends[-1])
        self.source.committed(ends[-1])
        lag = None
        with suppress(LakewrightError):  # the commit stands, and must be reported
            lag = self.source.lag(ends[-1], table.read_side_file)
        return BatchResult(self._config.name, name, instant, batch.files, counts[-1], lag)


def _last_commit(table: Table) -> str:
    return max((instant.requested for instant in table.history() if instant.state == "completed"), default="0")


def write_batch(
    config: TableConfig,
    table: Table,
    batch: Batch,
    limits: SourceConfig | None,
    moves_for: Callable[[Rejects], list[CheckpointMove]],
    arrived_after: str | None,
) -> Instant:
    """One commit: the batch's rows, and the moves that are known once they have been read."""

    def rows(schema: pa.Schema, moves: list[CheckpointMove]) -> Generator[pa.RecordBatch, None, None]:
        rejects = Rejects(limits)
        yield from batch.rows(schema, rejects)
        rejects.check()
        moves += moves_for(rejects)

    def shares(
        schema: pa.Schema, moves: list[CheckpointMove], stager: Stager, dispatcher: Dispatcher
    ) -> Iterator[list[Chunk]]:
        assert batch.shares
        rejects = Rejects(limits)
        yield from batch.shares(schema, rejects, stager, dispatcher)
        rejects.check()
        moves += moves_for(rejects)

    schema = with_declared(config, table.schema)
    while True:
        moves: list[CheckpointMove] = []
        try:
            with closing(rows(schema, moves)) as stream:
                reader = pa.RecordBatchReader.from_batches(pa.schema([*nullable(schema), *batch.extra]), stream)
                if batch.write:
                    return batch.write(table, reader, moves, arrived_after)
                write = table.bulk_insert if arrived_after == "" else table.upsert
                data = SplitInput(reader, batch.nbytes, partial(shares, schema, moves)) if batch.shares else reader
                return write(data, checkpoint=moves, arrived_after=arrived_after)
        except OutgrownError as outgrown:
            schema = outgrown.schema  # a write takes all its input before it touches the table
