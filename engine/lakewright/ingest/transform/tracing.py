"""A transform, rewritten so that each row of its result tells which row of `source` it came from.

That lets a bad result be set aside as its source wrote it, and lets a change keep its position and its delete marker
through a query that selects neither. DuckDB parses and prints the SQL; only its syntax tree is changed here.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError
from lakewright.execution.sql import Workspace
from lakewright.ingest.quarantine.bad_rows import BadRowsError
from lakewright.ingest.transform.query import transform
from lakewright.schema.meta import HUDI_DELETE_MARKER
from lakewright.sources.rows import NOTE_PREFIX, Rows

_TRACE = f"{NOTE_PREFIX}trace"  # twice the row's index, and one more for a delete

Node = dict[str, Any]


class _UntraceableError(Exception):
    """A row of the result may depend on more than one row of `source`."""


@dataclass(frozen=True, slots=True)
class TracedQuery:
    query: str
    is_change_stream: bool
    workspace: Workspace

    @classmethod
    def of(cls, source: SourceConfig, given: pa.Schema, workspace: Workspace) -> Self | None:
        """None if the query does not treat each row by itself, as that of a change stream must."""
        assert source.transform
        try:
            with workspace.connect() as connection:
                query = _Rewriter(connection, given.names, source.is_change_stream).rewritten(source.transform)
            empty = Rows(given.append(pa.field(_TRACE, pa.int64())), lambda: iter(()), is_text=False)
            if transform(empty, query, workspace).schema.names.count(_TRACE) == 1:
                return cls(query, source.is_change_stream, workspace)
        except (_UntraceableError, DataError, duckdb.Error):
            pass
        if source.is_change_stream:
            raise ConfigError(
                "its `transform` must treat each change by itself, or deletes and positions would be lost. Read "
                "`source` once, with no DISTINCT, GROUP BY, ORDER BY, LIMIT, UNION, window or COLUMNS, and LEFT JOIN "
                "anything else to it."
            )
        return None

    def run(
        self,
        batch: pa.RecordBatch,
        before: Callable[[pa.RecordBatch], pa.RecordBatch],
        after: Callable[[pa.RecordBatch], pa.Table],
    ) -> pa.Table:
        """The query between two other steps. Whichever finds a bad row names it by its index in `batch`."""
        batch = before(batch)
        notes = [name for name in batch.schema.names if name.startswith(NOTE_PREFIX)]
        trace = 2 * np.arange(batch.num_rows)
        if self.is_change_stream and HUDI_DELETE_MARKER in batch.schema.names:
            notes.append(HUDI_DELETE_MARKER)
            trace += batch[HUDI_DELETE_MARKER].fill_null(False).to_numpy(zero_copy_only=False)
        given = batch.append_column(_TRACE, pa.array(trace))
        rows = transform(Rows(given.schema, lambda: iter([given]), is_text=False), self.query, self.workspace)
        result = pa.concat_batches(list(rows.batches()) or [pa.RecordBatch.from_pylist([], rows.schema)])
        if np.any(np.diff(result[_TRACE].to_numpy()) < 0):  # a join may shuffle them, and ties go to the later row
            result = result.take(pc.sort_indices(result[_TRACE]))
        origins = result[_TRACE].to_numpy() // 2
        result = result.drop_columns(_TRACE)
        for name in notes:
            if name not in result.schema.names:
                result = result.append_column(name, batch[name].take(origins))
        try:
            return after(result)
        except BadRowsError as error:
            found = error.reasons()
            reasons = {int(origins[row]): found[row].prefixed("in the transform's result, ") for row in found}
            raise BadRowsError(lambda: reasons) from None


class _Rewriter:
    def __init__(self, connection: duckdb.DuckDBPyConnection, columns: list[str], keeps_deletes: bool) -> None:
        self._connection = connection
        self._columns = {name.lower() for name in columns}
        self._keeps_deletes = keeps_deletes
        self._carriers = {"source"}  # the relations that have the trace

    def rewritten(self, query: str) -> str:
        tree = self._parsed(query)
        if tree["error"] or not self._trace(tree["statements"][0]["node"]):
            raise _UntraceableError
        read = [node["table_name"].lower() for node in _nodes(tree) if node.get("type") == "BASE_TABLE"]
        if any(read.count(name) > 1 for name in self._carriers):
            raise _UntraceableError
        return self._call("json_deserialize_sql", json.dumps(tree))

    def _trace(self, select: Node) -> bool:
        """Whether it reads `source`, in which case it now passes the trace on."""
        for entry in select["cte_map"]["map"]:
            if self._trace(entry["value"]["query_node"]):
                self._carriers.add(entry["key"].lower())
        if select["type"] != "SELECT_NODE" or not (relation := self._carrier(select["from_table"])):
            return False
        items = select["select_list"]
        if (
            any(select[part] for part in ("modifiers", "group_expressions", "having", "sample", "qualify"))
            or select["aggregate_handling"] != "STANDARD_HANDLING"
            or any(node.get("class") == "WINDOW" or node.get("columns") is True for node in _nodes(items))
            or (relation not in self._columns and any(node.get("column_names") == [relation] for node in _nodes(items)))
        ):
            raise _UntraceableError
        if not any(item["class"] == "STAR" and item["relation_name"].lower() in ("", relation) for item in items):
            items.append(self._expression(_TRACE))
        if self._keeps_deletes and select["where_clause"]:
            select["where_clause"] = self._sparing_deletes(select["where_clause"])
        return True

    def _carrier(self, table: Node) -> str | None:
        """The name under which a FROM clause has the trace."""
        if table["type"] == "BASE_TABLE" and table["table_name"].lower() in self._carriers:
            return str(table["alias"] or table["table_name"]).lower()
        if table["type"] == "SUBQUERY" and self._trace(table["subquery"]["node"]):
            return str(table["alias"] or "unnamed_subquery").lower()
        if table["type"] != "JOIN":
            return None
        left, right = self._carrier(table["left"]), self._carrier(table["right"])
        allowed = ("LEFT",) if self._keeps_deletes else ("LEFT", "INNER", "SEMI", "ANTI")
        is_inner = table["join_type"] == "INNER" and not self._keeps_deletes
        if (left and table["join_type"] not in allowed) or (right and not is_inner):
            raise _UntraceableError
        if (left or right) and table["ref_type"] == "POSITIONAL":
            raise _UntraceableError
        return left or right

    def _sparing_deletes(self, condition: Node) -> Node:
        """A delete may hold only its key. It passes each condition that is about a value which it lacks."""
        if condition["type"] == "CONJUNCTION_AND":
            return condition | {"children": list(map(self._sparing_deletes, condition["children"]))}
        nodes = list(_nodes(condition, without="subquery"))
        lambdas = [node["lhs"] for node in nodes if node.get("class") == "LAMBDA"]
        parameters = {node["column_names"][0] for node in _nodes(lambdas) if "column_names" in node}
        columns = [node for node in nodes if "column_names" in node and node["column_names"][0] not in parameters]
        either = self._expression(f"a OR ({_TRACE} % 2 = 1 AND (false OR false))")
        either["children"][0] = condition
        is_null = self._expression("a IS NULL")
        either["children"][1]["children"][1]["children"] += [is_null | {"children": [column]} for column in columns]
        return either

    def _expression(self, text: str) -> Node:
        node: Node = self._parsed(f"SELECT {text}")["statements"][0]["node"]["select_list"][0]
        return node

    def _parsed(self, query: str) -> Any:
        return json.loads(self._call("json_serialize_sql", query))

    def _call(self, function: str, text: str) -> str:
        return str(self._connection.execute(f"SELECT {function}(?)", [text]).fetchall()[0][0])


def _nodes(tree: object, without: str = "") -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
        tree = [child for name, child in tree.items() if name != without]
    for child in tree if isinstance(tree, list) else ():
        yield from _nodes(child, without)
