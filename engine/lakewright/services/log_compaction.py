"""Log compaction: joins a slice's small logs into one, and leaves its base file alone.

The joined logs stay until their slice is cleaned, for time travel and for the history of changes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lakewright.format import records
from lakewright.interop.writers import unavailable
from lakewright.services.compaction import operations
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.slices import SliceWriter
from lakewright.write.task import Task

ACTION = "logcompaction"

DUE_AT_LOGS = 8
# The logs merge in memory, where they are several times their size. Larger ones call for a compaction.
_MEMORY_PER_LOG_BYTE = 16
_HUDIS_COMPACTOR = "org.apache.hudi.table.action.compact.LogCompactionExecutionHelper"


def plan(snapshot: Snapshot, memory_budget: int, least_logs: int = 2) -> list[FileSlice]:
    """The most logs first."""
    is_taken = unavailable(snapshot)
    free = (each for each in snapshot.file_slices if not is_taken(each.group))
    if snapshot.timeline.version < 8 and snapshot.timeline.unfinished_writes:
        # A log that no commit names may be that write's, which the joined one would hide.
        free = (each for each in free if all(log.committed_size is not None for log in each.logs))
    due = (
        each
        for each in free
        if len(each.logs_to_merge) >= least_logs and as_read(each).size * _MEMORY_PER_LOG_BYTE <= memory_budget
    )
    return sorted(due, key=lambda each: -len(each.logs_to_merge))


def as_read(file_slice: FileSlice) -> FileSlice:
    """Only the files that a log compaction opens."""
    return replace(file_slice, base=None, logs=file_slice.logs_to_merge)


def encode(_: Snapshot, slices: Sequence[FileSlice]) -> bytes:
    return records.encode(
        records.LOG_COMPACTION_PLAN,
        {
            "version": 2,
            "operations": operations(slices),
            "strategy": {"compactorClassName": _HUDIS_COMPACTOR, "strategyParams": {}},
            "preserveHoodieMetadata": True,
            "extraMetadata": {records.REVOCABLE: "true"},
        },
    )


def tasks(slices: Sequence[FileSlice]) -> list[Task]:
    return [Task(partial(SliceWriter.join_logs, file_slice=each), [as_read(each)], logs=True) for each in slices]
