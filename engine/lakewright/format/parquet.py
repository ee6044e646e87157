"""This module reads and writes Parquet as Hudi expects it, for base files and for the data blocks of logs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakewright.execution.batches import flat
from lakewright.format import bloom
from lakewright.format.checksum import ChecksumSink
from lakewright.schema.keys import KeyBounds
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, RECORD_KEY

ROW_GROUP_BYTES = 32 * 2**20

_FOOTER_PER_COLUMN = 160
_SAMPLE_ROWS = 1024
_FIRST_ROWS = 2048
_WRITE_BATCH_ROWS = 4096
_TINY_ROWS, _TINY_BYTES = 256, 2**15
_SMALL_ROWS, _SMALL_BYTES = 1024, 2**18
_BUFFER_BYTES = 2**16
_MOST_BATCH_ROWS = 2**17
_CONSTANT = pa.dictionary(pa.int32(), pa.string())


class RowWriter:
    """This writes rows, one row group a call, and fills in the text columns that are `constants` of the file."""

    def __init__(
        self,
        sink: ChecksumSink,
        schema: pa.Schema,
        constants: Mapping[str, str | None],
        key: Sequence[str] = (),
        with_bloom_filter: bool = False,
        watch: Callable[[pa.Table], None] | None = None,
    ) -> None:
        # Arrow writes every page's header apart, and each call into Python waits for the interpreter lock.
        self._sink, self._buffer = sink, pa.BufferedOutputStream(pa.PythonFile(sink, "w"), _BUFFER_BYTES)
        self._constants = constants
        self._schema = _as_written(schema, constants)
        self._writer: pq.ParquetWriter | None = None
        self._held: pa.Table | None = None  # a small first row group waits to show whether it is the only one
        self._held_bytes = 0
        self._footer_per_group = _FOOTER_PER_COLUMN * len(self._schema)
        self._row_groups = 0
        self._record_keys: list[pa.ChunkedArray] | None = [] if with_bloom_filter else None
        self._watch = watch
        self.rows = 0
        self.size = 0  # once it is closed
        self.keys = KeyBounds(key)

    @property
    def next_size(self) -> int:
        """Estimate the file's size if it ended with one more row group, of no rows."""
        bloom_filter = bloom.footer_size(self.rows) if self._record_keys else 0
        footer = (self._row_groups + 2) * self._footer_per_group + bloom_filter
        return int(self._buffer.tell()) + (self._held_bytes if self._held else 0) + footer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._buffer, self._writer or self._open_small() as writer:
            writer.add_key_value_metadata(bloom.footer(self._record_keys or ()))
            self._buffer.flush()
            self._sink.begin_tail()
        self.size = self._sink.tell()

    def write(self, rows: pa.Table, room: float = math.inf) -> None:
        """Rows that may take much of the `room` left in the file are encoded at once, so that their size is known."""
        if not rows.num_rows:
            return
        table = _with_constants(rows, self._schema, self._constants)
        if not self.rows and len(rows) <= _SMALL_ROWS and (nbytes := rows.nbytes) <= min(_SMALL_BYTES, room / 16):
            self._held, self._held_bytes = table, nbytes
        else:
            self._writer = self._writer or self._open(_dictionary_columns(table), "zstd")
            self._write_groups(self._writer, table)
        self._row_groups += 1
        self.keys.including(rows)
        if self._watch:
            self._watch(rows)
        if self._record_keys is not None:
            self._record_keys.append(rows[RECORD_KEY].drop_null())
        self.rows += table.num_rows

    def _write_groups(self, writer: pq.ParquetWriter, *tables: pa.Table) -> None:
        held, self._held = self._held, None
        for table in filter(None, (held, *tables)):
            writer.write_table(table, row_group_size=table.num_rows)

    def _open_small(self) -> pq.ParquetWriter:
        """Setting up zstd and choosing dictionaries would take most of a small file's time."""
        self._write_groups(writer := self._open([COMMIT_TIME, *self._constants], "snappy"))
        return writer

    def _open(self, dictionaries: list[str], codec: str) -> pq.ParquetWriter:
        # Nobody filters by sequence number, and comparing so many long texts is slow.
        with_statistics = [path for path in _leaves(self._schema) if path != COMMIT_SEQNO]
        return _writer(self._buffer, self._schema, dictionaries, with_statistics, codec)


class BlockEncoder:
    """This encodes the Parquet blocks of one commit's logs. A block is always read whole, so it has no statistics."""

    def __init__(self) -> None:
        self._dictionaries: list[str] | None = None  # the first large block decides for all

    def encode(self, rows: pa.Table, schema: pa.Schema, constants: Mapping[str, str | None]) -> pa.Buffer:
        table, content = _with_constants(rows, _as_written(schema, constants), constants), pa.BufferOutputStream()
        # In so few bytes, dictionaries and compression save less than they take to set up.
        if is_tiny := rows.num_rows <= _TINY_ROWS and rows.nbytes <= _TINY_BYTES:
            dictionaries = [COMMIT_TIME, *constants]
        else:
            dictionaries = self._dictionaries or _dictionary_columns(table)
            self._dictionaries = dictionaries if rows.num_rows >= _SAMPLE_ROWS else self._dictionaries
        with _writer(content, table.schema, dictionaries, False, "none" if is_tiny else "zstd") as writer:
            writer.write_table(table, row_group_size=table.num_rows)
        return content.getvalue()


def _as_written(schema: pa.Schema, constants: Mapping[str, str | None]) -> pa.Schema:
    for name in (*constants, COMMIT_TIME):
        if (at := schema.get_field_index(name)) >= 0:
            schema = schema.set(at, schema.field(at).with_type(_CONSTANT))
    return schema


def _with_constants(rows: pa.Table, schema: pa.Schema, constants: Mapping[str, str | None]) -> pa.Table:
    def column(name: str) -> pa.Array | pa.ChunkedArray:
        if name in constants:
            return repeated(constants[name], rows.num_rows)
        return pc.dictionary_encode(rows[name]) if name == COMMIT_TIME else rows[name]

    return pa.Table.from_arrays(list(map(column, schema.names)), schema=schema)


def _leaves(schema: pa.Schema) -> list[str]:
    """Return the paths of the columns in a file. Only Arrow knows how it names those in lists and maps."""
    if not any(map(pa.types.is_nested, schema.types)):
        return list(schema.names)
    content = pa.BufferOutputStream()
    pq.write_metadata(schema, content)
    return [column.path for column in pq.read_metadata(pa.BufferReader(content.getvalue())).schema]


def _dictionary_columns(rows: pa.Table) -> list[str]:
    """Trying a dictionary on a column of many values costs time, and is thrown away."""
    sample = rows.slice(0, _SAMPLE_ROWS)
    return [name for name in sample.column_names if _has_few_values(flat(sample[name]))]


def _writer(
    sink: pa.NativeFile, schema: pa.Schema, dictionaries: list[str], statistics: list[str] | bool, codec: str
) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        sink,
        schema,
        compression=codec,
        compression_level=1 if codec == "zstd" else None,
        use_dictionary=dictionaries,
        write_statistics=statistics,
        max_rows_per_page=_MOST_BATCH_ROWS,  # each page has a fixed cost, and no reader skips ours
        write_batch_size=_WRITE_BATCH_ROWS,
        write_page_checksum=True,
        store_schema=False,
    )


def repeated(text: str | None, count: int) -> pa.Array:
    if text is None:
        return pa.nulls(count, _CONSTANT)
    indices = pa.array(np.zeros(count, np.int32))
    return pa.DictionaryArray.from_arrays(indices, pa.array([text], pa.string()), safe=False)


def _has_few_values(sample: pa.Array) -> bool:
    if pa.types.is_nested(sample.type) or sample.type == _CONSTANT:
        return bool(sample.type == _CONSTANT)
    return bool(len(sample.unique()) <= 0.9 * (len(sample) - sample.null_count))


def open_file(source: pa.NativeFile, streams: bool = True) -> pq.ParquetFile:
    """With `streams`, a row group may be of any size. That costs a copy."""
    return pq.ParquetFile(
        source,
        buffer_size=2**20 if streams else 0,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # Spark's old times do not fit in nanoseconds
    )


def column_names(file: pq.ParquetFile) -> list[str]:
    """Return what `schema_arrow.names` does, without converting the whole schema each time."""
    return list(dict.fromkeys(path[0] for path in file.reader.column_paths))


def read_rows(
    file: pq.ParquetFile, columns: Sequence[str], groups: Iterable[int] | None = None, is_ours: bool = True
) -> Iterator[pa.Table]:
    """Stream columns that the file has, from some row groups or from all. Our own row groups are small."""
    wanted = list(columns)
    for number in range(file.num_row_groups) if groups is None else groups:
        group = file.metadata.row_group(number)
        fitting = group.num_rows * ROW_GROUP_BYTES // max(group.total_byte_size, ROW_GROUP_BYTES)
        most, rows_read = max(1, min(fitting, _MOST_BATCH_ROWS)), 0
        for batch in file.iter_batches(
            most if is_ours else min(most, _FIRST_ROWS), [number], wanted, use_threads=False
        ):
            if not is_ours:  # Dictionaries hide how large rows are, so each batch sizes the next.
                file.reader.set_batch_size(max(1, min(most, ROW_GROUP_BYTES * len(batch) // (batch.nbytes + 1))))
            rows_read += batch.num_rows
            yield pa.Table.from_batches([batch])
        if wanted and rows_read != group.num_rows:
            raise ValueError(f"a row group has {rows_read} of its {group.num_rows} rows")
