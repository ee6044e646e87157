"""This applies a read's condition to rows, and prunes the partitions, files and row groups that cannot match it."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import reduce
from itertools import product
from math import nan, prod
from operator import and_
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from lakewright.config.table import PartitionField
from lakewright.errors import ConfigError
from lakewright.format.properties import TableProperties
from lakewright.read.projection import Projection
from lakewright.schema.keys import bounds_hold_for_text, from_text
from lakewright.schema.meta import PARTITION_PATH, RECORD_KEY
from lakewright.schema.partitions import TIME_FOLDERS
from lakewright.snapshot.files import DataFile

# These conditions cover a column: each of its values meets at least one of them.
_Cases = list[pc.Expression]
_MOST_COMBINATIONS = 16


@dataclass(frozen=True)
class Filter:
    """A filter tests the columns in `schema`. Only what is known of its `pruning_columns` may rule rows out unread."""

    expression: pc.Expression
    schema: pa.Schema
    pruning_columns: frozenset[str]
    properties: TableProperties

    @classmethod
    def of(cls, expression: pc.Expression, projection: Projection) -> Self:
        empty = projection.stored.empty_table()
        try:
            empty.filter(expression)
        except (pa.ArrowException, TypeError) as error:
            reason = str(error).partition("\n")[0].partition(" in _hoodie_commit_time")[0]
            own = (field for field in projection.stored if not field.name.startswith("_hoodie_"))
            columns = ", ".join(f"{field.name} ({field.type})" for field in own)
            raise ConfigError(f"`where` does not fit the table: {reason}. Its columns are {columns}.") from None
        if "FieldPath(" in str(expression):
            raise ConfigError("`where` refers to a column by its position. Give its name.")
        used = _columns_used_by(expression, empty)
        return cls(expression, pa.schema(map(projection.stored.field, used)), frozenset(used), projection.properties)

    @property
    def by_key(self) -> Self:
        """Before a merge only the key may prune, since all versions share it."""
        return replace(self, pruning_columns=self.pruning_columns & {RECORD_KEY, *self.properties.contract.key})

    @property
    def by_record_key(self) -> Self:
        """Beside partial updates only the record key may prune, since they lack even the key columns."""
        return replace(self, pruning_columns=self.pruning_columns & {RECORD_KEY})

    @property
    def is_key_lookup(self) -> bool:
        """A lookup's condition is on the key alone."""
        return bool(self.schema.names) and self.by_key.pruning_columns == set(self.schema.names)

    def apply(self, rows: pa.Table) -> pa.Table:
        try:
            return rows.filter(self.expression)
        except pa.ArrowException as error:
            raise ConfigError(f"`where` fails on the table's rows: {error}. Correct it.") from None

    def may_match_partition(self, path: str) -> bool:
        partitioning, is_foreign = self.properties.partitioning, self.properties.adopted or not self.properties.is_ours
        cases = {PARTITION_PATH: [pc.field(PARTITION_PATH) == path]} if self.properties.has_meta_columns else {}
        for name, text in partitioning.values(path).items():
            derived = self.properties.contract.derived_columns.get(name)
            if derived and derived.column in self.pruning_columns:
                cases[derived.column] = _time_folder_cases(derived, self.schema.field(derived.column).type, text)
            if name not in self.pruning_columns or name not in partitioning.literal:
                continue
            column, kind = pc.field(name), self.schema.field(name).type
            if text is None or (text == "default" and is_foreign):  # Hudi once named the null partition so.
                null_texts = ("", text or "", path.rpartition("=")[2]) if types.is_string(kind) else ()
                cases[name] = [column.is_null(), *(column == each for each in null_texts)]
            elif types.is_string(kind) or types.is_integer(kind) or types.is_date(kind) or types.is_boolean(kind):
                with suppress(pa.ArrowInvalid):
                    cases[name] = [column == pa.scalar(text).cast(kind)]
        return self._may_match(cases)

    def may_match_file(self, file: DataFile) -> bool:
        """Judge a file without opening it, by the range of keys that its commit recorded."""
        ranges, cases = file.notes.key_ranges, {}
        for name in ranges.keys() & self.pruning_columns:
            if (kind := self.schema.field(name).type) != pa.string() or bounds_hold_for_text(ranges[name]):
                cases[name] = [_between(name, *from_text(pa.array(ranges[name]), kind))]
        return self._may_match(cases)

    def may_match_row_group(self, file: pq.ParquetFile, number: int, renamed: Collection[str]) -> bool:
        group, stored = file.metadata.row_group(number), file.schema_arrow
        unusable = {*renamed, *(() if self.properties.has_meta_columns else [RECORD_KEY])}
        if self.properties.partitioning.dropped:
            unusable.update(self.properties.partitioning.columns)
        usable, cases = self.pruning_columns - unusable, {}
        for chunk in map(group.column, range(group.num_columns)):
            name = chunk.path_in_schema
            if name in usable and stored.field(name).type == self.schema.field(name).type:
                with suppress(OverflowError, ValueError):  # A bound that Python cannot hold tells nothing.
                    cases[name] = _statistics_cases(name, stored.field(name).type, chunk.statistics, group.num_rows)
        return self._may_match(cases)

    def _may_match(self, cases: Mapping[str, _Cases]) -> bool:
        """Return whether a row could match, given the cases of as many columns as are cheap to combine."""
        chosen: list[_Cases] = []
        for each in sorted((cases[name] for name in cases if name in self.pruning_columns and cases[name]), key=len):
            if prod(map(len, chosen)) * len(each) <= _MOST_COMBINATIONS:
                chosen.append(each)
        combinations = (reduce(and_, facts) for facts in product(*chosen))
        return not chosen or _is_satisfiable(self.expression, combinations, self.schema)


def _columns_used_by(expression: pc.Expression, empty: pa.Table) -> list[str]:
    """Arrow does not show what an expression reads, so find the columns that it cannot do without."""

    def needed_among(names: list[str]) -> list[str]:
        try:
            empty.drop_columns(names).append_column("lakewright.spare", pa.nulls(0)).filter(expression)
        except pa.ArrowException:
            half = len(names) // 2
            return needed_among(names[:half]) + needed_among(names[half:]) if half else names
        return []

    return needed_among(empty.column_names)


def _between(name: str, lowest: pa.Scalar, highest: pa.Scalar) -> pc.Expression:
    column = pc.field(name)
    return column == lowest if lowest == highest else (column >= lowest) & (column <= highest)


def _time_folder_cases(field: PartitionField, kind: pa.DataType, text: str | None) -> _Cases:
    """Return what the folder of a year, month, day or hour may hold."""
    column, folder = pc.field(field.column), TIME_FOLDERS[field.unit or ""]
    if text is None:
        return [column.is_null()]
    try:
        start = datetime.strptime(text, folder.strftime).replace(tzinfo=UTC)
        first, last = (pa.scalar(time, pa.timestamp("us")).cast(kind) for time in (start, start + folder.longest))
    except (ValueError, OverflowError):
        return []
    return [(column >= first) & (column < last) if first != last else column == first]


def _statistics_cases(name: str, kind: pa.DataType, statistics: pq.Statistics | None, rows: int) -> _Cases:
    """Return what a column chunk may hold, or no cases if its statistics do not say."""
    if statistics is None or not statistics.has_null_count:
        return []
    column = pc.field(name)
    if statistics.null_count == rows:
        return [column.is_null()]
    if not statistics.has_min_max:
        return []
    lowest, highest = pa.scalar(statistics.min, kind), pa.scalar(statistics.max, kind)
    cases = [column.is_null()] if statistics.null_count else []
    if types.is_floating(kind):  # Statistics leave NaN out.
        return [*cases, (column >= lowest) & (column <= highest), column == pa.scalar(nan, kind)]
    return [*cases, _between(name, lowest, highest)]


def _is_satisfiable(expression: pc.Expression, facts: Iterable[pc.Expression], schema: pa.Schema) -> bool:
    """Return whether a row that meets one of `facts` could match. Arrow reasons so about dataset partitions."""
    import pyarrow.dataset as ds  # It is slow to import, and only a filtered read needs it.

    kind = ds.IpcFileFormat()
    parts = [kind.make_fragment(pa.py_buffer(b""), partition_expression=fact) for fact in facts]
    return any(True for _ in ds.FileSystemDataset(parts, schema, kind).get_fragments(expression))
