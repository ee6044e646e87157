"""This gives a source's columns the table's types. A type that nobody declared takes only what it would print back."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.project import TableConfig
from lakewright.config.source import POSITION, SourceConfig
from lakewright.errors import ConfigError, DataError
from lakewright.execution.sql import Workspace
from lakewright.ingest.carried import listed_renames
from lakewright.ingest.quarantine.bad_rows import BadRowsError
from lakewright.ingest.typing.evolution import with_new_fields
from lakewright.ingest.typing.inference import EXACT_DECIMAL, SchemaOutgrownError, TypeInferrer
from lakewright.ingest.typing.numbers import collide
from lakewright.ingest.typing.parsing import BadValueError, ColumnParser, has_clock, is_text
from lakewright.ingest.typing.spellings import Spellings
from lakewright.ingest.typing.widening import needed_type
from lakewright.schema.cast import cast_column, is_number
from lakewright.schema.evolve import widen_schema
from lakewright.schema.meta import HUDI_DELETE_MARKER
from lakewright.schema.names import by_folded_name, fold
from lakewright.schema.retype import can_retype
from lakewright.schema.times import INSTANT, in_utc, zoneless
from lakewright.sources.rows import QUOTED

_MOST_BAD_VALUES_NAMED = 2_000
# With more different values than this, a column of fractions holds measures, and no versions or codes.
_MOST_FRACTIONS = 50


class ColumnCaster:
    """This casts the columns of one part, whose name leads its errors. What it learns goes into `spellings`."""

    def __init__(
        self,
        table: TableConfig,
        source: SourceConfig,
        workspace: Workspace,
        spellings: Spellings,
        part: str = "",
        delimiter: str = "",
    ) -> None:
        self._contract, self._source, self._spellings, self._part = table.contract, source, spellings, part
        self._parser = ColumnParser(workspace, False, None, source.null_values, source.decimal_separator, delimiter)
        self._keys = set(map(fold, (*table.contract.key, *table.contract.partition_columns)))
        # A query sees the source's own names, and the table its stored ones.
        renamed = listed_renames(table, spellings).new_path
        column = fold if source.transform else lambda name: renamed(spellings.stored_name(name))
        self._formats = {column(name): time_format for name, time_format in source.time_formats.items()}
        marker = {table.contract.delete_marker: pa.bool_()} if table.contract.delete_marker else {}
        self.table_types = by_folded_name(marker | table.columns)
        self.source_types = {column(name): kind for name, kind in source.columns.items()}
        if source.is_change_stream:
            self.source_types |= {POSITION: pa.int64(), HUDI_DELETE_MARKER: pa.bool_()}
        for name, time_format in self._formats.items():
            self.source_types.setdefault(name, INSTANT if has_clock(time_format) else pa.date32())

    def parser(self, name: str) -> ColumnParser:
        declared = fold(name) in self.table_types or fold(name) in self.source_types
        return replace(self._parser, declared=declared, time_format=self._formats.get(fold(name)))

    def inferrer(self, name: str) -> TypeInferrer:
        return TypeInferrer(self.parser(name), is_key=fold(name) in self._keys)

    def parser_for(self, values: pa.Array, given: pa.Field, target: pa.DataType, as_text: bool) -> ColumnParser:
        """Return the parser for these values. Text that its source calls text has no spaces or null words to drop."""
        parser, name = self.parser(given.name), fold(given.name)
        is_boolean = pa.types.is_boolean(target)
        if name not in self.table_types and self.source_types.get(name) == pa.string() and is_number(target):
            return replace(parser, declared=False, is_exact=True, null_words=())
        if pa.types.is_temporal(target) and not (as_text or parser.declared or given.name in self._contract.ordering):
            return replace(parser, null_words=("",))
        if parser.declared or not (is_boolean or is_number(target)) or values.null_count == len(values):
            return parser
        is_csv, has_words = as_text and bool(parser.delimiter), as_text and is_text(values.type)
        if name not in self._spellings.exact:
            if pa.types.is_floating(target):
                self._spellings.exact[name] = is_csv
            elif is_boolean or name in self._keys:
                self._spellings.exact[name] = has_words and _prints_back(values, target, parser)
        if not as_text or given.metadata == QUOTED:
            return replace(parser, is_exact=True, null_words=("",) if as_text else ())
        is_exact = self._spellings.exact.get(name, False) and (is_boolean or (is_csv and name in self._keys))
        return replace(parser, is_exact=is_exact and not pa.types.is_floating(target))

    def parse(self, values: pa.Array, name: str, target: pa.DataType, parser: ColumnParser) -> pa.Array:
        """Parse the text among the values, or raise BadRowsError."""
        if pa.types.is_dictionary(values.type) and not is_text(target):
            values = values.dictionary_decode()
        if parser.time_format and pa.types.is_integer(values.type):
            values = values.cast(pa.string())
        try:
            return parser.parse(values, target)
        except BadValueError:
            raise BadRowsError(partial(_problems, parser, values, target, name)) from None

    def cast(self, batch: pa.RecordBatch, schema: pa.Schema, as_text: bool) -> dict[str, pa.Array]:
        """Return the batch's columns in the table's types. Raise SchemaOutgrownError if any needs a wider one."""
        positions = {fold(name): position for position, name in enumerate(batch.schema.names)}
        columns, wider = {}, schema
        for place, field in enumerate(schema):
            if (position := positions.get(fold(field.name))) is None:
                continue
            given, values = batch.schema.field(position), batch.column(position)
            if not (as_text or fold(field.name) in self.table_types) and (needed := _wider(field, given.type)):
                wider = wider.set(place, needed)
                continue
            parser = self.parser_for(values, given, field.type, as_text)
            if self._source.transform:  # the source's spellings were dealt with before the query
                parser = replace(parser, time_format=None, null_values=())
                parser = replace(parser, decimal_separator=parser.decimal_separator and ".")
            try:
                columns[field.name] = self._cast_column(values, field, parser, as_text)
            except DataError:
                if not (needed := self._outgrown(values, field, schema, parser, as_text)):
                    raise
                wider = wider.set(place, needed)
        if wider is not schema:
            raise SchemaOutgrownError(wider)
        return columns

    def _cast_column(self, values: pa.Array, field: pa.Field, parser: ColumnParser, as_text: bool) -> pa.Array:
        if pa.types.is_integer(values.type) and is_text(field.type):
            values = values.cast(pa.string())  # an integer has only one spelling
        # Debezium sends a type that it does not know as the bytes of its text, and a load reads that text.
        if self._source.database and (values.type, field.type) == (pa.string(), pa.binary()):
            return values.cast(field.type)
        if self._source.format == "debezium" and (values.type, field.type) == (pa.binary(), pa.string()):
            with suppress(pa.ArrowInvalid):  # other bytes are refused below
                return values.cast(field.type)
        # The nested fields that the table lacks are empty by now.
        target = with_new_fields(field.type, values.type, as_added=lambda _: pa.null())
        values = self.parse(values, field.name, target, parser)
        if pa.types.is_date(values.type) and pa.types.is_timestamp(field.type):
            values = values.cast(field.type)
        if pa.types.is_timestamp(values.type) and pa.types.is_timestamp(field.type):
            values = values.view(pa.timestamp(values.type.unit, field.type.tz))  # no zone means UTC
        elif any(zoneless(values.type)) and not any(zoneless(field.type)):
            values = values.view(in_utc(values.type))
        return cast_column(values, field.type, field.name)

    def _outgrown(
        self, values: pa.Array, field: pa.Field, schema: pa.Schema, parser: ColumnParser, as_text: bool
    ) -> pa.Field | None:
        """Return the column in a type that holds the values, if it may have one."""
        if fold(field.name) in self.table_types:  # a declared type holds for as long as typed values fit it
            return None if as_text else _wider(field, values.type)
        kind = needed_type(values, field.type, parser, as_text)
        # One odd key is likelier a slip than a new kind of key.
        keeps_type = parser.declared or field.name in self._contract.key
        keeps_type = keeps_type or (kind == pa.string() and field.name in self._contract.strategies)
        # An ordering column may only take a type that holds every integer.
        choices = [kind, EXACT_DECIMAL] if kind == pa.float64() else [kind]
        for choice in choices if kind != field.type and not keeps_type else ():
            if can_retype(schema, self._contract, field.name, choice):
                return field.with_type(choice)
        return _wider(field, kind) or (None if as_text else _wider(field, values.type))

    def keep_fractions_apart(self, batch: pa.RecordBatch, schema: pa.Schema, stored: Mapping[str, object]) -> None:
        """Make a float column text, or stop, before `3.10` joins an earlier `3.1`. `stored` are as last committed."""
        given = {fold(field.name): field.name for field in batch.schema if is_text(field.type)}
        for place, field in enumerate(schema if self._parser.delimiter else ()):
            name, entry = fold(field.name), f"{self._source.name}/{fold(field.name)}"
            known, parser = self._spellings.fractions.get(entry, []), self.parser(name)
            is_watched = known is not None and name in given and self._spellings.exact.get(name)
            if not (is_watched and pa.types.is_floating(field.type)) or parser.declared:
                continue
            texts = pa.concat_arrays([pa.array(known, pa.string()), batch[given[name]].cast(pa.string())])
            texts = pc.unique(parser.present(pc.unique(texts))).drop_null()
            texts = texts.filter(pc.match_substring_regex(texts, r"^-?\d+([.,]\d+)?$"))
            self._spellings.fractions[entry] = sorted(texts.to_pylist()) if len(texts) <= _MOST_FRACTIONS else None
            if not collide(texts.filter(pc.match_substring_regex(texts, "[.,]")), parser):
                continue
            earlier = stored.get(entry)
            prints_back = not isinstance(earlier, list) or all(map(_is_shortest, earlier))
            if prints_back and can_retype(schema, self._contract, field.name, pa.string()):
                raise SchemaOutgrownError(schema.set(place, field.with_type(pa.string())))
            raise ConfigError(
                f"{self._part}: column {field.name!r} has one number in two spellings, as 3.1 and 3.10 are. If they "
                "mean the same, declare it as float64 under `columns`. If not, declare it as string, and read the "
                "source again with `lakewright checkpoint --to earliest`."
            )


def _is_shortest(number: str) -> bool:
    return "," not in number and not number.endswith(".0") and repr(float(number)) == number


def _prints_back(values: pa.Array, target: pa.DataType, parser: ColumnParser) -> bool:
    """Tell whether a column's first values are not in a layout of their own, as with `12.0`, ` 12` or `Y`."""
    some = pc.unique(values[:1000])
    return not parser.holds(some, target) or replace(parser, is_exact=True).holds(some, target)


def _problems(parser: ColumnParser, values: pa.Array, target: pa.DataType, name: str) -> dict[int, DataError]:
    problems = parser.problems(values, target, _MOST_BAD_VALUES_NAMED)
    return {index: problem.prefixed(f"column {name!r}: ") for index, problem in problems.items()}


def _wider(field: pa.Field, given: pa.DataType) -> pa.Field | None:
    """Return the column in a type that holds `given` too, if Hudi's readers can widen it so as they read."""
    wider = field if given == field.type else widen_schema(pa.schema([field]), [field.with_type(given)]).field(0)
    return wider if wider.type != field.type else None
