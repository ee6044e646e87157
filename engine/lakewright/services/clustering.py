"""Clustering rewrites file groups as new ones of the right size, sorted if asked."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from uuid import UUID

import pyarrow as pa
from rich.filesize import decimal as readable_size

from lakewright.commit.conflicts import conflict
from lakewright.commit.transaction import Transaction
from lakewright.config.table import SortOrder, TablePolicy
from lakewright.errors import WriteConflictError
from lakewright.execution.grouping import group_by
from lakewright.format import layout, records
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.interop.writers import OtherWriters, unavailable_groups
from lakewright.read.changes import groups_changed_by
from lakewright.services.rewriting import RewritingService, merge_cost
from lakewright.services.service import BENEFIT_PER_FILE, Due, at_instant, left_for_later, verb
from lakewright.services.sorting import Sorter, Sorting
from lakewright.services.state import TableState
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline
from lakewright.text import counted
from lakewright.write.base_file import NewRows
from lakewright.write.file_tasks import FileTask
from lakewright.write.slices import SliceWriter
from lakewright.write.sort_order import SORTED_ROW_GROUP_BYTES

ACTION = "clustering"

# A write to any of an instant's groups undoes all of it, so instants are kept to about this.
_MAX_BYTES_PER_INSTANT = 2 * 2**30
_FILES_PER_TASK = 16  # of full size: Hudi sorts 2 GB together too
_OVERSIZED = 1.5
# What makes a partition due: this many small files, or this share of its bytes out of order.
_DUE_AT_SMALL_FILES, _DUE_AT_UNSORTED = 4, 0.25
_HUDIS_STRATEGY = "org.apache.hudi.client.clustering.run.strategy.SparkSortAndSizeExecutionStrategy"


@dataclass(frozen=True, slots=True)
class ClusteringReport:
    """This says what was rewritten, or would be. `gave_way` and `left` count groups lost to a write, and put off."""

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

    def including(self, operations: Sequence["ClusteringGroup"], commit: Instant | None = None) -> "ClusteringReport":
        slices, size = self.slices + len(_file_groups(operations)), self.bytes_read + sum(op.size for op in operations)
        report = replace(self, instant=commit, slices=slices, bytes_read=size)
        if not (commit and (summary := commit.summary)):
            return report
        files, written = self.files_written + summary.files_written, self.bytes_written + summary.bytes_written
        return replace(report, files_written=files, bytes_written=written)


@dataclass(frozen=True, slots=True)
class ClusteringGroup:
    """These slices of one partition are rewritten together."""

    slices: tuple[FileSlice, ...]

    @property
    def size(self) -> int:
        return sum(each.size for each in self.slices)

    @property
    def groups(self) -> list[FileGroup]:
        return [each.group for each in self.slices]


@dataclass
class Clustering(RewritingService[ClusteringReport, ClusteringGroup]):
    """Join small files, split large ones, and sort those that are not sorted: by default as the policy says."""

    sort_by: str | Sequence[str] | None = None
    _: KW_ONLY
    order: SortOrder | None = None

    file_counts = ("slices",)

    def __post_init__(self) -> None:
        policy = self.policy_with(sort_by=self.sort_by, sort_order=self.order)
        self._sorting = Sorting(policy.sort_by, policy.sort_order)
        super().__post_init__()

    @classmethod
    def due(cls, state: TableState, taken: Set[FileGroup]) -> Due | None:
        policy, sorting = state.policy, Sorting(state.policy.sort_by, state.policy.sort_order)
        sorting.check(state.snapshot.schema)
        operations = _select_groups(state.snapshot, policy, sorting, due_only=True)
        if not (slices := [each for operation in operations for each in operation.slices if each.group not in taken]):
            return None
        small = [each for each in slices if is_small(each, policy)]
        large = [each for each in slices if _is_oversized(each, policy)]
        unsorted = [each for each in slices if _is_unsorted(each, sorting)]
        kinds = {"small file": small, "oversized file": large, "unsorted file": unsorted}
        reason = ", ".join(counted(len(found), kind) for kind, found in kinds.items() if found)
        benefit = BENEFIT_PER_FILE * len(small) + sum(each.size / 2 for each in (*large, *unsorted))
        return Due.to_rewrite(slices, reason, benefit + merge_cost(slices))

    def plan(self) -> ClusteringReport:
        report = self._empty_report(snapshot := self.committer.snapshot(), dry_run=True)
        count = self.budget.count_affordable(operations := self.select(snapshot))
        return replace(report.including(operations[:count]), left=len(_file_groups(operations[count:])))

    def execute(self) -> ClusteringReport:
        report = self._empty_report(self.committer.snapshot(), dry_run=False)
        if report.skipped:
            return report
        self.roll_back_dead_services()
        for transaction, operations in self.steps(ACTION, self.count_workers(), _MAX_BYTES_PER_INSTANT):
            try:
                with transaction:
                    report = report.including(operations, self._cluster(transaction, operations))
            except WriteConflictError:
                report = replace(report, gave_way=report.gave_way + len(_file_groups(operations)))
                self.roll_back_dead_services()
        return replace(report, left=len(_file_groups(self.left)))

    @classmethod
    def describe(cls, report: ClusteringReport) -> list[str]:
        if report.skipped:
            return [f"not clustered. {report.skipped}"]
        clauses = []
        if report.slices:
            work = f"{verb(report, 'cluster', 'clustered')} {counted(report.slices, 'file slice')}"
            into = "" if report.dry_run else f" into {counted(report.files_written, 'file')}"
            order = f", sorted {report.sorted_by}" if report.sorted_by else ""
            clauses.append(f"{work} ({readable_size(report.bytes_read)}){into}{at_instant(report.instant)}{order}")
        if report.gave_way:
            clauses.append(f"gave {counted(report.gave_way, 'file group')} up to a writer")
        return [*clauses, *left_for_later(report.left, "file group")] or ["nothing to cluster"]

    def _empty_report(self, snapshot: Snapshot, dry_run: bool) -> ClusteringReport:
        self._sorting.check(snapshot.schema)
        reason = why_impossible(snapshot)
        return ClusteringReport(dry_run=dry_run, sorted_by="" if reason else str(self._sorting), skipped=reason)

    def select(self, snapshot: Snapshot) -> list[ClusteringGroup]:
        return _select_groups(snapshot, self.context.policy, self._sorting, self.due_only)

    def encode_plan(self, snapshot: Snapshot, operations: Sequence[ClusteringGroup]) -> bytes:
        groups = [
            {
                "slices": [_slice_record(each, snapshot.storage.location) for each in operation.slices],
                "metrics": {"TOTAL_IO_MB": operation.size / 2**20},
                "numOutputFileGroups": max(1, math.ceil(operation.size / self.context.policy.max_file_size)),
            }
            for operation in operations
        ]
        columns = ",".join(self._sorting.columns)
        parameters = {"hoodie.clustering.plan.strategy.sort.columns": columns} if columns else {}
        strategy = {"strategyClassName": _HUDIS_STRATEGY, "strategyParams": parameters}
        plan = {"inputGroups": groups, "strategy": strategy, "extraMetadata": {}, "preserveHoodieMetadata": True}
        request = {"operationType": "CLUSTER", "clusteringPlan": plan, "extraMetadata": {records.REVOCABLE: "true"}}
        return records.encode(records.CLUSTERING_PLAN, request)

    def _cluster(self, transaction: Transaction, operations: Sequence[ClusteringGroup]) -> Instant:
        tasks, replaced = [], _file_groups(operations)
        for each in sorted(operations, key=lambda each: -each.size):
            rewrite = partial(_rewrite, each, self.context.clock.new_id(), self._sorting, self.context.policy)
            # Each look at the timeline is a request, which a small task is not worth.
            tasks.append(
                FileTask(rewrite, each.slices, before=transaction.check if each.size > 2**23 else lambda: None)
            )

        def check_unchanged(now: Timeline) -> None:
            """Our writers revoke the plan when they write one of its file groups, but others may not."""
            for theirs in (each for each in now.commits.values() if not transaction.snapshot.timeline.knows(each)):
                if not groups_changed_by(now, theirs).isdisjoint(replaced):
                    raise conflict(now, theirs, "changed one of its file groups")

        return self.commit(transaction, "cluster", tasks, replaced=replaced, checks=[check_unchanged])


def _file_groups(operations: Sequence[ClusteringGroup]) -> list[FileGroup]:
    return [group for each in operations for group in each.groups]


def _base_size(file_slice: FileSlice) -> int:
    return (file_slice.base or file_slice).size


def is_small(file_slice: FileSlice, policy: TablePolicy) -> bool:
    """A file is small if any two of its size fit in one file."""
    return _base_size(file_slice) < 0.4 * policy.max_file_size


def _is_oversized(file_slice: FileSlice, policy: TablePolicy) -> bool:
    """A file that was already cut for this limit does not count, as a limit may be below one row or one footer."""
    sized_for = file_slice.base.notes.sized_for if file_slice.base else 0
    return _base_size(file_slice) > _OVERSIZED * policy.max_file_size and sized_for != policy.max_file_size


def _is_unsorted(file_slice: FileSlice, sorting: Sorting) -> bool:
    return bool(sorting.columns) and not (file_slice.base and file_slice.base.notes.sorted_by == str(sorting))


def why_impossible(snapshot: Snapshot) -> str | None:
    """Say why the table must keep its file groups, if it must."""
    if snapshot.contract.buckets:
        return "Its keys are hashed into buckets, so its file groups cannot change."
    options = snapshot.properties.adopted.options if snapshot.properties.adopted else {}
    if snapshot.properties.index_type == "HBASE" or "hoodie.index.class" in options:
        return "Its index lies outside it, and would go on sending updates to the old files."
    if OtherWriters(snapshot.timeline).flink_upserts:
        return "Flink upserts it, and its state would go on sending updates to the old files."
    return None


def _select_groups(snapshot: Snapshot, policy: TablePolicy, sorting: Sorting, due_only: bool) -> list[ClusteringGroup]:
    """Return what to rewrite, beginning with what joins the most files for the fewest bytes."""
    if why_impossible(snapshot):
        return []
    is_taken = unavailable_groups(snapshot)
    partitions = group_by((each for each in snapshot.file_slices if not is_taken(each.group)), lambda e: e.partition)
    chosen = (_choose_slices(slices, policy, sorting, due_only) for slices in partitions.values())
    operations = (each for slices in chosen for each in _split_evenly(slices, _FILES_PER_TASK * policy.max_file_size))
    return sorted(operations, key=lambda each: each.size / len(each.slices))


def _choose_slices(slices: list[FileSlice], policy: TablePolicy, sorting: Sorting, due_only: bool) -> list[FileSlice]:
    unsorted = [each for each in slices if _is_unsorted(each, sorting)]
    small = sorted((each for each in slices if is_small(each, policy)), key=_base_size)
    if due_only:
        if sum(each.size for each in unsorted) < _DUE_AT_UNSORTED * sum(each.size for each in slices):
            unsorted = []
        # Else each run would rewrite a growing file to add a few rows to it.
        while len(small) > 1 and small[-1].size > max(2**20, 4 * sum(each.size for each in small[:-1])):
            small.pop()
    chosen = {each.group for each in (*unsorted, *(each for each in slices if _is_oversized(each, policy)))}
    if chosen or len(small) >= (_DUE_AT_SMALL_FILES if due_only else 2):
        chosen |= {each.group for each in small}
    # Oldest first: rows that came together are often asked for together.
    return sorted((each for each in slices if each.group in chosen), key=lambda each: each.instant)


def _split_evenly(slices: Sequence[FileSlice], nbytes: int) -> Iterator[ClusteringGroup]:
    """Split the slices into groups of about equal size, of about `nbytes` at most."""
    total = sum(each.size for each in slices)
    parts, offset = defaultdict(list), 0
    for each in slices:
        parts[offset * math.ceil(total / nbytes) // max(total, 1)].append(each)
        offset += each.size
    return (ClusteringGroup(tuple(part)) for part in parts.values())


def _slice_record(file_slice: FileSlice, root: str) -> records.Record:
    # Spark would run even a revoked plan, and lose the write. It cannot run one whose base files do not exist.
    unreadable = DataFileName(file_slice.file_id, file_slice.instant, token="revocable")
    return {
        "partitionPath": file_slice.partition,
        "fileId": file_slice.file_id,
        "dataFilePath": f"{root}/{layout.join(file_slice.partition, str(unreadable))}",
        "deltaFilePaths": [f"{root}/{log.path}" for log in file_slice.logs],
        "bootstrapFilePath": "",
    }


def _rewrite(
    operation: ClusteringGroup, unique: UUID, sorting: Sorting, policy: TablePolicy, writer: SliceWriter
) -> list[WriteStat]:
    reader = replace(writer.reader, keep_order=False)
    names = list(reader.projection.names)
    tables: Iterator[pa.Table] = (rows.select(names) for each in operation.slices for rows in reader.rows(each))
    if sorting.columns:
        keys = reader.only(sorting.columns)
        sorter = Sorter(sorting, (rows for each in operation.slices for rows in keys.rows(each)), policy.memory_budget)
        tables, writer = sorter.sorted(tables), replace(writer, row_group_bytes=SORTED_ROW_GROUP_BYTES)
    stats = writer.create_groups(operation.slices[0].partition, NewRows(tables), unique, policy.max_file_size)
    last_write = max(each.last_write for each in operation.slices)
    noted = partial(replace, last_write=last_write, sorted_by=str(sorting), sized_for=int(policy.max_file_size))
    return [replace(stat, notes=noted(stat.notes)) for stat in stats]
