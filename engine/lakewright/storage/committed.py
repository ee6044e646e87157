"""This module reads a file that a commit vouches for, so that whatever goes wrong names the file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from lakewright.errors import CorruptTableError, UnsupportedTableError
from lakewright.storage.base import Storage


def missing_file_error(where: str) -> CorruptTableError:
    return CorruptTableError(
        f"{where} is gone, though a commit wrote it. If a cleaning ran during this read, read again and retain more; "
        "otherwise restore the file from a backup.",
        file=where,
    )


@contextmanager
def error_context(storage: Storage, path: str) -> Iterator[None]:
    """Name the file in a parser's error: ValueError means damage, and NotImplementedError an unsupported feature."""
    where = f"{storage.location}/{path}"
    try:
        yield
    except FileNotFoundError as error:
        raise missing_file_error(where) from error
    except (OSError, ValueError, pa.ArrowException) as error:
        raise CorruptTableError(f"{where} is damaged: {error}. Restore it from a backup.", file=where) from error
    except NotImplementedError as error:
        raise UnsupportedTableError(
            f"{where} holds {error}, which we cannot read. Have the engine that wrote it compact or rewrite the table."
        ) from error


def open_range(storage: Storage, path: str, size: int, start: int = 0) -> pa.NativeFile:
    """Present some of a file's bytes as a file of their own, which holds no descriptor or connection."""
    return pa.PythonFile(RangeFile(partial(storage.read_range, path), size, start), "r")


@dataclass
class RangeFile:
    """This presents as a file, for `pa.PythonFile`, `size` bytes of `fetch`, which takes a start and a size."""

    fetch: Callable[[int, int], pa.Buffer]
    size: int
    start: int = 0
    _position = 0
    closed = False

    def read_buffer(self, size: int) -> pa.Buffer:
        # A damaged length must not allocate more than the file holds.
        size = max(0, min(size, self.size - self._position))
        content = self.fetch(self.start + self._position, size)
        self._position += content.size
        return content

    read = read_buffer

    def seek(self, position: int, whence: int = os.SEEK_SET) -> None:
        self._position = position + (self.size if whence == os.SEEK_END else 0)

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        pass
