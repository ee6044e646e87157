"""Compaction: folds a slice's logs into a new base file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lakewright.commit.transaction import Transaction
from lakewright.errors import CorruptTableError
from lakewright.execution.threads import Executor
from lakewright.format import records
from lakewright.format.commits import encode_commit
from lakewright.format.instants import CommitSummary, Instant
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Moment
from lakewright.write.slices import SliceWriter

ACTION = "compaction"


@dataclass(frozen=True, slots=True)
class CompactionReport:
    """What was compacted, or would be. `instant` is the last commit made: None if there was none."""

    instant: Instant | None = None
    dry_run: bool = False
    slices: int = 0
    log_files: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    def including(self, slices: Sequence[FileSlice], commit: Instant | None = None) -> "CompactionReport":
        return replace(
            self,
            instant=commit,
            slices=self.slices + len(slices),
            log_files=self.log_files + sum(len(file_slice.logs) for file_slice in slices),
            bytes_read=self.bytes_read + sum(file_slice.size for file_slice in slices),
            bytes_written=self.bytes_written + (commit.summary.bytes_written if commit and commit.summary else 0),
        )


def plan(snapshot: Snapshot) -> list[FileSlice]:
    """Every slice that has logs and that no other compaction has claimed.

    First come those that a key has moved out of, which the read-optimized view shows twice. Then the most log data.
    """
    due = (each for each in snapshot.file_slices if each.logs and each.group not in snapshot.compacting)
    return sorted(due, key=lambda each: (not any(log.notes.moves for log in each.logs), -each.log_size))


def encode(slices: Sequence[FileSlice]) -> bytes | None:
    operations = [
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
    return records.encode(records.COMPACTION_PLAN, {"version": 2, "operations": operations}) if operations else None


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
            logs = sorted((stored[name] for name in operation["deltaFilePaths"]), key=lambda log: log.position)
        except KeyError as error:
            raise CorruptTableError(
                f"The compaction {instant.requested} of {snapshot.storage.location} needs the file {error} of "
                f"partition {group.partition!r}, which is gone. Restore it from a backup."
            ) from error
        slices.append(snapshot.checked(FileSlice(*group, operation["baseInstantTime"], base, tuple(logs))))
    return slices


def execute(
    slices: Sequence[FileSlice],
    transaction: Transaction,
    executor: Executor,
    memory_budget: int,
    before_commit: Callable[[], None] | None,
) -> Instant:
    snapshot = transaction.snapshot
    writer = SliceWriter.of(snapshot, transaction.instant.requested, memory_budget, transaction.attempt)
    stats = [stat for stats in executor.run(partial(writer.rewrite, each) for each in slices) for stat in stats]
    summary = CommitSummary("compact", files_written=len(stats), bytes_written=sum(stat.size for stat in stats))
    if before_commit:
        before_commit()
    # The schema and checkpoints are those of now: writers went on while we worked.
    commit = transaction.complete(
        lambda now: encode_commit(summary, stats, snapshot.at(Moment(now)).avro_schema, now.carried)
    )
    return replace(commit, summary=summary)
