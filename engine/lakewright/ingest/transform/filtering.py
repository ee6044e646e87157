"""A row that a transform filters out deletes its key, so that the table holds what the query would give now.

The query runs again on such rows with its filters lifted, for their key and ordering values alone.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import duckdb
import numpy as np
import pyarrow as pa

from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError
from lakewright.execution import sql_tree
from lakewright.execution.sql import Workspace
from lakewright.execution.sql_tree import Node, column_path, parse_expression, walk
from lakewright.ingest.quarantine.bad_rows import convert_good_rows
from lakewright.ingest.transform.query import transform
from lakewright.ingest.transform.tracing import TRACE, Rewriter, run_on
from lakewright.merge.registry import record_merger
from lakewright.schema.hints import UNCHANGED
from lakewright.schema.meta import DELETED, HUDI_DELETE_MARKER
from lakewright.schema.names import fold
from lakewright.sources.rows import NOTE_PREFIX, Rows


def deletes_filtered_rows(table: TableConfig, source: SourceConfig) -> bool:
    """Tell whether the source's transform filters, and its rows are states of a key rather than events."""
    # A database has each key once, and no earlier row of it to remove.
    if not source.transform or source.database or not _may_filter(source.transform):
        return False
    if source.filtered_rows:
        return source.filtered_rows == "delete"
    merger = record_merger(table.contract)
    return not (merger.counts_repeats or merger.deletes_are_final)


def refuse_rival_filters(table: TableConfig, source: SourceConfig) -> None:
    """Of two sources that share one input between them, each would delete what the other stores."""

    def input_of(each: SourceConfig) -> object:
        return each.kafka.topic if each.kafka else each.files

    if source.name in table.sources and not source.filtered_rows and deletes_filtered_rows(table, source):
        for other in table.sources.values():
            if other.name != source.name and input_of(other) == input_of(source):
                raise ConfigError(
                    f"its `transform` filters the input that source {other.name!r} also reads, and would delete that "
                    "source's rows. Give it `filtered_rows: ignore`, or `delete` if that is what you want."
                )


def refuse_untraced_filter(query: str, part: str, rows: Rows, workspace: Workspace) -> None:
    """A query that combines rows cannot say which keys its filters dropped, so they must make no difference."""
    if (probe := _what_filters_remove(query)) is None:
        return
    try:
        is_filtered = any(batch.num_rows for batch in transform(rows, probe, workspace).batches())
    except (DataError, duckdb.Error):
        is_filtered = True  # only the filter kept it from failing
    if is_filtered:
        raise ConfigError(
            f"{part}: its `transform` filters some of these rows out, and also combines rows, so their keys cannot be "
            "deleted. Have it treat each row by itself, or keep their stored rows with `filtered_rows: ignore`."
        )


@lru_cache(maxsize=256)
def _what_filters_remove(query: str) -> str | None:
    """Return None if the only filters are those that pick one of a key's rows, by a window or by `source` itself."""
    tree = sql_tree.parse(query)[0]
    filtered, nodes = sql_tree.to_sql(tree), list(walk(tree))
    ranks = {node["alias"].lower() for node in nodes if node.get("class") == "WINDOW"}
    derived = {"source"}

    def reads_source(node: Node) -> bool:
        return any(each.get("type") == "BASE_TABLE" and each["table_name"].lower() in derived for each in walk(node))

    for entry in (entry for node in nodes if "cte_map" in node for entry in node["cte_map"]["map"]):
        if reads_source(entry["value"]):
            derived.add(entry["key"].lower())
    for node in nodes:
        if (condition := node.get("where_clause")) and reads_source(node["from_table"]):
            parts = condition["children"] if condition["type"] == "CONJUNCTION_AND" else [condition]
            names = [{name.lower() for each in walk(part) for name in column_path(each)} for part in parts]
            kept = [part for part, own in zip(parts, names, strict=True) if own & ranks or reads_source(part)]
            if len(kept) < len(parts) and not any(node is each for each in _in_conditions(nodes)):
                node["where_clause"] = parse_expression("true AND true")
                node["where_clause"]["children"] += kept
        elif node.get("type") == "JOIN" and reads_source(node["left"]) != reads_source(node["right"]):
            if node["join_type"] in ("SEMI", "ANTI"):
                left = node["left"]
                node.clear()
                node.update(left)
            elif node["join_type"] == "INNER" and node["ref_type"] != "CROSS":
                node["join_type"] = "LEFT" if reads_source(node["left"]) else "RIGHT"
    lifted = sql_tree.to_sql(tree)
    return None if lifted == filtered else f"SELECT 1 AS found FROM (({lifted}) EXCEPT ({filtered})) LIMIT 1"


def _in_conditions(nodes: list[Node]) -> Iterator[Node]:
    """Yield the parts of subqueries that give a value, whose own filters drop no row of the result."""
    return (each for node in nodes if node.get("class") == "SUBQUERY" for each in walk(node))


@lru_cache(maxsize=256)
def _may_filter(query: str) -> bool:
    try:
        nodes = list(walk(sql_tree.parse(query)))
    except sql_tree.SqlSyntaxError:
        return False  # running it gives the error
    return any(node.get("where_clause") or node.get("join_type") in ("INNER", "SEMI", "ANTI") for node in nodes)


@dataclass(frozen=True, slots=True)
class FilteredRows:
    """This is the `Deletes` of a `TracedQuery`. `query` has no filter, and gives only what a delete needs."""

    query: str
    unnests: bool  # a row has several results, of which only some may be filtered out
    workspace: Workspace

    @classmethod
    def of(cls, table: TableConfig, source: SourceConfig, given: pa.Schema, workspace: Workspace) -> Self:
        assert source.transform
        contract, nodes = table.contract, walk(sql_tree.parse(source.transform))
        partition = contract.partition_columns if contract.key_scope == "partition" else ()
        roles = {*map(fold, (*contract.key, *contract.ordering, *partition)), HUDI_DELETE_MARKER}
        roles |= {fold(contract.delete_marker)} if contract.delete_marker else set()
        empty = pa.RecordBatch.from_pylist([], given.append(pa.field(TRACE, pa.int64())))
        for is_guarded in (True, False):  # DuckDB's TRY does not take every expression
            lifter = _FilterLifter(given.names, record_merger(contract).takes_partial_rows, is_guarded)
            with suppress(DataError, duckdb.Error):
                names = run_on(empty, query := lifter.rewrite(source.transform), workspace).schema.names
                needed = [n for n in names if fold(n) in roles or (n.startswith(NOTE_PREFIX) and n != UNCHANGED)]
                columns = ", ".join('"' + name.replace('"', '""') + '"' for name in needed)
                return cls(f"SELECT {columns} FROM ({query})", any(map(_is_unnest, nodes)), workspace)
        raise ConfigError(
            "its `transform` filters rows, and does not run without the filter, so their keys cannot be deleted. "
            "Filter in a plain WHERE, or keep their stored rows with `filtered_rows: ignore`."
        )

    def __call__(self, given: pa.RecordBatch, result: pa.RecordBatch) -> pa.RecordBatch:
        # With `unnests` a key may get a delete and then its row, which wins the tie.
        lost = given if self.unnests else given.filter(~np.isin(given[TRACE].to_numpy(), result[TRACE].to_numpy()))

        def run(rows: pa.RecordBatch) -> pa.Table:
            return pa.table(run_on(rows, self.query, self.workspace))

        # A row whose key cannot be computed was never stored.
        found = list(convert_good_rows(lost, run, lambda *_: None)) if lost.num_rows else []
        keys = pa.concat_tables(found) if found else pa.table({})
        columns = [
            keys[field.name].cast(field.type).combine_chunks()
            if field.name in keys.column_names
            else pa.nulls(keys.num_rows, field.type)
            for field in result.schema
        ]
        return pa.record_batch(columns, schema=result.schema).append_column(DELETED, pa.repeat(True, keys.num_rows))


class _FilterLifter(Rewriter):
    """With `is_guarded`, an expression that only the filter kept from failing gives null."""

    def __init__(self, columns: list[str], rows_are_partial: bool, is_guarded: bool) -> None:
        super().__init__(columns, keeps_deletes=False)
        self._rows_are_partial, self._is_guarded = rows_are_partial, is_guarded

    def edit_select(self, select: Node) -> None:
        condition = select["where_clause"]
        parts = condition["children"] if condition and condition["type"] == "CONJUNCTION_AND" else [condition]
        # A filter on the change log's own marker is there to keep deletes out.
        kept = [part for part in parts if any(column_path(node)[-1:] == [HUDI_DELETE_MARKER] for node in walk(part))]
        if condition and self._rows_are_partial:  # an update that lacks a column says nothing of it
            paths = (node for node in walk(condition, without="subquery") if column_path(node))
            kept += [parse_expression("a IS NOT NULL") | {"children": [column]} for column in paths]
        select["where_clause"] = parse_expression("true AND true")
        select["where_clause"]["children"] += kept
        if self._is_guarded:
            select["select_list"] = [_guarded(item) if item["alias"] else item for item in select["select_list"]]
            for entry in (entry for item in select["select_list"] for entry in item.get("replace_list", ())):
                entry["value"] = _guarded(entry["value"])

    def edit_join(self, join: Node, traced_side: str) -> None:
        is_lateral = any(map(_is_unnest, walk(join["right" if traced_side == "left" else "left"])))
        if join["join_type"] in ("SEMI", "ANTI"):
            left = join["left"]
            join.clear()
            join.update(left)
        elif join["join_type"] == "INNER" and not is_lateral:
            join["join_type"] = traced_side.upper()
            if join["ref_type"] == "CROSS":  # its condition was in WHERE, and matched nothing
                join.update(ref_type="REGULAR", condition=parse_expression("false"))


def _guarded(expression: Node) -> Node:
    if any(node.get("class") == "SUBQUERY" or _is_unnest(node) for node in walk(expression)):
        return expression
    return parse_expression("TRY(a)") | {"children": [expression | {"alias": ""}], "alias": expression["alias"]}


def _is_unnest(node: Node) -> bool:
    return node.get("function_name") in ("unnest", "unlist", "json_each")
