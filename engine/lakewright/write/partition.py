"""The partitioner gives tagged rows their file groups, and decides which small files take new keys."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from uuid import UUID

from lakewright.clock import Clock
from lakewright.context import TableContext
from lakewright.execution.grouping import group_by
from lakewright.execution.spill import Piece, load_in_runs
from lakewright.format import layout
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import bucket_of, file_id
from lakewright.format.properties import partition_metadata
from lakewright.interop.log_visibility import LARGE_FILE_BYTES, LogVisibility
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup
from lakewright.write.base_file import FULL, NewRows
from lakewright.write.buckets import by_bucket, new_group_of, shared_group_of
from lakewright.write.file_tasks import FileTask
from lakewright.write.route import Routes
from lakewright.write.runner import TaskRunner
from lakewright.write.slices import SliceWriter

# Rewriting a slice of twice this size costs milliseconds.
_CHEAP_REWRITE_BYTES = 2**17
# New rows are spread over workers only if each gets several files, as each leaves its last one part full.
_FILES_PER_WORKER = 4


class Partitioner:
    """A partitioner plans one attempt's file tasks. A write that is not `blocking` makes only logs."""

    def __init__(self, context: TableContext, snapshot: Snapshot, routes: Routes, blocking: bool) -> None:
        self._context, self._snapshot, self._slices = context, snapshot, routes.slices
        self._routes, self._blocking, self._visibility = routes, blocking, LogVisibility(snapshot)
        # Inserts take over the changes of the slices that they fill, and add to those of buckets.
        self._changes = dict(routes.changes)
        self._numbers: dict[str, list[int]] = defaultdict(list)
        partitions = {*routes.new_rows, *(base.partition for base in routes.written)}
        for number, file_slice in enumerate(routes.slices):
            if file_slice.partition in partitions:
                self._numbers[file_slice.partition].append(number)

    def plan(self, runner: TaskRunner) -> list[FileTask]:
        new_rows, contract = self._routes.new_rows, self._snapshot.contract
        if contract.buckets:
            bucketed = runner.stream(partial(by_bucket, rows, contract, runner.spill) for rows in new_rows.values())
            inserts = [self._bucket_inserts(*pair) for pair in zip(new_rows, bucketed, strict=True)]
        else:
            workers = self._context.executor.slots_for(lambda: sum(map(_size, new_rows.values())))
            inserts = [self._inserts(partition, rows, workers) for partition, rows in new_rows.items()]
        return [*(task for tasks in inserts for task in tasks), *self._updates(), *self._written()]

    def _written(self) -> Iterator[FileTask]:
        for partition, bases in group_by(self._routes.written, lambda base: base.partition).items():
            is_marked = bool(self._numbers[partition]) or partition in self._routes.new_rows
            yield FileTask(partial(_keep, bases, is_marked))

    def _bucket_inserts(self, partition: str, by_bucket: Mapping[int, Sequence[Piece]]) -> Iterator[FileTask]:
        """A bucket is one file group, of any size. Its new keys may go to its logs, since no index looks for them."""
        numbers = {bucket_of(self._slices[number].file_id): number for number in self._numbers[partition]}
        for bucket, rows in sorted(by_bucket.items()):
            if bucket in numbers:
                self._changes[numbers[bucket]] = [*self._changes.get(numbers[bucket], ()), *rows]
            elif self._blocking:
                unique = new_group_of(bucket, self._context.clock.new_id())
                yield FileTask(_Insertion(partition, [], unique, sys.maxsize, not numbers), (), [rows])
            else:
                first_log = partial(_first_log, partition, shared_group_of(bucket, partition, self._snapshot))
                yield FileTask(first_log, (), [rows], writes_log=True)

    def _inserts(self, partition: str, pieces: Sequence[Piece], workers: int) -> Iterator[FileTask]:
        max_size, is_new = self._context.policy.max_file_size, not self._numbers[partition]
        task_count = max(1, min(workers, _size(pieces) // (_FILES_PER_WORKER * max_size)))
        step = math.ceil(len(pieces) / task_count)
        for start in range(0, len(pieces), step):
            numbers = [] if start else self._small_files(partition, _size(pieces))
            small_files = [self._slices[number] for number in numbers]
            logs_late = any(number in self._routes.with_late_updates for number in numbers)
            insertion = _Insertion(partition, small_files, self._context.clock.new_id(), max_size, is_new, logs_late)
            their_changes = (self._changes.pop(number, []) for number in numbers)
            needs_the_lock = any(map(self._visibility.needs_the_lock, small_files))
            rows = [pieces[start : start + step], *their_changes]
            yield FileTask(insertion, small_files, rows, writes_log=logs_late, needs_the_lock=needs_the_lock)

    def _updates(self) -> Iterator[FileTask]:
        for number, pieces in self._changes.items():
            file_slice = self._slices[number]
            needs_base_file = self._blocking and number in self._routes.unordered and not file_slice.logs
            if self._visibility.allows_a_log(file_slice) and not needs_base_file:
                yield FileTask.append_log(file_slice, pieces)
            else:
                needs_the_lock = self._visibility.needs_the_lock(file_slice)
                yield replace(FileTask.rewrite(file_slice, pieces), needs_the_lock=needs_the_lock)

    def _small_files(self, partition: str, nbytes: int) -> list[int]:
        """Choose the slices that take `nbytes` of new rows: those that are rewritten anyway, then the smallest."""
        snapshot, slices, policy, changed = self._snapshot, self._slices, self._context.policy, self._routes.changes
        limit = min(policy.small_file_limit, FULL * policy.max_file_size)
        sizes = {number: size for number in self._numbers[partition] if (size := slices[number].size) < limit}
        numbers = [number for number in sizes if slices[number].group not in snapshot.claimed_groups]
        if snapshot.contract.type == "merge_on_read":
            numbers = self._open_groups(partition, sorted(numbers, key=sizes.__getitem__), nbytes)
        else:
            numbers.sort(key=lambda number: (number not in changed, sizes[number]))
        chosen = []
        for number in numbers:
            if nbytes > 0:
                chosen.append(number)
                nbytes -= policy.max_file_size - sizes[number]
        return chosen

    def _open_groups(self, partition: str, small: list[int], nbytes: int) -> list[int]:
        """Return those of a merge-on-read partition's small slices that are cheap enough to rewrite, logs and all.

        A new group begins when there is none. Each one doubles what counts as cheap, so a partition never has many.
        """
        slices, limit = self._slices, max(min(nbytes, LARGE_FILE_BYTES), _CHEAP_REWRITE_BYTES << len(small))
        small = [number for number in small if not self._visibility.may_get_a_pending_log(slices[number])]
        # The changes of a partition's first group are logged, however small it is.
        if len(self._numbers[partition]) == 1 and any(slices[n].logs or n in self._routes.changes for n in small):
            return []
        if self._routes.written and any(self._visibility.needs_the_lock(slices[n]) for n in small[:1]):
            return []  # the whole load would have to be redone under the lock
        return [number for number in small[:1] if slices[number].size < limit]


def keep_buckets(replaced: Sequence[FileGroup], written: Sequence[WriteStat], clock: Clock) -> list[FileTask]:
    """Give each emptied bucket an empty group. Else Spark would write under the replaced id, and lose its rows."""
    refilled = {(stat.partition, bucket_of(stat.name.file_id)) for stat in written}
    emptied = sorted({(group.partition, bucket_of(group.file_id)) for group in replaced} - refilled)
    return [FileTask(partial(_empty_group, path, new_group_of(bucket, clock.new_id()))) for path, bucket in emptied]


@dataclass(frozen=True)
class _Insertion:
    """A partition's new rows go into small files, along with those files' own changes, and then into new groups."""

    partition: str
    small_files: Sequence[FileSlice]
    unique: UUID
    max_size: int
    is_new_partition: bool
    logs_late_updates: bool = False

    def __call__(self, writer: SliceWriter, pieces: Sequence[Piece], *changes: Sequence[Piece]) -> list[WriteStat]:
        if self.is_new_partition:
            _mark_partition(writer, self.partition)
        new_rows, stats = NewRows(load_in_runs(pieces)), []
        for file_slice, its_changes in zip(self.small_files, changes, strict=True):
            if new_rows or its_changes:
                stats += writer.rewrite(its_changes, file_slice, new_rows, self.max_size)
            if its_changes and self.logs_late_updates:
                stats += writer.log_late_updates(its_changes, stats[-1])
        return stats + writer.create_groups(self.partition, new_rows, self.unique, self.max_size)


def _keep(bases: list[WriteStat], is_marked: bool, writer: SliceWriter) -> list[WriteStat]:
    if not is_marked:
        _mark_partition(writer, bases[0].partition)
    return bases


def _first_log(partition: str, group_id: str, writer: SliceWriter, pieces: Sequence[Piece]) -> list[WriteStat]:
    _mark_partition(writer, partition)
    return writer.append_log(pieces, FileSlice(partition, group_id, writer.instant, None, ()))


def _empty_group(partition: str, unique: UUID, writer: SliceWriter) -> list[WriteStat]:
    stats = writer.rewrite((), FileSlice(partition, file_id(unique, 0), writer.instant, None, ()))
    return [replace(stat, previous=None) for stat in stats]


def _mark_partition(writer: SliceWriter, partition: str) -> None:
    path = layout.join(partition, layout.PARTITION_METADATA)
    writer.storage.put_if_absent(path, partition_metadata(partition, writer.instant))


def _size(pieces: Sequence[Piece]) -> int:
    return sum(piece.nbytes for piece in pieces)
