"""A source's parts to rows of a table: parse, transform, conform, and set aside what does not fit."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import TracebackType
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.project import TableConfig
from lakewright.config.source import LOAD_POSITION, POSITION, SourceConfig
from lakewright.errors import AmbiguityError, ConfigError, DataError, InputError
from lakewright.execution.sql import Workspace
from lakewright.ingest.quarantine.bad_rows import BadRowsError, NewColumnError, rejection, replayed_parts, sift
from lakewright.ingest.quarantine.rejects import Rejected, Rejects, TooManyRejectsError
from lakewright.ingest.transform.query import transform
from lakewright.ingest.transform.tracing import TracedQuery
from lakewright.ingest.typing.evolution import brings_new, extended, with_surveyed
from lakewright.ingest.typing.inference import Guess
from lakewright.ingest.typing.parsing import BadValueError, ColumnParser, is_text
from lakewright.ingest.typing.samples import InferredSchema, Sample, SchemaOutgrownError, merge_samples
from lakewright.ingest.typing.times import has_clock
from lakewright.merge.strategies import counts_repeats
from lakewright.schema.cast import cast_column, decoded
from lakewright.schema.meta import HUDI_DELETE_MARKER, META_COLUMNS
from lakewright.schema.names import by_folded_name, check_distinct, fold
from lakewright.schema.partitions import partition_paths
from lakewright.schema.roles import delete_markers
from lakewright.schema.times import INSTANT
from lakewright.schema.widen import widened
from lakewright.schema.zones import in_utc, zoneless
from lakewright.sources.rows import NOTE_PREFIX, Part, Rows
from lakewright.write.conform import Conformer

_MOST_VALUES_SOUGHT = 2_000
_AS_TEXT = "would be compared as text, where 9 beats 10 and FEB beats APR. Declare its type, or its `time_formats`"


@dataclass(frozen=True, slots=True)
class _Reading:
    """What one pass over a file told of its columns, by folded name."""

    guesses: dict[str, Guess]
    fitting: dict[str, pa.DataType]  # the hoped-for types that hold every value


class Decoder:
    """Use it in a `with` block. Every error names the part that it is about."""

    def __init__(self, table: TableConfig, source: SourceConfig) -> None:
        self._table, self._contract = table, table.contract
        self._ordering = set(map(fold, table.contract.ordering))
        self._source = source
        self._workspace = Workspace(source.folder)
        self._formats = by_folded_name(source.time_formats)
        marker = {table.contract.delete_marker: pa.bool_()} if table.contract.delete_marker else {}
        self._table_types = by_folded_name(marker | table.columns)
        self._source_types = by_folded_name(source.columns)
        if source.is_change_stream:
            self._source_types |= {POSITION: pa.int64(), HUDI_DELETE_MARKER: pa.bool_()}
        self._is_load = source.database is not None or source.name not in table.sources
        for name, time_format in self._formats.items():
            self._source_types.setdefault(name, INSTANT if has_clock(time_format) else pa.date32())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._workspace.close()

    def rows(
        self,
        parts: Sequence[Part],
        schema: pa.Schema,
        rejects: Rejects,
        extra: Sequence[pa.Field] = (),
        later: Sequence[Part] = (),
    ) -> Generator[pa.RecordBatch, None, None]:
        """The rows in order, with the table's columns and types, and then the notes that `extra` names.

        `later` is the rest of the batch, if that is read elsewhere.
        """
        for number, part in enumerate(parts):
            try:
                yield from self._rows(part, schema, rejects, extra)
            except NewColumnError as error:
                # Only a new column costs a survey. It covers the rest of the batch, so that the type suits every part.
                survey = self.survey([*parts[number:], *later], schema)
                try:
                    needed = with_surveyed(schema, survey, self._table)
                except AmbiguityError:
                    raise
                except DataError as unstorable:
                    raise DataError(f"{part.name}: in it or later in its batch: {unstorable}") from unstorable
                if needed == schema:
                    raise next(iter(survey.errors), error) from None
                raise SchemaOutgrownError(needed) from None

    @classmethod
    def replayed(
        cls, table: TableConfig, source: SourceConfig, rejected: Sequence[Rejected], schema: pa.Schema, rejects: Rejects
    ) -> Generator[pa.RecordBatch, None, None]:
        """For a source whose rows were set aside with their values, having no `origin` of their own."""
        with cls(table, source) as decoder:
            yield from decoder.rows(replayed_parts(rejected, rejects), schema, rejects)

    def _rows(
        self, part: Part, schema: pa.Schema, rejects: Rejects, extra: Sequence[pa.Field]
    ) -> Iterator[pa.RecordBatch]:
        stored = {fold(field.name): field.type for field in schema}
        with self._open(part, stored) as rows:
            if rows.repeats_a_row and counts_repeats(self._contract):
                raise DataError(
                    "its last row was taken before it was whole, and this table's merge rule would count it twice. "
                    "Remove the file, and put the rows that follow, and any correction, in a file with a new name."
                )
            as_text, result, traced, types = rows.is_text, rows, None, dict[str, pa.DataType]()
            if self._source.transform and rows.schema:
                result, types = self._transformed(rows, self._read(rows, stored), stored)
                traced = TracedQuery.of(self._source, self._typed(rows, types).schema, self._workspace)
            carried = [name for name in rows.schema.names if traced and self._is_note(name)]
            self._check_columns([*result.schema.names, *(name for name in carried if name not in result.schema.names)])

            def conformed(batch: pa.RecordBatch) -> pa.Table:
                self._check_known(batch, stored, result.is_text)
                return self._conform(batch, schema, as_text, extra)

            if result is not rows and traced is None:
                # Its rows depend on one another, so none could be replayed alone.
                for first_row, batch in result.numbered():
                    with _refusing(first_row, "row {} of the transform's result"):
                        table = conformed(batch)
                    rejects.saw(batch.num_rows)
                    yield from table.to_batches()
                if lines := rows.unreadable():
                    raise DataError(f"{lines[0].position}, {lines[0].reason}.")
                return

            work: Callable[[pa.RecordBatch], pa.Table] = conformed
            if traced:
                work = partial(traced.run, before=partial(self._typed_batch, types=types), after=conformed)
            for first_row, batch in rows.numbered():
                rejects.saw(batch.num_rows)
                set_aside = partial(self._set_aside, part, rows, batch, first_row - 1, rejects)
                for table in sift(batch, work, set_aside):
                    yield from table.to_batches()
            for line in rows.unreadable():
                rejects.add(replace(line, position=f"{part.name}: {line.position}"))

    def _set_aside(
        self, part: Part, rows: Rows, batch: pa.RecordBatch, start: int, rejects: Rejects, index: int, error: DataError
    ) -> None:
        # A file's spelling holds for all its rows, so those that happen to parse prove nothing.
        if not rows.origin and isinstance(error, AmbiguityError):
            raise AmbiguityError(f"row {start + index + 1}, {error}.", values=error.values)
        rejects.add(rejection(part.name, rows, start + index, batch.slice(index, 1), error), was_seen=True)

    def survey(self, parts: Iterable[Part], stored: Iterable[pa.Field] = ()) -> InferredSchema:
        """`stored` are the table's columns, if it exists."""
        return merge_samples(self.glances(parts, stored))

    def glances(self, parts: Iterable[Part], stored: Iterable[pa.Field] = ()) -> Iterator[Sample | InputError]:
        known, has_rows = self._table_types | {fold(field.name): field.type for field in stored}, False
        for part in parts:
            try:
                with self._open(part, known) as rows:
                    reading = self._read(rows, known)
                    schema = self._typed(rows, self._types(reading, reading.fitting)).schema
                    if self._source.transform and rows.schema:
                        schema = _typed_like(self._transformed(rows, reading, known)[0].schema, schema)
                    check_distinct(schema.names)
                    has_rows = has_rows or any(batch.num_rows for batch in rows.batches())
            except (ConfigError, DataError) as error:
                yield error
                continue
            fields, as_text = [], {}
            for field in schema:
                if self._is_note(field.name):
                    continue
                if self._is_undeclared_text_ordering(field):
                    field = field.with_type(pa.string())
                    as_text[fold(field.name)] = f"{part.name}: the ordering column {field.name!r} {_AS_TEXT}"
                fields.append(field)
            guesses = {} if self._source.transform else reading.guesses
            texts = {name: guess.type(keep_text=True) for name, guess in guesses.items()}
            yield Sample(fields, rows.is_text, has_rows, texts, dict(self._doubts(part, reading)), as_text)

    @contextmanager
    def _open(self, part: Part, types: Mapping[str, pa.DataType]) -> Iterator[Rows]:
        expected = dict.fromkeys(map(fold, (*self._contract.key, *self._contract.ordering)))
        known = {**expected, **types, **self._source_types}
        try:
            with part.open(known, self._workspace) as rows:
                yield rows
        except TooManyRejectsError:
            raise
        except DataError as error:
            raise error.prefixed(f"{part.name}: ") from error

    def _is_note(self, name: str) -> bool:
        return name.startswith(NOTE_PREFIX) or (self._source.is_change_stream and name == HUDI_DELETE_MARKER)

    def _parser(self, name: str) -> ColumnParser:
        return ColumnParser(
            self._workspace,
            declared=fold(name) in self._table_types or fold(name) in self._source_types,
            time_format=self._formats.get(fold(name)),
            null_values=self._source.null_values,
            decimal_separator=self._source.decimal_separator,
        )

    def _is_undeclared_text_ordering(self, field: pa.Field) -> bool:
        name, kind = fold(field.name), field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        return name in self._ordering and is_text(kind) and name not in self._table_types | self._source_types

    def _read(self, rows: Rows, hoped_for: Mapping[str, pa.DataType]) -> _Reading:
        if rows.is_text:
            fields = [
                field
                for field in rows.schema
                if not (fold(field.name) in self._source_types or self._is_note(field.name))
            ]
        else:  # a typed file is taken at its word, but for text that is about to be compared
            fields = [] if self._source.transform else list(filter(self._is_undeclared_text_ordering, rows.schema))
        guesses = {fold(field.name): Guess(self._parser(field.name)) for field in fields}
        fitting = {name: hoped_for[name] for name in guesses if name in hoped_for}
        for batch in rows.batches() if fields else ():
            for field in fields:
                name, values = fold(field.name), batch[field.name]
                values = values if rows.is_text else decoded(values).cast(pa.string())
                guesses[name].learn(values, field)
                if name in fitting and not self._parser(name).holds(values, fitting[name]):
                    del fitting[name]
        return _Reading(guesses, fitting)

    def _types(self, reading: _Reading, preferred: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
        guessed = {name: guess.type(keep_text=bool(self._source.transform)) for name, guess in reading.guesses.items()}
        kept = {name: extended(kind, guessed[name]) for name, kind in preferred.items()}
        return {**guessed, **kept, **self._source_types}

    def _doubts(self, part: Part, reading: _Reading) -> Iterator[tuple[str, str]]:
        for name, guess in reading.guesses.items():
            if guess.doubt:
                yield name, f"{part.name}: column {name!r}: {guess.doubt}"
            elif name in self._ordering and guess.value_count:
                yield name, f"{part.name}: the ordering column {name!r} {_AS_TEXT}"

    def _transformed(
        self, rows: Rows, reading: _Reading, stored: Mapping[str, pa.DataType]
    ) -> tuple[Rows, dict[str, pa.DataType]]:
        """The query's result, and the types of its input.

        A column that shares its name with one of the table's is given that type, so `01234` stays text. Failing that,
        the query changes the column's type, as `strftime(day, '%Y-%m') AS day` does. Or a few values are bad.
        """
        assert self._source.transform
        errors = []
        for preferred in (reading.fitting, {}, {name: stored[name] for name in reading.guesses if name in stored}):
            types = self._types(reading, preferred)
            try:
                return transform(self._typed(rows, types), self._source.transform, self._workspace), types
            except DataError as error:
                errors.append(error)
        raise errors[1]

    def _typed(self, rows: Rows, types: Mapping[str, pa.DataType]) -> Rows:
        def batches() -> Iterator[pa.RecordBatch]:
            for first_row, batch in rows.numbered():
                with _refusing(first_row, "row {}"):
                    typed = self._typed_batch(batch, types)
                yield typed

        schema = self._typed_batch(pa.RecordBatch.from_pylist([], rows.schema), types).schema
        return Rows(schema, batches, is_text=False)

    def _typed_batch(self, batch: pa.RecordBatch, types: Mapping[str, pa.DataType]) -> pa.RecordBatch:
        columns = [
            self._parse(values, name, types.get(fold(name), values.type), self._parser(name))
            for name, values in zip(batch.schema.names, batch.columns, strict=True)
        ]
        return pa.record_batch(columns, names=batch.schema.names)

    def _parse(self, values: pa.Array, name: str, target: pa.DataType, parser: ColumnParser) -> pa.Array:
        if pa.types.is_dictionary(values.type) and not is_text(target):
            values = values.dictionary_decode()
        if parser.time_format and pa.types.is_integer(values.type):
            values = values.cast(pa.string())
        try:
            return parser.parse(values, target)
        except BadValueError:
            raise BadRowsError(partial(_problems, parser, values, target, name)) from None

    def _check_columns(self, names: list[str]) -> None:
        if not names:
            return
        check_distinct(names)
        if self._source.kafka:
            return  # a message that lacks its key may be alone in its batch, and must not block those behind it
        given = set(map(fold, names)) | ({POSITION} if self._is_load else set())
        # A file of deletes needs only their keys.
        deletes = not given.isdisjoint([fold(self._contract.delete_marker or ""), HUDI_DELETE_MARKER])
        ordering = () if deletes and POSITION not in self._ordering else self._contract.ordering
        for role, required in (("key", self._contract.key), ("ordering", ordering)):
            if missing := [name for name in required if fold(name) not in given]:
                raise DataError(f"the {role} column {missing[0]!r} is missing.", values=f"columns {', '.join(names)}")

    def _check_known(self, batch: pa.RecordBatch, stored: Mapping[str, pa.DataType], untyped: bool) -> None:
        """Untyped text tells of a new column only by a value, so one that stays empty costs no survey."""
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            says_something = self._parser(name).has_text if untyped else _has_type
            if not (fold(name) in META_COLUMNS or self._is_note(name)) and brings_new(
                values, stored.get(fold(name)), says_something
            ):
                raise NewColumnError(
                    f"column {name!r} holds what the table has no place for. Declare its type under `columns`, "
                    "or leave it out with a `transform`: SELECT * EXCLUDE (...) FROM source."
                )

    def _conform(self, batch: pa.RecordBatch, schema: pa.Schema, as_text: bool, extra: Sequence[pa.Field]) -> pa.Table:
        positions = {fold(name): position for position, name in enumerate(batch.schema.names)}
        columns, wider = {}, []
        for field in schema:
            if (position := positions.get(fold(field.name))) is None:
                continue
            given, values = batch.schema.field(position), batch.column(position)
            declared = fold(field.name) in self._table_types
            if not (as_text or declared) and (needed := _wider(field, given.type)):
                wider.append(needed)
                continue
            try:
                columns[field.name] = self._column(values, field, as_text)
            except DataError:
                # Text has no width of its own, and a declared type holds for as long as the values fit it.
                keeps_type = as_text and (declared or pa.types.is_decimal(field.type))
                needed = None if keeps_type else _wider(field, self._own_type(values, given, as_text))
                if needed is None:
                    raise
                wider.append(needed)
        if wider:
            raise SchemaOutgrownError(widened(schema, wider))
        if self._is_load and POSITION in schema.names:
            columns.setdefault(POSITION, pa.repeat(LOAD_POSITION, batch.num_rows))
        for name in (*self._contract.key, *self._contract.ordering):
            columns.setdefault(name, pa.nulls(batch.num_rows, schema.field(name).type))
        self._refuse_nulls(columns, schema)
        # The write checks this again, but could only refuse the whole batch.
        rows = Conformer(schema, self._contract, deleting=False).conform(pa.table(columns), 0).select(schema.names)
        if self._contract.partition_by:
            partition_paths(rows, self._contract.partition_by, self._contract.conventions)
        for field in extra:
            note = batch[field.name] if field.name in batch.schema.names else pa.nulls(batch.num_rows)
            rows = rows.append_column(field, note.cast(field.type))
        return rows

    def _refuse_nulls(self, columns: Mapping[str, pa.Array], schema: pa.Schema) -> None:
        """The commonest fault, found for all rows at once."""
        key = self._contract.key
        markers = [columns[name].fill_null(False) for name in delete_markers(schema, self._contract) if name in columns]
        for name in (*key, *self._contract.ordering):
            if not columns[name].null_count:
                continue
            null = columns[name].is_null()
            bad = pc.indices_nonzero(null if name in key else reduce(pc.and_not, markers, null))
            if not len(bad):
                continue
            role = "key" if name in key else "ordering"
            reasons = [DataError(f"the {role} column {name!r} is null")] * len(bad)
            raise BadRowsError(partial(dict, list(zip(bad.to_pylist(), reasons, strict=True))))

    def _column(self, values: pa.Array, field: pa.Field, as_text: bool) -> pa.Array:
        parser = self._parser(field.name)
        if self._source.transform:
            # The source's spellings were dealt with before the query.
            parser = replace(parser, time_format=None, null_values=(), decimal_separator=".")
            if as_text and pa.types.is_integer(values.type) and is_text(field.type):
                values = values.cast(pa.string())  # this file's codes only looked like numbers
        # The nested fields that the table lacks are empty by now.
        target = extended(field.type, values.type, as_added=lambda _: pa.null())
        values = self._parse(values, field.name, target, parser)
        if pa.types.is_timestamp(values.type) and pa.types.is_timestamp(field.type):
            values = values.view(pa.timestamp(values.type.unit, field.type.tz))  # no zone means UTC
        elif any(zoneless(values.type)) and not any(zoneless(field.type)):
            values = values.view(in_utc(values.type))
        return cast_column(values, field.type, field.name)

    def _own_type(self, values: pa.Array, given: pa.Field, as_text: bool) -> pa.DataType:
        if self._source.transform or not as_text:
            return given.type
        guess = Guess(self._parser(given.name))
        guess.learn(values, given)
        return guess.type(keep_text=False)


@contextmanager
def _refusing(first_row: int, row: str) -> Iterator[None]:
    try:
        yield
    except BadRowsError as error:
        index, reason = min(error.reasons().items())
        raise DataError(f"{row.format(first_row + index)}, {reason}.", values=reason.values) from None


def _problems(parser: ColumnParser, values: pa.Array, target: pa.DataType, name: str) -> dict[int, DataError]:
    problems = parser.problems(values, target, _MOST_VALUES_SOUGHT)
    return {index: problem.prefixed(f"column {name!r}: ") for index, problem in problems.items()}


def _has_type(values: pa.Array) -> bool:
    return not pa.types.is_null(values.type)


def _wider(field: pa.Field, given: pa.DataType) -> pa.Field | None:
    """The column in a type that holds `given` too, if it has one and needs it."""
    if given == field.type:
        return None
    wider = widened(pa.schema([field]), [field.with_type(given)]).field(0)
    return wider if wider.type != field.type else None


def _typed_like(result: pa.Schema, source: pa.Schema) -> pa.Schema:
    """`NULL AS delay` empties a column, and keeps its type."""
    types = {fold(field.name): field.type for field in source}
    return pa.schema(
        field.with_type(types.get(fold(field.name), field.type)) if pa.types.is_null(field.type) else field
        for field in result
    )
