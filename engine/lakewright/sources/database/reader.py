"""This reads one table of a database by ranges of its key. Its errors leave here as ours, with no password in them.

Every name goes through SQLAlchemy as a quoted identifier, and every value as a parameter.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from lakewright.config.database_url import create_engine, database_url, public_name, sqlite_file, without_passwords
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError, StorageError
from lakewright.schema.names import fold
from lakewright.sources.database.columns import Column, read_column

# A key's values as JSON holds them. Bytes are {"hex": ...}, and the database parses the text of any other type.
Bound = list[Any]

_FIRST_FETCH, _MOST_FETCHED, _FETCH_BYTES = 100, 20_000, 16 * 2**20
_MOST_COUNTED = 10_000_000
_SESSION = {
    "postgresql": (
        "SET TRANSACTION READ ONLY",
        "SET LOCAL TIME ZONE 'UTC'",
        "SET LOCAL DateStyle = 'ISO'",
        "SET LOCAL extra_float_digits = 3",
        "SET LOCAL lock_timeout = '30s'",
    ),
    **dict.fromkeys(("mysql", "mariadb"), ("SET time_zone = '+00:00'",)),
}
# A server that vanishes in the middle of a query is noticed within a minute.
_KEEPALIVES = {"keepalives_idle": "20", "keepalives_interval": "10", "keepalives_count": "3"}


class _Layout(NamedTuple):
    columns: list[Column]
    primary_key: list[str]
    nullable: set[str]


class DatabaseTable:
    def __init__(self, config: SourceConfig) -> None:
        assert config.database
        self.settings = settings = config.database
        self._url = database_url(settings.url.get_secret_value(), config.folder, "url")
        if self._url.drivername.startswith("postgresql+psycopg"):
            self._url = self._url.set(query={**_KEEPALIVES, **self._url.query})
        self._as_text = {fold(name) for name, kind in config.columns.items() if kind == pa.string()}
        schema = sa.quoted_name(settings.schema_name, True) if settings.schema_name else None
        self._table = sa.table(sa.quoted_name(settings.table, True), schema=schema)

    @property
    def columns(self) -> list[Column]:
        return self._layout.columns

    @property
    def fetched_schema(self) -> pa.Schema:
        return pa.schema((column.name, column.fetched_as) for column in self.columns)

    def chunking_key(self, fallback: Sequence[str]) -> list[str]:
        """Return the primary key, which has an index, or else the `fallback` columns if the table has them all."""
        names = {fold(column.name): column.name for column in self.columns}
        own = [names[fold(name)] for name in fallback if fold(name) in names]
        return self._layout.primary_key or (own if len(own) == len(fallback) else [])

    def estimated_rows(self) -> int:
        with self._connection() as connection:
            if connection.dialect.name == "postgresql":
                name = "concat_ws('.', quote_ident(:schema), quote_ident(:name))"
                query = sa.text(f"SELECT reltuples FROM pg_class WHERE oid = to_regclass({name})")
                names = {"schema": self.settings.schema_name, "name": self.settings.table}
                if (estimate := connection.scalar(query, names) or 0) > _MOST_COUNTED:
                    return int(estimate)
            return connection.scalar(sa.select(sa.func.count()).select_from(self._table)) or 0

    def bounds(self, key: Sequence[str], rows: int) -> list[Bound]:
        """Return the keys that divide the table into ranges of so many rows. Each is the last of its range."""
        columns, found = _quoted_columns(key), list[Bound]()
        query = sa.select(*columns).select_from(self._table).where(*(column.is_not(None) for column in columns))
        with self._connection() as connection:
            while key:
                rest = query.where(sa.tuple_(*columns) > _as_parameters(found[-1])) if found else query
                pair = connection.execute(rest.order_by(*columns).offset(rows - 1).limit(2)).all()
                if len(pair) < 2:
                    break
                found.append([_as_json(value) for value in pair[0]])
        return found

    def batches(self, key: Sequence[str], above: Bound | None, up_to: Bound | None) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a range of keys. The first range also has the rows whose key is null."""
        columns, nullable = _quoted_columns(key), _quoted_columns(self._layout.nullable.intersection(key))
        nulls = sa.or_(sa.false(), *(column.is_(None) for column in nullable))
        query = sa.select(*(column.selected.label(f"c{number}") for number, column in enumerate(self.columns)))
        if above:
            query = query.where(sa.tuple_(*columns) > _as_parameters(above), ~nulls)
        if up_to:
            query = query.where(sa.or_(sa.tuple_(*columns) <= _as_parameters(up_to), sa.false() if above else nulls))
        with self._connection() as connection:
            wanted = _FIRST_FETCH
            with connection.execution_options(stream_results=True).execute(query.select_from(self._table)) as result:
                while rows := result.fetchmany(wanted):
                    by_column = zip(self.columns, zip(*rows, strict=True), strict=True)
                    batch = pa.record_batch([column.array(values) for column, values in by_column], self.fetched_schema)
                    wanted = max(1, min(_MOST_FETCHED, _FETCH_BYTES * len(rows) // (batch.nbytes + 1)))
                    yield batch

    @cached_property
    def _layout(self) -> _Layout:
        name, schema = self._table.name, self._table.schema
        with self._connection() as connection, warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):
            inspector, dialect = sa.inspect(connection), connection.dialect.name
            try:
                found = inspector.get_columns(name, schema)
                key = inspector.get_pk_constraint(name, schema)["constrained_columns"]
            except sa.exc.NoSuchTableError:
                raise ConfigError(
                    f"database {public_name(self._url)} has no table {name!r}{f' in {schema!r}' if schema else ''}. "
                    "Spell `table` as the database does, and give its `schema` apart."
                ) from None
        columns = [read_column(c["name"], c["type"], dialect, fold(c["name"]) in self._as_text) for c in found]
        return _Layout(columns, list(key), {column["name"] for column in found if column["nullable"]})

    @cached_property
    def _engine(self) -> sa.Engine:
        if (file := sqlite_file(self._url)) and not file.is_file():
            raise ConfigError(f"there is no SQLite file {file}. Correct `url`.")
        return create_engine(self._url, "url", poolclass=sa.NullPool)

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                for statement in _SESSION.get(connection.dialect.name, ()):
                    connection.exec_driver_sql(statement)
                yield connection
        except sa.exc.DataError as error:
            raise DataError(
                f"Database {public_name(self._url)} holds a value that cannot be read in its column's type. "
                "Correct it, or declare the column as a string under the source's `columns`.",
                values=error.orig,
            ) from None
        except (sa.exc.SQLAlchemyError, OSError) as error:
            cause = without_passwords(str(getattr(error, "orig", error)), self._url).strip().partition("\n")[0]
            # Not chained: the driver's own error could carry the password into a traceback.
            raise StorageError(
                f"Database {public_name(self._url)} cannot be read: {cause}. Check `url`, and that the server is up."
            ) from None


def _quoted_columns(names: Sequence[str] | set[str]) -> list[sa.ColumnClause[Any]]:
    return [sa.column(sa.quoted_name(name, True)) for name in names]


def _as_json(value: object) -> object:
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    return value if isinstance(value, int | float | str) else str(value)


def _as_parameters(bound: Bound) -> sa.Tuple:
    values = (bytes.fromhex(value["hex"]) if isinstance(value, dict) else value for value in bound)
    return sa.tuple_(*(sa.type_coerce(value, _Untyped()) for value in values))


class _Untyped(sa.types.UserDefinedType[Any]):
    """Left to itself SQLAlchemy would cast text to VARCHAR, which no UUID or date can be compared with."""

    cache_ok = True
