"""A source's rows are parsed, transformed and conformed to a table's, and what does not fit is rejected."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.project import TableConfig
from lakewright.config.source import LOAD_POSITION, POSITION, SourceConfig
from lakewright.errors import AmbiguityError, ConfigError, DataError, InputError
from lakewright.execution.sql import Workspace
from lakewright.ingest.carried import CarriedColumns
from lakewright.ingest.flattened import refuse_flattened_columns, refuse_flattened_values
from lakewright.ingest.quarantine.bad_rows import (
    BadRowsError,
    DoubtfulValueError,
    NewColumnError,
    convert_good_rows,
    rejected_row,
)
from lakewright.ingest.quarantine.rejects import Rejects, TooManyRejectsError
from lakewright.ingest.transform.filtering import FilteredRows, deletes_filtered_rows, refuse_untraced_filter
from lakewright.ingest.transform.lineage import columns_behind, columns_worked_on
from lakewright.ingest.transform.query import transform
from lakewright.ingest.transform.tracing import TracedQuery
from lakewright.ingest.typing.casting import ColumnCaster
from lakewright.ingest.typing.evolution import has_new_fields, with_new_fields
from lakewright.ingest.typing.inference import Sample, TypeInferrer
from lakewright.ingest.typing.parsing import is_text
from lakewright.ingest.typing.spellings import Spellings
from lakewright.ingest.typing.untyped import with_untyped
from lakewright.ingest.unknown_columns import check_delete_marker
from lakewright.merge.registry import record_merger
from lakewright.schema.cast import plain_values
from lakewright.schema.meta import DELETED, HUDI_DELETE_MARKER, META_COLUMNS
from lakewright.schema.names import check_distinct, fold
from lakewright.schema.partitions import partition_paths
from lakewright.schema.roles import delete_markers
from lakewright.sources.rows import NOTE_PREFIX, Part, Rows
from lakewright.write.conform import Conformer

# On a row whose ordering value is a word such as `N/A`. Read as null, that would let a delete beat every row.
_ORDERED_BY_WORD = f"{NOTE_PREFIX}ordered_by_word"
_DELETE_BY_WORD = "a delete's ordering value is a word such as N/A. To have it always win, list that in `null_values`"
_AS_TEXT = "would be compared as text, where 9 beats 10 and FEB beats APR. Declare its type, or its `time_formats`"

_Convert = Callable[[pa.RecordBatch], pa.Table]


class _Profile(NamedTuple):
    """One pass over a part found this out about its columns, by folded name."""

    inferrers: dict[str, TypeInferrer]
    fitting: dict[str, pa.DataType]  # the preferred types that hold every value


class RowConverter:
    """This converts one source's parts for one table, until it is closed. Every error names its part.

    It adds what it learns to `spellings`, and the folded names of the source's own columns to `given`.
    """

    def __init__(self, table: TableConfig, source: SourceConfig, spellings: Spellings, carried: CarriedColumns) -> None:
        self._table, self._contract = table, table.contract
        self._ordering = set(map(fold, table.contract.ordering))
        self._source, self._workspace = source, Workspace(source.folder)
        self._spellings, self._stored_fractions = spellings, dict(spellings.fractions)
        self._caster = ColumnCaster(table, source, self._workspace, spellings)  # each part gets its own
        self._is_load = source.database is not None or source.name not in table.sources
        self._deletes_filtered_rows = deletes_filtered_rows(table, source)
        self.given: set[str] = set()
        self._carried = carried

    def close(self) -> None:
        self._workspace.close()

    def convert(self, part: Part, schema: pa.Schema, rejects: Rejects, notes: Sequence[pa.Field]) -> Iterator[pa.Table]:
        """Yield the rows in order, with the columns and types of `schema`, and then the columns that `notes` name."""
        stored = {fold(field.name): field.type for field in with_untyped(schema, self._spellings.untyped)}
        with self._open(part, stored) as rows:
            if rows.repeats_a_row and record_merger(self._contract).counts_repeats:
                raise DataError(
                    "its last row was taken before it was whole, and this table's merge rule would count it twice. "
                    "Remove the file, and put the rows that follow, and any correction, in a file with a new name."
                )
            result, traced, types = rows, None, dict[str, pa.DataType]()
            self.given.update(map(fold, rows.schema.names))
            if is_plain_file := bool(self._source.files) and not self._source.is_change_stream:
                refuse_flattened_columns(self._table, self._source, part.name, rows.schema.names)
            if self._source.transform and rows.schema:
                result, types = self._transformed(rows, self._profile(rows, stored), stored)
                typed = self._typed(rows, types).schema
                if (traced := TracedQuery.of(self._source, typed, self._workspace)) and self._deletes_filtered_rows:
                    traced = replace(traced, deletes=FilteredRows.of(self._table, self._source, typed, self._workspace))
                elif self._deletes_filtered_rows and not self._is_load:
                    refuse_untraced_filter(self._source.transform, part.name, self._typed(rows, types), self._workspace)
            carried = [name for name in rows.schema.names if traced and self._is_note(name)]
            given = self._stored_names(result.schema)
            names = self._carried.kept_schema(given).names
            names += [name for name in carried if name not in names]
            # A message that lacks its key may be alone in its batch, and must not block those behind it.
            if names and not notes:
                self._require_roles(names)
            has_every_column = not (self._is_load or notes or (rows.is_text and not rows.delimiter))

            def conform(batch: pa.RecordBatch) -> pa.Table:
                if is_plain_file:
                    is_json = rows.is_text and not rows.delimiter
                    refuse_flattened_values(self._table, self._source, part.name, batch, is_json)
                batch = self._with_stored_names(batch)
                check_delete_marker(self._table, self._source, self._spellings, part.name, batch, has_every_column)
                self._refuse_new_columns(batch, stored, result.is_text)
                converted = self._conform(batch, schema, rows.is_text, notes)
                self._caster.keep_fractions_apart(batch, schema, self._stored_fractions)
                return converted

            def parse(batch: pa.RecordBatch) -> pa.RecordBatch:
                typed = self._typed_batch(self._noting_null_words(batch), types, rows.is_text)
                worked_on = columns_worked_on(self._source.transform)
                passed_on = batch.select([name for name in batch.schema.names if fold(name) not in worked_on])
                self._caster.keep_fractions_apart(passed_on, schema, self._stored_fractions)
                return typed

            if traced:
                tables = self._row_by_row(part, rows, partial(traced.run, before=parse, after=conform), rejects)
            elif result is rows:
                tables = self._row_by_row(part, rows, lambda batch: conform(self._noting_null_words(batch)), rejects)
            else:
                tables = _all_or_nothing(rows, result, conform, rejects)
            omits_nulls = rows.omits_nulls and self._source.format != "csv"  # messages of CSV are text too
            yield from map(partial(self._carried.with_hint, given, omits_nulls, schema), tables)

    def _row_by_row(self, part: Part, rows: Rows, convert: _Convert, rejects: Rejects) -> Iterator[pa.Table]:
        """Convert rows that do not depend on one another, so that a bad one can be rejected alone."""

        def reject(batch: pa.RecordBatch, start: int, index: int, error: DataError) -> None:
            # A file's spelling holds for all its rows, so those that happen to parse prove nothing.
            if not rows.origin and isinstance(error, AmbiguityError):
                raise AmbiguityError(f"row {start + index + 1}, {error}.", values=error.values)
            rejects.add(rejected_row(part.name, rows, start + index, batch.slice(index, 1), error), is_counted=True)

        for first_row, batch in rows.numbered():
            rejects.count_read(batch.num_rows)
            yield from convert_good_rows(batch, convert, partial(reject, batch, first_row - 1))
        for line in rows.unreadable():
            rejects.add(replace(line, position=f"{part.name}: {line.position}"))

    def samples(self, parts: Iterable[Part], stored: pa.Schema) -> Iterator[Sample | InputError]:
        """Yield what each part says of its columns, or why it cannot be read. `stored` are the table's columns."""
        known, has_rows = self._caster.table_types | {fold(field.name): field.type for field in stored}, False
        for part in parts:
            try:
                with self._open(part, known) as opened:
                    rows = opened if self._source.transform else self._under_stored_names(opened)
                    profile = self._profile(rows, known)
                    schema = self._typed(rows, self._types(profile, profile.fitting)).schema
                    if self._source.transform and rows.schema:
                        schema = _typed_like(self._transformed(rows, profile, known)[0].schema, schema)
                        schema = self._carried.kept_schema(self._stored_names(schema))
                        if not rows.origin:  # a file that lacks its header must not have its values taken for names
                            self._require_roles([*schema.names, *self._contract.ordering])
                    has_rows = has_rows or any(batch.num_rows for batch in rows.batches())
                    if not has_rows and (bad := rows.unreadable()):
                        raise DataError(f"has no good row. {bad[0].position}, {bad[0].reason}.")
            except (ConfigError, DataError) as error:
                yield error
            else:
                yield self._sample(part, schema, profile, opened, has_rows)

    def _sample(self, part: Part, schema: pa.Schema, profile: _Profile, rows: Rows, has_rows: bool) -> Sample:
        fields, orders_by_text, ambiguities = [], {}, {}
        for field in (field for field in schema if not self._is_note(field.name)):
            if self._is_undeclared_text_ordering(field):
                field = field.with_type(pa.string())
                orders_by_text[fold(field.name)] = f"{part.name}: the ordering column {field.name!r} {_AS_TEXT}"
            fields.append(field)
        for name, inferrer in profile.inferrers.items():
            if inferrer.ambiguity:
                ambiguities[name] = f"{part.name}: column {name!r}: {inferrer.ambiguity}"
            elif name in self._ordering and inferrer.value_count:
                ambiguities[name] = f"{part.name}: the ordering column {name!r} {_AS_TEXT}"
        inferrers = {} if self._source.transform else profile.inferrers
        texts = {name: inferrer.type(keep_text=True) for name, inferrer in inferrers.items()}
        is_complete = not (rows.omits_nulls or rows.origin)
        return Sample(fields, rows.is_text, has_rows, texts, ambiguities, orders_by_text, is_complete)

    @contextmanager
    def _open(self, part: Part, types: Mapping[str, pa.DataType]) -> Iterator[Rows]:
        expected = dict.fromkeys(map(fold, (*self._contract.key, *self._contract.ordering)))
        known = {**expected, **types, **self._caster.source_types}
        try:
            with part.open(known, self._workspace) as rows:
                if not self._source.transform:
                    self._stored_names(rows.schema)  # the settings' names are looked up among these
                self._caster = ColumnCaster(
                    self._table, self._source, self._workspace, self._spellings, part.name, rows.delimiter
                )
                yield rows
        except TooManyRejectsError:
            raise
        except DataError as error:
            raise error.prefixed(f"{part.name}: ") from error

    def _is_note(self, name: str) -> bool:
        is_marker = name == DELETED or (self._source.is_change_stream and name == HUDI_DELETE_MARKER)
        return is_marker or name.startswith(NOTE_PREFIX)

    def _stored_names(self, given: pa.Schema) -> pa.Schema:
        check_distinct(given.names)
        data = [field for field in given if not self._is_note(field.name)]
        renamed = iter(self._spellings.rename(data, None if self._source.transform else self._source.name))
        return pa.schema([field if self._is_note(field.name) else next(renamed) for field in given])

    def _with_stored_names(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        schema = self._stored_names(batch.schema)
        columns = (
            each if each.type == kind else each.view(kind)
            for each, kind in zip(batch.columns, schema.types, strict=True)
        )
        return self._carried.kept(batch if schema == batch.schema else pa.record_batch(list(columns), schema=schema))

    def _under_stored_names(self, rows: Rows) -> Rows:
        schema = self._carried.kept_schema(self._stored_names(rows.schema))
        return replace(rows, schema=schema, batches=lambda: map(self._with_stored_names, rows.batches()))

    def _noting_null_words(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        query, has_deletes = self._source.transform, self._contract.delete_marker or self._source.is_change_stream
        behind = columns_behind(query, frozenset(self._ordering)) if query else self._ordering
        names = [field.name for field in batch.schema if fold(field.name) in behind and is_text(field.type)]
        if not (names and (has_deletes or HUDI_DELETE_MARKER in batch.schema.names)):
            return batch
        masks = (self._caster.parser(name).is_null_word(batch[name].cast(pa.string())) for name in names)
        return batch.append_column(_ORDERED_BY_WORD, reduce(pc.or_, masks))

    def _is_undeclared_text_ordering(self, field: pa.Field) -> bool:
        name, kind = fold(field.name), field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        return name in self._ordering and is_text(kind) and not self._caster.parser(name).declared

    def _profile(self, rows: Rows, preferred: Mapping[str, pa.DataType]) -> _Profile:
        if rows.is_text:
            undeclared = (field for field in rows.schema if fold(field.name) not in self._caster.source_types)
            fields = [field for field in undeclared if not (self._is_note(field.name) or field.type == pa.binary())]
        else:  # a typed file is taken at its word, but for text that is about to be compared
            fields = [] if self._source.transform else list(filter(self._is_undeclared_text_ordering, rows.schema))
        inferrers = {fold(field.name): self._caster.inferrer(field.name) for field in fields}
        fitting = {name: preferred[name] for name in inferrers if name in preferred}
        for batch in rows.batches() if fields else ():
            for field in fields:
                name, values = fold(field.name), batch[field.name]
                values = values if rows.is_text else plain_values(values).cast(pa.string())
                inferrers[name].observe(values, field)
                if name in fitting and not self._caster.parser(name).holds(values, fitting[name]):
                    del fitting[name]
        return _Profile(inferrers, fitting)

    def _types(self, profile: _Profile, preferred: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
        keep_text = bool(self._source.transform)
        inferred = {name: inferrer.type(keep_text=keep_text) for name, inferrer in profile.inferrers.items()}
        kept = {name: with_new_fields(kind, inferred[name]) for name, kind in preferred.items()}
        return {**inferred, **kept, **self._caster.source_types}

    def _transformed(
        self, rows: Rows, profile: _Profile, stored: Mapping[str, pa.DataType]
    ) -> tuple[Rows, dict[str, pa.DataType]]:
        """Return the query's result, and the types of its input.

        A column that shares its name with one of the table's is given that type, so `01234` stays text. Failing that,
        the query changes the column's type, as `strftime(day, '%Y-%m') AS day` does. Or a few values are bad.
        """
        assert self._source.transform
        errors = []
        for preferred in (profile.fitting, {}, {name: stored[name] for name in profile.inferrers if name in stored}):
            types = self._types(profile, preferred)
            try:
                return transform(self._typed(rows, types), self._source.transform, self._workspace), types
            except DataError as error:
                errors.append(error)
        raise errors[1]

    def _typed(self, rows: Rows, types: Mapping[str, pa.DataType]) -> Rows:
        def batches() -> Iterator[pa.RecordBatch]:
            for first_row, batch in rows.numbered():
                with _naming_bad_row(first_row, "row {}"):
                    typed = self._typed_batch(batch, types, rows.is_text)
                yield typed

        schema = self._typed_batch(pa.RecordBatch.from_pylist([], rows.schema), types, rows.is_text).schema
        return Rows(schema, batches, is_text=False)

    def _typed_batch(self, batch: pa.RecordBatch, types: Mapping[str, pa.DataType], as_text: bool) -> pa.RecordBatch:
        columns = []
        for field, values in zip(batch.schema, batch.columns, strict=True):
            target = types.get(fold(field.name), field.type)
            parser = self._caster.parser_for(values, field, target, as_text)
            columns.append(self._caster.parse(values, field.name, target, parser))
        return pa.record_batch(columns, batch.schema.names)

    def _require_roles(self, names: list[str]) -> None:
        given = set(map(fold, names)) | ({POSITION} if self._is_load else set())
        # A file of deletes needs only their keys.
        deletes = not given.isdisjoint([fold(self._contract.delete_marker or ""), HUDI_DELETE_MARKER])
        ordering = () if deletes and POSITION not in self._ordering else self._contract.ordering
        for role, required in (("key", self._contract.key), ("ordering", ordering)):
            if missing := [name for name in required if fold(name) not in given]:
                raise DataError(f"the {role} column {missing[0]!r} is missing.", values=f"columns {', '.join(names)}")

    def _refuse_new_columns(self, batch: pa.RecordBatch, stored: Mapping[str, pa.DataType], untyped: bool) -> None:
        """Untyped text tells of a new column only by a value, so one that stays empty costs no inference."""
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            is_informative = self._caster.parser(name).has_text if untyped else lambda some: some.type != pa.null()
            is_ours = fold(name) in META_COLUMNS or self._is_note(name)
            if not is_ours and has_new_fields(values, stored.get(fold(name)), is_informative):
                raise NewColumnError(
                    f"column {name!r} holds what the table has no place for. Declare its type under `columns`, "
                    "or leave it out with a `transform`: SELECT * EXCLUDE (...) FROM source."
                )

    def _conform(self, batch: pa.RecordBatch, schema: pa.Schema, as_text: bool, notes: Sequence[pa.Field]) -> pa.Table:
        columns = self._caster.cast(batch, schema, as_text)
        if self._is_load and POSITION in schema.names:
            columns.setdefault(POSITION, pa.repeat(LOAD_POSITION, batch.num_rows))
        for name in (*self._contract.key, *self._contract.ordering):
            columns.setdefault(name, pa.nulls(batch.num_rows, schema.field(name).type))
        self._refuse_nulls(columns, schema, batch)
        if DELETED in batch.schema.names:
            columns[DELETED] = batch[DELETED]
        # The write checks this again, but could only refuse the whole batch.
        rows = Conformer(schema, self._contract, deleting=False).conform(pa.table(columns), 0).select(schema.names)
        if self._contract.partition_by:
            partition_paths(rows, self._contract.partition_by, self._contract.conventions)
        for field in [*notes, *[pa.field(DELETED, pa.bool_())] * self._deletes_filtered_rows]:
            note = batch[field.name] if field.name in batch.schema.names else pa.nulls(batch.num_rows)
            rows = rows.append_column(field, note.cast(field.type))
        return rows

    def _refuse_nulls(self, columns: Mapping[str, pa.Array], schema: pa.Schema, batch: pa.RecordBatch) -> None:
        """Find null keys and ordering values for all rows at once, since they are the commonest fault."""
        key = self._contract.key
        markers = [columns[name].fill_null(False) for name in delete_markers(schema, self._contract) if name in columns]
        if markers and self._contract.ordering and _ORDERED_BY_WORD in batch.schema.names:
            is_unordered = reduce(pc.or_, (columns[name].is_null() for name in self._contract.ordering))
            is_bad = reduce(pc.and_, [is_unordered, reduce(pc.or_, markers), batch[_ORDERED_BY_WORD]])
            if bad := pc.indices_nonzero(is_bad).to_pylist():
                reason: DataError = DoubtfulValueError(_DELETE_BY_WORD)
                raise BadRowsError(dict.fromkeys(bad, reason).copy)
        for name in (name for name in (*key, *self._contract.ordering) if columns[name].null_count):
            null = columns[name].is_null()
            if bad := pc.indices_nonzero(null if name in key else reduce(pc.and_not, markers, null)).to_pylist():
                reason = DataError(f"the {'key' if name in key else 'ordering'} column {name!r} is null")
                raise BadRowsError(dict.fromkeys(bad, reason).copy)


def _all_or_nothing(given: Rows, result: Rows, convert: _Convert, rejects: Rejects) -> Iterator[pa.Table]:
    """Convert the result of a query whose rows depend on one another, so that none could be replayed alone."""
    for first_row, batch in result.numbered():
        with _naming_bad_row(first_row, "row {} of the transform's result"):
            table = convert(batch)
        rejects.count_read(batch.num_rows)
        yield table
    if lines := given.unreadable():
        raise DataError(f"{lines[0].position}, {lines[0].reason}.")


@contextmanager
def _naming_bad_row(first_row: int, row: str) -> Iterator[None]:
    try:
        yield
    except BadRowsError as error:
        index, reason = min(error.reasons().items())
        raise DataError(f"{row.format(first_row + index)}, {reason}.", values=reason.values) from None


def _typed_like(result: pa.Schema, source: pa.Schema) -> pa.Schema:
    """`NULL AS delay` empties a column, and keeps its type."""
    types = {fold(field.name): field.type for field in source}
    emptied = {field.name: types.get(fold(field.name), field.type) for field in result if field.type == pa.null()}
    return pa.schema(field.with_type(emptied.get(field.name, field.type)) for field in result)
