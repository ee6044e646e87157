"""Compaction folds a slice's logs into a new base file."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Literal

from rich.filesize import decimal as readable_size

from lakewright.commit.transaction import Transaction
from lakewright.config.table import ServicePolicy
from lakewright.errors import ConfigError, CorruptTableError
from lakewright.format import records
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant, time_before
from lakewright.interop.writers import unavailable_groups
from lakewright.services.rewriting import RewritingService, merge_cost
from lakewright.services.service import BENEFIT_PER_DEAD_INSTANT, Due, left_for_later, plan_and_lock, resume_pending
from lakewright.services.state import TableState
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline
from lakewright.text import counted
from lakewright.write.file_tasks import FileTask

ACTION = "compaction"


@dataclass(frozen=True, slots=True)
class CompactionReport:
    """This says what was compacted, or would be. `instant` is the last one made, and `left` counts slices put off."""

    instant: Instant | None = None
    dry_run: bool = False
    slices: int = 0
    log_files: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    left: int = 0

    def including(self, slices: Sequence[FileSlice], commit: Instant | None = None) -> "CompactionReport":
        return replace(
            self,
            instant=commit,
            slices=self.slices + len(slices),
            log_files=self.log_files + sum(len(file_slice.logs) for file_slice in slices),
            bytes_read=self.bytes_read + sum(file_slice.size for file_slice in slices),
            bytes_written=self.bytes_written + (commit.summary.bytes_written if commit and commit.summary else 0),
        )


@dataclass(kw_only=True)
class Compaction(RewritingService[CompactionReport, FileSlice]):
    """Fold the logs of every slice, or of these file `groups`, into a new base file.

    A `step` only saves a plan, or only runs saved ones.
    """

    step: Literal["schedule", "execute"] | None = None
    groups: Set[FileGroup] | None = None

    file_counts = ("slices", "log_files")

    def __post_init__(self) -> None:
        if self.step not in (None, "schedule", "execute"):
            raise ConfigError(f"step is {self.step!r}. Give 'schedule' or 'execute', or leave it out for both.")
        super().__post_init__()

    @classmethod
    def due(cls, state: TableState, taken: Set[FileGroup]) -> Due | None:
        snapshot = state.snapshot
        threshold = partial(_threshold_reached, snapshot=snapshot, policy=state.policy, now=state.now)
        slices = [each for each in _select_slices(snapshot, threshold) if each.group not in taken]
        plans = [each for each in _scheduled_plans(snapshot.timeline) if each in state.abandoned_instants]
        reasons = [f"{counted(n, 'slice')} past `{name}`" for name, n in Counter(map(threshold, slices)).items()]
        reasons += [f"the plan {each.requested} waits" for each in plans]
        slices += [each for plan in plans for each in _scheduled_slices(snapshot, plan)]
        benefit = merge_cost(slices) + BENEFIT_PER_DEAD_INSTANT * len(plans)
        return Due.to_rewrite(slices, ", ".join(reasons), benefit) if reasons else None

    def plan(self) -> CompactionReport:
        snapshot = self.committer.snapshot()
        plans = [] if self.step == "schedule" else _scheduled_plans(snapshot.timeline)
        scheduled = [each for plan in plans for each in _scheduled_slices(snapshot, plan)]
        slices = [] if self.step == "execute" else self.select(snapshot)
        self.budget.spend(scheduled)
        count = self.budget.count_affordable(slices)
        return CompactionReport(dry_run=True, left=len(slices) - count).including([*scheduled, *slices[:count]])

    def execute(self) -> CompactionReport:
        if self.step == "schedule":
            return self._schedule()
        report = self._execute_scheduled(CompactionReport())
        if self.step == "execute":
            return report
        for transaction, slices in self.steps(ACTION, self.count_workers()):
            with transaction:
                report = report.including(slices, self._compact(transaction, slices))
        # Taking the lock may have brought out a plan whose process died while publishing it.
        return replace(report if report.instant else self._execute_scheduled(report), left=len(self.left))

    @classmethod
    def describe(cls, report: CompactionReport) -> list[str]:
        work = f"{counted(report.slices, 'file slice')} with {counted(report.log_files, 'log file')}"
        if not report.slices:
            text = "nothing to compact"
        elif report.instant is None:
            text = f"would compact {work} ({readable_size(report.bytes_read)})"
        elif report.instant.state != "completed":
            text = f"scheduled the compaction {report.instant.requested} of {work} ({readable_size(report.bytes_read)})"
        else:
            text = f"compacted {work} into {readable_size(report.bytes_written)} at {report.instant.requested}"
        return [text, *left_for_later(report.left, "file slice")]

    def select(self, snapshot: Snapshot) -> list[FileSlice]:
        if (groups := self.groups) is not None:
            return _select_slices(snapshot, lambda each: each.group in groups)
        policy, now = self.context.policy, self.context.clock.now()
        return _select_slices(
            snapshot, lambda each: not self.due_only or _threshold_reached(each, snapshot, policy, now)
        )

    @staticmethod
    def encode_plan(snapshot: Snapshot, operations: Sequence[FileSlice]) -> bytes:
        return records.encode(records.COMPACTION_PLAN, {"version": 2, "operations": [*map(slice_record, operations)]})

    def _schedule(self) -> CompactionReport:
        """Leave a plan on the timeline, for any process or engine to execute."""
        with plan_and_lock(self.committer, self.select) as (snapshot, slices):
            if not (chosen := slices[: self.budget.count_affordable(slices)]):
                return CompactionReport()
            self.committer.other_engines.refuse_if_unlocked(snapshot.timeline)
            instant = Instant(self.committer.next_time(snapshot.timeline), ACTION)
            self.committer.publish(snapshot.timeline.path_of(instant), self.encode_plan(snapshot, chosen))
        return CompactionReport(left=len(slices) - len(chosen)).including(chosen, instant)

    def _execute_scheduled(self, report: CompactionReport) -> CompactionReport:
        """Execute the plans that were only scheduled, or whose process died."""
        self.roll_back_dead_services()
        for transaction in resume_pending(self.committer, self._waiting_plans):
            with transaction:
                slices = _scheduled_slices(transaction.snapshot, transaction.instant)
                report = report.including(slices, self._compact(transaction, slices))
            self.budget.spend(slices)
        return report

    def _waiting_plans(self, timeline: Timeline) -> list[Instant]:
        """A plan that another process runs is not due. A compaction that was asked for reports it as in the way."""
        is_abandoned = partial(self.committer.other_engines.is_abandoned, timeline)
        return [each for each in _scheduled_plans(timeline) if not self.due_only or is_abandoned(each)]

    def _compact(self, transaction: Transaction, slices: Sequence[FileSlice]) -> Instant:
        return self.commit(transaction, "compact", [FileTask.rewrite(each) for each in slices])


def _threshold_reached(file_slice: FileSlice, snapshot: Snapshot, policy: ServicePolicy, now: datetime) -> str | None:
    """Name the setting whose threshold the slice has reached, if it has reached one."""
    if not (logs := [log for log in file_slice.logs if not log.notes.joins]):
        return None
    if policy.compact_after_move and any(log.notes.moves for log in logs):
        return "compact_after_move"
    if sum(log.size for log in logs) >= policy.compact_after_size:
        return "compact_after_size"
    if len({log.instant for log in logs}) >= policy.compact_after_commits:
        return "compact_after_commits"
    stale_by = time_before(now, policy.compact_after, snapshot.properties.zone)
    return "compact_after" if snapshot.timeline.completion_of(logs[0].instant) <= stale_by else None


def _select_slices(snapshot: Snapshot, wanted: Callable[[FileSlice], object]) -> list[FileSlice]:
    """Return the slices that have logs, and that no other service has claimed.

    First come those that a key has moved out of, which the read-optimized view shows twice. Then the most log data.
    """
    is_taken = unavailable_groups(snapshot, to_compaction=True)
    due = (each for each in snapshot.file_slices if each.logs and not is_taken(each.group) and wanted(each))
    return sorted(due, key=lambda each: (not any(log.notes.moves for log in each.logs), -each.log_size))


def slice_record(file_slice: FileSlice) -> records.Record:
    return {
        "partitionPath": file_slice.partition,
        "fileId": file_slice.file_id,
        "baseInstantTime": file_slice.instant,
        "dataFilePath": file_slice.base.name if file_slice.base else None,
        "deltaFilePaths": [log.name for log in file_slice.logs],
        # Spark cannot execute a plan without the size.
        "metrics": {"TOTAL_LOG_FILES": len(file_slice.logs), "TOTAL_LOG_FILES_SIZE": file_slice.log_size},
    }


def _scheduled_plans(timeline: Timeline) -> list[Instant]:
    return [each for each in timeline.pending(ACTION) if not timeline.is_revocable(each)]


def _scheduled_slices(snapshot: Snapshot, instant: Instant) -> list[FileSlice]:
    """Return the slices as the saved plan has them. Later logs belong to the slice that it will make."""
    slices = []
    for operation in snapshot.timeline.plan(instant).get("operations") or ():
        group = FileGroup(operation["partitionPath"], operation["fileId"])
        if snapshot.inventory.replaced_at(group, snapshot.moment):
            continue
        stored = {file.name: file for version in snapshot.file_groups.get(group, ()) for file in version.files}
        try:
            base = stored[operation["dataFilePath"]] if operation["dataFilePath"] else None
            named = operation["deltaFilePaths"] or ()
            wanted = (name for name in named if name in stored or _must_exist(name, group, snapshot))
            logs = sorted((stored[name] for name in wanted), key=lambda log: log.position)
        except KeyError as error:
            raise CorruptTableError(
                f"The compaction {instant.requested} of {snapshot.storage.location} needs the file {error} of "
                f"partition {group.partition!r}, which is gone. Restore it from a backup."
            ) from error
        slices.append(snapshot.checked(FileSlice(*group, operation["baseInstantTime"], base, tuple(logs))))
    return slices


def _must_exist(log: str, group: FileGroup, snapshot: Snapshot) -> bool:
    """In version 6, another engine's plan names every log that it sees: a failed write's too, which we then delete."""
    timeline, name = snapshot.timeline, DataFileName.parse(log)
    if not name or timeline.dialect.names_its_writer(name):
        return True
    if name.commit != name.instant:
        return timeline.is_committed(name.commit)
    is_named = any(file.name == log and file.committed_size is not None for file in snapshot.inventory.files(group))
    return is_named or not any(each.action == "rollback" for each in timeline.instants)
