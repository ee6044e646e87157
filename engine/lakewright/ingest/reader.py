"""Reads a batch of changes as one table's rows, and infers the types of the columns that the table lacks."""

import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

import pyarrow as pa

from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.config.table import TablePolicy
from lakewright.errors import AmbiguityError, ConfigError, DataError
from lakewright.execution.choice import executor_of
from lakewright.execution.splits import OutOfReachError, pack, warn_out_of_reach
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.subscriptions import subscribe
from lakewright.ingest.tasks import ReadTask, SampleReport, UntypedColumnError, ambiguity_error
from lakewright.ingest.transform.lookups import digest_of_lookups
from lakewright.ingest.transform.query import variables_in
from lakewright.ingest.typing.evolution import with_inferred
from lakewright.ingest.typing.samples import InferredSchema, SchemaOutgrownError, merge_samples
from lakewright.merge.registry import record_merger
from lakewright.schema.names import fold
from lakewright.sources.messages import PARTITION
from lakewright.sources.source import ChangeBatch, Source

_Result = TypeVar("_Result")

_MOST_BAD_BATCHES_SAMPLED = 20


class BatchReader:
    """One batch, as one table reads it."""

    def __init__(self, table: TableConfig, source: SourceConfig, batch: ChangeBatch) -> None:
        self._table, self._batch = table, batch
        self._source = _with_origin_types(source, batch)
        self.nbytes = sum(split.nbytes for split in batch.splits)

    def with_fitting_schema(self, schema: pa.Schema, attempt: Callable[[pa.Schema], _Result]) -> _Result:
        """Call `attempt`, which reads the batch, again with a wider schema for as long as the rows need one."""
        self._check_batch()
        while True:
            try:
                return attempt(schema)
            except SchemaOutgrownError as outgrown:
                schema = outgrown.schema
            except UntypedColumnError as untyped:
                schema = self._with_new_columns(schema, untyped)

    def rows(self, schema: pa.Schema, rejects: Rejects) -> Generator[pa.RecordBatch, None, None]:
        """Yield the rows in this process, for a caller that only looks at them."""
        for table in self.task(schema).over(self._batch.splits, 0).rows(rejects):
            yield from table.to_batches()

    def task(self, schema: pa.Schema) -> ReadTask:
        """Return a task with no splits yet, and with nothing of the table's settings that it does not need."""
        table, source, query = self._table, self._source, self._source.transform
        sources = {source.name: source} if source.name in table.sources else {}
        # The other settings may hold the passwords of other systems.
        needed = replace(
            table, policy=TablePolicy(), initial_load=None, sources=sources, verify=None, catalog=None, executor=None
        )
        # Partitions matter only to a table that has nothing but offsets to order a key's rows by.
        notes = [note for note in self._batch.notes if not (note.name == PARTITION and table.contract.compared)]
        task = ReadTask(needed, source, schema, self._batch.stream, notes)
        if query and table.executor and self.nbytes:
            return replace(task, lookups=digest_of_lookups(query, source.folder), variables=variables_in(query))
        return task

    def pack(self, task: ReadTask, least_bytes: int, first_split: int = 0) -> Iterator[ReadTask]:
        """Share the splits from `first_split` on among copies of the task."""
        for splits in pack(self._batch.splits[first_split:], lambda split: split.nbytes, least_bytes):
            yield task.over(splits, first_split)
            first_split += len(splits)

    def infer(self, stored: pa.Schema, first_split: int = 0) -> InferredSchema:
        """Infer the columns of the splits from `first_split` on. `stored` are those that the table has."""
        reports = self._sample(self.task(stored), first_split)
        inferred = merge_samples(chain.from_iterable(report.samples for report in reports))
        errors = list(inferred.errors)
        if ambiguities := {name: reason for report in reports for name, reason in report.ambiguities.items()}:
            certain = pa.schema(field for field in inferred.schema if fold(field.name) not in ambiguities)
            inferred = replace(inferred, schema=certain)
            errors += [] if self._table.initial_load else [ambiguity_error(ambiguities)]  # the load may have types
        bad = next((report.first_unreadable for report in reports if report.first_unreadable), None)
        if bad and not inferred.has_rows:
            errors.append(DataError(f"no message holds a row. {bad.position}: {bad.reason}. Check the `format`."))
        return replace(inferred, errors=tuple(errors), has_rows=inferred.has_rows or bool(self._batch.column_types))

    def _sample(self, task: ReadTask, first_split: int) -> list[SampleReport]:
        if cluster := executor_of(self._table.executor).cluster_for(self.nbytes):
            tasks = self.pack(task, cluster.min_size, first_split)
            try:
                return list(cluster.stream(partial(each.sample, True) for each in tasks))
            except OutOfReachError as error:
                warn_out_of_reach(self._table.location, str(error))
        return [each.sample() for each in self.pack(task, sys.maxsize, first_split)]

    def _with_new_columns(self, schema: pa.Schema, untyped: UntypedColumnError) -> pa.Schema:
        """Sample the rest of the batch too, so that a new column's type suits every part."""
        inferred = self.infer(schema, untyped.split)
        try:
            wider = with_inferred(schema, inferred, self._table)
        except AmbiguityError:
            raise
        except DataError as unstorable:
            raise unstorable.prefixed(f"{untyped.part}: in it or later in its batch: ") from unstorable
        if wider == schema:
            raise next(iter(inferred.errors), untyped.cause) from None
        return wider

    def _check_batch(self) -> None:
        batch, table = self._batch, self._table
        if batch.rewritten and record_merger(table.contract).counts_repeats:
            raise DataError(
                f"{batch.rewritten[0]}: has changed since it was taken, and this table's merge rule would count its "
                "rows twice. Restore or remove it, and put only the corrections in a file with a new name."
            )
        if batch.truncate_below and len(table.sources) > 1:
            raise ConfigError(
                f"{batch.stream} holds a truncate, which would also remove the rows of the table's other sources. "
                "Delete its rows yourself, and give the source `truncates: ignore`."
            )


def infer_source(table: TableConfig, source: Source) -> InferredSchema:
    """Infer a new table's columns from the source's first batch that has rows."""
    inferred, bad_batches = merge_samples([]), 0
    for batch in source.sample(subscribe(table)):
        latest = BatchReader(table, source.config, batch).infer(pa.schema([]))
        if latest.has_rows or latest.errors or not inferred.errors:
            inferred = latest
        bad_batches += bool(latest.errors)
        if inferred.has_rows or bad_batches >= _MOST_BAD_BATCHES_SAMPLED:
            break
    return inferred


def _with_origin_types(source: SourceConfig, batch: ChangeBatch) -> SourceConfig:
    """Text is parsed as its origin declares it, unless the project file says otherwise."""
    overruled = set(map(fold, [*source.columns, *source.time_formats]))
    types = {name: kind for name, kind in batch.column_types.items() if fold(name) not in overruled}
    return source.model_copy(update={"columns": types | source.columns}) if types else source
