"""The files that a `transform` reads beside its source, so that two machines can tell whether they have the same."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import duckdb

from lakewright.execution.sql import Workspace

_READ_NO_FILE = {"range", "generate_series", "unnest", "repeat", "json_each", "json_tree"}
_READ_ANYTHING = {"query", "query_table"}


def digest_of_lookups(query: str, folder: Path) -> str | None:
    """None if that cannot be told: the query computes a path, or a file cannot be read."""
    digest = hashlib.sha256()
    with closing(Workspace(folder)) as workspace, workspace.connect() as connection:
        try:
            ((text,),) = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
            if (tree := json.loads(text))["error"]:
                return None
            for pattern in _patterns(tree):
                if pattern is None:
                    return None
                if "://" in pattern.removeprefix("file://"):
                    continue  # a server gives all machines the same
                # DuckDB finds them as it will for the query. A folder stands for its files.
                found = connection.execute("FROM glob(?) ORDER BY file", [[pattern, f"{pattern}/**"]]).fetchall()
                for path in (Path(name) for (name,) in found):
                    with path.open("rb") as file:
                        digest.update(repr((pattern, path.name, hashlib.file_digest(file, "sha256").digest())).encode())
        except (duckdb.Error, OSError):
            return None
    return digest.hexdigest()


def _patterns(node: Any) -> Iterator[str | None]:
    if isinstance(node, dict):
        if node.get("type") == "BASE_TABLE":
            name = ".".join(filter(None, (node["catalog_name"], node["schema_name"], node["table_name"])))
            if "." in name:
                yield name
        elif node.get("type") == "TABLE_FUNCTION":
            name, arguments = node["function"]["function_name"], node["function"]["arguments"]
            if name in _READ_ANYTHING:
                yield None
            elif arguments and name not in _READ_NO_FILE:
                yield from _constants(arguments[0]["expression"])
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _patterns(child)


def _constants(argument: dict[str, Any]) -> Iterator[str | None]:
    if argument["class"] == "CONSTANT":
        yield argument["literal"].get("text")
    elif argument["class"] == "COLUMN_REF":  # in double quotes, or none
        yield ".".join(argument["column_names"])
    elif argument.get("function_name") == "list_value":
        for child in argument["arguments"]:
            yield from _constants(child["expression"])
    else:
        yield None
