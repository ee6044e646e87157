"""This module makes a user's rows fit the table, or says why they do not."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.table import TableContract
from lakewright.errors import DataError
from lakewright.execution.batches import flat, replacing
from lakewright.merge.registry import record_merger
from lakewright.merge.strategies import apply_strategy
from lakewright.schema.cast import cast_column, match_names, refuse_nulls
from lakewright.schema.evolve import widen_schema
from lakewright.schema.hints import HINTS
from lakewright.schema.keys import record_keys
from lakewright.schema.meta import DELETED, META_COLUMNS, RECORD_KEY, nullable
from lakewright.schema.roles import delete_markers

# Hudi's own columns come along in exports of other tables, and pandas adds one for a filtered frame's index.
_NOT_DATA = frozenset({*META_COLUMNS, "__index_level_0__", DELETED, *HINTS})
_ROWS_NAMED = 5


def data_fields(given: pa.Schema) -> list[pa.Field]:
    return [field for field in given if field.name not in _NOT_DATA]


@dataclass(frozen=True)
class Conformer:
    """A conformer gives rows the table's columns, their record key and `DELETED`. With `deleting`, all are deletes."""

    schema: pa.Schema
    contract: TableContract
    deleting: bool

    def check_columns(self, given: pa.Schema) -> None:
        fields = data_fields(given)
        names = [field.name for field in fields]
        self._require(names, "key", self.contract.key)
        if not self.deleting:
            self._require(names, "ordering", self.contract.ordering)
        match_names(fields, self.schema.names)

    def conform(self, given: pa.Table, first_row: int) -> pa.Table:
        hints = {name: given[name].cast(kind) for name, kind in HINTS.items() if name in given.column_names}
        known_deletes = [flat(given[DELETED]).fill_null(False)] if DELETED in given.column_names else []
        given = given.drop_columns([name for name in given.column_names if name in _NOT_DATA])
        positions = match_names(given.schema, self.schema.names)
        columns = [
            self._column(flat(given.column(positions[field.name])), field)
            if field.name in positions
            else pa.nulls(given.num_rows, field.type)
            for field in self.schema
        ]
        rows = pa.Table.from_arrays(columns, schema=nullable(self.schema))
        deleted = reduce(pc.or_, known_deletes, self._deleted(rows))
        # A delete finds its key in any partition, and a partial update keeps the stored one.
        has_whole_rows = deleted.false_count and not record_merger(self.contract).takes_partial_rows
        if self.contract.key_scope == "partition" or has_whole_rows:
            self._require(given.column_names, "partition", self.contract.partition_columns)
        for name in self.contract.key:
            _refuse_rows(rows[name].is_null(), first_row, f"Key column {name!r} is null")
        keys = record_keys(rows, self.contract)
        self._check_values(rows, deleted, first_row, keys)
        if len(ordering := self.contract.ordering) > 1:  # a delete that lacks one of several ordering values has none
            has_all = reduce(pc.and_, (rows[name].is_valid() for name in ordering))
            rows = replacing(rows, {name: pc.if_else(has_all, rows[name], None) for name in ordering})
        for name, values in (hints | {RECORD_KEY: keys, DELETED: deleted}).items():
            rows = rows.append_column(name, values)
        return rows

    def _deleted(self, rows: pa.Table) -> pa.Array:
        markers = [flat(rows[name]).fill_null(False) for name in delete_markers(self.schema, self.contract)]
        if self.contract.conventions.delete_when:
            column, value = self.contract.conventions.delete_when
            markers.append(pc.equal(flat(rows[column]).cast(pa.string()), value).fill_null(False))
        return reduce(pc.or_, markers, pa.repeat(self.deleting, rows.num_rows))

    def _column(self, values: pa.Array, field: pa.Field) -> pa.Array:
        contract = self.contract
        is_in_path = field.name in contract.conventions.dropped_columns and field.type == pa.string()
        if is_in_path and (pa.types.is_integer(values.type) or pa.types.is_date32(values.type)):
            values = values.cast(pa.string())  # a table that drops the column has forgotten its type
        try:
            values = cast_column(values, field.type, field.name)
        except DataError as error:
            only_orders = field.name in set(contract.ordering) - {*contract.key, *contract.partition_columns}
            may_widen = only_orders and not self.deleting
            if may_widen and widen_schema(pa.schema([field]), [field.with_type(values.type)]).types != [field.type]:
                raise DataError(
                    f"Ordering column {field.name!r} is {values.type}, and has a value that the table's {field.type} "
                    "cannot hold. It cannot widen while a log holds a delete: compact the table, then write again."
                ) from error
            raise
        # A key's first row meets no other, so its list is made a set here.
        is_set = self.contract.strategies.get(field.name) == "union"
        return apply_strategy(values, np.arange(len(values)), len(values), "union", field.name) if is_set else values

    def _check_values(self, rows: pa.Table, deleted: pa.Array, first_row: int, keys: pa.ChunkedArray) -> None:
        for name in self.contract.ordering:
            is_missing = pc.and_not(rows[name].is_null(), deleted)
            _refuse_rows(is_missing, first_row, f"Ordering column {name!r} is null", keys)
            if pa.types.is_floating(rows[name].type):
                _refuse_rows(pc.is_nan(rows[name]), first_row, f"Ordering column {name!r} is NaN", keys)
        for field in self.schema:
            if not field.nullable and rows[field.name].null_count:
                refuse_nulls(flat(pc.and_not(rows[field.name].is_null(), deleted)).true_count, field, field.name)

    @staticmethod
    def _require(given: list[str], role: str, names: tuple[str, ...]) -> None:
        present = {name.lower() for name in given}
        for name in names:
            if name.lower() not in present:
                raise DataError(
                    f"The rows lack the {role} column {name!r}; they have {', '.join(given) or 'no columns'}. "
                    "Add it, or rename the column that holds it."
                )


def _refuse_rows(faulty: pa.ChunkedArray, first_row: int, fault: str, keys: pa.ChunkedArray | None = None) -> None:
    if len(found := pc.indices_nonzero(faulty)):
        first, plural = found[:_ROWS_NAMED], "s" * (len(found) > 1)
        rows = ", ".join(str(first_row + row + 1) for row in first.to_pylist())
        rows += " and more" if len(found) > _ROWS_NAMED else ""
        named = None if keys is None else f"key{plural} {', '.join(map(repr, keys.take(first).to_pylist()))}"
        raise DataError(
            f"{fault} in row{plural} {rows} (counted from 1). Nothing was written: correct or drop such rows.",
            values=named,
        )
