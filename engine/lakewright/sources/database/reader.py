"""This reads one table of a database by ranges of its key. Its errors leave here as ours, with no password in them.

Every name goes through SQLAlchemy as a quoted identifier, and every value as a parameter or a quoted literal.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
import sqlalchemy as sa
from pyarrow import types

from lakewright.config.database_url import create_engine, public_name, without_passwords
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError, LakewrightError, StorageError
from lakewright.schema.names import by_folded_name, fold
from lakewright.sources.database.columns import Column, quoted
from lakewright.sources.rows import Known, Rejected, Rows

# A key's values as JSON holds them. Bytes are {"hex": ...}, and the database parses the text of any other type.
Bound = list[Any]


class KeyRange(NamedTuple):
    """A range is open where it has no bound. The one with no lower bound also has the rows whose key is null."""

    key: Sequence[str]
    above: Bound | None
    up_to: Bound | None


class Layout(NamedTuple):
    # Each column's function says how to fetch it: in its own type, or if given True as the database's text.
    columns: Mapping[str, Callable[[bool], Column]]
    primary_key: Sequence[str]
    nullable: Set[str]
    json_columns: Sequence[str] = ()


class DatabaseTable(ABC):
    """There is a subclass for each kind of database. `topics` are those from which the reader follows its log."""

    # These undo the settings of a server or a role that would change which rows are read, or how they are spelt.
    _session: ClassVar[Sequence[str]] = ()

    def __init__(self, config: SourceConfig, url: sa.URL, topics: frozenset[str]) -> None:
        assert config.database
        self.settings, self.topics = config.database, topics
        self._config, self._url = config, url
        schema = sa.quoted_name(self.settings.schema_name, True) if self.settings.schema_name else None
        self._table = sa.table(sa.quoted_name(self.settings.table, True), schema=schema)

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema((column.name, column.type) for column in self._columns({}))

    @property
    def declared_types(self) -> dict[str, pa.DataType]:
        """The other columns are read in whichever type their reader has for them."""
        return {column.name: column.type for column in self._columns({}) if not _adapts(column.read_as)}

    @property
    def json_columns(self) -> list[str]:
        return list(self._layout.json_columns)

    def check_log(self) -> None:  # noqa: B027
        """Raise ConfigError if the topics would not bring every change to the rows that a load reads."""

    def chunking_key(self, fallback: Sequence[str]) -> list[str]:
        """Return the primary key, which has an index, or else the `fallback` columns if the table has them all."""
        names = {fold(name): name for name in self._layout.columns}
        own = [names[fold(name)] for name in fallback if fold(name) in names]
        return list(self._layout.primary_key) or (own if len(own) == len(fallback) else [])

    def estimated_rows(self) -> int:
        query = self._select(sa.func.count())
        with self._connection() as connection:
            return connection.scalar(query) or 0

    def bounds(self, key: Sequence[str], rows: int) -> list[Bound]:
        """Return the keys that divide the table into ranges of so many rows. Each is the last of its range."""
        columns, found = list(map(quoted, key)), list[Bound]()
        query = self._select(*columns).where(*(column.is_not(None) for column in columns)).order_by(*columns)
        with self._connection() as connection:
            while key:
                rest = query.where(sa.tuple_(*columns) > _as_parameters(found[-1])) if found else query
                two = rest.offset(rows - 1).limit(2).subquery()
                pair = connection.execute(sa.select(*map(self._as_bound, key)).select_from(two)).all()
                # A key that its text only comes near, such as a float, could be found again and again.
                if len(pair) < 2 or [bound := list(map(_as_json, pair[0]))] == found[-1:]:
                    break
                found.append(bound)
        return found

    @contextmanager
    def open(self, keys: KeyRange | None, known: Known) -> Iterator[Rows]:
        """Open the rows of a range, or with None only their columns. No query outlives this block."""
        columns, unreadable = self._columns(known), list[Rejected]()

        def batches() -> Iterator[pa.RecordBatch]:
            unreadable.clear()
            if keys is None:
                return iter(())
            return passes.enter_context(closing(self._fetch(columns, self._condition(keys), unreadable.append)))

        with ExitStack() as passes:
            schema = pa.schema((column.name, column.read_as) for column in columns)
            yield Rows(schema, batches, is_text=False, unreadable=unreadable.copy)

    @abstractmethod
    def _describe(self, connection: sa.Connection) -> Layout:
        """Raise ConfigError if there is no such table, or if this login would not see all of it."""

    @abstractmethod
    def _fetch(
        self, columns: Sequence[Column], where: sa.ColumnElement[bool], reject: Callable[[Rejected], None]
    ) -> Generator[pa.RecordBatch, None, None]:
        """Yield the rows in batches of bounded size. One that Arrow cannot hold is passed to `reject`."""

    def _select(self, *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
        return sa.select(*columns).select_from(self._table)

    def _as_bound(self, name: str) -> sa.ColumnElement[Any]:
        return quoted(name)

    def _columns(self, known: Known) -> list[Column]:
        declared, columns = by_folded_name(self._config.columns), []
        for name, fetch in self._layout.columns.items():
            column = fetch(declared.get(fold(name)) == pa.string())
            # What a transform makes of a number or a time says nothing of the type that it expects.
            is_own = not self._config.transform or types.is_struct(_element(column.type))
            wanted = declared.get(fold(name), known.get(fold(name)) if is_own else None)
            if wanted is not None and _adapts(column.read_as) and not _is_alike(column.type, wanted):
                text = pa.list_(pa.string()) if types.is_list(column.type) else pa.string()
                if wanted == pa.string():
                    column = fetch(True)
                elif not types.is_struct(_element(column.type)):
                    column = column._replace(read_as=text)
            columns.append(column)
        return columns

    def _condition(self, keys: KeyRange) -> sa.ColumnElement[bool]:
        key, conditions = sa.tuple_(*map(quoted, keys.key)), []
        nulls = sa.or_(sa.false(), *(quoted(name).is_(None) for name in keys.key if name in self._layout.nullable))
        if keys.above:
            conditions += [key > _as_parameters(keys.above), ~nulls]
        if keys.up_to:
            conditions += [sa.or_(key <= _as_parameters(keys.up_to), sa.false() if keys.above else nulls)]
        return sa.and_(sa.true(), *conditions)

    @cached_property
    def _layout(self) -> Layout:
        with self._connection() as connection:
            return self._describe(connection)

    @cached_property
    def _engine(self) -> sa.Engine:
        return create_engine(self._url, "url", poolclass=sa.NullPool)

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                for statement in self._session:
                    connection.exec_driver_sql(statement)
                yield connection
        except (sa.exc.SQLAlchemyError, OSError) as error:
            # Not chained: the driver's own error could carry the password into a traceback.
            cause = getattr(error, "orig", error)
            raise (self._bad_value(cause) if isinstance(error, sa.exc.DataError) else self._failure(cause)) from None

    def _no_such_table(self) -> ConfigError:
        name, schema = self.settings.table, self.settings.schema_name
        return ConfigError(
            f"database {public_name(self._url)} has no table {name!r}{f' in {schema!r}' if schema else ''}. "
            "Spell `table` as the database does, and give its `schema` apart."
        )

    def _bad_value(self, error: BaseException) -> LakewrightError:
        return DataError(
            f"Database {public_name(self._url)} failed on a row's value. "
            "Correct it, or declare the column as a string under the source's `columns`.",
            values=without_passwords(str(error), self._url),
        )

    def _failure(self, error: BaseException) -> LakewrightError:
        cause = without_passwords(str(error), self._url).strip().partition("\n")[0]
        return StorageError(
            f"Database {public_name(self._url)} cannot be read: {cause}. Check `url`, and that the server is up."
        )


def _element(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if types.is_list(kind) else kind


def _adapts(kind: pa.DataType) -> bool:
    """A reader may have another type for these, which their text can be parsed as."""
    return any(test(_element(kind)) for test in (types.is_decimal, types.is_temporal, types.is_struct))


def _is_alike(kind: pa.DataType, wanted: pa.DataType) -> bool:
    return kind == wanted or any(test(kind) and test(wanted) for test in (types.is_timestamp, types.is_decimal))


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

    def literal_processor(self, dialect: sa.Dialect) -> Callable[[Any], str]:
        """Only PostgreSQL is sent literals, because its COPY takes no parameters."""

        def literal(value: object) -> str:
            text = f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)
            return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"

        return literal
