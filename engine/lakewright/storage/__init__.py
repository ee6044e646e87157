"""This package stores bytes by path, and provides locks. No other package knows where a table is kept."""

import os
from collections.abc import Mapping
from pathlib import Path

from fsspec.core import split_protocol

from lakewright.errors import ConfigError
from lakewright.storage.base import Entry, Lock, Storage, TableLock
from lakewright.storage.local import LocalStorage

__all__ = ["Entry", "LocalStorage", "Location", "Lock", "Storage", "TableLock", "open_storage"]

Location = str | os.PathLike[str] | Storage


def open_storage(location: Location, storage_options: Mapping[str, object] | None = None) -> Storage:
    """Turn a path or a URL into storage. A `Storage` of the caller's own is taken as it is."""
    if isinstance(location, Storage):
        return location
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"A table's location is a path or a URL, not {type(location).__name__}.")
    protocol, path = split_protocol(os.fspath(location))
    if protocol and protocol.lower() in ("s3", "s3a"):
        from lakewright.storage.s3.storage import S3Storage  # s3fs is slow to import.

        return S3Storage(path, storage_options)
    if protocol not in (None, "file", "local"):
        raise ConfigError(f"Tables on '{protocol}://' are not supported. Give a local folder, or an s3:// URL.")
    if storage_options:
        raise ConfigError("A local disk takes no storage_options. Leave them out.")
    if not path or "\0" in path:
        raise ConfigError(f"{path!r} cannot be a table's location. Give the path of its folder.")
    return LocalStorage(Path(path).expanduser().absolute())
