"""This reads a batch of changes as one table's rows, and infers the types of the columns that the table lacks."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.origins import topic_origins
from lakewright.config.project import TableConfig
from lakewright.config.source import POSITION, SourceConfig
from lakewright.config.table import TablePolicy
from lakewright.errors import AmbiguityError, ConfigError, DataError, InputError
from lakewright.execution.batches import flat, replacing
from lakewright.execution.choice import executor_of
from lakewright.execution.splits import OutOfReachError, pack, warn_out_of_reach
from lakewright.ingest.carried import CarriedColumns, Run, listed_renames
from lakewright.ingest.conversion import RowConverter
from lakewright.ingest.quarantine.bad_rows import NewColumnError
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.subscriptions import subscribe
from lakewright.ingest.transform.filtering import deletes_filtered_rows, refuse_rival_filters
from lakewright.ingest.transform.lineage import columns_worked_on, digest_of_lookups
from lakewright.ingest.transform.query import hide_in_errors, variables_in
from lakewright.ingest.typing.evolution import with_inferred
from lakewright.ingest.typing.inference import InferredSchema, Sample, SchemaOutgrownError, merge_samples
from lakewright.ingest.typing.spellings import Spellings
from lakewright.ingest.typing.untyped import with_untyped
from lakewright.ingest.unknown_columns import check_named_columns
from lakewright.merge.registry import record_merger
from lakewright.schema.cast import null_mask, offsets_of
from lakewright.schema.hints import NAMES, ORIGIN, UNCHANGED
from lakewright.schema.meta import DELETED, nullable
from lakewright.schema.names import by_folded_name, fold
from lakewright.sources.messages import LOG_POSITION, PARTITION, SEQUENCE
from lakewright.sources.rows import Known, Rejected
from lakewright.sources.source import ChangeBatch, Source, Split, SplitContents

_Result = TypeVar("_Result")

_MOST_BAD_BATCHES_SAMPLED = 20


class UntypedColumnError(Exception):
    """A column that the schema lacks needs a type. The arguments are its split's number, its part, and the cause."""


class ReadReport(Rejects):
    """A task found this beside its rows. Only the whole batch's counts can say whether too many rows are bad."""

    def __init__(self, source: SourceConfig | None, spellings: Spellings) -> None:
        super().__init__(source)
        self.spellings = spellings
        self.given: set[str] = set()  # the folded names of the source's columns
        self.runs: list[Run] = []
        self.digests: dict[str, str] = {}
        self.error: Exception | None = None
        self._calls: list[Callable[[Rejects], None]] = []

    def count_read(self, rows: int) -> None:
        self._calls.append(partial(Rejects.count_read, rows=rows))
        super().count_read(rows)

    def add(self, rejected: Rejected, *, is_counted: bool = False) -> None:
        self._calls.append(partial(Rejects.add, rejected=rejected, is_counted=is_counted))
        super().add(rejected, is_counted=is_counted)

    def add_to(self, rejects: Rejects) -> None:
        """Count this task's rows as the next of the batch, and then raise its error."""
        for call in self._calls:
            call(rejects)
        if self.error:
            raise self.error


@dataclass(frozen=True)
class ReadTask:
    """This turns neighbouring splits into rows of `schema`, in this process or pickled on a cluster's worker."""

    table: TableConfig
    source: SourceConfig
    schema: pa.Schema
    stream: str
    notes: Sequence[pa.Field]
    splits: Sequence[Split]
    spellings: Spellings
    first_split: int = 0  # the number of its first split in the batch
    limits_rejects: bool = False
    taken_from: Mapping[str, int] = field(default_factory=dict)  # as `CarriedColumns` explains
    # A worker needs these for a transform: the digest of the files that it reads, and the variables in its text.
    lookups: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def nbytes(self) -> int:
        return sum(split.nbytes for split in self.splits)

    @property
    def written_schema(self) -> pa.Schema:
        """The rows have the table's columns, and those that tell a write more about them."""
        deleted = [pa.field(DELETED, pa.bool_())] * deletes_filtered_rows(self.table, self.source)
        return self._with_hints(pa.schema([*nullable(self.schema), *self.notes, *deleted]).empty_table()).schema

    def check_reach(self) -> None:
        query = self.source.transform
        if query and not self.lookups:
            raise OutOfReachError("its `transform` computes a path, or names a file that cannot be read")
        if not all(split.is_in_reach() for split in self.splits):
            raise OutOfReachError("a worker does not find the same files at their paths")
        if query and digest_of_lookups(query, self.source.folder) != self.lookups:
            raise OutOfReachError("a worker lacks a file that its `transform` reads, or has another version of it")
        hide_in_errors(self.variables)

    def read(self) -> Generator[pa.Table, None, ReadReport]:
        # The first task's counts are the batch's so far, so it can stop early on input that is all bad.
        report = ReadReport(
            self.source if self.limits_rejects and not self.first_split else None, self.spellings.copy()
        )
        try:
            report.digests = yield from self.rows(report, report.spellings, report.given, report.runs)
        except (InputError, SchemaOutgrownError, UntypedColumnError) as error:
            report.error = error
        return report

    def rows(
        self, rejects: Rejects, spellings: Spellings, given: set[str], runs: list[Run]
    ) -> Generator[pa.Table, None, dict[str, str]]:
        """Yield the rows in their order of arrival. Return the digests of the splits."""
        digests: dict[str, str] = {}
        carried = CarriedColumns(self.table, spellings, self.taken_from)
        with closing(RowConverter(self.table, self.source, spellings, carried)) as converter:
            for number, split in enumerate(self.splits, self.first_split):
                carried.split = number
                try:
                    tables = self._converted(converter, spellings, number, split, rejects)
                    yield from map(self._with_hints, _in_sequence(tables) if self._has_note(SEQUENCE) else tables)
                except (DataError, UntypedColumnError):
                    split.finish()  # input that changed under us is no error of its own
                    raise
                digests |= split.finish()
            given |= converter.given
            runs += carried.runs
        return digests

    def sample(self, is_on_worker: bool = False) -> tuple[list[Sample | InputError], list[SplitContents]]:
        """Return each part's sample, and what else each split told. That is kept small, as it may be pickled."""
        if is_on_worker:
            self.check_reach()
        contents = [split.read(self._known_types()) for split in self.splits]
        carried = CarriedColumns(self.table, self.spellings, dict.fromkeys(self.taken_from, 0))
        with closing(RowConverter(self.table, self.source, self.spellings.copy(), carried)) as converter:
            samples = list(converter.samples((part for each in contents for part in each.parts), self._known))
        return samples, [replace(each, parts=(), unreadable=each.unreadable[:1]) for each in contents]

    def _converted(
        self, converter: RowConverter, spellings: Spellings, number: int, split: Split, rejects: Rejects
    ) -> Iterator[pa.Table]:
        contents = split.read(self._known_types())
        if contents.ambiguities:
            raise ConfigError(*contents.ambiguities.values())
        query = self.source.transform
        if query and contents.absent and (names := columns_worked_on(query).intersection(contents.absent)):
            raise ConfigError(
                f"an update left out the large, unchanged value of {min(names)!r}, which its `transform` works on. "
                "Have the transform only select or exclude that column. To have it in later updates, set the "
                "table's REPLICA IDENTITY to FULL."
            )
        for rejected in contents.unreadable:
            rejects.add(rejected)
        for part in contents.parts:
            try:
                yield from converter.convert(part, self.schema, rejects, self.notes)
            except NewColumnError as error:
                raise UntypedColumnError(number, part.name, error) from None
        if shared := spellings.shared_names.intersection(contents.absent):
            raise ConfigError(
                f"an update left out the large, unchanged value of a column, and two columns give the name "
                f"{min(shared)!r}. Rename one in the database, or set the table's REPLICA IDENTITY to FULL."
            )

    @property
    def _known(self) -> pa.Schema:
        return with_untyped(self.schema, self.spellings.untyped)

    def _known_types(self) -> Known:
        stored = by_folded_name(self.table.columns) | {fold(column.name): column.type for column in self._known}
        stored |= {old: stored[new] for old, new in self._new_names.items() if new in stored}
        # What a transform makes of a column says nothing of how the database's log spelt it.
        if self.source.transform and self._has_note(LOG_POSITION):
            worked_on = columns_worked_on(self.source.transform)
            stored = {name: kind for name, kind in stored.items() if name not in worked_on}
        return stored | by_folded_name(self.source.columns)

    @property
    def _new_names(self) -> dict[str, str]:
        renames = listed_renames(self.table, self.spellings)
        return {old: renames.new_path(old) for old in renames.names}

    def _has_note(self, name: str) -> bool:
        return any(note.name == name for note in self.notes)

    def _with_hints(self, rows: pa.Table) -> pa.Table:
        """Turn the source's notes into the columns that a write understands."""
        if self._has_note(PARTITION):
            origins = topic_origins(self.stream, flat(rows[PARTITION]).fill_null(0).to_numpy())
            rows = rows.append_column(ORIGIN, pa.array(origins, pa.int64())).drop_columns(PARTITION)
        if self._has_note(LOG_POSITION):
            rows = rows.drop_columns([POSITION] if POSITION in rows.column_names else [])
            rows = rows.rename_columns({LOG_POSITION: POSITION})
            rows = replacing(rows, {UNCHANGED: _spelt_as(flat(rows[UNCHANGED]), rows.column_names, self._new_names)})
        return rows.drop_columns(SEQUENCE) if self._has_note(SEQUENCE) else rows


def _in_sequence(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Restore the order of messages, which come grouped by their schemas. They are all in memory already."""
    if held := list(tables):
        rows = pa.concat_tables(held, promote_options="default")  # only some may have a hint
        held.clear()
        if (np.diff(flat(rows[SEQUENCE]).fill_null(0).to_numpy()) < 0).any():
            rows = rows.sort_by(SEQUENCE)
        yield rows


def _spelt_as(lists: pa.Array, columns: list[str], new_names: Mapping[str, str]) -> pa.Array:
    """Return lists of folded names with each name as the table spells it."""
    folded, spelt = lists.flatten(), {fold(name): name for name in columns}
    spelt |= {old: spelt[new] for old, new in new_names.items() if new in spelt}
    names = pa.array(spelt.values(), pa.string()).take(pc.index_in(folded, pa.array(spelt.keys(), pa.string())))
    return pa.ListArray.from_arrays(offsets_of(lists), pc.coalesce(names, folded), NAMES, mask=null_mask(lists))


class BatchReader:
    """This reads one batch for one table, which has stored `spellings`."""

    def __init__(self, table: TableConfig, source: SourceConfig, batch: ChangeBatch, spellings: Spellings) -> None:
        self._table, self._batch, self._settings, self._spellings = table, batch, source, spellings.copy()
        self._spellings.reserve(table.stored_names)
        if untyped := spellings.untyped:
            declared, renames = set(map(fold, (*table.columns, *source.columns))), listed_renames(table, spellings)
            paths = map(renames.new_path, untyped)
            self._spellings.untyped = {path for path in paths if path.partition(".")[0] not in declared}
        # Text is parsed as its origin declares it, unless the project file says otherwise.
        overruled = set(map(fold, [*source.columns, *source.time_formats]))
        types = {name: kind for name, kind in batch.column_types.items() if fold(name) not in overruled}
        self._source = source.model_copy(update={"columns": types | source.columns}) if types else source
        self.nbytes = sum(split.nbytes for split in batch.splits)
        self.taken_from: Mapping[str, int] = {}  # as `CarriedColumns` explains

    @property
    def spellings(self) -> Spellings:
        """These are the stored spellings, with the names and types that reading has added."""
        return self._spellings

    def with_fitting_schema(self, schema: pa.Schema, attempt: Callable[[pa.Schema], _Result]) -> _Result:
        """Call `attempt`, which reads the batch, again with a wider schema for as long as the rows need one."""
        batch, table = self._batch, self._table
        if batch.rewritten and record_merger(table.contract).counts_repeats:
            raise DataError(
                f"{batch.rewritten[0]}: has changed since it was taken, and this table's merge rule would count its "
                "rows twice. Restore or remove it, and put only the differences in a file with a new name. "
                f"If all its rows are new, run `lakewright checkpoint {table.name} --source {self._source.name} "
                f"--to 'again:{batch.rewritten[0]}'`."
            )
        if batch.truncate_below and len(table.sources) > 1:
            raise ConfigError(
                f"{batch.stream} holds a truncate, which would also remove the rows of the table's other sources. "
                "Delete its rows yourself, and give the source `truncates: ignore`."
            )
        refuse_rival_filters(table, self._source)
        while True:
            try:
                return attempt(schema)
            except SchemaOutgrownError as outgrown:
                schema = outgrown.schema
            except UntypedColumnError as untyped:
                schema = self._with_new_columns(schema, untyped)

    def rows(self, schema: pa.Schema, rejects: Rejects) -> Generator[pa.RecordBatch, None, None]:
        """Yield the rows in this process, for a caller that only looks at them."""
        spellings, given = self._spellings.copy(), set[str]()
        try:
            for table in self.task(schema).rows(rejects, spellings, given, []):
                yield from table.to_batches()
        finally:
            self._spellings.add_names(spellings)
        check_named_columns(self._table, self._settings, spellings, given, bool(self._batch.notes))

    def gather(
        self, reports: Iterable[ReadReport], schema: pa.Schema, rejects: Rejects
    ) -> tuple[dict[str, str], Spellings, list[Run]]:
        """Add up the tasks' reports, in order. Return the splits' digests, the spellings to store, and the runs."""
        digests, spellings, given = dict[str, str](), self._spellings.copy(), set[str]()
        runs: list[Run] = []
        for report in reports:
            # The names outlast this attempt. If two tasks gave one name away, the first keeps it in the next.
            if not self._spellings.add_names(report.spellings):
                raise SchemaOutgrownError(schema)
            report.add_to(rejects)
            spellings.add_values(report.spellings)
            digests |= report.digests
            given |= report.given
            runs += report.runs
        spellings.add_names(self._spellings)
        check_named_columns(self._table, self._settings, spellings, given, bool(self._batch.notes))
        return digests, spellings, runs

    def task(self, schema: pa.Schema) -> ReadTask:
        """Return a task for all the splits, with nothing of the table's settings that it does not need."""
        table, source, query = self._table, self._source, self._source.transform
        sources = {source.name: source} if source.name in table.sources else {}
        # The other settings may hold the passwords of other systems.
        needed = replace(table, policy=TablePolicy(), initial_load=None, verify=None, catalog=None, executor=None)
        # Partitions matter only to a table that has nothing but offsets to order a key's rows by.
        notes = [note for note in self._batch.notes if not (note.name == PARTITION and table.contract.compared)]
        needed, batch = replace(needed, sources=sources), self._batch
        task = ReadTask(needed, source, schema, batch.stream, notes, batch.splits, self._spellings.copy())
        task = replace(task, taken_from=self.taken_from)
        if query and table.executor and self.nbytes:
            return replace(task, lookups=digest_of_lookups(query, source.folder), variables=variables_in(query))
        return task

    def pack(self, task: ReadTask, least_bytes: int, first_split: int = 0) -> Iterator[ReadTask]:
        """Share the splits from `first_split` on among copies of the task."""
        for splits in pack(self._batch.splits[first_split:], lambda split: split.nbytes, least_bytes):
            yield replace(task, splits=splits, first_split=first_split)
            first_split += len(splits)

    def infer(self, stored: pa.Schema, first_split: int = 0) -> InferredSchema:
        """Infer the columns of the splits from `first_split` on. `stored` are those that the table has."""
        task, executor = self.task(stored), executor_of(self._table.executor)
        size = executor.split_bytes(self.nbytes)
        tasks = (partial(each.sample, is_on_worker=size < sys.maxsize) for each in self.pack(task, size, first_split))
        try:
            results = list(executor.distribute(tasks, self.nbytes))
        except OutOfReachError as error:
            warn_out_of_reach(self._table.location, str(error))
            results = [each.sample() for each in self.pack(task, sys.maxsize, first_split)]
        inferred = merge_samples(sample for samples, _ in results for sample in samples)
        contents = [each for _, some in results for each in some]
        errors = list(inferred.errors)
        if ambiguities := {name: reason for each in contents for name, reason in each.ambiguities.items()}:
            certain = pa.schema(field for field in inferred.schema if fold(field.name) not in ambiguities)
            inferred = replace(inferred, schema=certain)
            if not self._table.initial_load:  # a load may tell their types
                errors.append(ConfigError(*ambiguities.values()))
        if not inferred.has_rows and (bad := next((row for each in contents for row in each.unreadable), None)):
            errors.append(DataError(f"no message holds a row. {bad.position}: {bad.reason}. Check the `format`."))
        return replace(inferred, errors=tuple(errors), has_rows=inferred.has_rows or bool(self._batch.column_types))

    def _with_new_columns(self, schema: pa.Schema, untyped: UntypedColumnError) -> pa.Schema:
        """Sample the rest of the batch too, so that a new column's type suits every part."""
        split, part, cause = untyped.args
        inferred = self.infer(schema, split)
        try:
            wider, places = with_inferred(schema, self._spellings.untyped, inferred, self._table)
        except AmbiguityError:
            raise
        except DataError as unstorable:
            raise unstorable.prefixed(f"{part}: in it or later in its batch: ") from unstorable
        if wider == schema and places == self._spellings.untyped:
            raise next(iter(inferred.errors), cause) from None
        self._spellings.untyped = places
        return wider


def infer_source(table: TableConfig, source: Source) -> InferredSchema:
    """Infer a new table's columns from the source's first batch that has rows."""
    inferred, bad_batches = merge_samples([]), 0
    for batch in source.sample(subscribe(table)):
        latest = BatchReader(table, source.config, batch, Spellings()).infer(pa.schema([]))
        if latest.has_rows or latest.errors or not inferred.errors:
            inferred = latest
        bad_batches += bool(latest.errors)
        if inferred.has_rows or bad_batches >= _MOST_BAD_BATCHES_SAMPLED:
            break
    return inferred
