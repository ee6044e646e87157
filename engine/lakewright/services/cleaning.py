"""Cleaning deletes the file slices that no retained time can read, and orphans.

It goes by the listing alone, a folder at a time. So if a group's newest base file is lost, the one before it stays.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from itertools import chain
from pathlib import PurePosixPath

from rich.filesize import decimal as readable_size

from lakewright.commit.committer import Committer
from lakewright.commit.metadata_updater import MetadataUpdater
from lakewright.commit.transaction import Transaction
from lakewright.config.values import parse_duration
from lakewright.context import TableContext
from lakewright.execution.grouping import group_by
from lakewright.format import layout, records
from lakewright.format.instants import Instant
from lakewright.format.properties import partition_metadata
from lakewright.services.listing import ListingScan, classify_orphans
from lakewright.services.restore import finish_pending_restores
from lakewright.services.retention import Retention, RetentionCutoff
from lakewright.services.rollback import Rollback, describe_rolled_back, roll_back_dead_work
from lakewright.services.service import (
    BENEFIT_PER_DEAD_INSTANT,
    BENEFIT_PER_FILE,
    Due,
    Service,
    first_few,
    resume_pending,
    verb,
)
from lakewright.services.state import TableState
from lakewright.side_files.registry import SIDE_FILE_KINDS, find_unreferenced
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, FileGroup, Moment, Timeline
from lakewright.text import counted
from lakewright.write.file_tasks import delete_files
from lakewright.write.writer import Writer

ACTION = "clean"

FILES_PER_STEP = 10_000
_MOST_ORPHANS_NAMED = 100
_FOLDERS_PER_LOCK = 20
_BENEFIT_PER_STORED_BYTE = 0.1


@dataclass(frozen=True, slots=True)
class CleaningPlan:
    files: tuple[DataFile, ...]
    earliest_retained: str
    policy: str


@dataclass(frozen=True, slots=True)
class CleaningReport:
    """This says what was deleted, or would be. `rolled_back` has the times of the dead writes removed first."""

    instant: Instant | None = None
    dry_run: bool = False
    files: int = 0
    bytes: int = 0
    earliest_retained: str | None = None
    rolled_back: tuple[str, ...] = ()
    orphans: int = 0
    unexplained: tuple[str, ...] = ()  # the first paths of the orphans that were spared
    unfinished: bool = False  # its time ran out

    def including(self, plan: CleaningPlan, instant: Instant | None = None) -> "CleaningReport":
        files, size = self.files + len(plan.files), self.bytes + sum(file.size for file in plan.files)
        earliest = max(plan.earliest_retained, self.earliest_retained or "")
        return replace(self, instant=instant, files=files, bytes=size, earliest_retained=earliest)


@dataclass
class Cleaning(Service[CleaningReport]):
    """Delete the files that only times before the retention could read: by default, the table's own.

    Writes whose process has died are rolled back first. `all_orphans` also deletes those that nothing explains.
    """

    retain_commits: int | None = None
    _: KW_ONLY
    retain: timedelta | str | None = None
    retain_versions: int | None = None
    all_orphans: bool = False

    file_counts = ("files", "rolled_back", "orphans")
    runs_in_backlog = True

    def __post_init__(self) -> None:
        period = parse_duration("retain", self.retain) if isinstance(self.retain, str) else self.retain
        if (given := Retention(self.retain_commits, period, self.retain_versions)) != Retention():
            self.retention = given
        super().__post_init__()

    @classmethod
    def due(cls, state: TableState, taken: Set[FileGroup]) -> Due | None:
        files, unfinished = state.reclaimable.files, sum(each.action == ACTION for each in state.abandoned_instants)
        if not (files or unfinished):
            return None
        reason = f"{counted(files, 'file')} past the retention" if files else "a cleaning is unfinished"
        benefit = _BENEFIT_PER_STORED_BYTE * (state.reclaimable.bytes + BENEFIT_PER_FILE * files)
        return Due(reason, benefit + BENEFIT_PER_DEAD_INSTANT * unfinished, files)

    def plan(self) -> CleaningReport:
        dead, snapshot = Rollback(self.context).plan().rolled_back, self.committer.snapshot()
        alive = tuple(each for each in snapshot.timeline.instants if each.requested not in dead)
        timeline = replace(snapshot.timeline, instants=alive)
        report, scan = CleaningReport(dry_run=True, rolled_back=dead), ListingScan(timeline)
        cutoff = RetentionCutoff(snapshot.at(Moment(timeline)), self.retention, self.context.clock.now())
        for plan in self._plan_data_files(scan, cutoff):
            report = report.including(plan)
        return self._clean_orphans(report, scan.orphan_candidates)

    def execute(self) -> CleaningReport:
        finish_pending_restores(committer := self.committer)
        report = CleaningReport(rolled_back=roll_back_dead_work(committer).rolled_back)
        for transaction in resume_pending(committer, lambda timeline: timeline.pending(ACTION)):
            with transaction:
                Writer(committer).record_external_deletes()  # Only the old files can tell of other engines' deletes.
                plan = _saved_plan(transaction.snapshot, transaction.instant)
                report = report.including(plan, _execute(plan, transaction, self.context))
        with committer.locked():
            began = committer.snapshot()
        scan, cutoff = ListingScan(began.timeline), RetentionCutoff(began, self.retention, self.context.clock.now())
        for number, plan in enumerate(self._plan_steps(scan, cutoff)):
            if report.instant and self.budget.is_over:
                return replace(report, unfinished=True)
            if number == 0:
                Writer(committer).record_external_deletes()
            with committer.locked():
                snapshot = committer.snapshot()
                if snapshot.timeline.keeps_more_than(began.timeline):
                    return replace(report, unfinished=True)
                earliest = max(plan.earliest_retained, snapshot.timeline.earliest_retained or "")
                plan = replace(plan, earliest_retained=earliest)
                transaction = Transaction.request(committer, snapshot, ACTION, _encode_plan(plan, snapshot.timeline))
            with transaction:
                report = report.including(plan, _execute(plan, transaction, self.context))
        report = self._clean_orphans(report, scan.orphan_candidates)
        _remove_empty_partitions(committer, scan.empty_partitions)
        _delete_side_files(committer)
        if self.all_orphans:
            committer.storage.delete_folder(layout.STRAYS)
        return report

    @classmethod
    def describe(cls, report: CleaningReport) -> list[str]:
        deleted, clauses = verb(report, "delete", "deleted"), describe_rolled_back(report, report.rolled_back)
        if report.files:
            clauses.append(f"{deleted} {counted(report.files, 'file')} ({readable_size(report.bytes)})")
            if report.earliest_retained:
                clauses.append(f"the earliest commit kept is {report.earliest_retained}")
        if report.orphans:
            clauses.append(f"{deleted} {counted(report.orphans, 'orphan file')}")
        if paths := first_few(report.unexplained):
            clauses.append(f"spared what no commit explains, which --all-orphans deletes: {paths}")
        if report.unfinished:
            clauses.append("more is left for later")
        return clauses or ["nothing to clean"]

    def _plan_data_files(self, scan: ListingScan, cutoff: RetentionCutoff) -> Iterator[CleaningPlan]:
        files: list[DataFile] = []
        # What an earlier cleaning made unreadable stays so, even if this one retains more.
        earliest = scan.timeline.earliest_retained or ""
        for file_slice, superseded_at in chain.from_iterable(cutoff.obsolete_slices(*group) for group in scan):
            files += file_slice.files
            earliest = max(earliest, superseded_at)
            if len(files) >= FILES_PER_STEP:
                yield CleaningPlan(tuple(files), earliest, self.retention.hudi_policy)
                files = []
        if files:
            yield CleaningPlan(tuple(files), earliest, self.retention.hudi_policy)

    def _plan_steps(self, scan: ListingScan, cutoff: RetentionCutoff) -> Iterator[CleaningPlan]:
        """Yield the plans for data files or, if there is none, an empty plan that lets side files go.

        Side files go only once a cleaning has given their commits up, since a savepoint may be made of any other.
        """
        plan, timeline = None, scan.timeline
        for plan in self._plan_data_files(scan, cutoff):
            yield plan
        earliest = None if plan or self.retention.versions else cutoff.last_commit
        if earliest and earliest > (timeline.earliest_retained or "") and find_unreferenced(timeline, earliest):
            yield CleaningPlan((), earliest, self.retention.hudi_policy)

    def _clean_orphans(self, report: CleaningReport, candidates: Sequence[DataFile]) -> CleaningReport:
        if not candidates:
            return report
        committer = self.committer
        with committer.locked():
            timeline = committer.snapshot().timeline
        failed, unexplained = classify_orphans(candidates, timeline)
        if self.all_orphans:
            failed, unexplained = failed + unexplained, []
        if failed and not report.dry_run:
            with committer.locked():
                if updater := MetadataUpdater.of(committer, committer.snapshot().timeline):
                    updater.forget(file.path for file in failed)
            committer.storage.delete_all(file.path for file in failed)
        spared = tuple(file.path for file in unexplained[:_MOST_ORPHANS_NAMED])
        return replace(report, orphans=len(failed), unexplained=spared)


def _delete_side_files(committer: Committer) -> None:
    snapshot = committer.snapshot()
    for kind in SIDE_FILE_KINDS:
        kind.remove_garbage(snapshot)
    if found := find_unreferenced(snapshot.timeline, snapshot.timeline.earliest_retained):
        with committer.locked():
            now = committer.snapshot().timeline
            if not now.keeps_more_than(snapshot.timeline):
                paths = (path for kind, path in found if not kind.is_referenced_again(path, now.extra_metadata))
                committer.storage.delete_all(paths)


def _remove_empty_partitions(committer: Committer, partitions: Sequence[str]) -> None:
    """Every plan lists every folder, so empty ones go. Not during a write, which counts on a marker that it found."""
    storage = committer.storage
    for start in range(0, len(partitions), _FOLDERS_PER_LOCK):
        with committer.locked():
            timeline, removed = committer.snapshot().timeline, []
            if timeline.pending(*WRITING):
                return
            batch = partitions[start : start + _FOLDERS_PER_LOCK]
            empty = [each for each in batch if all(layout.PARTITION_METADATA in e.name for e in storage.list(each))]
            if empty and (updater := MetadataUpdater.of(committer, timeline)):
                updater.forget(partitions=empty)
            try:
                for partition in empty:
                    removed.append(partition)
                    storage.delete(layout.join(partition, layout.PARTITION_METADATA))
                    for folder in (partition, *map(str, PurePosixPath(partition).parents[:-1])):
                        storage.remove_folder(folder)
            finally:
                # No lock fences a delete: a write may have begun while this process stood still.
                if removed and Timeline.load(storage, timeline.version).latest != timeline.latest:
                    for partition in removed:
                        path = layout.join(partition, layout.PARTITION_METADATA)
                        storage.put_if_absent(path, partition_metadata(partition, timeline.latest))


def _saved_plan(snapshot: Snapshot, instant: Instant) -> CleaningPlan:
    """Read a pending plan, less the files that are gone or current. They go by name, as the table may have moved."""
    saved = snapshot.timeline.plan(instant)
    listed = (saved.get("filePathsToBeDeletedPerPartition") or {}).items()
    planned = {layout.join(folder, file["filePath"].rpartition("/")[2]) for folder, files in listed for file in files}
    scan = ListingScan(snapshot.timeline)
    superseded = (each for slices, replaced in scan for each in slices[: None if replaced else -1])
    files = tuple(file for each in superseded for file in each.files if file.path in planned)
    earliest = (saved.get("earliestInstantToRetain") or {}).get("timestamp", "")
    return CleaningPlan(files, earliest, saved.get("policy") or Retention().hudi_policy)


def _encode_plan(plan: CleaningPlan, timeline: Timeline) -> bytes:
    root, earliest = timeline.storage.location, timeline.get(plan.earliest_retained)
    paths = {
        partition: [{"filePath": f"{root}/{file.path}", "isBootstrapBaseFile": False} for file in files]
        for partition, files in group_by(plan.files, lambda file: file.partition).items()
    }
    action = earliest.action if earliest else "commit"
    saved = {
        "version": 2,
        "policy": plan.policy,
        "earliestInstantToRetain": {"timestamp": plan.earliest_retained, "action": action, "state": "COMPLETED"},
        "lastCompletedCommitTimestamp": max(timeline.commits),
        "filePathsToBeDeletedPerPartition": paths,
    }
    return records.encode(records.CLEAN_PLAN, saved)


def _execute(plan: CleaningPlan, transaction: Transaction, context: TableContext) -> Instant:
    started = context.clock.now()
    # Logs first: without their base file they would pass for an older slice's, which a savepoint may keep.
    for is_log in (True, False):
        delete_files(transaction, [file.path for file in plan.files if file.is_log == is_log])
    partitions = {
        partition: {
            "partitionPath": partition,
            "policy": plan.policy,
            "deletePathPatterns": [file.name for file in files],
            "successDeleteFiles": [file.name for file in files],
            "failedDeleteFiles": [],
        }
        for partition, files in group_by(plan.files, lambda file: file.partition).items()
    }
    metadata = {
        "version": 2,
        "startCleanTime": transaction.instant.requested,
        "timeTakenInMillis": (context.clock.now() - started) // timedelta(milliseconds=1),
        "totalFilesDeleted": len(plan.files),
        "earliestCommitToRetain": plan.earliest_retained,
        "lastCompletedCommitTimestamp": max(transaction.snapshot.timeline.commits, default=""),
        "partitionMetadata": partitions,
    }
    return transaction.complete(lambda _: records.encode(records.CLEAN, metadata))
