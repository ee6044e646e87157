"""This reads a table through any of SQLAlchemy's drivers, which give rows as Python's objects."""

import json
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from datetime import time, timedelta
from decimal import Decimal
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from lakewright.config.database_url import sqlite_file
from lakewright.errors import ConfigError
from lakewright.schema.times import INSTANT
from lakewright.schema.types import MAX_DECIMAL_DIGITS
from lakewright.sources.database.columns import Column, quoted
from lakewright.sources.database.reader import DatabaseTable, Layout
from lakewright.sources.rows import Rejected

_FIRST_FETCH, _MOST_FETCHED, _FETCH_BYTES = 100, 20_000, 16 * 2**20


class GenericTable(DatabaseTable):
    def _describe(self, connection: sa.Connection) -> Layout:
        name, schema = self._table.name, self._table.schema
        inspector, dialect = sa.inspect(connection), connection.dialect.name
        with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):
            try:
                found = inspector.get_columns(name, schema)
                key = inspector.get_pk_constraint(name, schema)["constrained_columns"]
            except sa.exc.NoSuchTableError:
                raise self._no_such_table() from None
        columns = {c["name"]: partial(plain_column, c["name"], _arrow_type(c["type"], dialect)) for c in found}
        return Layout(columns, key, {column["name"] for column in found if column["nullable"]})

    def _fetch(
        self, columns: Sequence[Column], where: sa.ColumnElement[bool], reject: Callable[[Rejected], None]
    ) -> Generator[pa.RecordBatch, None, None]:
        query = self._select(*(column.selected.label(f"c{n}") for n, column in enumerate(columns))).where(where)
        wanted, names = _FIRST_FETCH, [column.name for column in columns]
        with self._connection() as connection, connection.execution_options(stream_results=True).execute(query) as rows:
            while some := rows.fetchmany(wanted):
                batch = pa.record_batch(list(map(_array, columns, zip(*some, strict=True))), names)
                wanted = max(1, min(_MOST_FETCHED, _FETCH_BYTES * len(some) // (batch.nbytes + 1)))
                yield batch

    @cached_property
    def _engine(self) -> sa.Engine:
        if (file := sqlite_file(self._url)) and not file.is_file():
            raise ConfigError(f"there is no SQLite file {file}. Correct `url`.")
        return super()._engine


def plain_column(name: str, kind: pa.DataType, as_text: bool) -> Column:
    """A value is read as text, since a database such as SQLite keeps any value in any column."""
    kind = pa.string() if as_text else kind
    return Column(name, kind, kind if pa.types.is_binary(kind) or pa.types.is_list(kind) else pa.string(), quoted(name))


def _arrow_type(declared: sa.types.TypeEngine[Any], dialect: str) -> pa.DataType:
    match declared:
        case sa.ARRAY():
            return pa.list_(_arrow_type(declared.item_type, dialect))
        case sa.Boolean():
            return pa.bool_()
        case sa.Integer():
            return pa.int64() if dialect == "sqlite" or isinstance(declared, sa.BigInteger) else pa.int32()
        case sa.Float():
            return pa.float64()
        case sa.Numeric(precision=int(digits), scale=scale) if 0 <= (scale or 0) <= digits <= MAX_DECIMAL_DIGITS:
            return pa.decimal128(digits, scale or 0)
        case sa.DateTime():
            return INSTANT if declared.timezone else pa.timestamp("us")
        case sa.Date():
            return pa.date32()
        case sa.Time(timezone=False) | sa.Interval():
            return pa.int64()
    return pa.binary() if type(declared).__name__.upper().endswith(("BLOB", "BINARY", "BYTEA")) else pa.string()


def _array(column: Column, values: Sequence[object]) -> pa.Array:
    kind = column.selected_as or column.read_as
    try:
        selected = _texts(values) if kind == pa.string() else pa.array(values, kind)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise column.misfit(error) from None
    return column.converted(selected)


def _texts(values: Sequence[object]) -> pa.Array:
    # Arrow would turn a mix of integers and floats into floats, and round the long ones.
    if set(map(type, values)) - {type(None)} in ({str}, {int}, {float}):
        with suppress(OverflowError):
            return pa.array(values).cast(pa.string())
    return pa.array(map(_as_text, values), pa.string())


def _as_text(value: object) -> str | None:
    match value:
        case None | str():
            return value
        case Decimal():
            return format(value, "f")
        case timedelta():
            return str(value // timedelta(microseconds=1))
        case time():
            return str(((value.hour * 60 + value.minute) * 60 + value.second) * 10**6 + value.microsecond)
        case bytes():
            return value.decode(errors="backslashreplace")
        case dict() | list():
            return json.dumps(value)
    return str(value)
