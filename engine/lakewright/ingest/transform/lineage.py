"""Whether a transform leaves a column alone, so that a value which a change lacks can be filled in after it."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa

from lakewright.schema.names import fold
from lakewright.sources.codecs.json_text import evaluate


@lru_cache(maxsize=256)
def columns_worked_on(query: str) -> frozenset[str]:
    """The folded names that the query uses, or gives, in any other way than by selecting or excluding them."""
    nodes = list(_nodes(json.loads(evaluate(pa.array([query]), "json_serialize_sql(j)")[0][0].as_py())))
    plain = {
        id(item)
        for node in nodes
        for item in node.get("select_list") or ()
        if item["class"] == "COLUMN_REF" and fold(item["alias"]) in ("", fold(item["column_names"][-1]))
    }
    names: list[str] = []
    for node in (node for node in nodes if id(node) not in plain):
        names += [*node.get("column_names", ()), node.get("alias") or ""]
        for entry in (*node.get("replace_list", ()), *node.get("rename_list", ())):
            names += _texts({"key": entry["key"], "value": entry["value"] if isinstance(entry["value"], str) else ""})
    return frozenset(map(fold, names))


def _nodes(tree: object) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    for child in tree if isinstance(tree, list) else ():
        yield from _nodes(child)


def _texts(tree: object) -> list[str]:
    return [value for node in _nodes(tree) for value in node.values() if isinstance(value, str)]
