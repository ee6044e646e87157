"""Unpacks a file that is compressed, or is text in another encoding than UTF-8."""

import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa

from lakewright.errors import DataError
from lakewright.execution.sql import Workspace

_ARROW_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_UNPACKING_ERRORS = (
    *(pa.ArrowException, OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile),
    RuntimeError,  # zipfile's word for a password or an unknown method
)


def compression_of(name: str) -> str | None:
    """Return the name's last suffix, if it stands for a compression."""
    suffix = PurePath(name).suffix.lower()
    return suffix if suffix in (*_ARROW_CODECS, ".xz", ".zip") else None


def format_suffix(name: str) -> str:
    """Return the suffix that tells the format: `.csv` for `a.CSV.gz`."""
    return (PurePath(name).with_suffix("") if compression_of(name) else PurePath(name)).suffix.lower()


@contextmanager
def unpacked(path: Path, encoding: str, workspace: Workspace, size: int | None = None) -> Iterator[Path]:
    """Give the file, or its first `size` bytes, uncompressed and in UTF-8. It is copied only if it must be."""
    compression = compression_of(path.name)
    if not compression and encoding == "utf-8" and size is None:
        yield path
        return
    with tempfile.NamedTemporaryFile(dir=workspace.scratch) as copy:
        try:
            with pa.OSFile(str(path)) as file:
                stream = _decompressed(file if size is None else file.get_stream(0, size), compression)
                shutil.copyfileobj(pa.transcoding_input_stream(stream, encoding, "utf-8"), copy)
            copy.flush()
        except _UNPACKING_ERRORS as error:
            raise DataError(f"cannot be unpacked as {encoding} text. Is it whole?", values=error) from None
        yield Path(copy.name)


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
