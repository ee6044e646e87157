"""The files of AWS Database Migration Service: a full load, then changes that begin with `Op`: I, U or D.

Their timestamps tie, and a load's are later than those of the changes that follow it. So a change's position is its
file's place in time and then its row, and a load's is below them all.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import LOAD_POSITION, POSITION
from lakewright.errors import DataError
from lakewright.schema.cast import decoded
from lakewright.schema.meta import HUDI_DELETE_MARKER
from lakewright.sources.rows import Rows

DMS_OPERATION = "Op"

_LOAD_NAME = re.compile(r"LOAD[0-9A-F]+(\..*)?", re.IGNORECASE)
_TIMED_NAME = re.compile(r"(?:CDC_TXN-)?(20\d{6})-?(\d{6})(\d{0,4})(?:\.[A-Za-z].*)?")
# An int64 has room for four million rows a millisecond until 2073.
_EPOCH, _TICK, _ROWS_A_TICK = datetime(2000, 1, 1, tzinfo=UTC), timedelta(microseconds=100), 400_000
_ROWS_A_FILE = 2**32
_LAST_POSITION = 2**63 - 2**56


def is_dms_load(name: str) -> bool:
    return bool(_LOAD_NAME.fullmatch(PurePath(name).name))


def first_position(name: str, highest: int) -> int:
    """By the time in the file's name, so that a late file takes its place. Without one, after the `highest` so far."""
    if is_dms_load(name):
        return LOAD_POSITION
    if timed := _TIMED_NAME.fullmatch(PurePath(name).name):
        with suppress(ValueError):
            written = datetime.strptime(timed[1] + timed[2], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
            position = ((written - _EPOCH) // _TICK + int(timed[3].ljust(4, "0"))) * _ROWS_A_TICK + 1
            if position < _LAST_POSITION:
                return position
    return highest + _ROWS_A_FILE


def as_changes(rows: Rows, start: int, keep_operation: bool = False) -> Rows:
    """With a position and a delete marker in place of `Op`. A row that has no operation belongs to the load."""
    if not rows.schema:
        return rows
    names = rows.schema.names
    column = DMS_OPERATION if DMS_OPERATION in names else names[0] if start and names[0].lower() == "op" else None
    kept = [field for field in rows.schema if field.name != column or keep_operation]
    schema = pa.schema([*kept, (POSITION, pa.int64()), (HUDI_DELETE_MARKER, pa.bool_())])

    def batches() -> Iterator[pa.RecordBatch]:
        seen = 0
        for batch in rows.batches():
            given = decoded(batch[column]) if column else pa.nulls(batch.num_rows)
            operations = pc.utf8_upper(pc.utf8_trim_whitespace(given.cast(pa.string()))).fill_null("")
            if (bad := pc.index(pc.is_in(operations, pa.array(["I", "U", "D", ""])), False).as_py()) >= 0:
                raise DataError(
                    f"row {seen + bad + 1} has an operation that is not I, U or D. "
                    "Is this a file of DMS, and are the source's `columns` in its order?",
                    values=repr(operations[bad].as_py()),
                )
            positions = start + np.arange(seen, seen + batch.num_rows) if start else LOAD_POSITION
            notes = pc.if_else(pc.equal(operations, ""), pa.repeat(LOAD_POSITION, batch.num_rows), positions)
            columns = [*(batch[field.name] for field in kept), notes, pc.equal(operations, "D")]
            yield pa.record_batch(columns, schema=schema)
            seen += batch.num_rows

    return replace(rows, schema=schema, batches=batches)
