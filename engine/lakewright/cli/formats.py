"""`read` writes these formats. Each takes batches as they come, so memory does not follow the table.

Arrow's CSV writer refuses nested and binary values, and it has no JSON writer, so whole columns become text here:
decimals keep every digit, times are ISO 8601, bytes are hexadecimal, and nested values are JSON.
"""

import binascii
import json
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from pyarrow import csv

from lakewright.cli.terminal import aligned
from lakewright.text import printable

Batches = Iterable[pa.RecordBatch]
_Writer = Callable[[pa.Schema, Batches, BinaryIO], None]

_TEXT_PIECE_BYTES = 4 * 2**20
_ROW_GROUP_BYTES = 64 * 2**20
_CELL_WIDTH = 80
# A spreadsheet may trim white space first, and some take the full-width forms of these signs too.
_FORMULA_START = r"^(?:[\t\r\n]|\s*[-+=@\x{ff0d}\x{ff0b}\x{ff1d}\x{ff20}])"

# Offsets have 64 bits, since a batch's text can be several times the size of the batch.
_TEXT = pa.large_string()
_NOTHING = pa.scalar("", _TEXT)
_CONTROL_CHARACTERS = [chr(code) for code in (*range(0x20), *range(0x7F, 0xA0))]


def write_table(schema: pa.Schema, batches: Batches, sink: BinaryIO) -> None:
    """Write aligned columns for people. Only this format holds every row in memory, and cuts long values."""
    rows = [
        [_cell(text) for text in row]
        for batch in batches
        for row in zip(*(as_text(column).to_pylist() for column in batch.columns), strict=True)
    ]
    sink.write("".join(f"{line}\n" for line in aligned(schema.names, rows)).encode())


def write_csv(schema: pa.Schema, batches: Batches, sink: BinaryIO, *, exact: bool = False) -> None:
    """Write CSV in which text is always quoted, so that an empty string differs from a null, which is an empty field.

    Unless it must be `exact`, text that a spreadsheet would run as a formula gets an apostrophe in front.
    """

    def write(columns: list[pa.Array]) -> None:
        fields = [_csv_field(column, exact, sink.isatty()) for column in columns]
        text = pa.BufferOutputStream()
        csv.write_csv(pa.record_batch(fields, schema.names), text, csv.WriteOptions(include_header=False))
        sink.write(text.getvalue())

    write([pa.array([name]) for name in schema.names])
    for piece in _pieces(batches):
        write(piece.columns)


def write_jsonl(schema: pa.Schema, batches: Batches, sink: BinaryIO) -> None:
    for piece in _pieces(batches):
        lines = _concat(_json_objects(piece.schema.names, piece.columns), "\n")
        sink.write(pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), _NOTHING)[0].as_buffer())


def write_parquet(schema: pa.Schema, batches: Batches, sink: BinaryIO) -> None:
    with pyarrow.parquet.ParquetWriter(sink, schema) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(batch)
            size += batch.nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


WRITERS: dict[str, _Writer] = {"table": write_table, "csv": write_csv, "jsonl": write_jsonl, "parquet": write_parquet}


def _csv_field(column: pa.Array, exact: bool, to_terminal: bool) -> pa.Array:
    """Convert a column to what Arrow's CSV writer should get: numbers and booleans as they are, the rest as text."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column
    text = as_text(column)
    # A decimal is written as text, but its minus sign starts no formula.
    if not exact and not pa.types.is_decimal(kind):
        is_formula = pc.match_substring_regex(text, _FORMULA_START)
        if pc.any(is_formula).as_py():
            text = pc.if_else(is_formula, pc.binary_replace_slice(text, 0, 0, "'"), text)
    return pa.array([each and printable(each) for each in text.to_pylist()], _TEXT) if to_terminal else text


def _pieces(batches: Batches) -> Iterator[pa.RecordBatch]:
    """Cut batches into small pieces, since making text copies a batch several times over."""
    for batch in batches:
        rows = max(1, batch.num_rows * _TEXT_PIECE_BYTES // max(batch.nbytes, _TEXT_PIECE_BYTES))
        for start in range(0, batch.num_rows, rows):
            yield batch.slice(start, rows)


def _cell(text: str | None) -> str:
    if text is None:
        return "NULL"
    return text if len(text) <= _CELL_WIDTH else f"{text[: _CELL_WIDTH - 1]}…"


def as_text(column: pa.Array) -> pa.Array:
    """Write each value as text, and leave nulls null."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return as_text(column.dictionary_decode())
    if pa.types.is_nested(kind):
        return pc.if_else(column.is_valid(), as_json(column), None)
    if pa.types.is_decimal(kind):
        return _decimals(column)
    if pa.types.is_timestamp(kind):
        in_utc = column.cast(pa.timestamp(kind.unit)).cast(_TEXT)
        return _concat(pc.replace_substring(in_utc, " ", "T", max_replacements=1), "Z" if kind.tz else "")
    if pa.types.is_floating(kind):
        # A point keeps a whole number a float, and minus zero negative, for whoever parses it.
        text = pc.replace_substring_regex(column.cast(_TEXT), r"^(-?\d+)$", r"\1.0")
        return pc.replace_substring(pc.replace_substring(text, "inf", "Infinity"), "nan", "NaN")
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return _hexadecimal(column.cast(pa.large_binary()))
    return column.cast(_TEXT)


def as_json(column: pa.Array) -> pa.Array:
    """Write each value as JSON, a null too."""
    kind = column.type
    if pa.types.is_struct(kind):
        values = _json_objects([field.name for field in kind], column.flatten())
    elif pa.types.is_map(kind):
        keys, items = _elements(column).flatten()
        values = _concat("{", _join_by_row(_concat(_json_strings(as_text(keys)), ":", as_json(items)), column), "}")
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        values = _concat("[", _join_by_row(as_json(_elements(column)), column), "]")
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        values = as_text(column)
    elif pa.types.is_floating(kind):
        # JSON has no number for NaN or infinity.
        text = as_text(column)
        values = pc.if_else(pc.is_finite(column), text, _concat('"', text, '"'))
    else:
        values = _json_strings(as_text(column))
    return pc.if_else(column.is_valid(), values, pa.scalar("null", _TEXT))


def _json_objects(names: list[str], columns: list[pa.Array]) -> pa.Array:
    parts: list[object] = []
    for name, column in zip(names, columns, strict=True):
        parts += [f"{',' if parts else ''}{json.dumps(name)}:", as_json(column)]
    return _concat("{", *parts, "}")


def _elements(lists: pa.Array) -> pa.Array:
    """Return the elements of these rows alone. `values` holds those of the whole array that was sliced."""
    return lists.values[lists.offsets[0].as_py() : lists.offsets[-1].as_py()]


def _join_by_row(elements: pa.Array, lists: pa.Array) -> pa.Array:
    """Join the elements of each row with commas."""
    offsets = pc.subtract(lists.offsets, lists.offsets[0])
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, elements), pa.scalar(",", _TEXT))


def _json_strings(text: pa.Array) -> pa.Array:
    for special in ("\\", '"'):
        text = pc.replace_substring(text, special, "\\" + special)
    if pc.any(pc.match_substring_regex(text, r"[\x00-\x1f\x7f-\x9f]")).as_py():
        for control in _CONTROL_CHARACTERS:
            text = pc.replace_substring(text, control, json.dumps(control)[1:-1])
    return _concat('"', text, '"')


def _decimals(column: pa.Array) -> pa.Array:
    """Write decimals in full. Arrow's own cast would give a small value or a zero an exponent: 0E-8."""
    precision, scale = column.type.precision, column.type.scale
    unscaled = column.cast(pa.decimal256(precision, scale)).view(pa.decimal256(precision, 0)).cast(_TEXT)
    if scale == 0:
        return unscaled
    digits = pc.ascii_lpad(pc.ascii_ltrim(unscaled, "-"), scale + 1, "0")
    unsigned = pc.binary_replace_slice(digits, -scale, -scale, ".")
    return pc.if_else(pc.starts_with(unscaled, "-"), _concat("-", unsigned), unsigned)


def _hexadecimal(column: pa.Array) -> pa.Array:
    _, offsets, content = column.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(column) + 1, column.offset * 8)
    digits = binascii.hexlify(memoryview(content)[bounds[0] : bounds[-1]])
    buffers = [None, pa.py_buffer((bounds - bounds[0]) * 2), pa.py_buffer(digits)]
    return pc.if_else(column.is_valid(), pa.Array.from_buffers(_TEXT, len(column), buffers), None)


def _concat(*parts: object) -> pa.Array:
    """Concatenate columns and constants, row by row."""
    return pc.binary_join_element_wise(*(pa.scalar(p, _TEXT) if isinstance(p, str) else p for p in (*parts, "")))
