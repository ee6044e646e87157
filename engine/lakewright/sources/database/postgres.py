"""This reads a table of PostgreSQL as Arrow, through ADBC. It reads exactly the rows that the table's log carries."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from lakewright.config.database_url import create_engine, public_name
from lakewright.errors import ConfigError, LakewrightError, StorageError
from lakewright.sources.database.columns import KEEP_AS_TEXT, Column, quoted
from lakewright.sources.database.postgres_catalog import Relation, quote
from lakewright.sources.database.postgres_types import postgres_column
from lakewright.sources.database.reader import DatabaseTable, Layout
from lakewright.sources.rows import Rejected

try:
    # Its DB-API layer would import polars, which takes longer than a small load.
    import adbc_driver_manager as adbc
    import adbc_driver_postgresql
    from psycopg.conninfo import make_conninfo
except ImportError:
    raise ConfigError("Reading PostgreSQL needs its drivers: pip install 'lakewright[postgres]'.") from None

_BATCH_BYTES, _BATCHES_AHEAD = 8 * 2**20, 6
_MOST_COUNTED = 10_000_000
# A server that vanishes in the middle of a query is noticed within a minute.
_CONNECTION = {"connect_timeout": "10", "keepalives_idle": "20", "keepalives_interval": "10", "keepalives_count": "3"}
# The messages of these classes of SQLSTATE are about the server or the query. Any other may quote a row.
_ABOUT_THE_SERVER = ("08", "0A", "25", "28", "3D", "3F", "40", "42", "53", "54", "55", "57", "58", "72")


class PostgresTable(DatabaseTable):
    _session = (
        "SET TRANSACTION READ ONLY",
        "SET LOCAL TIME ZONE 'UTC'",
        "SET LOCAL DateStyle = 'ISO, MDY'",
        "SET LOCAL IntervalStyle = postgres",
        "SET LOCAL bytea_output = hex",
        "SET LOCAL extra_float_digits = 3",
        "SET LOCAL lock_timeout = '30s'",
        "SET LOCAL row_security = off",  # a query then fails if a policy would hide rows from it
    )

    def check_log(self) -> None:
        if self.topics:
            with self._connection() as connection:
                self._relation.check_log(connection, self.topics)

    def estimated_rows(self) -> int:
        return (
            int(estimate) if (estimate := self._relation.estimated_rows) > _MOST_COUNTED else super().estimated_rows()
        )

    @cached_property
    def _relation(self) -> Relation:
        with self._connection() as connection:
            if (relation := Relation.find(connection, self.settings.schema_name, self.settings.table)) is None:
                raise self._no_such_table()
            relation.check_rights(connection, public_name(self._url))
            return relation.with_children(connection, self.topics)

    def _describe(self, connection: sa.Connection) -> Layout:
        found, table = self._relation.columns(connection), quote(self._table.name)
        columns = {c.name: partial(postgres_column, c.name, f"{table}.{quote(c.name)}", c.type) for c in found}
        return Layout(columns, self._relation.primary_key(connection), {c.name for c in found if c.is_nullable})

    def _select(self, *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
        query = super()._select(*columns)
        if (tables := self._relation.only) is None:
            return query
        if len(tables) == 1:
            return query.with_hint(self._table, "ONLY", "postgresql")
        return query.where(sa.literal_column("tableoid").in_([sa.literal_column(str(oid)) for oid in tables]))

    def _as_bound(self, name: str) -> sa.ColumnElement[Any]:
        return sa.cast(quoted(name), sa.Text)

    def _fetch(
        self, columns: Sequence[Column], where: sa.ColumnElement[bool], reject: Callable[[Rejected], None]
    ) -> Generator[pa.RecordBatch, None, None]:
        # The driver would flatten an array of several dimensions, so the server says which column has one.
        arrays = [(n, quoted(column.name)) for n, column in enumerate(columns) if pa.types.is_list(column.type)]
        nested = [sa.case(*((sa.func.array_ndims(array) > 1, n) for n, array in arrays))] if arrays else []
        selected = [*(column.selected for column in columns), *nested]
        query = self._select(*(each.label(f"c{n}") for n, each in enumerate(selected))).where(where)
        dialect = postgresql.dialect(paramstyle="named")  # type: ignore[no-untyped-call]
        seen, names = 0, [column.name for column in columns]
        with closing(self._copy(str(query.compile(dialect=dialect, compile_kwargs={"literal_binds": True})))) as copy:
            for fetched in copy:
                batch = pa.record_batch(list(map(Column.converted, columns, fetched.columns)), names)
                if nested and (culprits := fetched.columns[-1]).null_count < len(culprits):
                    for index in pc.indices_nonzero(culprits.is_valid()).to_pylist():
                        reject(_nested_array(batch.slice(index, 1), seen + index + 1, culprits[index].as_py()))
                    batch = batch.filter(culprits.is_null())
                seen += fetched.num_rows
                yield batch

    def _copy(self, query: str) -> Generator[pa.RecordBatch, None, None]:
        given = self._engine.dialect.create_connect_args(self._engine.url)[1]
        options: dict[str, Any] = {name: value for name, value in given.items() if isinstance(value, str | int)}
        try:
            with (
                adbc_driver_postgresql.connect(make_conninfo(**options)) as database,
                adbc.AdbcConnection(database) as connection,
                adbc.AdbcStatement(connection) as statement,
                closing(_execute(statement, ["BEGIN", *self._session], query)) as batches,
            ):
                yield from _read_ahead(batches, connection.cancel)
        except adbc.Error as error:
            raise self._failure(error) from None
        except (OSError, pa.ArrowException):
            # An error among the rows comes with no SQLSTATE to tell whether it quotes one of them.
            raise StorageError(
                f"Database {public_name(self._url)} broke off the rows of {self._relation}, and none of this chunk "
                "was taken. The server's log says why. If the connection was lost, run this again."
            ) from None

    @cached_property
    def _engine(self) -> sa.Engine:
        query = {**_CONNECTION, **self._url.query, "client_encoding": "utf8"}
        return create_engine(self._url.set(drivername="postgresql+psycopg", query=query), "url", poolclass=sa.NullPool)

    def _failure(self, error: BaseException) -> LakewrightError:
        state = getattr(error, "sqlstate", None)
        return self._bad_value(error) if state and not state.startswith(_ABOUT_THE_SERVER) else super()._failure(error)


def _execute(statement: adbc.AdbcStatement, first: Sequence[str], query: str) -> Generator[pa.RecordBatch, None, None]:
    for each in first:
        statement.set_sql_query(each)
        statement.execute_update()
    statement.set_options(**{adbc_driver_postgresql.StatementOptions.BATCH_SIZE_HINT_BYTES.value: str(_BATCH_BYTES)})
    statement.set_sql_query(query)
    with pa.RecordBatchReader.from_stream(statement.execute_query()[0]) as reader:
        yield from reader


def _read_ahead(batches: Iterator[pa.RecordBatch], cancel: Callable[[], None]) -> Iterator[pa.RecordBatch]:
    """Let a thread fetch the next batches, so that the server need not wait while the caller works on this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="lakewright") as thread:
        waiting = deque(thread.submit(next, batches, None) for _ in range(_BATCHES_AHEAD))
        try:
            while (batch := waiting.popleft().result()) is not None:
                waiting.append(thread.submit(next, batches, None))
                yield batch
        except BaseException:
            for fetch in waiting:
                fetch.cancel()
            with suppress(adbc.Error):
                cancel()
            raise


def _nested_array(row: pa.RecordBatch, number: int, column: int) -> Rejected:
    """The row's other values are kept for people to find it by. There is nothing to replay."""
    plain = {name: row[name] for name in row.schema.names if not pa.types.is_nested(row[name].type)}
    texts = {name: values.cast(pa.string())[0].as_py() for name, values in plain.items() if values.type != pa.binary()}
    reason = f"column {row.schema.names[column]!r}: the array has more than one dimension. {KEEP_AS_TEXT}"
    return Rejected(f"row {number}", json.dumps(texts, ensure_ascii=False).encode(), reason)
