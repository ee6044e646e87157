"""Hashes the files that a `transform` reads beside its source, so that two machines can compare theirs."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import duckdb

from lakewright.execution import sql_tree
from lakewright.execution.sql import Workspace
from lakewright.execution.sql_tree import Node, arguments, column_path, constant_text, is_constant, table_names, walk

_READ_NO_FILE = {"range", "generate_series", "unnest", "repeat", "json_each", "json_tree"}
_READ_ANYTHING = {"query", "query_table"}


def digest_of_lookups(query: str, folder: Path) -> str | None:
    """Return None if the query computes a path, or a file cannot be read."""
    digest = hashlib.sha256()
    with closing(Workspace(folder)) as workspace, workspace.connect() as connection:
        try:
            for pattern in _patterns(sql_tree.parse(query)):
                if pattern is None:
                    return None
                if "://" in pattern.removeprefix("file://"):
                    continue  # a server gives all machines the same
                # DuckDB finds them as it will for the query. A folder stands for its files.
                found = connection.execute("FROM glob(?) ORDER BY file", [[pattern, f"{pattern}/**"]]).fetchall()
                for path in (Path(name) for (name,) in found):
                    with path.open("rb") as file:
                        digest.update(repr((pattern, path.name, hashlib.file_digest(file, "sha256").digest())).encode())
        except (sql_tree.SqlSyntaxError, duckdb.Error, OSError):
            return None
    return digest.hexdigest()


def _patterns(tree: list[Node]) -> Iterator[str | None]:
    """Yield each path that the query reads, and None for one that cannot be told."""
    yield from (name for name in map(".".join, table_names(tree)) if "." in name)
    for function in (node["function"] for node in walk(tree) if node.get("type") == "TABLE_FUNCTION"):
        if function["function_name"] in _READ_ANYTHING:
            yield None
        elif arguments(function) and function["function_name"] not in _READ_NO_FILE:
            yield from _paths(arguments(function)[0])


def _paths(argument: Node) -> Iterator[str | None]:
    if is_constant(argument):
        yield constant_text(argument)
    elif column_path(argument):  # a path in double quotes, or in none
        yield ".".join(column_path(argument))
    elif argument.get("function_name") == "list_value":
        for item in arguments(argument):
            yield from _paths(item)
    else:
        yield None
