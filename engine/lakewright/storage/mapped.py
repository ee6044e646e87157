"""This maps a file that never changes into memory: in place on a local disk, or else through a sparse scratch copy."""

import errno
import os
import tempfile
import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lakewright.execution.threads import Executor
from lakewright.storage.base import Storage

_FETCH_BYTES, _FETCHES_AT_ONCE = 2 * 2**20, 4


class MappedFile:
    """Its methods raise OSError if the file is gone or cut short, or if scratch space runs out.

    It is kept in its storage's caches, so it holds no reference back, which would delay closing the copy.
    """

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._path, self._size = path, size
        self._local = storage.local_path(path)
        if not self._local:
            # It has no name, so not even a killed process leaves it behind. What is not fetched takes no space.
            self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
            self._copy.truncate(size)

    def fetch(self, storage: Storage, spans: Sequence[tuple[int, int]]) -> None:
        """Make the bytes from each start to its end show in every view."""

        def copy(start: int, end: int) -> None:
            size = min(_FETCH_BYTES, end - start)
            content = memoryview(storage.read_once(self._path, start, size))
            if len(content) != size:
                raise OSError("it is cut short")
            if os.pwrite(self._copy.fileno(), content, start) != size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if not self._local:
            copies = [partial(copy, at, end) for start, end in spans for at in range(start, end, _FETCH_BYTES)]
            Executor(min(_FETCHES_AT_ONCE, storage.parallel_calls)).run(copies)

    def view(self) -> NDArray[np.uint8]:
        """Map the file. Drop the result soon: until then, the pages that it touches count as the process's memory."""
        if not self._local:
            return np.asarray(np.memmap(self._copy, np.uint8, "r", shape=self._size))
        with pa.memory_map(str(self._local)) as file:
            if file.size() != self._size:
                raise OSError("its size has changed")
            return np.frombuffer(file.read_buffer(), np.uint8)
