"""A file's rows as it holds them: typed for Parquet, and text at every leaf for CSV and JSON."""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.config.source import FileFormat, SourceConfig
from lakewright.errors import DataError
from lakewright.ingest.csv_file import open_csv
from lakewright.ingest.json_file import read_json
from lakewright.ingest.rows import Rows
from lakewright.ingest.sql import BATCH_ROWS, Workspace

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_FORMATS: dict[str, FileFormat] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".psv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
}
_PANDAS_ROW_LABELS = "__index_level_0__"
_PARQUET_BATCH_BYTES = 64 * 2**20


def _format_of(path: Path, config: SourceConfig) -> FileFormat | None:
    plain = path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path
    return config.format or _FORMATS.get(plain.suffix.lower())


def can_hide_a_cut(path: Path, config: SourceConfig) -> bool:
    """Plain CSV that stops inside a value is still valid. No other format is."""
    return _format_of(path, config) == "csv" and path.suffix.lower() not in _COMPRESSIONS


@contextmanager
def open_rows(
    path: Path, config: SourceConfig, known: Mapping[str, pa.DataType | None], workspace: Workspace, after_bytes: int
) -> Iterator[Rows]:
    """`known` holds the columns to expect, by folded name. Rows within `after_bytes` of a text file are left out."""
    file_format = _format_of(path, config)
    if file_format is None:
        raise DataError("its name does not tell its format. Set `format` to parquet, csv or json, or narrow `files`.")
    if file_format == "parquet":
        with _parquet(path) as rows:
            yield rows
        return

    def read(text: Path) -> AbstractContextManager[Rows]:
        if file_format == "csv":
            return open_csv(text, config, known, workspace)
        return nullcontext(read_json(text, config, known, workspace))

    skip = old_size = 0
    if after_bytes:
        with _utf8(path, config, workspace, after_bytes) as old, read(old) as rows:
            skip, old_size = sum(batch.num_rows for batch in rows.batches()), old.stat().st_size
    with _utf8(path, config, workspace) as text, read(text) as rows:
        cut = bool(skip) and _cuts_a_line(text, old_size)
        yield replace(rows, skip=skip - cut, repeats_a_row=cut)


@contextmanager
def _parquet(path: Path) -> Iterator[Rows]:
    def unreadable(error: Exception) -> DataError:
        return DataError(
            f"not a whole Parquet file ({error}). If it is still being written, run again when it is done."
        )

    def batches() -> Iterator[pa.RecordBatch]:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
        try:
            for batch in file.iter_batches(max(1, min(2 * BATCH_ROWS, _PARQUET_BATCH_BYTES // (row_bytes + 1)))):
                yield batch.select(wanted)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(error) from error

    try:
        # Nanoseconds, the default for Spark's INT96 times, overflow at the year 9999 that databases use for "never".
        file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20, coerce_int96_timestamp_unit="us")
    except (pa.ArrowException, OSError) as error:
        raise unreadable(error) from error
    with file:
        schema = file.schema_arrow
        wanted = [number for number, name in enumerate(schema.names) if name != _PANDAS_ROW_LABELS]
        yield Rows(pa.schema(map(schema.field, wanted)), batches, is_text=False)


@contextmanager
def _utf8(path: Path, config: SourceConfig, workspace: Workspace, size: int | None = None) -> Iterator[Path]:
    """The file, or its first `size` bytes, as plain UTF-8: itself where it is that already, else a copy."""
    compression = _COMPRESSIONS.get(path.suffix.lower())
    if not compression and config.encoding == "utf-8" and size is None:
        yield path
        return
    copy = workspace.scratch / uuid.uuid4().hex
    try:
        try:
            with pa.OSFile(str(path)) as file, copy.open("wb") as target:
                stream = pa.input_stream(file if size is None else file.get_stream(0, size), compression=compression)
                shutil.copyfileobj(pa.transcoding_input_stream(stream, config.encoding, "utf-8"), target)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise DataError(f"cannot be unpacked as {config.encoding} text ({error}). Is it whole?") from error
        yield copy
    finally:
        copy.unlink(missing_ok=True)


def _cuts_a_line(path: Path, offset: int) -> bool:
    with path.open("rb") as stream:
        stream.seek(offset - 1)
        return set(stream.read(2)).isdisjoint(b"\r\n")
