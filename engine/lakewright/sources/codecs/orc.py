"""This module reads ORC files in their own types."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batch_size import SAMPLE_ROWS, rows_to_read
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs.compression import unpacked
from lakewright.sources.codecs.file_types import FileTypes
from lakewright.sources.codecs.legacy_calendar import LegacyCalendar
from lakewright.sources.rows import Known, Rows

_MOST_SAMPLE_BATCHES = 1000
_SPARK_TYPE = b"spark.sql.catalyst.type"


@contextmanager
def open_orc(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    # Both are slow to import. Only a dataset reads less than a whole stripe at once.
    from pyarrow import dataset, orc

    def scan(rows: int) -> Iterator[pa.RecordBatch]:
        with _explaining_errors():
            files = dataset.dataset(plain, format="orc")
            yield from map(_with_sparks_types, files.to_batches(batch_size=rows, batch_readahead=0, use_threads=False))

    @cache
    def batch_rows() -> int:
        # Arrow runs a scan that is dropped to its end, so a sample must not cut the file into very many batches.
        sample = min(max(SAMPLE_ROWS, row_count // _MOST_SAMPLE_BATCHES), rows_to_read(0))
        first = next(scan(sample), None)
        return rows_to_read(first.nbytes / sample) if first else sample

    with unpacked(path, "utf-8", workspace) as plain:
        with _explaining_errors(), pa.OSFile(str(plain)) as stream:
            file = orc.ORCFile(stream)
            schema, row_count, is_java = file.schema, file.nrows, file.writer == "ORC_JAVA"
        # Iceberg writes through Java's library, but not in its calendar.
        calendar = LegacyCalendar(dates=is_java and not any(b"iceberg.id" in (each.metadata or {}) for each in schema))
        if schema.names[:1] == ["operation"] and {"originalTransaction", "rowId", "row"} <= set(schema.names):
            raise DataError("belongs to a transactional Hive table, and holds its edits. Export the table's rows.")
        schema = _with_sparks_types(pa.RecordBatch.from_pylist([], schema)).schema
        yield FileTypes(known, config.transform or "", calendar).rows(schema, lambda: scan(batch_rows()))


def _with_sparks_types(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Spark writes a timestamp with no zone as a count of microseconds, and notes that beside it."""
    columns = [
        values.view(pa.timestamp("us")) if (column.metadata or {}).get(_SPARK_TYPE) == b"timestamp_ntz" else values
        for column, values in zip(batch.schema, batch.columns, strict=True)
    ]
    return pa.record_batch(columns, names=batch.schema.names)


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if "nanosecond resolution" in str(error):
            remedy = "which cannot be read from ORC. Write the file as Parquet, or that column as text."
            raise DataError(f"has a timestamp outside the years 1678 to 2261, {remedy}", values=error) from None
        remedy = "If it is still being written, run again when it is done."
        raise DataError(f"not a whole ORC file. {remedy}", values=error) from None
