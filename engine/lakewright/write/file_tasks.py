"""File tasks write or delete a transaction's data files: on threads, or on a cluster if they are worth it."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Concatenate, Self

from lakewright.commit.task_fence import FencedStorage, TaskFence, remove_duplicate_output
from lakewright.commit.transaction import Transaction
from lakewright.context import TableContext
from lakewright.errors import ClusterError, StorageError
from lakewright.execution.cluster import Cluster
from lakewright.execution.spill import Piece, SpillStore
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import run_token
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline_view import TimelineView
from lakewright.write.runner import ClusterRunner
from lakewright.write.slices import SliceWriter

Work = Callable[Concatenate[SliceWriter, ...], list[WriteStat]]
Rows = Sequence[Sequence[Piece]]

# These bound the memory of one small task, and of all that run at once.
_SMALL_TASK_BYTES, _SMALL_TASKS_BYTES = 4 * 2**20, 64 * 2**20
_TINY_WRITE_BYTES = 2**18
# To a cluster, a delete is as much work as this many bytes, whatever the file's size.
_BYTES_PER_DELETE, _DELETES_PER_TASK = 2**16, 250


@dataclass(frozen=True)
class FileTask:
    """Work on file groups that needs nothing from other work.

    `work` is called with a writer and each of `rows`. It must pickle, and read no slice but `slices`.
    """

    work: Work
    slices: Sequence[FileSlice] = ()
    rows: Rows = ()
    writes_log: bool = False
    needs_the_lock: bool = False
    before: Callable[[], None] = lambda: None  # called in this process, and raises if the work has become useless

    @classmethod
    def rewrite(cls, file_slice: FileSlice, changes: Sequence[Piece] = ()) -> Self:
        return cls(partial(SliceWriter.rewrite, file_slice=file_slice), [file_slice], [changes])

    @classmethod
    def append_log(cls, file_slice: FileSlice, changes: Sequence[Piece]) -> Self:
        return cls(partial(SliceWriter.append_log, file_slice=file_slice), (), [changes], writes_log=True)

    @property
    def is_portable(self) -> bool:
        """Readers apply every log of a commit's time, so only one process may write it. A worker outlives our lock."""
        return not (self.writes_log or self.needs_the_lock)

    @property
    def size(self) -> int:
        """The task reads this many bytes."""
        return sum(each.size for each in self.slices) + sum(piece.nbytes for pieces in self.rows for piece in pieces)

    def run(self, writer: SliceWriter) -> list[WriteStat]:
        self.before()
        return self.work(writer, *self.rows)


def slice_writer(transaction: Transaction, snapshot: Snapshot) -> SliceWriter:
    budget = transaction.committer.context.policy.memory_budget
    return SliceWriter.of(snapshot, transaction.instant.requested, budget, transaction.attempt)


def write_files(transaction: Transaction, snapshot: Snapshot, tasks: Sequence[FileTask]) -> list[WriteStat]:
    """Run the tasks, and return what they wrote. `snapshot` has the schema for the new files."""
    context = transaction.committer.context
    nbytes, needs_the_lock = sum(task.size for task in tasks), any(task.needs_the_lock for task in tasks)
    marks = transaction.begin_files(len(tasks), nbytes, needs_the_lock)
    writer = replace(slice_writer(transaction, snapshot), marks=marks)
    portable = [task for task in tasks if task.is_portable] if context.executor.cluster else []
    if not (portable and (cluster := context.executor.cluster_for(sum(task.size for task in portable)))):
        return _run_here(context, tasks, writer)
    written = _run_on_cluster(cluster, transaction, portable, writer)
    return written + _run_here(context, [task for task in tasks if not task.is_portable], writer)


def delete_files(transaction: Transaction, paths: Sequence[str]) -> None:
    context = transaction.committer.context
    if not (cluster := context.executor.cluster_for(len(paths) * _BYTES_PER_DELETE)):
        context.storage.delete_all(paths)
        return
    groups = (paths[start : start + _DELETES_PER_TASK] for start in range(0, len(paths), _DELETES_PER_TASK))
    with _open_fence(transaction) as fence:
        list(cluster.stream(fence.guard(partial(context.storage.delete_all, group)) for group in groups))


def _run_here(context: TableContext, tasks: Sequence[FileTask], writer: SliceWriter) -> list[WriteStat]:
    """A small task's time goes in round trips, so as many run at once as the storage takes."""
    calls, workers = context.storage.parallel_calls, context.executor.workers
    # This is a guess, as files are compressed.
    memory = [task.size + 7 * sum(each.size for each in task.slices) for task in tasks] if calls > workers else []
    small = [number for number, nbytes in enumerate(memory) if nbytes <= _SMALL_TASK_BYTES]
    large = sorted(set(range(len(tasks))).difference(small))
    fitting = _SMALL_TASKS_BYTES // max(1, max((memory[number] for number in small), default=0))
    wide = Executor(min(calls, max(fitting, workers), len(small)))
    # A few tiny files cost mostly Python, in which threads only wait for each other.
    here = Executor(1) if sum(tasks[number].size for number in large) < _TINY_WRITE_BYTES else context.executor
    stats: dict[int, list[WriteStat]] = {}
    with writer.storage.durable_at_the_end() as target:
        writer = replace(writer, target=target)
        for executor, numbers in ((wide, small), (here, large)):
            stats.update(zip(numbers, executor.run(partial(tasks[n].run, writer) for n in numbers), strict=True))
    return [stat for number in sorted(stats) for stat in stats[number]]


def _run_on_cluster(
    cluster: Cluster, transaction: Transaction, tasks: Sequence[FileTask], writer: SliceWriter
) -> list[WriteStat]:
    context = transaction.committer.context
    has_local_rows = any(not piece.is_shared for task in tasks for pieces in task.rows for piece in pieces)
    with ClusterRunner(context, cluster) as runner:
        scratch = runner.spill if has_local_rows else None
        with _open_fence(transaction) as fence:

            def portable(task: FileTask) -> Callable[[], list[WriteStat]]:
                task.before()
                reader = writer.reader.on(TimelineView.of(writer.reader.moment.timeline, task.slices))
                rows = _share(task.rows, scratch) if scratch else task.rows
                own_writer = replace(writer, reader=reader, compacting={})
                return partial(_run_on_worker, task.work, rows, own_writer, fence, transaction.attempt)

            # The largest go first, so that the last to end are small.
            with closing(context.executor.stream(portable, sorted(tasks, key=lambda task: -task.size))) as jobs:
                written = [stat for stats in cluster.stream(jobs) for stat in stats]
    remove_duplicate_output(context.storage, writer.instant, transaction.attempt, written)
    return written


def _share(rows: Rows, scratch: SpillStore) -> list[list[Piece]]:
    """Copy to the scratch folder the pieces that only this process has."""
    copies = iter(scratch.put_all(piece.load() for pieces in rows for piece in pieces if not piece.is_shared))
    return [[piece if piece.is_shared else next(copies) for piece in pieces] for pieces in rows]


def _run_on_worker(work: Work, rows: Rows, writer: SliceWriter, fence: TaskFence, attempt: int) -> list[WriteStat]:
    with FencedStorage(fence) as storage:
        reader = writer.reader.on(replace(writer.reader.moment.timeline, storage=storage))
        return work(replace(writer, reader=reader, token=run_token(attempt, secrets.randbits(30))), *rows)


@contextmanager
def _open_fence(transaction: Transaction) -> Iterator[TaskFence]:
    storage, instant = transaction.snapshot.storage, transaction.instant.requested
    fence = TaskFence(storage, layout.task_fence(instant, transaction.attempt))
    fence.open()
    try:
        yield fence
    except BaseException as error:
        with suppress(StorageError):  # cleaning closes it
            fence.close()
        if isinstance(error, ClusterError):
            transaction.check()  # whoever took the work away has closed the fence too
        raise
    else:
        fence.close()
    finally:
        with suppress(StorageError):
            storage.remove_folder(layout.attempts(instant))
