"""This module reads ORC files in their own types."""

from collections.abc import Iterator
from contextlib import contextmanager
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

_SPARK_TYPE = b"spark.sql.catalyst.type"


@contextmanager
def open_orc(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    # Both are slow to import. Only a dataset reads less than a whole stripe at once.
    from pyarrow import dataset, orc

    def scan(rows: int) -> Iterator[pa.RecordBatch]:
        with _explaining_errors():
            files = dataset.dataset(plain, format="orc")
            yield from map(_with_sparks_types, files.to_batches(batch_size=rows, batch_readahead=0, use_threads=False))

    def batches() -> Iterator[pa.RecordBatch]:
        if (first := next(scan(SAMPLE_ROWS), None)) is not None:
            yield from scan(rows_to_read(first.nbytes / SAMPLE_ROWS))

    with unpacked(path, "utf-8", workspace) as plain:
        with _explaining_errors(), pa.OSFile(str(plain)) as stream:
            file = orc.ORCFile(stream)
            schema, is_java = file.schema, file.writer == "ORC_JAVA"
        # Iceberg writes through Java's library, but not in its calendar.
        calendar = LegacyCalendar(dates=is_java and not any(b"iceberg.id" in (each.metadata or {}) for each in schema))
        if schema.names[:1] == ["operation"] and {"originalTransaction", "rowId", "row"} <= set(schema.names):
            raise DataError("belongs to a transactional Hive table, and holds its edits. Export the table's rows.")
        schema = _with_sparks_types(pa.RecordBatch.from_pylist([], schema)).schema
        yield FileTypes(known, config.transform or "", calendar).rows(schema, batches)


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
