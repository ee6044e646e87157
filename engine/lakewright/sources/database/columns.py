"""This module gives a database's columns the Arrow types that Debezium's messages give them, so that the two agree.

Whatever a driver could fail on, or round, is fetched as text. The sink parses that, and quarantines bad rows.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from lakewright.errors import DataError
from lakewright.schema.times import INSTANT
from lakewright.schema.types import MAX_DECIMAL_DIGITS

# Debezium counts a month as 30.4375 days, and PostgreSQL as 30.
_REST_OF_A_MONTH_SECONDS = 37_800


class Column(NamedTuple):
    name: str
    type: pa.DataType  # in the table
    fetched_as: pa.DataType
    selected: sa.ColumnElement[Any]
    convert: Callable[[str], object] | None = None  # from the text that is fetched

    def array(self, values: Sequence[object]) -> pa.Array:
        try:
            if self.convert:
                values = [None if value is None else self.convert(str(value)) for value in values]
            if self.fetched_as != pa.string():
                return pa.array(values, self.fetched_as)
            # Arrow would turn a mix of integers and floats into floats, and round the long ones.
            kinds = set(map(type, values)) - {type(None)}
            if kinds in ({str}, {int}, {float}):
                with suppress(OverflowError):
                    return pa.array(values).cast(pa.string())
            return pa.array(map(_as_text, values), pa.string())
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise DataError(
                f"column {self.name!r} holds a value that is no {self.type}. "
                "To keep it as text, declare it as a string under the source's `columns`.",
                values=error,
            ) from None


def read_column(name: str, declared: sa.types.TypeEngine[Any], dialect: str, as_text: bool) -> Column:
    """Decide how to fetch a column. With `as_text`, the user wants the database's own spelling."""
    while isinstance(declared, postgresql.DOMAIN):
        declared = declared.data_type
    plain: sa.ColumnElement[Any] = sa.column(sa.quoted_name(name, True))
    if isinstance(declared, postgresql.BIT) and not as_text:
        kind, convert = (pa.bool_(), "1".__eq__) if declared.length == 1 else (pa.binary(), _bits)
        return Column(name, kind, kind, sa.cast(plain, sa.Text), convert)
    kind = pa.string() if as_text else _arrow_type(declared, dialect)
    if dialect == "postgresql":
        return Column(name, kind, *_from_postgresql(plain, declared, kind))
    # SQLite keeps any value in any column, and MySQL has dates of all zeros.
    return Column(name, kind, kind if pa.types.is_binary(kind) or pa.types.is_list(kind) else pa.string(), plain)


def _arrow_type(declared: sa.types.TypeEngine[Any], dialect: str) -> pa.DataType:
    name = type(declared).__name__.upper()
    match declared:
        case sa.ARRAY():
            return pa.list_(_arrow_type(declared.item_type, dialect))
        case sa.Boolean():
            return pa.bool_()
        case sa.Integer():
            unsigned = getattr(declared, "unsigned", False) and name == "INTEGER"
            return pa.int64() if dialect == "sqlite" or unsigned or isinstance(declared, sa.BigInteger) else pa.int32()
        case sa.Float():
            return pa.float32() if (dialect, name) == ("postgresql", "REAL") else pa.float64()
        case sa.Numeric(precision=int(digits), scale=scale) if 0 <= (scale or 0) <= digits <= MAX_DECIMAL_DIGITS:
            return pa.decimal128(digits, scale or 0)
        case sa.DateTime():
            is_instant = declared.timezone or (dialect in ("mysql", "mariadb") and name == "TIMESTAMP")
            return INSTANT if is_instant else pa.timestamp("us")
        case sa.Date():
            return pa.date32()
        case sa.Time(timezone=False) | sa.Interval() | postgresql.INTERVAL():
            return pa.int64()
        case postgresql.MONEY():
            return pa.decimal128(MAX_DECIMAL_DIGITS, 2)
    return pa.binary() if name.endswith(("BLOB", "BINARY", "BYTEA")) else pa.string()


def _from_postgresql(
    plain: sa.ColumnElement[Any], declared: sa.types.TypeEngine[Any], kind: pa.DataType
) -> tuple[pa.DataType, sa.ColumnElement[Any]]:
    if pa.types.is_list(kind):
        if _is_safe(kind.value_type):
            return kind, plain
        return pa.list_(pa.string()), sa.type_coerce(sa.cast(plain, sa.ARRAY(sa.Text)), sa.types.NullType())
    if isinstance(declared, sa.Time | postgresql.INTERVAL) and kind == pa.int64():
        seconds: sa.ColumnElement[Any] = sa.extract("epoch", plain)
        if isinstance(declared, postgresql.INTERVAL):
            seconds += sa.extract("month", plain) * _REST_OF_A_MONTH_SECONDS
        return kind, sa.cast(seconds * 10**6, sa.BigInteger)
    if _is_safe(kind) or (isinstance(declared, sa.String) and not isinstance(declared, sa.Enum)):
        return kind, plain  # a cast would strip a char(n) of its padding
    if isinstance(declared, postgresql.INET):
        return kind, sa.func.abbrev(plain)  # a cast would add /32
    if isinstance(declared, sa.Time):
        return kind, sa.func.regexp_replace(sa.cast(sa.func.timezone("UTC", plain), sa.Text), r"\+00$", "Z")
    value = sa.cast(plain, sa.Numeric) if isinstance(declared, postgresql.MONEY) else plain
    text: sa.ColumnElement[str] = sa.cast(value, sa.Text)
    if isinstance(declared, sa.Numeric) and not isinstance(declared, sa.Float):
        if kind == pa.string():
            text = sa.func.regexp_replace(text, r"(\.\d*[1-9])0+$|\.0+$", r"\1", type_=sa.Text)
        # Debezium sends null for these.
        return pa.string(), sa.case((text.in_(["NaN", "Infinity", "-Infinity"]), None), else_=text)
    if pa.types.is_temporal(kind):
        last = "9999-12-31" if pa.types.is_date(kind) else "9999-12-31 23:59:59.999999"
        return pa.string(), sa.case({"infinity": last, "-infinity": "0001-01-01"}, value=text, else_=text)
    return pa.string(), text


def _bits(digits: str) -> bytes:
    """Return the bits as a number with its lowest byte first, in as few bytes as hold it."""
    number = int(digits or "0", 2)
    return number.to_bytes((number.bit_length() + 7) // 8, "little")


def _is_safe(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.bool_(), pa.binary()))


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
