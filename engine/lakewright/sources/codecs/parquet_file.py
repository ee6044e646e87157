"""Reads a Parquet file in its own types."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import BATCH_ROWS, Workspace
from lakewright.sources.codecs.compression import unpacked
from lakewright.sources.rows import Known, Rows

_PANDAS_ROW_LABELS = "__index_level_0__"
_BATCH_BYTES = 64 * 2**20


@contextmanager
def open_parquet(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    # pandas suggests the name `.parquet.gzip` for a file whose pages are compressed, and which is not.
    with path.open("rb") as stream:
        is_plain = stream.read(4) == b"PAR1"
    with ExitStack() as stack:
        plain = path if is_plain else stack.enter_context(unpacked(path, "utf-8", workspace))
        yield stack.enter_context(read_parquet(plain))


@contextmanager
def read_parquet(source: Path | pa.NativeFile) -> Iterator[Rows]:
    def unreadable(error: Exception) -> DataError:
        return DataError(
            f"not a whole Parquet file ({error}). If it is still being written, run again when it is done."
        )

    def batches() -> Iterator[pa.RecordBatch]:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
        try:
            for batch in file.iter_batches(max(1, min(2 * BATCH_ROWS, _BATCH_BYTES // (row_bytes + 1)))):
                yield batch.select(wanted)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(error) from error

    try:
        # Nanoseconds, the default for Spark's INT96 times, overflow at the year 9999 that databases use for "never".
        file = pq.ParquetFile(source, pre_buffer=False, buffer_size=2**20, coerce_int96_timestamp_unit="us")
    except (pa.ArrowException, OSError) as error:
        raise unreadable(error) from error
    with file:
        schema = file.schema_arrow
        wanted = [number for number, name in enumerate(schema.names) if name != _PANDAS_ROW_LABELS]
        yield Rows(pa.schema(map(schema.field, wanted)), batches, is_text=False)
