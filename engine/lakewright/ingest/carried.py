"""This module fits a source's column names to `renamed` and `dropped`, and notes which columns its rows carry."""

import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.column_names import spelling
from lakewright.config.project import TableConfig
from lakewright.config.renames import ColumnFates
from lakewright.errors import ConfigError
from lakewright.ingest.typing.spellings import Spellings
from lakewright.schema.absent import absent_paths, with_absent
from lakewright.schema.hints import UNCHANGED, names_in
from lakewright.schema.meta import DELETED
from lakewright.schema.names import fold
from lakewright.schema.renames import Column, Renames, folded_paths
from lakewright.schema.roles import delete_markers
from lakewright.sources.messages import SEQUENCE

NEVER = sys.maxsize


class Run(NamedTuple):
    """These consecutive rows have the same columns."""

    split: int
    rows: int
    paths: frozenset[str] | None  # folded; None if all the rows are deletes, which need only their keys
    omits_nulls: bool
    last_message: int | None  # messages are read in groups of one schema, and not in their order
    unchanged: frozenset[str]  # the columns whose value some change left out
    first_message: int | None = None
    nulls: frozenset[str] = frozenset()  # the paths under which some row has sent a null


def listed_renames(table: TableConfig, spellings: Spellings) -> Renames:
    """Return the table's `renamed` and `dropped` in stored names. Settings may spell a column as its source does."""

    def stored(path: str) -> str:
        names: list[str] = []
        for name in path.split("."):
            known = spellings.names.get("".join(f"{each.lower()}." for each in names), {})
            names.append(known.get(spelling(name)) or name)
        return ".".join(names)

    renamed = {stored(old): stored(new) for old, new in table.fates.renamed.items()}
    return Renames.of(ColumnFates.model_construct(renamed=renamed, dropped=tuple(map(stored, table.fates.dropped))))


class CarriedColumns:
    """This follows the parts of one task. `taken_from` has the first split whose values of a dropped column count."""

    def __init__(self, table: TableConfig, spellings: Spellings, taken_from: Mapping[str, int]) -> None:
        self._contract, self._renames = table.contract, listed_renames(table, spellings)
        self._taken_from = taken_from
        self.split = 0
        self.runs: list[Run] = []

    def kept(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the columns that are to be stored, under their new names."""
        return self._storing.apply(batch, _only_one) if self._renames else batch

    def kept_schema(self, given: pa.Schema) -> pa.Schema:
        return self._storing.schema(given, _only_one)

    def with_hint(self, given: pa.Schema, omits_nulls: bool, schema: pa.Schema, rows: pa.Table) -> pa.Table:
        """Note that rows of the table's `schema` were made of the `given` columns, and hint at what they lack."""
        markers = [name for name in (*delete_markers(schema, self._contract), DELETED) if name in rows.column_names]
        deletes = reduce(pc.or_, (rows[name].fill_null(False) for name in markers)) if markers else None
        is_all_deletes = not rows.num_rows or (deletes is not None and pc.all(deletes).as_py())
        paths = None if is_all_deletes else frozenset(map(self._renames.new_path, folded_paths(given)))
        last_message = (pc.max(rows[SEQUENCE]).as_py() or 0) if SEQUENCE in rows.column_names else None
        unchanged = frozenset(names_in(rows[UNCHANGED]) if UNCHANGED in rows.column_names else ())
        first_message = pc.min(rows[SEQUENCE]).as_py() if SEQUENCE in rows.column_names else None
        nulls = frozenset(_sent_as_null(rows, deletes, paths or frozenset()))
        self.runs.append(
            Run(self.split, rows.num_rows, paths, omits_nulls, last_message, unchanged, first_message, nulls)
        )
        if omits_nulls or is_all_deletes:
            return rows
        absent = absent_paths(schema, self.kept_schema(given), self._contract, fold)
        return with_absent(absent, rows) if absent else rows

    @property
    def _storing(self) -> Renames:
        ignored = {path for path in self._renames.dropped if self.split < self._taken_from.get(path, NEVER)}
        return Renames(self._renames.names, ignored)


def _sent_as_null(rows: pa.Table, deletes: pa.ChunkedArray | None, paths: Set[str]) -> Iterator[str]:
    """A delete's nulls say nothing, and neither do those of values that a change left out."""
    left_out = pc.value_counts(pc.list_flatten(rows[UNCHANGED])).to_pylist() if UNCHANGED in rows.column_names else []
    unchanged = {each["values"]: each["counts"] for each in left_out}
    waiting = [(fold(name), values) for name, values in zip(rows.column_names, rows.columns, strict=True)]
    for path, values in waiting:
        if path in paths and values.null_count:
            count = values.null_count if deletes is None else pc.sum(pc.and_not(values.is_null(), deletes)).as_py()
            if count > unchanged.get(path, 0):
                yield path
        if path in paths and pa.types.is_struct(values.type):
            waiting += zip((f"{path}.{fold(name)}" for name in values.type.names), values.flatten(), strict=True)


def _only_one(same: Sequence[Column]) -> Column:
    if len(same) == 1:
        return same[0]
    names = " and ".join(repr(each.path) for each in same)
    raise ConfigError(
        f"its input has both {names}, which `renamed` makes one column. If the old name is a column of its own again, "
        "take it off `renamed`."
    )
