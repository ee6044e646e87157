"""This module reads what AWS Database Migration Service writes: a full load, then changes.

In files, a change begins with `Op`: I, U or D. Their timestamps tie, and a load's are later than those of the changes
that follow it. So a change's position is its file's place in time and then its row, and a load's is below them all.
A message is JSON with `data` and `metadata`, and its position is the time in the latter, on the same scale.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from enum import Enum, auto

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import LOAD_POSITION, POSITION, SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batches import as_mask, offsets_and_bytes
from lakewright.schema.cast import plain_values
from lakewright.schema.hints import NAMES, UNCHANGED, names_by_row
from lakewright.schema.meta import HUDI_DELETE_MARKER
from lakewright.schema.names import fold
from lakewright.schema.times import INSTANT
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.json import decode_json
from lakewright.sources.codecs.messages import Decoded, DecodedMessages, DecodeError, Messages, Problems, bisect, refuse
from lakewright.sources.messages import LOG_POSITION
from lakewright.sources.rows import Known, Rows

DMS_OPERATION = "Op"
OPERATIONS = ("I", "U", "D")

# An int64 has room for four million rows a millisecond until 2073.
_EPOCH, _TICK, _ROWS_A_TICK = datetime(2000, 1, 1, tzinfo=UTC), timedelta(microseconds=100), 400_000
_POINTERS = ("/data", "/metadata/record-type", "/metadata/operation", "/metadata/timestamp")
_LAST_POSITION = 2**63 - 2**56


class FileKind(Enum):
    LOAD = auto()
    TIMED = auto()  # all its rows are changes, even if they have no operation
    OTHER = auto()  # a row with no operation belongs to the load


def position_at(time: datetime) -> int:
    """Return the position of the first row of a file that was written then."""
    return (time - _EPOCH) // _TICK * _ROWS_A_TICK + 1


def with_values(rows: Rows, config: SourceConfig, known: Known) -> Rows:
    """Undo how DMS spells values in CSV: a null may have a word of its own, and bytes are hexadecimal.

    A value that the log did not have becomes null too, and `UNCHANGED` names its column.
    """
    if not rows.schema:
        return rows
    names, placeholder = rows.schema.names, config.unavailable_value
    types = {name: known.get(fold(name)) for name in names} if rows.delimiter else {}
    binary = {name for name, kind in types.items() if kind == pa.binary() or kind == pa.large_binary()}
    fields = [field.with_type(pa.binary()) if field.name in binary else field for field in rows.schema]
    schema = pa.schema([*fields, *[pa.field(UNCHANGED, NAMES)] * bool(placeholder)])
    nulls = pa.array([*config.null_values, *filter(None, [placeholder])], pa.string())
    # With a spelling of its own for null, an empty field is empty text.
    has_empty_text = bool(config.null_values) and "" not in config.null_values

    def value(values: pa.Array, name: str) -> pa.Array:
        if has_empty_text and types[name] == pa.string() and name != DMS_OPERATION:
            values = values.fill_null("")
        if (is_null := pc.is_in(values, nulls)).true_count:
            values = pc.if_else(is_null, None, values)
        return _from_hexadecimal(values, name) if name in binary else values

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in rows.batches():
            columns = list(map(value, batch.columns, names)) if types else batch.columns
            if placeholder:
                lacking = {fold(name): as_mask(pc.equal(batch[name], placeholder).fill_null(False)) for name in types}
                columns.append(names_by_row(lacking, len(batch)))
            yield pa.record_batch(columns, schema=schema)

    return replace(rows, schema=schema, batches=batches)


def _from_hexadecimal(values: pa.Array, name: str) -> pa.Array:
    digits = pc.replace_substring_regex(values.fill_null(""), r"^(0x|\\x)", "")
    if not pc.all(pc.match_substring_regex(digits, "^([0-9A-Fa-f]{2})*$"), min_count=0).as_py():
        raise DataError(f"its binary column {name!r} is not in hexadecimal. To keep the text, declare it as a string.")
    offsets, text = offsets_and_bytes(digits)
    buffers = [
        None,
        pa.py_buffer((offsets // 2).astype(np.int32)),
        pa.py_buffer(bytes.fromhex(text.tobytes().decode())),
    ]
    return pc.if_else(values.is_valid(), pa.Array.from_buffers(pa.binary(), len(values), buffers), None)


def as_changes(rows: Rows, kind: FileKind, start: int, keep_operation: bool, notes_position: bool) -> Rows:
    """Put a position and a delete marker in place of `Op`. `start` is the position of the first row, or of a load."""
    if not rows.schema:
        return rows
    names, is_load = rows.schema.names, kind == FileKind.LOAD
    column = DMS_OPERATION if DMS_OPERATION in names else names[0] if not is_load and names[0].lower() == "op" else None
    kept = [field for field in rows.schema if field.name != column or keep_operation]
    positioned = [(name, pa.int64()) for name in [POSITION, *[LOG_POSITION] * notes_position]]
    schema = pa.schema([*kept, *positioned, (HUDI_DELETE_MARKER, pa.bool_())])

    def batches() -> Iterator[pa.RecordBatch]:
        seen = 0
        for batch in rows.batches():
            given = plain_values(batch[column]) if column else pa.nulls(batch.num_rows)
            operations = pc.utf8_upper(pc.utf8_trim_whitespace(given.cast(pa.string()))).fill_null("")
            if (bad := pc.index(pc.is_in(operations, pa.array([*OPERATIONS, ""])), False).as_py()) >= 0:
                raise DataError(
                    f"row {seen + bad + 1} has an operation that is not I, U or D. "
                    "Is this a file of DMS, and are the source's `columns` in its order?",
                    values=repr(operations[bad].as_py()),
                )
            positions = pa.array(start + np.arange(seen, seen + batch.num_rows) * (not is_load))
            if kind == FileKind.OTHER:
                positions = pc.if_else(pc.equal(operations, ""), LOAD_POSITION, positions)
            notes = [*[positions] * len(positioned), pc.equal(operations, "D")]
            yield pa.record_batch([*(batch[field.name] for field in kept), *notes], schema=schema)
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
