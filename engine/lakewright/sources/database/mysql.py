"""This reads a table of MySQL or MariaDB, with each value spelt as Debezium sends it from the binlog."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from lakewright.config.database_url import create_engine, public_name
from lakewright.errors import ConfigError, LakewrightError
from lakewright.execution.batches import offsets_and_bytes
from lakewright.schema.cast import null_mask
from lakewright.schema.times import INSTANT
from lakewright.schema.types import MAX_DECIMAL_DIGITS
from lakewright.sources.database import geometry
from lakewright.sources.database.columns import Column, compact_json, packed_bits, quoted
from lakewright.sources.database.generic import GenericTable, plain_column
from lakewright.sources.database.reader import Layout

_OF_THE_TABLE = "table_schema = coalesce(:schema, database()) AND table_name = :name"
_COLUMNS = sa.text(f"""
    SELECT column_name, data_type, column_type, numeric_precision, numeric_scale, is_nullable = 'YES'
    FROM information_schema.columns WHERE {_OF_THE_TABLE} ORDER BY ordinal_position
""")
_PRIMARY_KEY = sa.text(f"""
    SELECT column_name FROM information_schema.statistics
    WHERE {_OF_THE_TABLE} AND index_name = 'PRIMARY' ORDER BY seq_in_index
""")
_NO_SUCH_TABLE, _DENIED = 1146, (1142, 1143)
# These errors quote a value, or whatever a view's function chose to say.
_ABOUT_VALUES = (1292, 1366, 1411, 1644, 1690, 3140, 3141, 3854)

_TIMES = {"date": pa.date32(), "datetime": pa.timestamp("us"), "timestamp": INSTANT}
_PLAIN = {
    **dict.fromkeys(("tinyint", "smallint", "mediumint", "int", "year"), pa.int32()),
    **dict.fromkeys(("bigint", "time"), pa.int64()),
    **dict.fromkeys(("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob"), pa.binary()),
}
_SHAPES = ("geometry", "linestring", "polygon", "multipoint", "multilinestring", "multipolygon")
_COLLECTIONS = ("geomcollection", "geometrycollection")


class _Declared(NamedTuple):
    name: str
    type: str
    definition: str  # as in `int(5) unsigned`
    digits: int | None
    scale: int | None
    is_nullable: bool


class MysqlTable(GenericTable):
    _session = (
        "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
        # The server gives up on a reader that pauses for `net_write_timeout`, as one does while it writes.
        "SET time_zone = '+00:00', sql_select_limit = 18446744073709551615, lock_wait_timeout = 30, "
        "net_write_timeout = 600, sql_mode = replace(@@sql_mode, 'PAD_CHAR_TO_FULL_LENGTH', '')",
    )

    def _describe(self, connection: sa.Connection) -> Layout:
        # The catalog lists only the columns that the user has some right to, but this fails if there are others.
        connection.execute(self._select(sa.literal_column("*")).limit(0))
        names = {"schema": self.settings.schema_name, "name": self.settings.table}
        found = [_Declared(*map(_decoded, row)) for row in connection.execute(_COLUMNS, names)]
        key = list(map(_decoded, connection.scalars(_PRIMARY_KEY, names)))
        columns = {each.name: partial(_column, each) for each in found}
        self._times = {each.name for each in found if each.type == "time"}
        documents = [each.name for each in found if each.type == "json"]
        return Layout(columns, key, {each.name for each in found if each.is_nullable}, documents)

    def _as_bound(self, name: str) -> sa.ColumnElement[Any]:
        return _as_text(name) if name in self._times else quoted(name)  # the driver's own time is a timedelta

    @cached_property
    def _engine(self) -> sa.Engine:
        # Any other character set would turn what it lacks into question marks.
        return create_engine(self._url.update_query_dict({"charset": "utf8mb4"}), "url", poolclass=sa.NullPool)

    def _failure(self, error: BaseException) -> LakewrightError:
        code = error.args[0] if error.args else None
        if code == _NO_SUCH_TABLE:
            return self._no_such_table()
        if code in _DENIED:
            table = ".".join(f"`{part}`" for part in (self._table.schema or self._url.database, self._table.name))
            return ConfigError(
                f"in database {public_name(self._url)} the user may not read every column of {table}. Run GRANT SELECT "
                f"ON {table} TO the user. To leave columns out, name a view of the others as `table`."
            )
        return self._bad_value(error) if code in _ABOUT_VALUES else super()._failure(error)


def _decoded(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value  # some releases' catalogs give bytes


def _as_text(name: str) -> sa.ColumnElement[Any]:
    return sa.func.concat(quoted(name), type_=sa.types.NullType())


def _column(declared: _Declared, as_text: bool) -> Column:
    name, kind = declared.name, declared.type
    text, binary = pa.string(), pa.binary()
    if kind == "bit":
        digits = sa.func.lpad(sa.func.bin(quoted(name)), declared.digits, "0")
        if as_text or declared.digits == 1:
            return Column(name, text if as_text else pa.bool_(), text, digits)
        return Column(name, binary, binary, digits, packed_bits, text)
    if as_text and kind in ("point", *_SHAPES, *_COLLECTIONS):
        return Column(name, text, text, sa.func.st_astext(quoted(name)))
    if kind == "json":
        return Column(name, text, text, quoted(name), compact_json)
    if as_text:
        return Column(name, text, text, _as_text(name))
    if kind in _TIMES:
        return Column(name, _TIMES[kind], text, _as_text(name), partial(_without_zero_dates, declared.is_nullable))
    if kind in ("float", "double"):
        # The server prints a float with six digits, and a double with all of them.
        number = pa.float32() if kind == "float" and declared.scale is None else pa.float64()
        return Column(name, number, number, quoted(name) + sa.literal_column("0e0"), selected_as=pa.float64())
    if kind == "point":
        return Column(name, geometry.POINT, geometry.POINT, quoted(name), geometry.point_from_mysql, binary)
    if kind in (*_SHAPES, *_COLLECTIONS):
        return Column(name, geometry.GEOMETRY, geometry.GEOMETRY, quoted(name), geometry.from_mysql, binary)
    if kind == "vector":
        floats = pa.list_(pa.float32())  # the driver would take its bytes for text
        return Column(name, floats, floats, sa.cast(quoted(name), sa.LargeBinary), _vectors, binary)
    if kind == "decimal" and declared.digits and declared.digits <= MAX_DECIMAL_DIGITS:
        return plain_column(name, pa.decimal128(declared.digits, declared.scale or 0), False)
    is_wide = kind == "int" and "unsigned" in declared.definition
    return plain_column(name, pa.int64() if is_wide else _PLAIN.get(kind, text), False)


def _without_zero_dates(is_nullable: bool, texts: pa.Array) -> pa.Array:
    """MySQL's zero month or day means no date. Debezium sends null, or for a column that cannot be null the epoch."""
    is_zero = pc.match_substring_regex(texts, r"^\d{4}-(00|\d\d-00)")
    return pc.if_else(is_zero, None if is_nullable else "1970-01-01", texts)


def _vectors(raw: pa.Array) -> pa.Array:
    offsets, data = offsets_and_bytes(raw)
    return pa.ListArray.from_arrays((offsets - offsets[0]) // 4, pa.array(data.view(np.float32)), mask=null_mask(raw))
