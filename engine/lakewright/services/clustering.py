"""Clustering: rewrites file groups as new ones of the right size, sorted if asked."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from uuid import UUID

import pyarrow as pa

from lakewright.commit.conflicts import conflict
from lakewright.config.table import TablePolicy
from lakewright.format import layout, records
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.interop.writers import Outsiders, unavailable
from lakewright.read.changes import groups_changed_by
from lakewright.services.sorting import Sorter, Sorting
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline
from lakewright.write.kept_order import SORTED_ROW_GROUP_BYTES
from lakewright.write.slices import NewRows, SliceWriter

ACTION = "clustering"

# A write to any of an instant's groups undoes all of it, so instants are kept to about this.
MOST_BYTES_AT_ONCE = 2 * 2**30
_FILES_PER_TASK = 16  # of full size: Hudi sorts 2 GB together too
_OVERSIZED = 1.5
# What makes a partition due: this many small files, or this share of its bytes out of order.
_DUE_AT_SMALL_FILES, _DUE_AT_UNSORTED = 4, 0.25
_HUDIS_STRATEGY = "org.apache.hudi.client.clustering.run.strategy.SparkSortAndSizeExecutionStrategy"


@dataclass(frozen=True, slots=True)
class ClusteringReport:
    """What was rewritten, or would be. `gave_way` and `left` count file groups: that a write took, and put off."""

    instant: Instant | None = None
    dry_run: bool = False
    slices: int = 0
    files_written: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    sorted_by: str = ""
    gave_way: int = 0
    left: int = 0
    skipped: str | None = None  # why this table is never clustered

    def including(self, rewrites: Sequence["Rewrite"], commit: Instant | None = None) -> "ClusteringReport":
        summary = commit.summary if commit else None
        return replace(
            self,
            instant=commit,
            slices=self.slices + sum(len(each.slices) for each in rewrites),
            files_written=self.files_written + (summary.files_written if summary else 0),
            bytes_read=self.bytes_read + sum(each.size for each in rewrites),
            bytes_written=self.bytes_written + (summary.bytes_written if summary else 0),
        )


@dataclass(frozen=True, slots=True)
class Rewrite:
    """Slices of one partition that are rewritten together."""

    slices: tuple[FileSlice, ...]

    @property
    def size(self) -> int:
        return sum(each.size for each in self.slices)

    @property
    def groups(self) -> list[FileGroup]:
        return [each.group for each in self.slices]


def _base_size(file_slice: FileSlice) -> int:
    return file_slice.base.size if file_slice.base else file_slice.size


def is_small(file_slice: FileSlice, policy: TablePolicy) -> bool:
    """Any two such fit in one file."""
    return _base_size(file_slice) < 0.4 * policy.max_file_size


def is_oversized(file_slice: FileSlice, policy: TablePolicy) -> bool:
    """Unless a clustering could do no better: a limit may be below one row, or one footer."""
    sized_for = file_slice.base.notes.sized_for if file_slice.base else 0
    return _base_size(file_slice) > _OVERSIZED * policy.max_file_size and sized_for != policy.max_file_size


def is_unsorted(file_slice: FileSlice, sorting: Sorting) -> bool:
    return bool(sorting.columns) and not (file_slice.base and file_slice.base.notes.sorted_by == str(sorting))


def why_never(snapshot: Snapshot) -> str | None:
    """Why the table must keep its file groups, if it must."""
    if snapshot.contract.buckets:
        return "Its keys are hashed into buckets, so its file groups cannot change."
    options = snapshot.properties.adopted.options if snapshot.properties.adopted else {}
    if snapshot.properties.index_type == "HBASE" or "hoodie.index.class" in options:
        return "Its index lies outside it, and would go on sending updates to the old files."
    if Outsiders(snapshot.timeline).flink_upserts:
        return "Flink upserts it, and its state would go on sending updates to the old files."
    return None


def plan(snapshot: Snapshot, policy: TablePolicy, sorting: Sorting, due_only: bool) -> list[Rewrite]:
    """The most files for the fewest bytes first."""
    if why_never(snapshot):
        return []
    partitions, is_taken = defaultdict(list), unavailable(snapshot)
    for each in snapshot.file_slices:
        if not is_taken(each.group):
            partitions[each.partition].append(each)
    chosen = (_ill_laid(slices, policy, sorting, due_only) for slices in partitions.values())
    rewrites = (each for slices in chosen for each in _in_tasks(slices, _FILES_PER_TASK * policy.max_file_size))
    return sorted(rewrites, key=lambda each: each.size / len(each.slices))


def _ill_laid(slices: Sequence[FileSlice], policy: TablePolicy, sorting: Sorting, due_only: bool) -> list[FileSlice]:
    unsorted = [each for each in slices if is_unsorted(each, sorting)]
    small = sorted((each for each in slices if is_small(each, policy)), key=_base_size)
    if due_only:
        if sum(each.size for each in unsorted) < _DUE_AT_UNSORTED * sum(each.size for each in slices):
            unsorted = []
        # Else each run would rewrite a growing file to add a few rows to it.
        while len(small) > 1 and small[-1].size > max(2**20, 4 * sum(each.size for each in small[:-1])):
            small.pop()
    chosen = {each.group for each in (*unsorted, *(each for each in slices if is_oversized(each, policy)))}
    if chosen or len(small) >= (_DUE_AT_SMALL_FILES if due_only else 2):
        chosen |= {each.group for each in small}
    # Oldest first: rows that came together are often asked for together.
    return sorted((each for each in slices if each.group in chosen), key=lambda each: each.instant)


def _in_tasks(slices: Sequence[FileSlice], nbytes: int) -> Iterator[Rewrite]:
    """In tasks of about equal size."""
    total = sum(each.size for each in slices)
    shares, passed = defaultdict(list), 0
    for each in slices:
        shares[passed * math.ceil(total / nbytes) // max(total, 1)].append(each)
        passed += each.size
    return (Rewrite(tuple(share)) for share in shares.values())


def encode(snapshot: Snapshot, rewrites: Sequence[Rewrite], sorting: Sorting, max_file_size: int) -> bytes:
    root = snapshot.storage.location

    def described(each: FileSlice) -> records.Record:
        # Spark would run even a revoked plan, and lose the write. It cannot run one whose base files do not exist.
        unreadable = DataFileName(each.file_id, each.instant, token="revocable")
        return {
            "partitionPath": each.partition,
            "fileId": each.file_id,
            "dataFilePath": f"{root}/{layout.join(each.partition, str(unreadable))}",
            "deltaFilePaths": [f"{root}/{log.path}" for log in each.logs],
            "bootstrapFilePath": "",
        }

    groups = [
        {
            "slices": list(map(described, rewrite.slices)),
            "metrics": {"TOTAL_IO_MB": rewrite.size / 2**20},
            "numOutputFileGroups": max(1, math.ceil(rewrite.size / max_file_size)),
        }
        for rewrite in rewrites
    ]
    parameters = {"hoodie.clustering.plan.strategy.sort.columns": ",".join(sorting.columns)} if sorting.columns else {}
    saved = {
        "inputGroups": groups,
        "strategy": {"strategyClassName": _HUDIS_STRATEGY, "strategyParams": parameters},
        "extraMetadata": {},
        "preserveHoodieMetadata": True,
    }
    extra = {records.REVOCABLE: "true"}
    return records.encode(
        records.CLUSTERING_PLAN, {"operationType": "CLUSTER", "clusteringPlan": saved, "extraMetadata": extra}
    )


def execute(
    rewrite: Rewrite, unique: UUID, sorting: Sorting, policy: TablePolicy, writer: SliceWriter
) -> list[WriteStat]:
    reader = replace(writer.reader, keep_order=False)
    names = list(reader.shape.names)
    tables: Iterator[pa.Table] = (rows.select(names) for rows in chain.from_iterable(map(reader.rows, rewrite.slices)))
    if sorting.columns:
        keys = replace(reader, shape=reader.shape.only(sorting.columns))
        sorter = Sorter(sorting, chain.from_iterable(map(keys.rows, rewrite.slices)), policy.memory_budget)
        tables, writer = sorter.sorted(tables), replace(writer, row_group_bytes=SORTED_ROW_GROUP_BYTES)
    stats = writer.create_groups(rewrite.slices[0].partition, NewRows(tables), unique, policy.max_file_size)
    last_write = max(each.last_write for each in rewrite.slices)
    noted = partial(replace, last_write=last_write, sorted_by=str(sorting), sized_for=int(policy.max_file_size))
    return [replace(stat, notes=noted(stat.notes)) for stat in stats]


def check_untouched(began: Timeline, now: Timeline, groups: Sequence[FileGroup]) -> None:
    """Our own writers revoke the plan instead, but another engine's may not."""
    for theirs in now.commits.values():
        if not began.knows(theirs) and not groups_changed_by(now, theirs).isdisjoint(groups):
            raise conflict(now, theirs, "changed one of its file groups")
