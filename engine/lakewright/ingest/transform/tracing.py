"""This module rewrites a transform so that each row of its result tells which row of `source` it came from.

That lets a bad result be set aside as its source wrote it, and lets a change keep its position and its delete marker
through a query that selects neither. DuckDB parses and prints the SQL; only its syntax tree is changed here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError
from lakewright.execution import sql_tree
from lakewright.execution.batches import as_mask
from lakewright.execution.sql import Workspace
from lakewright.execution.sql_tree import Node, SqlSyntaxError, column_path, parse_expression, walk
from lakewright.ingest.quarantine.bad_rows import BadRowsError
from lakewright.ingest.transform.query import transform
from lakewright.schema.meta import DELETED, HUDI_DELETE_MARKER
from lakewright.sources.rows import NOTE_PREFIX, Rows

TRACE = f"{NOTE_PREFIX}trace"  # twice the row's index, and one more for a delete

# Given the query's input and its result, this makes a delete of each row that was filtered out.
Deletes = Callable[[pa.RecordBatch, pa.RecordBatch], pa.RecordBatch]


class _UntraceableError(Exception):
    """A row of the result may depend on more than one row of `source`."""


@dataclass(frozen=True, slots=True)
class TracedQuery:
    query: str
    is_change_stream: bool
    workspace: Workspace
    deletes: Deletes | None = None

    @classmethod
    def of(cls, source: SourceConfig, given: pa.Schema, workspace: Workspace) -> Self | None:
        """Return None if the query does not treat each row by itself, as that of a change stream must."""
        assert source.transform
        try:
            query = Rewriter(given.names, source.is_change_stream).rewrite(source.transform)
            empty = Rows(given.append(pa.field(TRACE, pa.int64())), lambda: iter(()), is_text=False)
            if transform(empty, query, workspace).schema.names.count(TRACE) == 1:
                return cls(query, source.is_change_stream, workspace)
        except (_UntraceableError, SqlSyntaxError, DataError, duckdb.Error):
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
        """Run the query between two other steps. Whichever finds a bad row names it by its index in `batch`."""
        batch = before(batch)
        notes = [name for name in batch.schema.names if name.startswith(NOTE_PREFIX)]
        trace = 2 * np.arange(batch.num_rows)
        if self.is_change_stream and HUDI_DELETE_MARKER in batch.schema.names:
            notes.append(HUDI_DELETE_MARKER)
            trace += batch[HUDI_DELETE_MARKER].fill_null(False).to_numpy(zero_copy_only=False)
        given = batch.append_column(TRACE, pa.array(trace))
        result = run_on(given, self.query, self.workspace)
        if self.deletes and (deletes := self.deletes(given, result)).num_rows:
            result = pa.concat_batches([deletes, result.append_column(DELETED, pa.repeat(False, result.num_rows))])
        if np.any(np.diff(result[TRACE].to_numpy()) < 0):  # a join may shuffle them, and ties go to the later row
            result = result.take(pc.sort_indices(result[TRACE]))
        origins = result[TRACE].to_numpy() // 2
        result = result.drop_columns(TRACE)
        for name in notes:
            if name not in result.schema.names:
                result = result.append_column(name, batch[name].take(origins))
        while True:
            try:
                return after(result)
            except BadRowsError as error:
                found = error.reasons()
            bad = np.isin(np.arange(result.num_rows), list(found))
            # A row that was filtered out, and has no key or ordering value, cannot have been stored.
            if DELETED not in result.schema.names or not (useless := bad & as_mask(result[DELETED])).any():
                reasons = {int(origins[row]): found[row].prefixed("in the transform's result, ") for row in found}
                raise BadRowsError(reasons.copy)
            result, origins = result.filter(~useless), origins[~useless]


def run_on(given: pa.RecordBatch, query: str, workspace: Workspace) -> pa.RecordBatch:
    rows = transform(Rows(given.schema, lambda: iter([given]), is_text=False), query, workspace)
    return pa.concat_batches(list(rows.batches()) or [pa.RecordBatch.from_pylist([], rows.schema)])


class Rewriter:
    def __init__(self, columns: list[str], keeps_deletes: bool) -> None:
        self._columns = {name.lower() for name in columns}
        self._keeps_deletes = keeps_deletes
        self._traced_relations = {"source"}  # the relations that have the trace

    def rewrite(self, query: str) -> str:
        select = sql_tree.parse(query)[0]
        read = [name[-1].lower() for name in sql_tree.table_names(select)]
        if not self._trace(select) or any(read.count(name) > 1 for name in self._traced_relations):
            raise _UntraceableError
        return sql_tree.to_sql(select)

    def _trace(self, select: Node) -> bool:
        """Make the query pass the trace on, if it reads `source`. Return whether it does."""
        for entry in select["cte_map"]["map"]:
            if self._trace(entry["value"]["query_node"]):
                self._traced_relations.add(entry["key"].lower())
        if select["type"] != "SELECT_NODE" or not (relation := self._traced_name(select["from_table"])):
            return False
        items = select["select_list"]
        if (
            any(select[part] for part in ("modifiers", "group_expressions", "having", "sample", "qualify"))
            or select["aggregate_handling"] != "STANDARD_HANDLING"
            or any(node.get("class") == "WINDOW" or node.get("columns") is True for node in walk(items))
            or (relation not in self._columns and any(column_path(node) == [relation] for node in walk(items)))
        ):
            raise _UntraceableError
        if not any(item["class"] == "STAR" and item["relation_name"].lower() in ("", relation) for item in items):
            items.append(parse_expression(TRACE))
        self.edit_select(select)
        return True

    def edit_select(self, select: Node) -> None:
        """Change a query that reads `source`."""
        if self._keeps_deletes and select["where_clause"]:
            select["where_clause"] = self._let_deletes_pass(select["where_clause"])

    def edit_join(self, join: Node, traced_side: str) -> None:
        """Change a join whose `left` or `right` side reads `source`."""

    def _traced_name(self, table: Node) -> str | None:
        """Return the name under which a FROM clause has the trace."""
        if table["type"] == "BASE_TABLE" and table["table_name"].lower() in self._traced_relations:
            return str(table["alias"] or table["table_name"]).lower()
        if table["type"] == "SUBQUERY" and self._trace(table["subquery"]["node"]):
            return str(table["alias"] or "unnamed_subquery").lower()
        if table["type"] != "JOIN":
            return None
        left, right = self._traced_name(table["left"]), self._traced_name(table["right"])
        allowed = ("LEFT",) if self._keeps_deletes else ("LEFT", "INNER", "SEMI", "ANTI")
        is_inner = table["join_type"] == "INNER" and not self._keeps_deletes
        is_positional = (left or right) and table["ref_type"] == "POSITIONAL"
        if (left and table["join_type"] not in allowed) or (right and not is_inner) or is_positional:
            raise _UntraceableError
        if left or right:
            self.edit_join(table, "left" if left else "right")
        return left or right

    def _let_deletes_pass(self, condition: Node) -> Node:
        """A delete may hold only its key. It passes each condition that is about a value which it lacks."""
        if condition["type"] == "CONJUNCTION_AND":
            return condition | {"children": list(map(self._let_deletes_pass, condition["children"]))}
        nodes = list(walk(condition, without="subquery"))
        lambdas = [node["lhs"] for node in nodes if node.get("class") == "LAMBDA"]
        parameters = {path[0] for path in map(column_path, walk(lambdas)) if path}
        columns = [node for node in nodes if (path := column_path(node)) and path[0] not in parameters]
        either = parse_expression(f"a OR ({TRACE} % 2 = 1 AND (false OR false))")
        either["children"][0] = condition
        is_null = parse_expression("a IS NULL")
        either["children"][1]["children"][1]["children"] += [is_null | {"children": [column]} for column in columns]
        return either
