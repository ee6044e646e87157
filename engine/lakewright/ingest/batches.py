"""The batch loop: ask a source what is new, and commit it with the source's checkpoint."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa

from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.errors import (
    BusyError,
    CheckpointConflictError,
    CommitUnknownError,
    ConfigError,
    DataError,
    LakewrightError,
    StorageError,
    TableExistsError,
    TableNotFoundError,
    WriteConflictError,
)
from lakewright.format.instants import Instant
from lakewright.ingest.evolution import with_declared
from lakewright.ingest.files import FilesSource
from lakewright.ingest.listing import list_files
from lakewright.ingest.source import Batch, OutgrownError, Source, SourceChangedError
from lakewright.ingest.tables import create_table, new_schema, open_if_created
from lakewright.schema.meta import nullable
from lakewright.table import Table

MAX_ATTEMPTS = 100


@dataclass(frozen=True, slots=True)
class BatchResult:
    table: str
    source: str
    instant: Instant
    files: tuple[str, ...]


def load_chunks(config: TableConfig) -> list[str]:
    """The parts of the initial load that can be loaded apart: one per file, named as in the checkpoint."""
    return [file.name for file in list_files(config.initial_load, config.location)] if config.initial_load else []


def load_table(config: TableConfig, chunks: Sequence[str] | None = None) -> Iterator[BatchResult]:
    """Commit, one batch for each `next`, what the initial load has not yet taken of `chunks` (default: all)."""
    if config.initial_load is None:
        return
    source = FilesSource(config, config.initial_load, only=chunks)
    with blaming(config, source):
        if unknown := set(chunks or ()).difference(file.name for file in source.files):
            raise ConfigError(f"{min(unknown)!r} is not one of its files. Was it moved or removed?")
        # Files may be cleared away once they are loaded. Before that, no match is a wrong pattern.
        if not source.files and source.name not in _sources_begun(config):
            raise ConfigError(no_match(source))
    yield from _drain(config, source)


def ingest_table(config: TableConfig) -> Iterator[BatchResult]:
    """Commit, one batch for each `next`, what the sources have. A source with bad input does not hold up the rest."""
    # Loaded after the changes, the export would win ties against them, and all of them under `commit_time`.
    if config.initial_load and config.sources and not _sources_begun(config) - {INITIAL_LOAD}:
        # So under that rule the changes wait for an export that is not there yet.
        strict = config.contract.merge == "commit_time"
        yield from load_table(config) if strict else _drain(config, FilesSource(config, config.initial_load))
    errors: list[DataError] = []
    for source in config.sources.values():
        try:
            yield from _drain(config, FilesSource(config, source))
        except DataError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(errors) == 1 else DataError("\n".join(map(str, errors)))


def all_sources(config: TableConfig) -> list[FilesSource]:
    """The initial load first."""
    return [FilesSource(config, source) for source in (config.initial_load, *config.sources.values()) if source]


def no_match(source: FilesSource) -> str:
    patterns = ", ".join(source.config.files)
    return f"no file matches {patterns} (from {source.config.folder}). Check `files`; empty files do not count."


@contextmanager
def blaming(config: TableConfig, source: Source) -> Iterator[None]:
    """Name the table and the source in an error of input."""
    try:
        yield
    except (ConfigError, DataError) as error:
        part = "initial load" if source.name == INITIAL_LOAD else f"source {source.name!r}"
        raise type(error)(f"Table {config.name!r}, {part}: {error}") from error


def _sources_begun(config: TableConfig) -> set[str]:
    table = open_if_created(config)
    return set(table.checkpoints()) if table else set()


def _drain(config: TableConfig, source: Source) -> Iterator[BatchResult]:
    lost = 0
    while True:
        try:
            with blaming(config, source):
                result = _commit_next(config, source)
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
        if result is None:
            return
        lost = 0
        yield result


def _commit_next(config: TableConfig, source: Source) -> BatchResult | None:
    if table := open_if_created(config):
        batch = source.next_batch(table.checkpoints().get(source.name), table.read_side_file)
        return _commit(config, table, source, batch) if batch else None
    batch = source.next_batch(None, no_side_file)
    if batch is None:
        return None
    schema = new_schema(config, all_sources(config))
    if schema is None:
        return None
    try:
        table = create_table(config, schema)
    except TableExistsError:
        if open_if_created(config) is None:
            raise
        raise WriteConflictError(f"Another run created table {config.name!r} first.") from None
    try:
        return _commit(config, table, source, batch)
    except (BusyError, CheckpointConflictError, CommitUnknownError, WriteConflictError):
        raise
    except BaseException:
        # Its types came from input that has just failed, and would outlive a corrected file or project.
        with suppress(StorageError):  # the first failure is the one to report
            table.discard_if_unwritten()
        raise


def no_side_file(name: str) -> bytes:
    raise LakewrightError(f"A table that does not exist has no side file {name!r}.")


def _commit(config: TableConfig, table: Table, source: Source, batch: Batch) -> BatchResult:
    write = table.bulk_insert if source.name == INITIAL_LOAD else table.upsert
    schema = with_declared(config, table.schema)
    while True:
        try:
            with closing(batch.rows(schema)) as rows:
                instant = write(pa.RecordBatchReader.from_batches(nullable(schema), rows), checkpoint=batch.move)
        except OutgrownError as outgrown:
            schema = outgrown.schema  # a write takes all its input before it touches the table
        else:
            return BatchResult(config.name, source.name, instant, batch.files)
