"""One file to rows of a table: read, parse, transform, conform. Every error names the file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Self

import pyarrow as pa

from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError, StorageError
from lakewright.ingest.evolution import brings_new, extended
from lakewright.ingest.formats import open_rows
from lakewright.ingest.inference import Guess, widen
from lakewright.ingest.listing import ListedFile
from lakewright.ingest.names import by_folded_name, check_distinct, fold
from lakewright.ingest.parsing import BadValueError, ColumnParser, is_text
from lakewright.ingest.rows import Rows
from lakewright.ingest.source import OutgrownError, Survey
from lakewright.ingest.sql import Workspace
from lakewright.ingest.times import has_clock
from lakewright.ingest.transform import transform
from lakewright.merge.strategies import counts_repeats
from lakewright.schema.cast import cast_column, decoded
from lakewright.schema.meta import META_COLUMNS
from lakewright.schema.times import INSTANT
from lakewright.schema.widen import widened
from lakewright.write.conform import Conformer

_AS_TEXT = "would be compared as text, where 9 beats 10 and FEB beats APR. Declare its type, or its `time_formats`"


class NewColumnError(DataError):
    """A file has a column or a nested field that the schema lacks. A survey tells its type."""


@dataclass(frozen=True, slots=True)
class _Reading:
    """What one pass over a file told of its columns, by folded name."""

    guesses: dict[str, Guess]
    fitting: dict[str, pa.DataType]  # the hoped-for types that hold every value


class FileDecoder:
    def __init__(self, table: TableConfig, source: SourceConfig) -> None:
        self._contract = table.contract
        self._ordering = set(map(fold, table.contract.ordering))
        self._source = source
        self._workspace = Workspace(source.folder)
        self._formats = by_folded_name(source.time_formats)
        marker = {table.contract.delete_marker: pa.bool_()} if table.contract.delete_marker else {}
        self._table_types = by_folded_name(marker | table.columns)
        self._source_types = by_folded_name(source.columns)
        for name, time_format in self._formats.items():
            self._source_types.setdefault(name, INSTANT if has_clock(time_format) else pa.date32())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._workspace.close()

    def rows(self, file: ListedFile, schema: pa.Schema, after_bytes: int) -> Iterator[pa.RecordBatch]:
        """The file's rows in order, with the table's columns and types."""
        stored = {fold(field.name): field.type for field in schema}
        with self._open(file, stored, after_bytes) as rows:
            if rows.repeats_a_row and counts_repeats(self._contract):
                raise DataError(
                    "its last row was taken before it was whole, and this table's merge rule would count it twice. "
                    "Remove the file, and put the rows that follow, and any correction, in a file with a new name."
                )
            as_text = rows.is_text
            if self._source.transform:
                rows = self._transformed(rows, self._read(rows, stored))
            self._check_columns(rows.schema.names)
            for first_row, batch in rows.numbered():
                self._check_known(batch, stored, rows.is_text)
                yield from self._conform(batch, schema, first_row, as_text).to_batches()

    def survey(self, files: Iterable[ListedFile], stored: Iterable[pa.Field] = ()) -> Survey:
        """`stored` are the table's columns, if it exists."""
        known = self._table_types | {fold(field.name): field.type for field in stored}
        texts: dict[str, pa.DataType] = {}
        columns: dict[str, pa.Field] = {}
        doubts: dict[str, str] = {}
        as_text: dict[str, str] = {}
        errors, has_rows, guessed = [], False, False
        for file in files:
            try:
                with self._open(file, known, after_bytes=0) as rows:
                    reading = self._read(rows, known)
                    schema = self._typed(rows, self._types(reading, reading.fitting)).schema
                    if self._source.transform:
                        schema = _typed_like(self._transformed(rows, reading).schema, schema)
                    check_distinct(schema.names)
                    has_rows = has_rows or any(batch.num_rows for batch in rows.batches())
            except (ConfigError, DataError) as error:
                errors.append(error)
                continue
            guessed |= rows.is_text
            for field in schema:
                if self._is_undeclared_text_ordering(field):
                    field = field.with_type(pa.string())
                    as_text[fold(field.name)] = f"{file.name}: the ordering column {field.name!r} {_AS_TEXT}"
                seen = columns.setdefault(fold(field.name), field)
                columns[fold(field.name)] = seen.with_type(widen(seen.type, field.type, or_text=rows.is_text))
            for name, guess in () if self._source.transform else reading.guesses.items():
                texts[name] = widen(texts.get(name, pa.null()), guess.type(keep_text=True))
            doubts = dict(self._doubts(file, reading)) | doubts
        return Survey(pa.schema(columns.values()), has_rows, guessed, as_text | doubts, tuple(errors), texts)

    @contextmanager
    def _open(self, file: ListedFile, types: Mapping[str, pa.DataType], after_bytes: int) -> Iterator[Rows]:
        expected = dict.fromkeys(map(fold, (*self._contract.key, *self._contract.ordering)))
        known = {**expected, **types, **self._source_types}
        try:
            with open_rows(file.path, self._source, known, self._workspace, after_bytes) as rows:
                yield rows
        except DataError as error:
            raise type(error)(f"{file.name}: {error}") from error
        except FileNotFoundError as error:
            raise DataError(f"{file.name}: was removed while it was read.") from error
        except OSError as error:
            raise StorageError(f"{file.path} cannot be read: {error.strerror or error}.") from error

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
            fields = [field for field in rows.schema if fold(field.name) not in self._source_types]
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

    def _doubts(self, file: ListedFile, reading: _Reading) -> Iterator[tuple[str, str]]:
        for name, guess in reading.guesses.items():
            if guess.doubt:
                yield name, f"{file.name}: column {name!r}: {guess.doubt}"
            elif name in self._ordering and guess.example:
                yield name, f"{file.name}: the ordering column {name!r} holds {guess.example!r:.80}, but {_AS_TEXT}"

    def _transformed(self, rows: Rows, reading: _Reading) -> Rows:
        """A column that shares its name with one of the table's is given that type, so `01234` stays text."""
        assert self._source.transform
        if not rows.schema:
            return rows
        try:
            typed = self._typed(rows, self._types(reading, reading.fitting))
            return transform(typed, self._source.transform, self._workspace)
        except DataError:
            # The query changes a column's type and keeps its name, as `strftime(day, '%Y-%m') AS day` does.
            return transform(self._typed(rows, self._types(reading, {})), self._source.transform, self._workspace)

    def _typed(self, rows: Rows, types: Mapping[str, pa.DataType]) -> Rows:
        def typed(batch: pa.RecordBatch, first_row: int) -> pa.RecordBatch:
            columns = [
                self._parse(values, name, types.get(fold(name), values.type), self._parser(name), "row {}", first_row)
                for name, values in zip(batch.schema.names, batch.columns, strict=True)
            ]
            return pa.record_batch(columns, names=batch.schema.names)

        schema = typed(pa.RecordBatch.from_pylist([], rows.schema), 1).schema
        return Rows(schema, lambda: (typed(batch, first_row) for first_row, batch in rows.numbered()), is_text=False)

    def _parse(
        self, values: pa.Array, name: str, target: pa.DataType, parser: ColumnParser, row: str, first_row: int
    ) -> pa.Array:
        if pa.types.is_dictionary(values.type) and not is_text(target):
            values = values.dictionary_decode()
        if parser.time_format and pa.types.is_integer(values.type):
            values = values.cast(pa.string())
        try:
            return parser.parse(values, target)
        except BadValueError as error:
            raise DataError(f"{row.format(first_row + error.index)}, column {name!r}: {error.problem}.") from None

    def _check_columns(self, names: list[str]) -> None:
        if not names:
            return
        check_distinct(names)
        given = set(map(fold, names))
        # A file of deletes needs only their keys.
        deletes = fold(self._contract.delete_marker or "") in given
        ordering = () if deletes else self._contract.ordering
        for role, required in (("key", self._contract.key), ("ordering", ordering)):
            if missing := [name for name in required if fold(name) not in given]:
                raise DataError(
                    f"the {role} column {missing[0]!r} is missing. Its columns are {', '.join(names):.300}."
                )

    def _check_known(self, batch: pa.RecordBatch, stored: Mapping[str, pa.DataType], untyped: bool) -> None:
        """Untyped text tells of a new column only by a value, so one that stays empty costs no survey."""
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            says_something = self._parser(name).has_text if untyped else _has_type
            if fold(name) not in META_COLUMNS and brings_new(values, stored.get(fold(name)), says_something):
                raise NewColumnError(
                    f"column {name!r} holds what the table has no place for. Declare its type under `columns`, "
                    "or leave it out with a `transform`: SELECT * EXCLUDE (...) FROM source."
                )

    def _conform(self, batch: pa.RecordBatch, schema: pa.Schema, first_row: int, as_text: bool) -> pa.Table:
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
                columns[field.name] = self._column(values, field, first_row, as_text)
            except DataError:
                # Text has no width of its own, and a declared type holds for as long as the values fit it.
                keeps_type = as_text and (declared or pa.types.is_decimal(field.type))
                needed = None if keeps_type else _wider(field, self._own_type(values, given, as_text))
                if needed is None:
                    raise
                wider.append(needed)
        if wider:
            raise OutgrownError(widened(schema, wider))
        # The write checks this again, but knows neither the file nor its row numbers.
        rows = Conformer(schema, self._contract, deleting=False).conform(pa.table(columns), first_row - 1)
        return rows.select(schema.names)

    def _column(self, values: pa.Array, field: pa.Field, first_row: int, as_text: bool) -> pa.Array:
        parser, row = self._parser(field.name), "row {}"
        if self._source.transform:
            # The source's spellings were dealt with before the query.
            parser = replace(parser, time_format=None, null_values=(), decimal_separator=".")
            row = "row {} of the transform's result"
            if as_text and pa.types.is_integer(values.type) and is_text(field.type):
                values = values.cast(pa.string())  # this file's codes only looked like numbers
        # The nested fields that the table lacks are empty by now.
        target = extended(field.type, values.type, as_added=lambda _: pa.null())
        values = self._parse(values, field.name, target, parser, row, first_row)
        if pa.types.is_timestamp(values.type) and pa.types.is_timestamp(field.type):
            values = values.view(pa.timestamp(values.type.unit, field.type.tz))  # no zone means UTC
        return cast_column(values, field.type, field.name)

    def _own_type(self, values: pa.Array, given: pa.Field, as_text: bool) -> pa.DataType:
        if self._source.transform or not as_text:
            return given.type
        guess = Guess(self._parser(given.name))
        guess.learn(values, given)
        return guess.type(keep_text=False)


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
