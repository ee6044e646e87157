"""Makes a task safe to run twice. Each run writes files of its own, and only while its transaction's gate is open.

A run marks a file, writes it, and then looks at the gate. The transaction closes the gate, and then reads the markers.
So a file that the commit will not name is deleted by one of the two, unless its worker dies in between.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import pyarrow as pa

from lakewright.errors import ClusterError, StorageError
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import DataFileName
from lakewright.storage import Storage
from lakewright.storage.subfolder import Subfolder


@dataclass(frozen=True)
class Gate:
    """A file that is there while work is wanted. Finding it also shows that a worker sees the same storage."""

    storage: Storage
    path: str

    def open(self) -> None:
        self.storage.touch(self.path)

    def close(self) -> None:
        self.storage.delete(self.path)

    def check(self) -> None:
        try:
            self.storage.get(self.path)
        except FileNotFoundError:
            raise ClusterError(
                f"A worker does not see what this process writes to {self.storage.location}. Keep the table on S3, "
                "with the same endpoint on the workers, or on a disk that they all mount at that path."
            ) from None


def open_gates(storage: Storage, instant: str) -> list[str]:
    """Whoever takes an instant away deletes these before it looks for the instant's files."""
    folder = layout.attempts(instant)
    return [layout.join(folder, entry.name) for entry in storage.list(folder) if not entry.name.isdigit()]


class RunStorage(Subfolder):
    """The gate's storage for one run, as a `with` block. If the run fails or comes too late, its files are deleted."""

    def __init__(self, gate: Gate) -> None:
        super().__init__(gate.storage)
        self._gate = gate
        self._made: list[str] = []

    def __enter__(self) -> Self:
        self._gate.check()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._gate.check()
        except ClusterError:
            self._take_back()
            raise
        if error:
            self._take_back()

    def touch(self, path: str, content: bytes = b"") -> None:
        self._made.append(path)
        self._gate.storage.touch(path, content)

    @contextmanager
    def create(self, path: str) -> Iterator[pa.NativeFile]:
        self._made.append(path)
        if not self.uploads_whole_files:  # a disk shows a file while it is written
            self._gate.check()
        with self._gate.storage.create(path) as sink:
            yield sink
            self._gate.check()  # on an object store, a late file then never appears

    def _take_back(self) -> None:
        with suppress(StorageError):  # a marker goes after its file, so it leads cleaning to what is left
            for path in reversed(self._made):
                self._gate.storage.delete(path)


def remove_other_runs(storage: Storage, instant: str, attempt: int, written: Sequence[WriteStat]) -> None:
    """Delete what runs have marked, but for the files that the commit will name. The gate must be closed."""
    named = {(stat.partition, stat.name) for stat in written}

    def surplus(partition: str) -> Iterable[str]:
        markers = storage.list(layout.join(layout.MARKERS, f"{instant}/{partition}".rstrip("/")))
        names = (DataFileName.parse(entry.name.rpartition(".marker.")[0]) for entry in markers)
        ours = (name for name in names if name and name.is_of_a_run and name.attempt == attempt)
        return [layout.join(partition, str(name)) for name in ours if (partition, name) not in named]

    executor = Executor(storage.parallel_calls)
    found = executor.run(partial(surplus, partition) for partition in sorted({stat.partition for stat in written}))
    storage.delete_all(path for paths in found for path in paths)
