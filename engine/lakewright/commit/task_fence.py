"""A task is safe to run twice: each run writes files of its own, and only while its transaction's fence is open.

A run marks a file, writes it, and then looks at the fence. The transaction closes the fence, then reads the markers.
So a file that the commit will not name is deleted by one of the two, unless its worker dies in between.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

import pyarrow as pa

from lakewright.errors import ClusterError, StorageError
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import DataFileName
from lakewright.storage import Storage
from lakewright.storage.subfolder import Subfolder

_Out = TypeVar("_Out")


@dataclass(frozen=True)
class TaskFence:
    """The fence is a file that is there while work is wanted. Finding it shows that a worker sees our storage."""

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

    def guard(self, task: Callable[[], _Out]) -> Callable[[], _Out]:
        """Return a task that does not start once the fence has closed."""
        return partial(self._run, task)

    def _run(self, task: Callable[[], _Out]) -> _Out:
        self.check()
        return task()


def open_fences(storage: Storage, instant: str) -> list[str]:
    """Whoever takes an instant away deletes these before it looks for the instant's files."""
    folder = layout.attempts(instant)
    return [layout.join(folder, entry.name) for entry in storage.list(folder) if not entry.name.isdigit()]


class FencedStorage(Subfolder):
    """One run writes through this `with` block. If the run fails or comes too late, its files are deleted."""

    def __init__(self, fence: TaskFence) -> None:
        super().__init__(fence.storage)
        self._fence = fence
        self._written: list[str] = []

    def __enter__(self) -> Self:
        self._fence.check()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._fence.check()
        except ClusterError:
            self._delete_own_files()
            raise
        if error:
            self._delete_own_files()

    def touch(self, path: str, content: bytes = b"") -> None:
        self._written.append(path)
        self._fence.storage.touch(path, content)

    @contextmanager
    def create(self, path: str) -> Iterator[pa.NativeFile]:
        self._written.append(path)
        if not self.uploads_whole_files:  # a disk shows a file while it is written
            self._fence.check()
        with self._fence.storage.create(path) as sink:
            yield sink
            self._fence.check()  # on an object store, a late file then never appears

    def _delete_own_files(self) -> None:
        with suppress(StorageError):  # a marker goes after its file, so it leads cleaning to what is left
            for path in reversed(self._written):
                self._fence.storage.delete(path)


def remove_duplicate_output(storage: Storage, instant: str, attempt: int, written: Sequence[WriteStat]) -> None:
    """Delete what runs have marked, but for the files that the commit will name. The fence must be closed."""
    named = {(stat.partition, stat.name) for stat in written}

    def duplicates(partition: str) -> Iterable[str]:
        markers = storage.list(layout.join(layout.MARKERS, f"{instant}/{partition}".rstrip("/")))
        names = (DataFileName.parse(entry.name.rpartition(".marker.")[0]) for entry in markers)
        ours = (name for name in names if name and name.is_task_output and name.attempt == attempt)
        return [layout.join(partition, str(name)) for name in ours if (partition, name) not in named]

    partitions = sorted({stat.partition for stat in written})
    found = Executor(storage.parallel_calls).run(partial(duplicates, partition) for partition in partitions)
    storage.delete_all(path for paths in found for path in paths)
