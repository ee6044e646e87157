"""`read` writes these formats. Each takes batches as they come, so memory does not follow the table."""

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from pyarrow import csv

from lakewright.cli.cells import as_text, json_lines
from lakewright.cli.terminal import aligned
from lakewright.text import printable

Batches = Iterable[pa.RecordBatch]

_TEXT_PIECE_BYTES = 4 * 2**20
_ROW_GROUP_BYTES = 64 * 2**20
_CELL_WIDTH = 80
# A spreadsheet may trim white space first, and some take the full-width forms of these signs too.
_FORMULA_START = r"^(?:[\t\r\n]|\s*[-+=@\x{ff0d}\x{ff0b}\x{ff1d}\x{ff20}])"


def write_table(schema: pa.Schema, batches: Batches, sink: BinaryIO) -> None:
    """Write aligned columns for people. Only this format holds every row in memory, and cuts long values."""
    rows = [
        [_cell(text) for text in row]
        for batch in batches
        for row in zip(*(as_text(column).to_pylist() for column in batch.columns), strict=True)
    ]
    sink.writelines(f"{line}\n".encode() for line in aligned(schema.names, rows))


def write_csv(schema: pa.Schema, batches: Batches, sink: BinaryIO, *, exact: bool = False) -> None:
    """Write CSV in which text is always quoted, so that an empty string differs from a null, which is an empty field.

    Unless it must be `exact`, text that a spreadsheet would run as a formula gets an apostrophe in front.
    """

    def write(columns: list[pa.Array]) -> None:
        fields = [_csv_field(column, exact) for column in columns]
        if sink.isatty():
            fields = list(map(_escape_controls, fields))
        text = pa.BufferOutputStream()
        csv.write_csv(pa.record_batch(fields, schema.names), text, csv.WriteOptions(include_header=False))
        sink.write(text.getvalue())

    write([pa.array([name]) for name in schema.names])
    for piece in _pieces(batches):
        write(piece.columns)


def write_json_lines(schema: pa.Schema, batches: Batches, sink: BinaryIO) -> None:
    for piece in _pieces(batches):
        sink.write(json_lines(piece))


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


WRITERS: dict[str, Callable[[pa.Schema, Batches, BinaryIO], None]] = {
    "table": write_table,
    "csv": write_csv,
    "jsonl": write_json_lines,
    "parquet": write_parquet,
}


def _csv_field(column: pa.Array, exact: bool) -> pa.Array:
    """Convert a column to what Arrow's CSV writer should get: numbers and booleans as they are, the rest as text."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column
    text = as_text(column)
    # A decimal is written as text, but its minus sign starts no formula.
    if exact or pa.types.is_decimal(kind):
        return text
    is_formula = pc.match_substring_regex(text, _FORMULA_START)
    if not pc.any(is_formula).as_py():
        return text
    return pc.if_else(is_formula, pc.binary_replace_slice(text, 0, 0, "'"), text)


def _escape_controls(field: pa.Array) -> pa.Array:
    if not pa.types.is_large_string(field.type):
        return field
    return pa.array([text and printable(text) for text in field.to_pylist()], field.type)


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
