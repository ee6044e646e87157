"""This reads DuckDB's parse tree. Its shape is not documented, so `pyproject.toml` bounds DuckDB's version."""

import json
from collections.abc import Iterator
from typing import Any

from lakewright.execution.sql import stateless_connection

Node = dict[str, Any]


class SqlSyntaxError(ValueError):
    """The text is not a query. DuckDB's message may quote it, and so any secret in it."""


def parse(query: str) -> list[Node]:
    """Return the root node of each statement. Nothing is run."""
    tree = json.loads(_call("json_serialize_sql", query))
    if tree["error"]:
        raise SqlSyntaxError(tree["error_message"])
    return [statement["node"] for statement in tree["statements"]]


def parse_expression(text: str) -> Node:
    return dict(parse(f"SELECT {text}")[0]["select_list"][0])


def to_sql(select: Node) -> str:
    return _call("json_deserialize_sql", json.dumps({"error": False, "statements": [{"node": select}]}))


def walk(tree: object, without: str = "") -> Iterator[Node]:
    """Yield every node, parents first, but for those under the key `without`."""
    if isinstance(tree, dict):
        yield tree
        tree = [child for name, child in tree.items() if name != without]
    for child in tree if isinstance(tree, list) else ():
        yield from walk(child, without)


def table_names(tree: object) -> list[tuple[str, ...]]:
    """Return the parts of each name that is read in a FROM clause, as often as it is read."""
    tables = (node for node in walk(tree) if node.get("type") == "BASE_TABLE")
    return [tuple(filter(None, (each["catalog_name"], each["schema_name"], each["table_name"]))) for each in tables]


def column_path(node: Node) -> list[str]:
    """Return the parts of a column's name, or none if the node is not a column."""
    return list(node.get("column_names", ()))


def arguments(function: Node) -> list[Node]:
    return [argument["expression"] for argument in function["arguments"]]


def is_constant(node: Node) -> bool:
    return node.get("class") == "CONSTANT"


def constant_text(constant: Node) -> str | None:
    """Return a constant as it was written, without its quotes, or None for NULL."""
    literal = constant["literal"]
    return None if literal["kind"] == "NULL_LITERAL" else str(literal["text"])


def _call(function: str, text: str) -> str:
    with stateless_connection() as connection:
        return str(connection.execute(f"SELECT {function}(?)", [text]).fetchall()[0][0])
