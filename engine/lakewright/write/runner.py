"""A task runner is the one way in which a write's steps run, on threads or on a cluster."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain
from operator import call
from typing import TypeVar

import pyarrow as pa

from lakewright.commit.task_fence import TaskFence
from lakewright.context import TableContext
from lakewright.errors import StorageError
from lakewright.execution.cluster import Cluster
from lakewright.execution.lazy import lazy
from lakewright.execution.spill import Piece, SpillStore
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.storage import Storage

_Out = TypeVar("_Out")

_HEARTBEAT_SECONDS = 60


class TaskRunner:
    """Tasks pickle, and write to nothing but `spill`, so they are safe to run twice. This class uses threads."""

    min_task_bytes = 0  # a task on fewer rows than this costs more to start than to run

    def __init__(self, executor: Executor, spill: SpillStore) -> None:
        self._executor, self.spill = executor, spill

    def fan_out(self) -> int:
        """Return into how many tasks to cut work that uses threads by itself."""
        return 1

    def stream(self, tasks: Iterable[Callable[[], _Out]]) -> Iterator[_Out]:
        """Yield each task's result, in order."""
        return self._executor.stream(call, tasks)


class Scratch(SpillStore):
    """This spills rows to a folder of the table, which every worker reaches. It pickles, and so do its pieces."""

    bundle_bytes = 0  # a worker would fetch the whole bundle for each part

    def __init__(self, storage: Storage, folder: str) -> None:
        super().__init__(0)
        self._storage, self._folder = storage, folder
        self.fence = TaskFence(storage, layout.join(folder, "open"))

    def __reduce__(self) -> tuple[object, ...]:
        return Scratch, (self._storage, self._folder)

    def put_all(self, tables: Iterable[pa.Table]) -> list[Piece]:
        tables = iter(tables)
        if (first := next(tables, None)) is None:
            return []
        path, pieces = layout.join(self._folder, uuid.uuid4().hex), []  # no two calls write the same file
        # Compression pays over a network, and not on a disk.
        options = pa.ipc.IpcWriteOptions(compression="lz4" if self._storage.has_round_trips else None)
        with self._storage.never_durable().create(path) as sink:
            for table in chain([first], tables):
                start = sink.tell()
                with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
                    writer.write_table(table)
                load = partial(_read_piece, self._storage, path, start, sink.tell() - start)
                pieces.append(Piece(table.num_rows, table.nbytes, load, is_shared=True))
        return pieces

    def renew(self) -> None:
        """Show cleaning that the write still lives."""
        with suppress(StorageError):  # the work itself will meet the same fault
            self.fence.open()

    def remove(self) -> None:
        with suppress(StorageError):  # cleaning removes what stays
            self.fence.close()
            self._storage.delete_folder(self._folder)


class ClusterRunner(TaskRunner, ExitStack):
    """This runner is a `with` block. It touches neither storage nor the cluster until it is used."""

    def __init__(self, context: TableContext, cluster: Cluster) -> None:
        ExitStack.__init__(self)
        self.context, self.cluster, self.min_task_bytes = context, cluster, context.policy.memory_budget // 4

    @lazy
    def spill(self) -> Scratch:  # type: ignore[override]
        clock = self.context.clock
        scratch = Scratch(self.context.storage, layout.join(layout.SCRATCH, clock.new_id().hex))
        scratch.fence.open()
        self.callback(scratch.remove)
        self.callback(clock.every(_HEARTBEAT_SECONDS, scratch.renew))
        return scratch

    def fan_out(self) -> int:
        return 2 * self.cluster.slots()

    def stream(self, tasks: Iterable[Callable[[], _Out]]) -> Iterator[_Out]:
        """A task's second run writes other scratch files, which are never read."""
        return self.enter_context(closing(self.cluster.stream(map(self.spill.fence.guard, tasks))))


def _read_piece(storage: Storage, path: str, start: int, size: int) -> pa.Table:
    try:
        return pa.ipc.open_stream(storage.read_range(path, start, size)).read_all()
    except FileNotFoundError:
        raise StorageError(
            f"{storage.location}/{path} is gone, and held rows of this write. A cleaning removes those of a process "
            "that has been silent for an hour. Nothing was written: run this again."
        ) from None
