"""Cleaning: deletes the file slices that no retained time can read, and orphans.

It goes by the listing alone, a folder at a time. So if a group's newest base file is lost, the one before it stays.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial
from itertools import chain, islice

from lakewright.commit.committer import Committer
from lakewright.commit.metadata_keeper import MetadataKeeper
from lakewright.commit.transaction import Transaction
from lakewright.execution.threads import Executor
from lakewright.format import layout, records
from lakewright.format.instants import Instant
from lakewright.index.key_files import KeyFiles
from lakewright.read.projection import Projection
from lakewright.services import empty_partitions, orphans, rollback, side_files
from lakewright.services.budget import Budget
from lakewright.services.retention import Horizon, Retention
from lakewright.services.schedule import unfinished
from lakewright.services.walk import Walk
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Moment, Timeline
from lakewright.storage.deleting import delete_all
from lakewright.write.dispatch import behind, gated
from lakewright.write.scratch import remove_dead_scratch

ACTION = "clean"

FILES_PER_STEP = 10_000
_MOST_ORPHANS_NAMED = 100
# To a cluster, a delete is as much work as this many bytes, whatever the file's size.
_BYTES_PER_DELETE, _DELETES_PER_TASK = 2**16, 250


@dataclass(frozen=True, slots=True)
class CleaningPlan:
    files: tuple[DataFile, ...]
    earliest_retained: str
    policy: str


@dataclass(frozen=True, slots=True)
class CleaningReport:
    """What was deleted, or would be. `rolled_back` has the times of the dead writes that were removed first."""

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
        return replace(
            self,
            instant=instant,
            files=self.files + len(plan.files),
            bytes=self.bytes + sum(file.size for file in plan.files),
            earliest_retained=max(plan.earliest_retained, self.earliest_retained or ""),
        )


def _plans(walk: Walk, horizon: Horizon, policy: str) -> Iterator[CleaningPlan]:
    files: list[DataFile] = []
    # What an earlier cleaning made unreadable stays so, even if this one retains more.
    earliest = walk.timeline.earliest_retained or ""
    for each, end in chain.from_iterable(horizon.obsolete(*group) for group in walk):
        files += each.files
        earliest = max(earliest, end)
        if len(files) >= FILES_PER_STEP:
            yield CleaningPlan(tuple(files), earliest, policy)
            files = []
    if files:
        yield CleaningPlan(tuple(files), earliest, policy)


def _or_for_side_files(
    plans: Iterable[CleaningPlan], timeline: Timeline, horizon: Horizon, retention: Retention
) -> Iterator[CleaningPlan]:
    """Side files go only once a cleaning has given their commits up, since a savepoint may be made of any other."""
    plan = None
    for plan in plans:
        yield plan
    earliest = None if plan or retention.versions else horizon.last_commit
    if earliest and earliest > (timeline.earliest_retained or "") and side_files.unneeded(timeline, earliest):
        yield CleaningPlan((), earliest, retention.hudi_policy)


def preview(committer: Committer, retention: Retention, all_orphans: bool) -> CleaningReport:
    dead, snapshot = rollback.preview(committer).rolled_back, committer.snapshot()
    living = replace(
        snapshot.timeline, instants=tuple(i for i in snapshot.timeline.instants if i.requested not in dead)
    )
    report, walk = CleaningReport(dry_run=True, rolled_back=dead), Walk(living)
    horizon = Horizon(snapshot.at(Moment(living)), retention, committer.clock.now())
    for plan in _plans(walk, horizon, retention.hudi_policy):
        report = report.including(plan)
    return _with_orphans(report, committer, walk.suspects, all_orphans)


def run(
    committer: Committer,
    executor: Executor,
    retention: Retention,
    budget: Budget,
    all_orphans: bool,
    follow: Callable[[], None],
) -> CleaningReport:
    """`follow` stores what only old files can tell of the commits that other engines have made by then."""
    report = CleaningReport(rolled_back=rollback.run(committer).rolled_back)
    report = _finish_planned(committer, executor, report, follow)
    with committer.locked():
        began = committer.snapshot()
    walk, follow_once = Walk(began.timeline), cache(follow)
    horizon = Horizon(began, retention, committer.clock.now())
    for plan in _or_for_side_files(_plans(walk, horizon, retention.hudi_policy), began.timeline, horizon, retention):
        if report.instant and budget.is_over:
            return replace(report, unfinished=True)
        follow_once()
        with committer.locked():
            snapshot = committer.snapshot()
            if snapshot.timeline.keeps_more_than(began.timeline):
                return replace(report, unfinished=True)
            plan = replace(
                plan, earliest_retained=max(plan.earliest_retained, snapshot.timeline.earliest_retained or "")
            )
            transaction = Transaction.request(committer, snapshot, ACTION, _encode(plan, snapshot.timeline))
        with transaction:
            report = report.including(plan, _execute(plan, transaction, committer, executor))
    report = _with_orphans(report, committer, walk.suspects, all_orphans)
    empty_partitions.remove(committer, walk.vacated)
    _delete_side_files(committer)
    remove_dead_scratch(committer.storage)
    return report


def _delete_side_files(committer: Committer) -> None:
    snapshot = committer.snapshot()
    # A key file can always be made again, so no lock is needed.
    if key_files := KeyFiles.of(committer.storage, Projection.of(snapshot, [])):
        delete_all(committer.storage, key_files.unneeded(snapshot))
    began = snapshot.timeline
    if paths := side_files.unneeded(began, began.earliest_retained):
        with committer.locked():
            now = committer.snapshot().timeline
            named = "\n".join(now.extra_metadata.checkpoints.values())  # a retry may have taken an old file over
            if not now.keeps_more_than(began):
                delete_all(committer.storage, (path for path in paths if path.rpartition("/")[2] not in named))


def _with_orphans(
    report: CleaningReport, committer: Committer, suspects: Sequence[DataFile], all_orphans: bool
) -> CleaningReport:
    if not suspects:
        return report
    with committer.locked():
        timeline = committer.snapshot().timeline
    failed, unexplained = orphans.judge(suspects, timeline)
    if all_orphans:
        failed, unexplained = failed + unexplained, []
    if failed and not report.dry_run:
        with committer.locked():
            if keeper := MetadataKeeper.of(committer, committer.snapshot().timeline):
                keeper.forget(file.path for file in failed)
        delete_all(committer.storage, (file.path for file in failed))
    spared = islice((file.path for file in unexplained), _MOST_ORPHANS_NAMED)
    return replace(report, orphans=len(failed), unexplained=tuple(spared))


def _finish_planned(
    committer: Committer, executor: Executor, report: CleaningReport, follow: Callable[[], None]
) -> CleaningReport:
    for transaction in unfinished(committer, lambda timeline: timeline.pending(ACTION)):
        with transaction:
            follow()
            plan = _saved_plan(transaction.snapshot, transaction.instant)
            report = report.including(plan, _execute(plan, transaction, committer, executor))
    return report


def _saved_plan(snapshot: Snapshot, instant: Instant) -> CleaningPlan:
    """Less what is gone already, or current. Files are found by name, as the table may have moved since."""
    saved = snapshot.timeline.plan(instant)
    doomed = {
        layout.join(partition, file["filePath"].rpartition("/")[2])
        for partition, files in (saved.get("filePathsToBeDeletedPerPartition") or {}).items()
        for file in files
    }
    superseded = (each for slices, replaced in Walk(snapshot.timeline) for each in slices[: None if replaced else -1])
    files = tuple(file for each in superseded for file in each.files if file.path in doomed)
    earliest = (saved.get("earliestInstantToRetain") or {}).get("timestamp", "")
    return CleaningPlan(files, earliest, saved.get("policy") or Retention().hudi_policy)


def _encode(plan: CleaningPlan, timeline: Timeline) -> bytes:
    root, earliest = timeline.storage.location, timeline.get(plan.earliest_retained)
    paths = {
        partition: [{"filePath": f"{root}/{file.path}", "isBootstrapBaseFile": False} for file in files]
        for partition, files in _by_partition(plan).items()
    }
    return records.encode(
        records.CLEAN_PLAN,
        {
            "version": 2,
            "policy": plan.policy,
            "earliestInstantToRetain": {
                "timestamp": plan.earliest_retained,
                "action": earliest.action if earliest else "commit",
                "state": "COMPLETED",
            },
            "lastCompletedCommitTimestamp": max(timeline.commits),
            "filePathsToBeDeletedPerPartition": paths,
        },
    )


def _execute(plan: CleaningPlan, transaction: Transaction, committer: Committer, executor: Executor) -> Instant:
    started = committer.clock.now()
    # Logs first: without their base file they would pass for an older slice's, which a savepoint may keep.
    for is_log in (True, False):
        _delete([file.path for file in plan.files if file.is_log == is_log], transaction, executor)
    partitions = {
        partition: {
            "partitionPath": partition,
            "policy": plan.policy,
            "deletePathPatterns": [file.name for file in files],
            "successDeleteFiles": [file.name for file in files],
            "failedDeleteFiles": [],
        }
        for partition, files in _by_partition(plan).items()
    }
    metadata = {
        "version": 2,
        "startCleanTime": transaction.instant.requested,
        "timeTakenInMillis": (committer.clock.now() - started) // timedelta(milliseconds=1),
        "totalFilesDeleted": len(plan.files),
        "earliestCommitToRetain": plan.earliest_retained,
        "lastCompletedCommitTimestamp": max(transaction.snapshot.timeline.commits, default=""),
        "partitionMetadata": partitions,
    }
    return transaction.complete(lambda _: records.encode(records.CLEAN, metadata))


def _delete(paths: Sequence[str], transaction: Transaction, executor: Executor) -> None:
    storage = transaction.snapshot.storage
    if not (paths and executor.cluster and executor.ships(len(paths) * _BYTES_PER_DELETE)):
        delete_all(storage, paths)
        return
    shares = (paths[start : start + _DELETES_PER_TASK] for start in range(0, len(paths), _DELETES_PER_TASK))
    with gated(transaction) as gate:
        list(executor.cluster.stream(partial(behind, gate, partial(delete_all, storage, share)) for share in shares))


def _by_partition(plan: CleaningPlan) -> Mapping[str, list[DataFile]]:
    files = defaultdict(list)
    for file in plan.files:
        files[file.partition].append(file)
    return files
