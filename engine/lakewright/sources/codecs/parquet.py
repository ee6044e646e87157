"""This module reads Parquet in its own types, from a file or from messages that each hold one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import BATCH_ROWS, Workspace
from lakewright.sources.codecs.compression import unpacked
from lakewright.sources.codecs.messages import DecodedMessages, Messages
from lakewright.sources.rows import Known, Rows

_PANDAS_ROW_LABELS = "__index_level_0__"
_BATCH_BYTES = 64 * 2**20


@contextmanager
def open_parquet(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    # pandas suggests the name `.parquet.gzip` for a file whose pages are compressed, and which is not.
    with path.open("rb") as stream:
        is_plain = stream.read(4) == b"PAR1"
    with nullcontext(path) if is_plain else unpacked(path, "utf-8", workspace) as plain, _read(plain) as rows:
        yield rows


@contextmanager
def _read(source: Path | pa.NativeFile) -> Iterator[Rows]:
    def batches() -> Iterator[pa.RecordBatch]:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
        with _explaining_errors():
            for batch in file.iter_batches(max(1, min(2 * BATCH_ROWS, _BATCH_BYTES // (row_bytes + 1)))):
                yield batch.select(wanted)

    with _explaining_errors():
        # Nanoseconds, the default for Spark's INT96 times, overflow at the year 9999 that databases use for "never".
        file = pq.ParquetFile(source, pre_buffer=False, buffer_size=2**20, coerce_int96_timestamp_unit="us")
    with file:
        schema = file.schema_arrow
        wanted = [number for number, name in enumerate(schema.names) if name != _PANDAS_ROW_LABELS]
        yield Rows(pa.schema(map(schema.field, wanted)), batches, is_text=False)


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        remedy = "If it is still being written, run again when it is done."
        raise DataError(f"not a whole Parquet file ({error}). {remedy}") from error


def decode_parquet(messages: Messages) -> DecodedMessages:
    (indexes, problems), decoded = messages.with_values(), []
    for index in indexes.tolist():
        try:
            with _read(pa.BufferReader(messages.values[index].as_buffer())) as rows:
                decoded += [(np.full(len(batch), index), pa.table(batch)) for batch in rows.batches()]
        except DataError:
            problems[index] = "it is not a whole Parquet file"
    return DecodedMessages(lambda *_: decoded, problems)
