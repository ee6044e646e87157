"""This module reads DMS's CSV files, which have no header unless the task asks for one.

The source's `columns` then name the fields by their order. That is right only while rows gain fields at their end, so
the number of fields is checked against the rows that came before.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batches import Positions, as_mask
from lakewright.execution.sql import BATCH_ROWS, Workspace
from lakewright.schema.names import fold
from lakewright.sources.codecs import csv_layout
from lakewright.sources.codecs.csv import rows_below
from lakewright.sources.codecs.csv_blocks import Block, read_blocks
from lakewright.sources.codecs.csv_dialect import Dialect
from lakewright.sources.codecs.dms import DMS_OPERATION, OPERATIONS
from lakewright.sources.rows import ColumnRoles, Known, RawRows, Rows

NARROWER = (
    "has fewer fields than the rows before it, so a column was dropped, and the file does not say which. "
    "Leave it in the source's `columns`, and list it under the table's `dropped`."
)


class Layout(NamedTuple):
    """A row has the first `width` of the source's columns, less `dropped` of them. Neither count ever falls."""

    dropped: int
    width: int

    def may_follow(self, earlier: Sequence[int]) -> bool:
        return self.dropped >= earlier[0] and self.width >= earlier[1]


@dataclass
class DmsCsv:
    """This reads one file. In a file of transactions, only the rows of `table`, a name or SCHEMA.NAME, are wanted."""

    roles: ColumnRoles
    is_load: bool
    table: str | None = None
    layouts: list[Layout] = field(default_factory=list)  # of the rows, in order, once a file with no header is open

    @contextmanager
    def open(self, path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
        lines, names = csv_layout.read_head(path), [name for name in config.columns if name != DMS_OPERATION]
        if (header := csv_layout.likeliest_header(lines, config, known)) is None:
            yield Rows(pa.schema([]), lambda: iter(()), is_text=True)
            return
        firsts = {
            each: next(filter(any, csv_layout.split_fields(lines, each, config)), [""])
            for each in csv_layout.delimiters_of(config)
        }
        delimiter, first = max(firsts.items(), key=lambda row: (row[1][0] in OPERATIONS, len(row[1])))
        found = set(map(fold, header.names))
        has_names = found.issuperset(map(fold, names[:2])) if names else not found.isdisjoint(known)
        if has_names and first[0] not in OPERATIONS:
            yield rows_below(header, path, config)
        elif names:
            is_spaced = len(first) > 1 and all(value[:1] == " " for value in first[1:])
            dialect = Dialect.of(config, delimiter).with_null_words(config, is_spaced)
            yield _Headerless(self, path, config, names, dialect, is_spaced).rows()
        else:
            remedy = "List its columns in order under the source's `columns`, or set DMS's AddColumnName."
            raise DataError(f"has no header. {remedy}")


class _Fields(NamedTuple):
    """These rows of a block are padded to one width. A transaction's table and schema have been taken out."""

    columns: list[pa.Array]
    widths: Positions
    block: Block
    rows: Positions


@dataclass
class _Headerless:
    file: DmsCsv
    path: Path
    config: SourceConfig
    names: list[str]
    dialect: Dialect
    is_spaced: bool

    def rows(self) -> Rows:
        runs, firsts, count = list[tuple[int, int]](), set[str | None](), 0
        for columns, widths, block, rows in self._fields():
            whole = np.flatnonzero(~self._are_bare_deletes(columns[0], widths))
            starts = whole[np.flatnonzero(np.diff(widths[whole], prepend=0))]
            runs += zip(widths[starts].tolist(), block.lines_of(rows[starts]).tolist(), strict=True)
            firsts.update(pc.unique(columns[0])[: len(OPERATIONS) + 2].to_pylist())
            count += len(rows)
        if not count:
            return Rows(pa.schema([]), lambda: iter(()), is_text=True)
        lead = [DMS_OPERATION] * self._has_operation(firsts, max(runs, default=(0, 0))[0], count)
        layouts, present = list[Layout](), set(self._leading_key)
        for width, line in runs:
            layout, names = self._layout(width - len(lead))
            if layouts and not layout.may_follow(layouts[-1]):
                raise DataError(f"line {line} {NARROWER}")
            layouts += [layout] * (layout not in layouts)
            present.update(names)
        self.file.layouts = layouts
        schema = pa.schema((name, pa.string()) for name in [*lead, *filter(present.__contains__, self.names)])
        raw = RawRows(lambda: (pa.array(each.block.raw(each.rows), pa.binary()) for each in self._fields()))
        batches: Callable[[], Iterator[pa.RecordBatch]] = partial(self._batches, schema, lead)
        return Rows(schema, batches, True, raw=raw.at, delimiter=self.dialect.delimiter.decode())

    @property
    def _leading_key(self) -> list[str]:
        """Name the key's columns if they come first, so that no dropped column can move them."""
        key = set(map(fold, self.file.roles.key))
        return first if set(map(fold, first := self.names[: len(key)])) == key else []

    def _are_bare_deletes(self, operations: pa.Array, widths: Positions) -> np.ndarray:
        """A delete that ends after its key says nothing of which columns there are."""
        if self.file.is_load or not self._leading_key:
            return np.zeros(len(widths), np.bool_)
        is_delete = as_mask(pc.equal(operations, "D").fill_null(False))
        return np.asarray(is_delete & (widths == 1 + len(self._leading_key)))

    def _layout(self, width: int) -> tuple[Layout, list[str]]:
        """A row that is too short for all the columns lacks those that were dropped, and then the last ones."""
        kept = [name for name in self.names if fold(name) not in self.file.roles.dropped]
        names = (kept if width <= len(kept) else self.names)[:width]
        dropped = len(self.names) - len(kept) if width <= len(kept) else 0
        return Layout(dropped, len(names) + dropped), names

    def _has_operation(self, firsts: set[str | None], width: int, count: int) -> bool:
        """A task may leave the operation out of its load's rows, and also out of its changes if it skips deletes."""
        is_wide, first = width > len(self.names), self.names[0]
        is_text = pa.types.is_string(self.config.columns[first])
        if not self.file.is_load:
            has_some = not firsts.isdisjoint(OPERATIONS)
            return bool(self.file.table) or firsts <= set(OPERATIONS) or (has_some and (is_wide or not is_text))
        if (setting := self.config.dms.include_op_for_full_load) is not None:
            return setting
        if is_wide or firsts != {"I"}:
            return is_wide and firsts <= {"I", None}
        if is_text and not (count > 1 and [fold(first)] == list(map(fold, self.file.roles.key))):
            raise DataError(
                f"its rows all begin with `I`, which may be DMS's operation or the value of {first!r}. Give the source "
                "`dms: {include_op_for_full_load: true}`, or false, as the task's endpoint has it."
            )
        return True

    def _batches(self, schema: pa.Schema, lead: list[str]) -> Iterator[pa.RecordBatch]:
        for columns, widths, block, rows in self._fields():
            # No replay could mend such a row. Spreadsheets add empty fields.
            for values in columns[len(lead) + len(self.names) :]:
                if (index := pc.index(pc.not_equal(values, ""), True).as_py()) >= 0:
                    raise DataError(
                        f"line {block.lines_of(rows[[index]])[0]} has more fields a row than the source's `columns` "
                        "name. Add the new ones."
                    )
            starts = np.flatnonzero(np.diff(widths, prepend=0)).tolist()
            for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
                given = dict(zip([*lead, *self._layout(int(widths[start]) - len(lead))[1]], columns, strict=False))
                nulls = pa.nulls(len(rows), pa.string())
                batch = pa.record_batch([given.get(name, nulls) for name in schema.names], schema=schema)
                yield from (batch[at : min(stop, at + BATCH_ROWS)] for at in range(start, stop, BATCH_ROWS))

    def _fields(self) -> Iterator[_Fields]:
        with self.path.open("rb") as stream:
            stream.seek(3 * (stream.read(3) == "\ufeff".encode()))
            schemas = set[str]()
            for block in read_blocks(stream, self.dialect, 1):
                if not len(rows := np.flatnonzero(block.widths)):
                    continue
                widths = block.widths[rows]
                width = max(int(widths.max()), 3 * bool(self.file.table))
                batch = block.parse(width) if widths.min() == width else block.parse(width, rows, padding=True)
                assert batch is not None
                columns = [_trimmed(values) for values in batch.columns] if self.is_spaced else batch.columns
                wanted = np.logical_or.reduce([as_mask(values.is_valid()) for values in columns])
                if self.file.table:
                    wanted &= self._is_of_the_table(columns.pop(1), columns.pop(1), schemas)
                    widths = widths - 2
                if wanted.any():
                    columns = columns if wanted.all() else [values.filter(wanted) for values in columns]
                    yield _Fields(columns, widths[wanted], block, rows[wanted])

    def _is_of_the_table(self, tables: pa.Array, schemas: pa.Array, seen: set[str]) -> np.ndarray:
        schema, _, name = str(self.file.table).lower().rpartition(".")
        wanted = as_mask(pc.equal(pc.utf8_lower(tables), name).fill_null(False))
        if schema:
            wanted = wanted & as_mask(pc.equal(pc.utf8_lower(schemas), schema).fill_null(False))
        seen.update(pc.unique(schemas.filter(wanted).drop_null()).to_pylist())
        if len(seen) > 1:
            raise DataError(
                f"holds a table {name!r} of several schemas. Give the source `dms: {{table: SCHEMA.NAME}}`."
            )
        return wanted


def _trimmed(values: pa.Array) -> pa.Array:
    trimmed = pc.ascii_ltrim(values, " ")
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)
