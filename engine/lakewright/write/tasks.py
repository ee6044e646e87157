"""Turns routed rows into independent tasks, and decides which small files take new keys."""

import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from uuid import UUID

from lakewright.clock import Clock
from lakewright.config.table import TablePolicy
from lakewright.execution.spool import Piece, load_in_runs
from lakewright.format import layout
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import bucket_of, file_id
from lakewright.format.properties import partition_metadata
from lakewright.interop.log_visibility import LARGE_FILE_BYTES, LogVisibility
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup
from lakewright.write.buckets import new_group_of, shared_group_of
from lakewright.write.route import Routes
from lakewright.write.slices import FULL, NewRows, SliceWriter
from lakewright.write.task import Task

# On merge-on-read a file below this takes new keys however few they are: rewriting it costs milliseconds.
_CHEAP_REWRITE_BYTES = 2 * 2**20
# New rows are shared among workers only if each gets several files, as each leaves its last one part full.
_ARROW_BYTES_PER_SHARE = 4


@dataclass(frozen=True)
class _Insertion:
    """New rows of one partition: first into small files, along with those files' own changes, then into new groups."""

    partition: str
    small_files: Sequence[FileSlice]
    unique: UUID
    max_size: int
    new_partition: bool

    def __call__(
        self, writer: SliceWriter, pieces: Sequence[Piece], *changes_by_file: Sequence[Piece]
    ) -> list[WriteStat]:
        if self.new_partition:
            _mark_partition(writer, self.partition)
        new_rows, stats = NewRows(load_in_runs(pieces)), []
        for file_slice, changes in zip(self.small_files, changes_by_file, strict=True):
            if new_rows or changes:
                stats += writer.rewrite(file_slice, changes, new_rows, self.max_size)
        return stats + writer.create_groups(self.partition, new_rows, self.unique, self.max_size)


def _mark_partition(writer: SliceWriter, partition: str) -> None:
    path = layout.join(partition, layout.PARTITION_METADATA)
    writer.storage.put_if_absent(path, partition_metadata(partition, writer.instant))


def _first_log(partition: str, file_id: str, writer: SliceWriter, pieces: Sequence[Piece]) -> list[WriteStat]:
    _mark_partition(writer, partition)
    return writer.append_log(FileSlice(partition, file_id, writer.instant, None, ()), pieces)


def plan_tasks(
    routes: Routes,
    snapshot: Snapshot,
    slices: Sequence[FileSlice],
    bucketed: Mapping[str, Mapping[int, Sequence[Piece]]],
    policy: TablePolicy,
    clock: Clock,
    workers: int,
    blocking: bool,
) -> list[Task]:
    """`slices` are those that `routes` numbers, and `bucketed` its new rows by bucket, if the table has those.

    A write that is not `blocking` makes only logs.
    """
    by_partition = defaultdict(list)
    for number, file_slice in enumerate(slices):
        by_partition[file_slice.partition].append(number)

    tasks: list[Task] = []
    changes = dict(routes.changes)
    for partition, pieces in routes.new_rows.items():
        is_new = not by_partition[partition]
        if snapshot.contract.buckets:
            # A bucket is one file group, of any size. Its new keys may go to its logs, since no index looks for them.
            groups = {bucket_of(slices[number].file_id): number for number in by_partition[partition]}
            for bucket, rows in sorted(bucketed[partition].items()):
                if bucket in groups:
                    changes[groups[bucket]] = [*changes.get(groups[bucket], ()), *rows]
                elif not blocking:
                    first_log = partial(_first_log, partition, shared_group_of(bucket, partition, snapshot))
                    tasks.append(Task(first_log, (), [rows], logs=True))
                else:
                    unique = new_group_of(bucket, clock.new_id())
                    tasks.append(Task(_Insertion(partition, [], unique, sys.maxsize, is_new), (), [rows]))
            continue
        nbytes = sum(piece.nbytes for piece in pieces)
        chosen = _small_files(snapshot, slices, by_partition[partition], routes, nbytes, policy)
        shares = max(1, min(workers, nbytes // (_ARROW_BYTES_PER_SHARE * policy.max_file_size)))
        step = math.ceil(len(pieces) / shares)
        for start in range(0, len(pieces), step):
            filled = [] if start else chosen
            small_files = [slices[number] for number in filled]
            insertion = _Insertion(partition, small_files, clock.new_id(), policy.max_file_size, is_new)
            own_changes = (changes.pop(number, []) for number in filled)
            tasks.append(Task(insertion, small_files, [pieces[start : start + step], *own_changes]))
    guard = LogVisibility(snapshot)
    for number, pieces in changes.items():
        needs_base = blocking and number in routes.unordered and not slices[number].logs
        if guard.allows_a_log(file_slice := slices[number]) and not needs_base:
            tasks.append(Task.logging(file_slice, pieces))
        else:
            tasks.append(replace(Task.rewriting(file_slice, pieces), needs_the_lock=guard.needs_the_lock(file_slice)))
    return tasks


def keep_buckets(replaced: Sequence[FileGroup], written: Sequence[WriteStat], clock: Clock) -> list[Task]:
    """Give each emptied bucket an empty group. Else Spark would write under the replaced id, and lose its rows."""

    def empty_group(partition: str, unique: UUID, writer: SliceWriter) -> list[WriteStat]:
        stats = writer.rewrite(FileSlice(partition, file_id(unique, 0), writer.instant, None, ()))
        return [replace(stat, previous=None) for stat in stats]

    filled = {(stat.partition, bucket_of(stat.name.file_id)) for stat in written}
    emptied = {(group.partition, bucket_of(group.file_id)) for group in replaced} - filled
    return [Task(partial(empty_group, path, new_group_of(bucket, clock.new_id()))) for path, bucket in sorted(emptied)]


def _small_files(
    snapshot: Snapshot,
    slices: Sequence[FileSlice],
    numbers: list[int],
    routes: Routes,
    nbytes: int,
    policy: TablePolicy,
) -> list[int]:
    """Which slices take `nbytes` of new rows: those that are rewritten anyway, then the smallest."""
    limit = min(policy.small_file_limit, FULL * policy.max_file_size)
    if snapshot.contract.type == "merge_on_read":
        if snapshot.timeline.unfinished_writes:
            return []  # it may be logging to any of them: see `hidden_logs`
        # Rewriting a slice that has logs, or gets one now, would be a compaction inside a write.
        limit = min(limit, max(nbytes, _CHEAP_REWRITE_BYTES), LARGE_FILE_BYTES)
        numbers = [number for number in numbers if not slices[number].logs and number not in routes.changes]
    chosen = []
    for number in sorted(numbers, key=lambda number: (number not in routes.changes, slices[number].size)):
        if nbytes > 0 and slices[number].size < limit and slices[number].group not in snapshot.claimed:
            chosen.append(number)
            nbytes -= policy.max_file_size - slices[number].size
    return chosen
