"""A file's rows as it holds them: typed for Parquet, and text at every leaf for CSV and JSON."""

import lzma
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import BATCH_ROWS, Workspace
from lakewright.sources.codecs.csv_file import open_csv
from lakewright.sources.codecs.json_file import open_json
from lakewright.sources.rows import Known, Rows

_ARROW_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_COMPRESSIONS = {*_ARROW_CODECS, ".xz", ".zip"}
_FORMATS: dict[str, str] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".psv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
}
_UNPACKING_ERRORS = (
    *(pa.ArrowException, OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile),
    RuntimeError,  # zipfile's word for a password or an unknown method
)
_PANDAS_ROW_LABELS = "__index_level_0__"
_PARQUET_BATCH_BYTES = 64 * 2**20


def _compression(name: str) -> str | None:
    suffix = PurePath(name).suffix.lower()
    return suffix if suffix in _COMPRESSIONS else None


def _format_of(name: str, config: SourceConfig) -> str | None:
    plain = PurePath(name).with_suffix("") if _compression(name) else PurePath(name)
    return (None if config.format == "dms" else config.format) or _FORMATS.get(plain.suffix.lower())


def can_hide_a_cut(name: str, config: SourceConfig) -> bool:
    """Plain CSV that stops inside a value is still valid. No other format is."""
    return _format_of(name, config) == "csv" and not _compression(name)


@contextmanager
def open_rows(path: Path, config: SourceConfig, known: Known, workspace: Workspace, after_bytes: int) -> Iterator[Rows]:
    """Rows within `after_bytes` of a text file are left out."""
    file_format = _format_of(path.name, config)
    if file_format is None:
        raise DataError("its name does not tell its format. Set `format` to parquet, csv or json, or narrow `files`.")
    if file_format == "parquet":
        # pandas suggests the name `.parquet.gzip` for a file whose pages are compressed, and which is not.
        with path.open("rb") as stream:
            is_plain = stream.read(4) == b"PAR1"
        with ExitStack() as stack:
            plain = path if is_plain else stack.enter_context(_unpacked(path, "utf-8", workspace))
            yield stack.enter_context(_parquet(plain))
        return

    def read(text: Path) -> AbstractContextManager[Rows]:
        return (open_csv if file_format == "csv" else open_json)(text, config, known, workspace)

    skip = old_size = set_aside = 0
    if after_bytes:
        with _unpacked(path, config.encoding, workspace, after_bytes) as old, read(old) as rows:
            skip, old_size = sum(batch.num_rows for batch in rows.batches()), old.stat().st_size
            set_aside = len(rows.unreadable())
    with _unpacked(path, config.encoding, workspace) as text, read(text) as rows:
        cut = bool(skip) and _cuts_a_line(text, old_size)
        yield replace(rows, skip=skip - cut, repeats_a_row=cut, unreadable=lambda: rows.unreadable()[set_aside:])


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
def _unpacked(path: Path, encoding: str, workspace: Workspace, size: int | None = None) -> Iterator[Path]:
    """The file, or its first `size` bytes, uncompressed and in UTF-8: itself where it is that already, else a copy."""
    compression = _compression(path.name)
    if not compression and encoding == "utf-8" and size is None:
        yield path
        return
    copy = workspace.scratch / uuid.uuid4().hex
    try:
        try:
            with pa.OSFile(str(path)) as file, copy.open("wb") as target:
                stream = _decompressed(file if size is None else file.get_stream(0, size), compression)
                shutil.copyfileobj(pa.transcoding_input_stream(stream, encoding, "utf-8"), target)
        except _UNPACKING_ERRORS as error:
            raise DataError(f"cannot be unpacked as {encoding} text ({error}). Is it whole?") from error
        yield copy
    finally:
        copy.unlink(missing_ok=True)


def _decompressed(file: Any, compression: str | None) -> Any:
    if compression == ".xz":
        return pa.input_stream(lzma.LZMAFile(file))
    if compression != ".zip":
        return pa.input_stream(file, compression=_ARROW_CODECS.get(compression or ""))
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not (name.endswith("/") or PurePath(name).name.startswith("."))]
    if len(names) != 1:
        raise DataError(f"is an archive of {len(names)} files, not of one. Unpack it into the source's folder.")
    return pa.input_stream(archive.open(names[0]))


def _cuts_a_line(path: Path, offset: int) -> bool:
    with path.open("rb") as stream:
        stream.seek(offset - 1)
        return set(stream.read(2)).isdisjoint(b"\r\n")
