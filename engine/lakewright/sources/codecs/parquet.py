"""This module reads Parquet in its own types, from a file or from messages that each hold one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batch_size import parquet_rows_to_read
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs.compression import unpacked
from lakewright.sources.codecs.file_types import FileTypes
from lakewright.sources.codecs.legacy_calendar import LegacyCalendar
from lakewright.sources.codecs.messages import Decoded, DecodedMessages, Messages, Problems
from lakewright.sources.rows import Known, Rows

_PANDAS_ROW_LABELS = "__index_level_0__"


@contextmanager
def open_parquet(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    # pandas suggests the name `.parquet.gzip` for a file whose pages are compressed, and which is not.
    with path.open("rb") as stream:
        is_plain = stream.read(4) == b"PAR1"
    unpacking = nullcontext(path) if is_plain else unpacked(path, "utf-8", workspace)
    with unpacking as plain, _read(plain, config.transform or "", known) as rows:
        yield rows


@contextmanager
def _read(source: Path | pa.NativeFile, query: str, known: Known) -> Iterator[Rows]:
    def batches() -> Iterator[pa.RecordBatch]:
        with _explaining_errors():
            for batch in file.iter_batches(parquet_rows_to_read(file), use_threads=False):
                yield batch if len(wanted) == batch.num_columns else batch.select(wanted)

    with _explaining_errors():
        # Nanoseconds, the default for Spark's INT96 times, overflow at the year 9999 that databases use for "never".
        if _has_int96_nanoseconds(file := _opened(source, "us"), source):
            file = _opened(source, "ns")
    with file:
        schema = file.schema_arrow
        wanted = [number for number, name in enumerate(schema.names) if name != _PANDAS_ROW_LABELS]
        notes = {key.decode("latin1"): text.decode("latin1") for key, text in (file.metadata.metadata or {}).items()}
        leaves = zip(file.schema, file.reader.column_paths, strict=True)
        int96 = {path[0] for leaf, path in leaves if leaf.physical_type == "INT96"}
        types = FileTypes(known, query, LegacyCalendar.of(notes), int96)
        yield types.rows(pa.schema(map(schema.field, wanted)), batches)


def _opened(source: Path | pa.NativeFile, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(source, pre_buffer=False, buffer_size=2**20, coerce_int96_timestamp_unit=int96_unit)


def _has_int96_nanoseconds(file: pq.ParquetFile, source: Path | pa.NativeFile) -> bool:
    """Tell whether reading in microseconds would cut a time short. Hive and Impala write such times, but not Spark."""
    paths = [leaf.path for leaf in file.schema if leaf.physical_type == "INT96"]
    if not paths or b"org.apache.spark.version" in (file.metadata.metadata or {}):
        return False
    are_finer = are_far = False
    with _opened(source, "ns") as exact:
        for path in paths:
            for pair in zip(
                *(each.iter_batches(columns=[path], use_threads=False) for each in (file, exact)), strict=True
            ):
                micros, nanos = (_ticks(batch.column(0)) for batch in pair)
                are_far |= bool((np.abs(micros) > np.iinfo(np.int64).max // 1000).any())
                are_finer |= bool((nanos != micros * 1000).any())  # a far time wraps round alike on both sides
    if are_finer and are_far:
        raise DataError(
            "has INT96 times with nanoseconds beside times outside the years 1678 to 2261, and no type holds both. "
            "Write it again with times in microseconds."
        )
    return are_finer


def _ticks(values: pa.Array) -> NDArray[np.int64]:
    """Return the numbers behind the times, in a column that has only that one leaf."""
    while pa.types.is_nested(values.type):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    return np.asarray(values.drop_null().cast(pa.int64()))


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        remedy = "If it is still being written, run again when it is done."
        raise DataError(f"not a whole Parquet file ({error}). {remedy}") from error


def decode_parquet(messages: Messages, query: str) -> DecodedMessages:
    indexes, unread = messages.with_values()

    def rows(known: Known, problems: Problems) -> list[Decoded]:
        tables = []
        for index in indexes.tolist():
            try:
                with _read(pa.BufferReader(messages.values[index].as_buffer()), query, known) as found:
                    tables += [(np.full(len(batch), index), pa.table(batch)) for batch in found.batches()]
            except DataError as error:
                problems[index] = "it is not a whole Parquet file" if error.__cause__ else str(error).rstrip(".")
        return tables

    return DecodedMessages(rows, unread)
