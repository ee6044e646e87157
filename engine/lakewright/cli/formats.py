"""The formats of `read`. Each writes a stream of batches as it comes, so memory does not follow the table."""

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from lakewright.cli.cells import as_text, json_lines
from lakewright.cli.terminal import aligned, printable

Batches = Iterable[pa.RecordBatch]

_TEXT_PIECE_BYTES = 4 * 2**20
_ROW_GROUP_BYTES = 64 * 2**20
_CELL_WIDTH = 80


def write_table(schema: pa.Schema, batches: Batches, sink: BinaryIO) -> None:
    """For people, and for few rows: the only format that holds them all, and that cuts long values."""
    rows = [
        [_cell(text) for text in row]
        for batch in batches
        for row in zip(*(as_text(column).to_pylist() for column in batch.columns), strict=True)
    ]
    sink.write(f"{aligned(schema.names, rows)}\n".encode())


def write_csv(schema: pa.Schema, batches: Batches, sink: BinaryIO) -> None:
    """Text is always quoted, so an empty string differs from a null, which is an empty field."""

    def write(rows: pa.RecordBatch, *, header: bool) -> None:
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(rows, text, pyarrow.csv.WriteOptions(include_header=header))
        content = text.getvalue()
        sink.write(printable(str(content, "utf-8"), keep="\n").encode() if sink.isatty() else content)

    write(pa.record_batch([pa.array([], pa.string())] * len(schema), schema.names), header=True)
    for piece in _pieces(batches):
        columns = [column if _is_plain(column.type) else as_text(column) for column in piece.columns]
        write(pa.record_batch(columns, schema.names), header=False)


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


def _is_plain(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _pieces(batches: Batches) -> Iterator[pa.RecordBatch]:
    """Making text copies a batch several times over, so take a little of it at a time."""
    for batch in batches:
        rows = max(1, batch.num_rows * _TEXT_PIECE_BYTES // max(batch.nbytes, _TEXT_PIECE_BYTES))
        for start in range(0, batch.num_rows, rows):
            yield batch.slice(start, rows)


def _cell(text: str | None) -> str:
    if text is None:
        return "NULL"
    return text if len(text) <= _CELL_WIDTH else f"{text[: _CELL_WIDTH - 1]}…"
