"""A transform depends on the files that it reads beside its source, and on the columns that it works on."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import duckdb

from lakewright.execution import sql_tree
from lakewright.execution.sql import Workspace
from lakewright.execution.sql_tree import Node, arguments, column_path, constant_text, is_constant, table_names, walk
from lakewright.schema.names import fold

_READ_NO_FILE = {"range", "generate_series", "unnest", "repeat", "json_each", "json_tree"}
_READ_ANYTHING = {"query", "query_table"}


def digest_of_lookups(query: str, folder: Path) -> str | None:
    """Hash the files, so that machines can compare theirs. Return None if a path is computed, or cannot be read."""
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


@lru_cache(maxsize=256)
def columns_behind(query: str, names: frozenset[str]) -> frozenset[str]:
    """Return these folded names of the result, and those of the columns that the query makes them from."""
    found = set(names)
    for node in walk(sql_tree.parse(query)):  # outer queries come first
        made = [(item["alias"], item) for item in node.get("select_list") or ()]
        made += [(entry["key"], entry["value"]) for entry in node.get("replace_list", ())]
        for name, expression in made:
            if fold(name) in found:
                found.update(fold(path[-1]) for path in map(column_path, walk(expression)) if path)
        renames = node.get("rename_list", ())
        found.update(fold(entry["key"]["column"]) for entry in renames if fold(entry["value"]) in found)
    return frozenset(found)


@lru_cache(maxsize=256)
def columns_worked_on(query: str) -> frozenset[str]:
    """Return the folded names that the query uses, or gives, in any other way than by selecting or excluding them.

    In any other column, a value that a change lacks can be filled in after the query.
    """
    try:
        nodes = list(walk(sql_tree.parse(query)))
    except sql_tree.SqlSyntaxError:
        return frozenset()  # running it gives the error
    only_selected = {
        id(item)
        for node in nodes
        for item in node.get("select_list") or ()
        if (path := column_path(item)) and fold(item["alias"]) in ("", fold(path[-1]))
    }
    names: list[str] = []
    for node in (node for node in nodes if id(node) not in only_selected):
        names += [*column_path(node), node.get("alias") or ""]
        for entry in (*node.get("replace_list", ()), *node.get("rename_list", ())):
            new_name = entry["value"] if isinstance(entry["value"], str) else ""
            parts = walk({"key": entry["key"], "value": new_name})
            names += [value for part in parts for value in part.values() if isinstance(value, str)]
    return frozenset(map(fold, names))
