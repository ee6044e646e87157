"""This module checks what a read asks for against the table, and plans the scan."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Self, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.context import TableContext
from lakewright.errors import ConfigError
from lakewright.execution.threads import Executor
from lakewright.read.partition_names import NamedPartition, named_partition
from lakewright.read.scan import Rows, read_slices
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import PARTITION_PATH, with_meta_columns
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot

Where: TypeAlias = pc.Expression | str


@dataclass(frozen=True)
class ReadRequest:
    """A request reads one snapshot. `schema` has the columns that it gives, and `reader` holds its condition."""

    snapshot: Snapshot
    schema: pa.Schema
    reader: SliceReader
    executor: Executor

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        context: TableContext,
        columns: Sequence[str] | None = None,
        partitions: Sequence[str] | None = None,
        where: Where | None = None,
        extra: Sequence[pa.Field] = (),
    ) -> Self:
        """Check a user's arguments. `extra` are the columns that this kind of read adds to the table's."""
        named = [named_partition(name, snapshot) for name in as_name_list(() if partitions is None else partitions)]
        if partitions is not None:
            snapshot = snapshot.within([each.path for each in named])
        schema = pa.schema([*snapshot.schema, *extra])
        reader = SliceReader.of(snapshot, [], context.policy.memory_budget)
        request = cls(snapshot, _output_schema(schema, columns), reader, context.executor)
        if any(each.empty for each in named) and snapshot.properties.has_meta_columns:
            request = request.matching(_in_partitions(named))
        if isinstance(where, str):
            from lakewright.read.where import parse_where  # DuckDB is slow to import.

            where = parse_where(where, with_meta_columns(snapshot.schema))
        if where is not None and not isinstance(where, pc.Expression):
            raise ConfigError("`where` must be a pyarrow expression, such as pc.field('id') == 1, or SQL text.")
        return request if where is None else request.matching(where)

    def matching(self, expression: pc.Expression) -> Self:
        earlier = self.reader.where
        return replace(self, reader=self.reader.matching(earlier.expression & expression if earlier else expression))

    def with_original_times(self) -> Self:
        """Read the blocks that a log compaction joined, whose rows still have their own commit times."""
        return replace(self, reader=replace(self.reader, reads_original_blocks=True))

    def reading(self, columns: Sequence[str]) -> SliceReader:
        """Return the reader of these columns, and of those that the condition needs."""
        projection = self.reader.projection
        return self.reader.only([*(name for name in columns if name in projection.stored.names), *projection.names])

    def rows(self, select: Callable[[FileSlice], FileSlice | None] = lambda each: each) -> Rows:
        """Plan the read now, so that a missing file fails before any row. `select` may drop a slice or its logs."""
        wanted = filter(None, map(select, self.snapshot.latest_slices))
        slices = [self.snapshot.checked(each) for each in self.reader.prune(wanted)]
        return lambda columns: read_slices(self.executor, self.reading(columns), slices)


def base_only(file_slice: FileSlice) -> FileSlice | None:
    return replace(file_slice, logs=()) if file_slice.base else None


def as_name_list(names: Sequence[str]) -> list[str]:
    given = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) for name in given):
        raise ConfigError(f"Columns and partitions are named by text, but got {given!r}.")
    return given


def _output_schema(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return schema
    columns, stored = as_name_list(columns), with_meta_columns(schema)
    choices = f"Choose from: {', '.join(schema.names)}."
    if unknown := [name for name in columns if name not in stored.names]:
        raise ConfigError(f"The table has no column {unknown[0]!r}. {choices}")
    if not columns or len(set(columns)) < len(columns):
        raise ConfigError(f"Name at least one column, and each only once. {choices}")
    return pa.schema(stored.field(name) for name in columns)


def _in_partitions(named: Sequence[NamedPartition]) -> pc.Expression:
    """The name of a folder stands for all that it holds. Empty text stands only for the rows that have it."""
    folders = pc.binary_join_element_wise(pc.field(PARTITION_PATH), "", "/")
    return reduce(or_, (pc.starts_with(folders, f"{each.path}/") & each.has_empty_texts for each in named))
