"""Compaction: folds a slice's logs into a new base file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from lakewright.config.table import ServicePolicy
from lakewright.errors import CorruptTableError
from lakewright.format import records
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant, time_before
from lakewright.interop.writers import unavailable
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline
from lakewright.write.task import Task

ACTION = "compaction"


@dataclass(frozen=True, slots=True)
class CompactionReport:
    """What was compacted, or would be. `instant` is the last that was made, and `left` counts the slices put off."""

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


def why_due(file_slice: FileSlice, snapshot: Snapshot, policy: ServicePolicy, now: datetime) -> str | None:
    """The setting whose threshold the slice has reached."""
    logs = [log for log in file_slice.logs if not log.notes.joins]
    if not logs:
        return None
    if sum(log.size for log in logs) >= policy.compact_after_size:
        return "compact_after_size"
    if len({log.instant for log in logs}) >= policy.compact_after_commits:
        return "compact_after_commits"
    stale_by = time_before(now, policy.compact_after, snapshot.properties.zone)
    return "compact_after" if snapshot.timeline.completion_of(logs[0].instant) <= stale_by else None


def plan(snapshot: Snapshot, wanted: Callable[[FileSlice], object] = lambda _: True) -> list[FileSlice]:
    """The slices that have logs, and that no other service has claimed.

    First come those that a key has moved out of, which the read-optimized view shows twice. Then the most log data.
    """
    is_taken = unavailable(snapshot, to_compaction=True)
    due = (each for each in snapshot.file_slices if each.logs and not is_taken(each.group) and wanted(each))
    return sorted(due, key=lambda each: (not any(log.notes.moves for log in each.logs), -each.log_size))


def operations(slices: Sequence[FileSlice]) -> list[records.Record]:
    return [
        {
            "partitionPath": file_slice.partition,
            "fileId": file_slice.file_id,
            "baseInstantTime": file_slice.instant,
            "dataFilePath": file_slice.base.name if file_slice.base else None,
            "deltaFilePaths": [log.name for log in file_slice.logs],
            # Spark cannot execute a plan without the size.
            "metrics": {"TOTAL_LOG_FILES": len(file_slice.logs), "TOTAL_LOG_FILES_SIZE": file_slice.log_size},
        }
        for file_slice in slices
    ]


def encode(_: Snapshot, slices: Sequence[FileSlice]) -> bytes:
    return records.encode(records.COMPACTION_PLAN, {"version": 2, "operations": operations(slices)})


def scheduled(timeline: Timeline) -> list[Instant]:
    return [each for each in timeline.pending(ACTION) if not timeline.is_revocable(each)]


def scheduled_slices(snapshot: Snapshot, instant: Instant) -> list[FileSlice]:
    """The slices as the saved plan has them. Logs that came later belong to the slice that it will make."""
    slices = []
    for operation in snapshot.timeline.plan(instant).get("operations") or ():
        group = FileGroup(operation["partitionPath"], operation["fileId"])
        if snapshot.inventory.replaced_at(group, snapshot.moment):
            continue
        stored = {file.name: file for version in snapshot.file_groups.get(group, ()) for file in version.files}
        try:
            base = stored[operation["dataFilePath"]] if operation["dataFilePath"] else None
            named = operation["deltaFilePaths"] or ()
            wanted = (name for name in named if name in stored or _is_needed(name, group, snapshot))
            logs = sorted((stored[name] for name in wanted), key=lambda log: log.position)
        except KeyError as error:
            raise CorruptTableError(
                f"The compaction {instant.requested} of {snapshot.storage.location} needs the file {error} of "
                f"partition {group.partition!r}, which is gone. Restore it from a backup."
            ) from error
        slices.append(snapshot.checked(FileSlice(*group, operation["baseInstantTime"], base, tuple(logs))))
    return slices


def _is_needed(log: str, group: FileGroup, snapshot: Snapshot) -> bool:
    """In version 6, another engine's plan names every log that it sees: a failed write's too, which we then delete."""
    timeline, name = snapshot.timeline, DataFileName.parse(log)
    if not name or timeline.version >= 8:
        return True
    if name.commit != name.instant:
        return timeline.is_committed(name.commit)
    is_named = any(file.name == log and file.committed_size is not None for file in snapshot.inventory.files(group))
    return is_named or not any(each.action == "rollback" for each in timeline.instants)


def tasks(slices: Sequence[FileSlice]) -> list[Task]:
    return [Task.rewriting(each) for each in slices]
