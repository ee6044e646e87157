"""Runs a transaction's tasks: on threads, or on the cluster if there is one and they are worth the trip."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Self, TypeVar

from lakewright.clock import Clock
from lakewright.commit.runs import Gate, RunStorage, remove_other_runs
from lakewright.commit.transaction import Transaction
from lakewright.errors import ClusterError, StorageError
from lakewright.execution.spool import Piece
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import run_token
from lakewright.read.slices import SliceReader
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.timeline import Moment, Timeline
from lakewright.snapshot.timeline_view import TimelineView
from lakewright.storage import Storage
from lakewright.write.scratch import Scratch, opened_scratch
from lakewright.write.slices import SliceWriter
from lakewright.write.task import Task, Work

_Out = TypeVar("_Out")

# The memory of one small task, and of all that run at once.
_SMALL_TASK_BYTES, _SMALL_TASKS_BYTES = 4 * 2**20, 64 * 2**20


class Dispatcher:
    """For one write or one step of a service, as a `with` block. With no cluster it touches no storage."""

    def __init__(self, executor: Executor, storage: Storage, clock: Clock) -> None:
        self._executor, self._storage, self._clock = executor, storage, clock
        self._closing = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    @cached_property
    def scratch(self) -> Scratch:
        return self._closing.enter_context(opened_scratch(self._storage, self._clock))

    @property
    def min_size(self) -> int:
        assert self._executor.cluster
        return self._executor.cluster.min_size

    @property
    def location(self) -> str:
        return self._storage.location

    def slots(self) -> int:
        assert self._executor.cluster
        return self._executor.cluster.slots()

    def stream(self, jobs: Iterable[Callable[[], _Out]]) -> Iterator[_Out]:
        """Run on the cluster what writes only to the scratch folder, where a second run's files are never read."""
        assert self._executor.cluster
        results = self._executor.cluster.stream(partial(behind, self.scratch.gate, job) for job in jobs)
        return self._closing.enter_context(closing(results))

    def write(self, tasks: Sequence[Task], writer: SliceWriter, transaction: Transaction) -> list[WriteStat]:
        far = [task for task in tasks if task.may_travel] if self._executor.cluster else []
        if not (far and self._executor.ships(sum(task.size for task in far))):
            return self._here(tasks, writer)
        near = [task for task in tasks if not task.may_travel]
        return self._on_cluster(far, writer, transaction) + self._here(near, writer)

    def _here(self, tasks: Sequence[Task], writer: SliceWriter) -> list[WriteStat]:
        """A small task's time goes in round trips, so as many run at once as the storage takes."""
        is_far = self._storage.parallel_calls > self._executor.workers
        small = [n for n, task in enumerate(tasks) if is_far and _memory(task) <= _SMALL_TASK_BYTES]
        large = sorted(set(range(len(tasks))).difference(small))
        fitting = _SMALL_TASKS_BYTES // max(1, max((_memory(tasks[n]) for n in small), default=0))
        wide = Executor(min(self._storage.parallel_calls, max(fitting, self._executor.workers), len(small)))
        stats: dict[int, list[WriteStat]] = {}
        with writer.storage.durable_at_the_end() as target:
            writer = replace(writer, target=target)
            for executor, numbers in ((wide, small), (self._executor, large)):
                stats.update(zip(numbers, executor.run(partial(tasks[n].run, writer) for n in numbers), strict=True))
        return [stat for number in sorted(stats) for stat in stats[number]]

    def _on_cluster(self, tasks: Sequence[Task], writer: SliceWriter, transaction: Transaction) -> list[WriteStat]:
        cluster = self._executor.cluster
        assert cluster
        has_own_rows = any(not piece.is_shared for task in tasks for pieces in task.rows for piece in pieces)
        scratch = self.scratch if has_own_rows else None
        with gated(transaction) as gate:

            def packed(task: Task) -> Callable[[], list[WriteStat]]:
                task.before()
                far_writer = replace(writer, reader=excerpted(writer.reader, task.slices), compacting={})
                rows = _shared(task.rows, scratch) if scratch else task.rows
                return partial(_run, task.work, rows, far_writer, gate, transaction.attempt)

            # The largest first, so that the last to end are small.
            with closing(self._executor.stream(packed, sorted(tasks, key=lambda task: -task.size))) as jobs:
                written = [stat for stats in cluster.stream(jobs) for stat in stats]
        remove_other_runs(self._storage, writer.instant, transaction.attempt, written)
        return written


def _memory(task: Task) -> int:
    """A guess, as files are compressed."""
    return task.size + 7 * sum(each.size for each in task.slices)


@contextmanager
def gated(transaction: Transaction) -> Iterator[Gate]:
    storage, instant = transaction.snapshot.storage, transaction.instant.requested
    gate = Gate(storage, layout.gate(instant, transaction.attempt))
    gate.open()
    try:
        yield gate
    except BaseException as error:
        with suppress(StorageError):  # cleaning closes it
            gate.close()
        if isinstance(error, ClusterError):
            transaction.check()  # whoever took the work away has closed the gate too
        raise
    else:
        gate.close()
    finally:
        with suppress(StorageError):
            storage.remove_folder(layout.attempts(instant))


def behind(gate: Gate, job: Callable[[], _Out]) -> _Out:
    gate.check()
    return job()


def excerpted(reader: SliceReader, slices: Iterable[FileSlice]) -> SliceReader:
    """A reader of these slices, small enough to send."""
    return _reading(reader, TimelineView.of(reader.moment.timeline, slices))


def _reading(reader: SliceReader, timeline: Timeline) -> SliceReader:
    shape = replace(reader.shape, column_ids=reader.shape.column_ids.on(timeline))
    return replace(reader, moment=Moment(timeline), shape=shape)


def _shared(rows: Sequence[Sequence[Piece]], scratch: Scratch) -> list[list[Piece]]:
    stored = iter(scratch.put_all(piece.load() for pieces in rows for piece in pieces if not piece.is_shared))
    return [[piece if piece.is_shared else next(stored) for piece in pieces] for pieces in rows]


def _run(work: Work, rows: Sequence[Sequence[Piece]], writer: SliceWriter, gate: Gate, attempt: int) -> list[WriteStat]:
    """On a worker."""
    with RunStorage(gate) as storage:
        reader = _reading(writer.reader, replace(writer.reader.moment.timeline, storage=storage))
        return work(replace(writer, reader=reader, token=run_token(attempt, secrets.randbits(30))), *rows)
