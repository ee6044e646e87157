"""The ingestion loop asks a source for its next batch, and has the table's sink commit it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from lakewright import errors
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.format.instants import Instant
from lakewright.ingest.alterations import due_changes, follow_settings
from lakewright.ingest.sink import TableSink
from lakewright.ingest.subscriptions import StoredCheckpoint, current_subscription, error_context, subscribe
from lakewright.ingest.tables import open_if_created
from lakewright.snapshot.reading import sharing_one_reading
from lakewright.sources.registry import open_source
from lakewright.sources.rows import SourceChangedError
from lakewright.sources.source import ChangeBatch, Neighbour, Source, SourceContext, Subscription
from lakewright.table import Table
from lakewright.write.last_write import LastWrite, TableFigures

MAX_ATTEMPTS = 100
# Another run took some of our input first, or created the table, or withdrew the table that it had just created.
_RACES = (errors.CheckpointConflictError, errors.WriteConflictError, errors.TableExistsError, errors.TableNotFoundError)
_MAX_CREATIONS = 4  # a folder that still cannot take the table holds someone else's files
# An idle source goes by the checkpoint that it last saw for this long. Someone may move it, or restore the table.
CHECKPOINT_CACHE_SECONDS = 60.0
_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.05, 2.0
_SOURCE_ERRORS = (errors.ClusterError, errors.ConfigError, errors.DataError, errors.RetryableError, errors.StorageError)


@dataclass(frozen=True, slots=True)
class BatchResult:
    """This reports one commit. `lag` is how many messages, files or chunks its source still had, if it could tell."""

    table: str
    source: str
    instant: Instant
    files: tuple[str, ...]
    quarantined: int = 0
    lag: int | None = None
    seconds: float = 0.0
    figures: TableFigures | None = field(default=None, metadata={"json": False}, compare=False, repr=False)

    @property
    def altered_columns(self) -> bool:
        """The commit took no input, but rewrote the table with the columns that its settings ask for."""
        return self.instant.action == "replacecommit"

    @property
    def rows(self) -> int:
        """This many rows reached the write, whatever became of them there."""
        done = self.instant.summary
        return done.rows_inserted + done.rows_updated + done.rows_deleted + done.rows_ignored if done else 0


class Ingestor:
    """This feeds one sink from one source. The table is opened anew for each commit."""

    def __init__(self, source: Source, sink: TableSink) -> None:
        self.source, self._sink, self._clock = source, sink, sink.clock
        self._chunks: frozenset[str] | None = None
        self._checkpoint: str | None = None
        self._neighbours: tuple[Neighbour, ...] = ()
        self._checkpoint_expires = -math.inf
        self.prefetched: tuple[Subscription, ChangeBatch] | None = None

    def restrict_to(self, chunks: Sequence[str] | None) -> None:
        """Take only these chunks of a load, or with None all of them."""
        self._chunks = None if chunks is None else frozenset(chunks)
        if not self.source.config.files:
            return
        files = self.source.chunks(self._subscription())
        if unknown := set(chunks or ()).difference(files):
            raise errors.ConfigError(f"{min(unknown)!r} is not one of its files. Was it moved or removed?")
        # Files may be cleared away once they are loaded. Before that, no match is a wrong pattern.
        if not files and self._open_table()[1].text is None:
            raise no_match_error(self.source.config)

    def prefetch(self) -> bool:
        """Say whether there is anything to commit, and keep a batch for `commit_next`. It seldom opens the table."""
        with error_context(self._sink.config, self.source.name):
            try:
                if self._clock.elapsed() >= self._checkpoint_expires:
                    with sharing_one_reading(self._sink.storage, self._clock):
                        table, _ = self._open_table()
                        if table and due_changes(self._sink.config, table):
                            self._checkpoint_expires = -math.inf  # until they are made
                            return True
                batch = self.source.next_batch(subscription := self._subscription())
            except BaseException:
                self._checkpoint_expires = -math.inf  # the remedy may be a move of the checkpoint
                raise
        self.prefetched = (subscription, batch) if batch else None
        return batch is not None

    def commit_next(self) -> BatchResult | None:
        """Commit one batch, or return None if the source has nothing more in this round."""
        conflicts, began = 0, self._clock.elapsed()
        while True:
            try:
                with (
                    error_context(self._sink.config, self.source.name),
                    sharing_one_reading(self._sink.storage, self._clock),
                ):
                    result = self._attempt()
            except SourceChangedError as changed:
                self.source.postpone(self._subscription(), changed.args[0])
            except _RACES as error:
                conflicts += 1
                # A checkpoint that moved is progress, however long the other run keeps ahead of this one.
                limit = _MAX_CREATIONS if isinstance(error, errors.TableExistsError) else MAX_ATTEMPTS
                if conflicts >= limit and not isinstance(error, errors.CheckpointConflictError):
                    raise
                jitter = self._clock.new_id().node / 2**48  # from the clock, so that a simulation can repeat it
                self._clock.sleep(jitter * min(_LONGEST_BACKOFF_SECONDS, _BACKOFF_SECONDS * conflicts))
            else:
                return result and replace(result, seconds=self._clock.elapsed() - began)

    def close(self) -> None:
        self.prefetched = None
        self.source.close()

    def _subscription(self) -> Subscription:
        subscription = subscribe(self._sink.config, self._checkpoint, self._sink.read_side_file)
        return replace(subscription, chunks=self._chunks, neighbours=self._neighbours, history=self._history)

    def _history(self) -> Mapping[str, Mapping[str, str]]:
        return table.checkpoint_history(archived=True) if (table := self._sink.open()) else {}

    def _open_table(self) -> tuple[Table | None, StoredCheckpoint]:
        table = self._sink.open()
        stored = StoredCheckpoint.read(table, self._sink.config, self.source.config)
        self._cache_checkpoint(stored.text)
        self._neighbours = stored.neighbours
        return table, stored

    def _cache_checkpoint(self, checkpoint: str | None) -> None:
        self._checkpoint, self._checkpoint_expires = checkpoint, self._clock.elapsed() + CHECKPOINT_CACHE_SECONDS

    def _attempt(self) -> BatchResult | None:
        table, stored = self._open_table()
        if table and (altered := follow_settings(self._sink.config, table)):
            return BatchResult(self._sink.config.name, self.source.name, altered, ())
        prefetched, self.prefetched, subscription = self.prefetched, None, self._subscription()
        batch = prefetched[1] if prefetched and prefetched[0] == subscription else self.source.next_batch(subscription)
        if batch is None:
            return None
        assert batch.checkpoint
        self.source.expect(replace(subscription, checkpoint=batch.checkpoint.text))
        return self._commit(table, batch, stored) if table else self._create_and_commit(batch, stored)

    def _create_and_commit(self, batch: ChangeBatch, stored: StoredCheckpoint) -> BatchResult | None:
        if (table := self._sink.create(self.source)) is None:
            return None
        try:
            return self._commit(table, batch, stored)
        except (errors.BusyError, errors.CheckpointConflictError, errors.CommitUnknownError, errors.WriteConflictError):
            raise
        except errors.StorageError:
            raise  # a put that failed may still land, and with the table withdrawn it would block the folder
        except BaseException:
            # Its types came from input that has just failed, and would outlive a corrected file or project.
            with suppress(errors.StorageError):  # the first failure is the one to report
                table.discard_if_unwritten()
            raise

    def _commit(self, table: Table, batch: ChangeBatch, stored: StoredCheckpoint) -> BatchResult:
        assert batch.checkpoint
        instant, read = self._sink.commit(table, self.source, batch, stored)
        self._cache_checkpoint(self.source.with_digests(batch.checkpoint, read.digests).text)
        subscription, lag = self._subscription(), None
        self.source.acknowledge(subscription)
        with suppress(errors.LakewrightError):  # the commit stands, and must be reported
            lag = self.source.lag(subscription)
        result = BatchResult(subscription.reader, self.source.name, instant, batch.chunks, len(read.rejected), lag)
        return replace(result, figures=table.context.storage.caches.of(LastWrite).figures_after(instant))


def load_chunks(config: TableConfig) -> list[str]:
    """List the parts of the initial load that can be loaded apart, by ids that do not change."""
    if config.initial_load is None:
        return []
    with closing(open_source(config.initial_load)) as source, error_context(config, INITIAL_LOAD):
        table = None if source.config.files else open_if_created(config)  # files name themselves
        return source.chunks(current_subscription(config, source.config, table))


def load_table(sink: TableSink, chunks: Sequence[str] | None = None) -> Iterator[BatchResult]:
    """Commit, one batch for each `next`, what the initial load has not yet taken of `chunks` (by default all)."""
    if sink.config.initial_load is None:
        return
    with closing(Ingestor(open_source(sink.config.initial_load, SourceContext(sink.clock)), sink)) as ingestor:
        with error_context(sink.config, INITIAL_LOAD):
            ingestor.restrict_to(chunks)
        yield from iter(ingestor.commit_next, None)


def ingest_table(sink: TableSink) -> Iterator[BatchResult]:
    """Commit, one batch for each `next`, what the sources have. A source that fails does not hold up the rest."""
    failures: list[errors.LakewrightError] = []
    for source in sink.config.sources.values():
        try:
            with closing(Ingestor(open_source(source, SourceContext(sink.clock)), sink)) as ingestor:
                yield from iter(ingestor.commit_next, None)
        except _SOURCE_ERRORS as error:
            failures.append(error)
    if failures:
        lines = dict.fromkeys(line for error in failures for line in error.args)
        raise failures[0] if len(failures) == 1 else type(failures[0])(*lines)


def no_match_error(source: SourceConfig) -> errors.ConfigError:
    place = f"{', '.join(source.files)} (from {source.folder})"
    return errors.ConfigError(f"no file matches {place}. Check `files`; empty files do not count.")
