"""This module reads what AWS Database Migration Service writes: a full load, then changes.

In files, a change begins with `Op`: I, U or D. Their timestamps tie, and a load's are later than those of the changes
that follow it. So a change's position is its file's place in time and then its row, and a load's is below them all.
A message is JSON with `data` and `metadata`, and its position is the time in the latter, on the same scale.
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
from lakewright.execution.batches import as_mask
from lakewright.schema.cast import plain_values
from lakewright.schema.meta import HUDI_DELETE_MARKER
from lakewright.schema.times import INSTANT
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.json import decode_json
from lakewright.sources.codecs.messages import Decoded, DecodedMessages, DecodeError, Messages, Problems, bisect, refuse
from lakewright.sources.rows import Known, Rows

DMS_OPERATION = "Op"

_LOAD_NAME = re.compile(r"LOAD[0-9A-F]+(\..*)?", re.IGNORECASE)
_TIMED_NAME = re.compile(r"(?:CDC_TXN-)?(20\d{6})-?(\d{6})(\d{0,4})(?:\.[A-Za-z].*)?")
# An int64 has room for four million rows a millisecond until 2073.
_EPOCH, _TICK, _ROWS_A_TICK = datetime(2000, 1, 1, tzinfo=UTC), timedelta(microseconds=100), 400_000
_ROWS_A_FILE = 2**32
_POINTERS = ("/data", "/metadata/record-type", "/metadata/operation", "/metadata/timestamp")
_LAST_POSITION = 2**63 - 2**56


def is_dms_load(name: str) -> bool:
    return bool(_LOAD_NAME.fullmatch(PurePath(name).name))


def first_position(name: str, highest: int) -> int:
    """Go by the time in the file's name, so that a late file takes its place. With none, follow the `highest`."""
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
    """Put a position and a delete marker in place of `Op`. A row that has no operation belongs to the load."""
    if not rows.schema:
        return rows
    names = rows.schema.names
    column = DMS_OPERATION if DMS_OPERATION in names else names[0] if start and names[0].lower() == "op" else None
    kept = [field for field in rows.schema if field.name != column or keep_operation]
    schema = pa.schema([*kept, (POSITION, pa.int64()), (HUDI_DELETE_MARKER, pa.bool_())])

    def batches() -> Iterator[pa.RecordBatch]:
        seen = 0
        for batch in rows.batches():
            given = plain_values(batch[column]) if column else pa.nulls(batch.num_rows)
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


def decode_dms(messages: Messages) -> DecodedMessages:
    indexes, texts, problems = messages.texts()
    is_json, (data, *metadata) = json_text.extract(texts, _POINTERS)
    record_types, operations, times = (pc.ascii_trim(each, '"').fill_null("") for each in metadata)
    refuse(indexes, ~is_json, json_text.NOT_JSON, problems)
    indexes = indexes[is_json]

    def is_any_of(*names: str) -> np.ndarray:
        return as_mask(pc.is_in(operations, pa.array(names)))

    is_row = is_any_of("load", "insert", "update", "delete") & json_text.starts(data, "{")
    is_control = as_mask(pc.equal(record_types, "control"))
    refuse(indexes, is_any_of("truncate-table"), "it truncates the table, which must be done by hand", problems)
    refuse(indexes, ~is_row & ~is_control, "it is not a record of DMS, with `data` and `metadata`", problems)

    count, is_change = len(messages.values), is_row & ~is_any_of("load")
    positions, deleted, places = np.full(count, LOAD_POSITION), np.zeros(count, np.bool_), np.full(count, -1)
    change_times = times.filter(is_change)
    for some, found in bisect(indexes[is_change], lambda run: _positions_at(change_times[run]), problems):
        positions[some] = found
    deleted[indexes], places[indexes[is_row]] = is_any_of("delete"), np.flatnonzero(is_row)
    places[list(problems)] = -1
    values = data.cast(pa.large_binary()).take(pa.array(places, mask=places < 0))
    chunk = decode_json(replace(messages, values=values))

    def rows(known: Known, found: Problems) -> list[Decoded]:
        runs = chunk.rows(known, found)
        return [(some, table.append_column(HUDI_DELETE_MARKER, pa.array(deleted[some]))) for some, table in runs]

    return replace(chunk, rows=rows, problems=chunk.problems | problems, positions=positions)


def _positions_at(times: pa.Array) -> np.ndarray:
    microseconds = times.cast(INSTANT).cast(pa.int64()).to_numpy() - int(_EPOCH.timestamp()) * 10**6
    scale = _ROWS_A_TICK // _TICK.microseconds
    if not 0 <= microseconds.min() <= microseconds.max() < _LAST_POSITION // scale:
        raise DecodeError("its timestamp is not in the years 2000 to 2072")
    return np.asarray(microseconds * scale + 1)
