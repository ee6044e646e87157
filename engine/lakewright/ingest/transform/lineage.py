"""Tells whether a transform leaves a column alone, so that a value which a change lacks can be filled in after it."""

from functools import lru_cache

from lakewright.execution.sql_tree import SqlSyntaxError, column_path, parse, walk
from lakewright.schema.names import fold


@lru_cache(maxsize=256)
def columns_worked_on(query: str) -> frozenset[str]:
    """Return the folded names that the query uses, or gives, in any other way than by selecting or excluding them."""
    try:
        nodes = list(walk(parse(query)))
    except SqlSyntaxError:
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
            names += _texts({"key": entry["key"], "value": entry["value"] if isinstance(entry["value"], str) else ""})
    return frozenset(map(fold, names))


def _texts(tree: object) -> list[str]:
    return [value for node in walk(tree) for value in node.values() if isinstance(value, str)]
