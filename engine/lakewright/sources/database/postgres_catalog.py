"""PostgreSQL's catalog says what a table's columns are, who may read it, and which of its rows the log carries."""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import sqlalchemy as sa

from lakewright.errors import ConfigError
from lakewright.sources.database.postgres_types import PostgresType
from lakewright.text import counted, get_logger

_log = get_logger(__name__)

_RELATION = sa.text("""
    SELECT c.oid::bigint, n.nspname, c.relname, c.relkind, c.reltuples
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relname = :name AND c.relkind IN ('r', 'p', 'v', 'm', 'f')
        AND coalesce(n.nspname = :schema, pg_table_is_visible(c.oid))
""")
# Each step goes from a domain to its base type, or from an array to its element.
_COLUMNS = sa.text("""
    WITH RECURSIVE steps AS (
        SELECT attnum, attname, attnotnull, atttypid AS type, atttypmod AS modifier, 0 AS arrays, 0 AS domains
        FROM pg_catalog.pg_attribute WHERE attrelid = :oid AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, attname, attnotnull, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
            greatest(modifier, typtypmod), arrays + (typtype <> 'd')::int, domains + (typtype = 'd')::int
        FROM steps JOIN pg_catalog.pg_type t ON t.oid = type WHERE typtype = 'd' OR (typcategory = 'A' AND arrays = 0)
    )
    SELECT DISTINCT ON (attnum) attname, NOT attnotnull,
        CASE WHEN typtype = 'b' THEN typname ELSE '' END, modifier, arrays > 0, domains > 0
    FROM steps JOIN pg_catalog.pg_type t ON t.oid = type ORDER BY attnum, arrays + domains DESC
""")
_PRIMARY_KEY = sa.text("""
    SELECT attname FROM pg_catalog.pg_constraint
    JOIN pg_catalog.pg_attribute ON attrelid = conrelid AND attnum = ANY(conkey)
    WHERE conrelid = :oid AND contype = 'p' ORDER BY array_position(conkey, attnum)
""")
_FAMILY = sa.text("""
    WITH RECURSIVE family AS (
        SELECT CAST(:oid AS oid) AS member
        UNION SELECT inhrelid FROM pg_catalog.pg_inherits, family WHERE inhparent = member
    )
    SELECT c.oid::bigint, n.nspname, c.relname, c.relkind <> 'f' AND c.relpersistence = 'p'
    FROM family JOIN pg_catalog.pg_class c ON c.oid = member JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    ORDER BY c.oid <> :oid, 2, 3
""")
# Releases before 15 have no row filters, and so no column for them.
_PUBLISHED = sa.text("""
    SELECT pubname, schemaname, tablename, to_jsonb(t) ->> 'rowfilter' IS NOT NULL,
        pubinsert AND pubupdate AND pubdelete
    FROM pg_catalog.pg_publication_tables t JOIN pg_catalog.pg_publication USING (pubname)
    WHERE tablename = ANY(:names) ORDER BY pubname
""")
_INSUFFICIENT_PRIVILEGE = "42501"


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class CatalogColumn(NamedTuple):
    name: str
    is_nullable: bool
    type: PostgresType


class _Member(NamedTuple):
    """This is a table, or one of its partitions or of the tables that inherit from it."""

    oid: int
    schema: str
    name: str
    is_logged: bool

    def __str__(self) -> str:
        return f"{quote(self.schema)}.{quote(self.name)}"

    def has_topic(self, topics: Set[str]) -> bool:
        return any(topic.endswith(f".{self.schema}.{self.name}") for topic in topics)


@dataclass(frozen=True, slots=True)
class Relation:
    oid: int
    schema: str
    name: str
    kind: str  # a `relkind`
    estimated_rows: float
    only: tuple[int, ...] | None = None  # if others inherit from it: the tables to read

    @classmethod
    def find(cls, connection: sa.Connection, schema: str | None, name: str) -> Self | None:
        found = connection.execute(_RELATION, {"schema": schema, "name": name}).first()
        return cls(*found) if found else None

    def __str__(self) -> str:
        return f"{quote(self.schema)}.{quote(self.name)}"

    def columns(self, connection: sa.Connection) -> list[CatalogColumn]:
        found = connection.execute(_COLUMNS, {"oid": self.oid})
        return [CatalogColumn(name, is_nullable, PostgresType(*kind)) for name, is_nullable, *kind in found]

    def primary_key(self, connection: sa.Connection) -> list[str]:
        return list(connection.scalars(_PRIMARY_KEY, {"oid": self.oid}))

    def check_rights(self, connection: sa.Connection, database: str) -> None:
        """The log has every row and column, whatever this role may see."""
        if self._may_read(connection, "off"):
            return
        role = quote(connection.scalar(sa.select(sa.func.current_user())) or "")
        if self._may_read(connection, "on"):
            raise ConfigError(
                f"in database {database} row-level security hides rows of {self} from the role {role}, but not from "
                f"the log. Run ALTER ROLE {role} BYPASSRLS. To leave rows out, name as `table` a view whose owner "
                "sees them all."
            )
        raise ConfigError(
            f"in database {database} the role {role} may not read every column of {self}. Run GRANT USAGE ON SCHEMA "
            f"{quote(self.schema)} TO {role}; GRANT SELECT ON {self} TO {role}. To leave columns out, name a view of "
            "the others as `table`."
        )

    def with_children(self, connection: sa.Connection, topics: Set[str]) -> Self:
        """The log has a child's rows under the child's name, so they are read only if its topic is followed too."""
        own, *children = self._family(connection)
        if self.kind == "p" or not children:
            return self
        followed = [own, *(child for child in children if child.has_topic(topics))]
        if others := [child for child in children if child not in followed]:
            fact = f"{self} is inherited by {counted(len(others), 'table')}, such as {others[0]}, whose rows"
            remedy = f"To read them too, name as `table` a view of SELECT * FROM {self}."
            if followed == [own] and self._has_rows(connection, "") and not self._has_rows(connection, "ONLY"):
                raise ConfigError(f"{fact} the log does not count as its own, and it has no others. {remedy}")
            _log.warning("%s are not read, as the log does not count them as its own. %s", fact, remedy)
        return replace(self, only=tuple(member.oid for member in followed))

    def check_log(self, connection: sa.Connection, topics: Set[str]) -> None:
        """Only a topic that is named after the table is known to carry its changes as they are published."""
        own, *children = family = self._family(connection)
        if not own.has_topic(topics):
            return
        if unlogged := [member for member in (family if self.kind == "p" else [own]) if not member.is_logged]:
            raise ConfigError(
                f"{unlogged[0]} is unlogged or foreign, so no change to the rows that are loaded would follow. "
                f"Run ALTER TABLE {unlogged[0]} SET LOGGED, or name as `table` a view of the rows to load."
            )
        published = connection.execute(_PUBLISHED, {"names": [member.name for member in family]}).all()
        as_itself = [row for row in published if (row.schemaname, row.tablename) == (own.schema, own.name)]
        partitions = {(each.schema, each.name) for each in children if self.kind == "p" and not each.has_topic(topics)}
        apart = [row for row in published if (row.schemaname, row.tablename) in partitions]
        if apart and not as_itself:
            raise ConfigError(
                f"the log has the changes of {self} under the names of its partitions, so they do not reach its "
                f"topic. Run ALTER PUBLICATION {quote(apart[0].pubname)} SET (publish_via_partition_root = true)."
            )
        if as_itself and all(is_filtered or not is_complete for *_, is_filtered, is_complete in as_itself):
            raise ConfigError(
                f"the publication {quote(as_itself[0].pubname)} leaves out some rows or operations of {self}, so "
                "loaded rows would go stale. Publish all of them, or name as `table` a view of the rows to load."
            )

    def _family(self, connection: sa.Connection) -> list[_Member]:
        return [_Member(*row) for row in connection.execute(_FAMILY, {"oid": self.oid})]

    def _select(self, connection: sa.Connection, only: str, rows: int) -> sa.CursorResult[object]:
        query = f"SELECT * FROM {only} {self} LIMIT {rows}"
        return connection.exec_driver_sql(f"SELECT FROM ({query}) t", execution_options={"no_parameters": True})

    def _has_rows(self, connection: sa.Connection, only: str) -> bool:
        return self._select(connection, only, 1).rowcount > 0

    def _may_read(self, connection: sa.Connection, row_security: str) -> bool:
        savepoint = connection.begin_nested()
        try:
            connection.exec_driver_sql(f"SET LOCAL row_security = {row_security}")
            self._select(connection, "", 0)
        except sa.exc.DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) != _INSUFFICIENT_PRIVILEGE:
                raise
            return False
        finally:
            savepoint.rollback()
        return True
