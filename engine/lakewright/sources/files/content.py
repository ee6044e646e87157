"""A file is known by its content, which is its bytes once they are decompressed."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.errors import DataError, StorageError
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs.compression import compression_of, unpacked
from lakewright.sources.files.listing import ListedFile
from lakewright.sources.files.names import is_serial

_BLOCK_BYTES, _HEAD_BYTES = 2**20, 2**16
_SAMPLED_LINES, _MOST_PARQUET_ROWS = 6, 100
_DELIMITER = re.compile(rb"[,;|\t]")
# A spreadsheet changes these when it saves a file.
_PUNCTUATION = re.compile(rb"[^0-9A-Za-z\n\x80-\xff]")


class Content(NamedTuple):
    sha256: str = ""
    length: int = 0  # below zero in an earlier release's entry for a compressed file, which hashed its packed bytes
    sample: tuple[int, ...] = ()  # the checksums of its first rows, by which a mended file is recognized
    keys: int = 0  # a checksum of the first fields of those rows, if they are text and all differ


class Inspection(NamedTuple):
    """This compares a file with what was taken of it before."""

    content: Content = Content()
    packed_sha256: str = ""  # of a compressed file's own bytes
    bytes_taken: int = 0  # the length of the earlier content, if the file begins with all of it
    rows_kept: int = 0  # of those that the earlier content sampled
    has_rows: bool = True


@contextmanager
def on_disk(file: ListedFile, workspace: Workspace, size: int | None = None) -> Iterator[Path]:
    """Yield a local file with the content, or with that of the first `size` bytes."""
    with _explaining_errors(file), file.fetched(workspace) as packed, _decompressed(packed, workspace, size) as path:
        yield path


def content_of(path: Path, is_text: bool) -> Content:
    sample = _row_checksums(path, is_text, _SAMPLED_LINES)
    return Content(_sha256(path), path.stat().st_size, tuple(sample), _keys_checksum(path) if is_text else 0)


def inspect(file: ListedFile, workspace: Workspace, is_text: bool, before: Content, size_before: int) -> Inspection:
    """Read the file. One that cannot be read is like no other, and is refused when its turn comes."""
    try:
        with _explaining_errors(file), file.fetched(workspace) as packed, _decompressed(packed, workspace) as path:
            if before.length < 0 and compression_of(file.name) and _sha256(packed, size_before) == before.sha256:
                with _decompressed(packed, workspace, size_before) as old:
                    before = content_of(old, is_text)
            content = content_of(path, is_text)
            start = _sha256(path, before.length) if 0 < before.length < content.length else content.sha256
            rows = set(_row_checksums(path, is_text, _HEAD_BYTES) if before.sample else ())
            return Inspection(
                content,
                _sha256(packed) if packed != path else "",
                before.length if start == before.sha256 else 0,
                sum(row in rows for row in before.sample),
                not is_text or bool(content.sample) or b"{" in _head(path),
            )
    except DataError:
        return Inspection()


def whole_lines(file: ListedFile, workspace: Workspace, quote: bytes) -> int:
    """Count the bytes up to the last line end that is outside quotes. A JSON array has none until it is whole."""
    length = seen = quotes = 0
    try:
        with on_disk(file, workspace) as path, path.open("rb") as stream:
            if not quote and _head(path).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
                return 0
            while block := stream.read(_BLOCK_BYTES):
                quotes += block.count(quote) if quote else 0
                end, before = len(block), quotes
                while (found := block.rfind(b"\n", 0, end)) >= 0:
                    before, end = before - (block.count(quote, found, end) if quote else 0), found
                    if not before % 2:
                        length = seen + found + 1
                        break
                seen += len(block)
    except DataError:
        return 0
    return length


def _decompressed(path: Path, workspace: Workspace, size: int | None = None) -> AbstractContextManager[Path]:
    # pandas suggests the name `.parquet.gzip` for a file whose pages are compressed, and which is not.
    is_plain = compression_of(path.name) and _head(path).startswith(b"PAR1")
    return nullcontext(path) if is_plain else unpacked(path, "utf-8", workspace, size)


@contextmanager
def _explaining_errors(file: ListedFile) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DataError("was removed while it was read.") from error
    except OSError as error:
        raise StorageError(f"{file.name} cannot be read: {error.strerror or error}.") from error


def _sha256(path: Path, size: int | None = None) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size if size is None else size
    with path.open("rb") as stream:
        while block := stream.read(min(_BLOCK_BYTES, size - stream.tell())):
            digest.update(block)
    return digest.hexdigest()


def _head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_HEAD_BYTES)


def _row_checksums(path: Path, is_text: bool, count: int) -> list[int]:
    if is_text:
        return [zlib.crc32(text) for line in _first_lines(path, count) if (text := _PUNCTUATION.sub(b"", line))]
    # Decoding takes time, and a serial name is seldom used again.
    if not is_serial(path.name):
        with (
            suppress(pa.ArrowException, OSError, ValueError, OverflowError),  # it may be no Parquet file
            pq.ParquetFile(path, buffer_size=_HEAD_BYTES, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(min(count, _MOST_PARQUET_ROWS), use_threads=False):
                return [zlib.crc32(repr(row).encode()) for row in batch.to_pylist()]
    return []


def _keys_checksum(path: Path) -> int:
    keys = [_PUNCTUATION.sub(b"", _DELIMITER.split(line, 1)[0]) for line in _first_lines(path, _SAMPLED_LINES) if line]
    return zlib.crc32(b",".join(keys)) if len(set(keys)) == len(keys) > 1 else 0


def _first_lines(path: Path, count: int) -> list[bytes]:
    """Skip a first line that may be a header."""
    head = _head(path)
    first = 0 if head.startswith(b'{"') else 1
    return head.split(b"\n", first + count)[first : first + count]
