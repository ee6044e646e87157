"""A file that never changes, as memory: where it lies on a local disk, or else as a scratch copy of what is needed."""

import errno
import os
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lakewright.execution.threads import Executor
from lakewright.storage.base import Storage
from lakewright.storage.local import LocalStorage

_FETCH_BYTES, _FETCHES_AT_ONCE = 2 * 2**20, 4


class MappedFile:
    """It keeps no hold on its storage. Raises OSError if the file is gone or cut short, or scratch space runs out."""

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._path, self._size = path, size
        self._local = storage.root / path if isinstance(storage, LocalStorage) else None
        if not self._local:
            # It has no name, so not even a killed process leaves it behind. What is not fetched takes no space.
            self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
            self._copy.truncate(size)

    def fetch(self, storage: Storage, spans: Sequence[tuple[int, int]]) -> None:
        """Make the bytes from each start to its end show in every view."""

        def copy(piece: tuple[int, int]) -> None:
            start, size = piece
            content = memoryview(storage.read_range(self._path, start, size))
            if len(content) != size:
                raise OSError("it is cut short")
            if os.pwrite(self._copy.fileno(), content, start) != size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if not self._local:
            pieces = [
                (at, min(_FETCH_BYTES, end - at)) for start, end in spans for at in range(start, end, _FETCH_BYTES)
            ]
            list(Executor(min(_FETCHES_AT_ONCE, storage.parallel_calls, len(pieces))).stream(copy, pieces))

    def view(self) -> NDArray[np.uint8]:
        """Drop it soon: what it touches counts as the process's memory until then."""
        if not self._local:
            return np.asarray(np.memmap(self._copy, np.uint8, "r", shape=self._size))
        with pa.memory_map(str(self._local)) as file:
            if file.size() != self._size:
                raise OSError("its size has changed")
            return np.frombuffer(file.read_buffer(), np.uint8)
