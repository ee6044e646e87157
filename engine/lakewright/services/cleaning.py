"""Cleaning: deletes the file slices that no retained time can read."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

from lakewright.clock import Clock
from lakewright.commit.transaction import Transaction
from lakewright.errors import ConfigError
from lakewright.execution.threads import Executor
from lakewright.format import layout, records
from lakewright.format.instants import WRITE_ACTIONS, Instant, time_before
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline

ACTION = "clean"

_DEFAULT_COMMITS = 10  # Hudi's


@dataclass(frozen=True, slots=True)
class Retention:
    """Keep readable the last so many `commits`, or every moment of the last `period`."""

    commits: int | None
    period: timedelta | None

    def __post_init__(self) -> None:
        if self.commits is not None and self.period is not None:
            raise ConfigError("Give retain_commits or retain, not both.")
        if self.commits is not None and not (isinstance(self.commits, int) and self.commits >= 1):
            raise ConfigError(f"retain_commits is {self.commits!r}, which would keep nothing. Give 1 or more.")
        if self.period is not None and not (isinstance(self.period, timedelta) and self.period > timedelta(0)):
            raise ConfigError(f"retain is {self.period!r}. Give a timedelta above zero.")


@dataclass(frozen=True, slots=True)
class CleaningPlan:
    files: tuple[DataFile, ...]
    earliest_retained: Instant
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

    def including(self, plan: CleaningPlan, instant: Instant | None = None) -> "CleaningReport":
        return replace(
            self,
            instant=instant,
            files=self.files + len(plan.files),
            bytes=self.bytes + sum(file.size for file in plan.files),
            earliest_retained=plan.earliest_retained.requested,
        )


def _passed(timeline: Timeline, retention: Retention, now: datetime) -> dict[str, Instant]:
    """The commits whose predecessors no retained time can read, in order of completion."""
    commits = timeline.by_completion
    # A running write may still read whatever was current when it began.
    horizons = [instant.requested for instant in timeline.pending(*WRITE_ACTIONS)]
    if retention.period:
        horizons.append(time_before(now, retention.period))
    else:
        commits = commits[: max(0, len(commits) + 1 - (retention.commits or _DEFAULT_COMMITS))]
    return {c.requested: c for c in commits if all((c.completed or "") <= horizon for horizon in horizons)}


def merged_tombstone_files(snapshot: Snapshot, retention: Retention, now: datetime) -> list[str]:
    """Those that a later one has absorbed. Hudi knows nothing of them, so they are in no plan."""
    timeline = snapshot.timeline
    passed = _passed(timeline, retention, now)
    ours = [commit for commit in passed.values() if timeline.metadata(commit).carried]
    needed = (
        timeline.metadata(commit).carried
        for commit in [*ours[-1:], *filter(None, map(timeline.commits.get, timeline.savepoints))]
    )
    kept = {instant for carried in needed if carried for instant in carried.tombstone_files}
    stored = {entry.name.partition(".")[0] for entry in snapshot.storage.list(layout.TOMBSTONES)}
    return [layout.tombstone_file(instant) for instant in sorted(stored.intersection(passed) - kept)]


def plan(snapshot: Snapshot, retention: Retention, now: datetime) -> CleaningPlan | None:
    """A slice goes once its successor's commit lies at or before the earliest retained one."""
    timeline = snapshot.timeline
    snapshot.file_slices  # noqa: B018 (if a current file is lost, the older ones are all that is left of it)
    passed = _passed(timeline, retention, now)
    files = tuple(
        file
        for version, end in snapshot.superseded()
        if end in passed and version.group not in snapshot.compacting
        if not any(version.instant <= saved < end for saved in timeline.savepoints)
        for file in version.files
    )
    if not files:
        return None
    # What an earlier cleaning made unreadable stays so, even if this one retains more.
    earliest = timeline.commits.get(max(*passed, timeline.earliest_retained or "")) or passed[max(passed)]
    return CleaningPlan(files, earliest, "KEEP_LATEST_BY_HOURS" if retention.period else "KEEP_LATEST_COMMITS")


def encode(plan: CleaningPlan | None, snapshot: Snapshot) -> bytes | None:
    if plan is None:
        return None
    paths = {
        partition: [
            {"filePath": f"{snapshot.storage.location}/{file.path}", "isBootstrapBaseFile": False} for file in files
        ]
        for partition, files in _by_partition(plan).items()
    }
    earliest = plan.earliest_retained
    return records.encode(
        records.CLEAN_PLAN,
        {
            "version": 2,
            "policy": plan.policy,
            "earliestInstantToRetain": {
                "timestamp": earliest.requested,
                "action": earliest.action,
                "state": "COMPLETED",
            },
            "lastCompletedCommitTimestamp": max(snapshot.timeline.commits),
            "filePathsToBeDeletedPerPartition": paths,
        },
    )


def scheduled_plan(snapshot: Snapshot, instant: Instant) -> CleaningPlan:
    """The saved plan, less what is gone already. Files are found by name, as the table may have moved since."""
    saved = snapshot.timeline.plan(instant)
    doomed = {
        layout.join(partition, file["filePath"].rpartition("/")[2])
        for partition, files in (saved["filePathsToBeDeletedPerPartition"] or {}).items()
        for file in files
    }
    files = tuple(file for version, _ in snapshot.superseded() for file in version.files if file.path in doomed)
    earliest = saved["earliestInstantToRetain"] or {"timestamp": "", "action": "commit"}
    return CleaningPlan(files, Instant(earliest["timestamp"], earliest["action"], "completed"), saved["policy"])


def execute(plan: CleaningPlan, transaction: Transaction, clock: Clock) -> Instant:
    started = clock.now()
    storage = transaction.snapshot.storage
    Executor(storage.parallel_calls).run(partial(storage.delete, file.path) for file in plan.files)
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
        "timeTakenInMillis": (clock.now() - started) // timedelta(milliseconds=1),
        "totalFilesDeleted": len(plan.files),
        "earliestCommitToRetain": plan.earliest_retained.requested,
        "lastCompletedCommitTimestamp": max(transaction.snapshot.timeline.commits, default=""),
        "partitionMetadata": partitions,
    }
    return transaction.complete(lambda _: records.encode(records.CLEAN, metadata))


def _by_partition(plan: CleaningPlan) -> Mapping[str, list[DataFile]]:
    files = defaultdict(list)
    for file in plan.files:
        files[file.partition].append(file)
    return files
