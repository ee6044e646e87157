"""Log compaction joins a slice's small logs into one, and leaves its base file alone.

The joined logs stay until their slice is cleaned, for time travel and for the history of changes.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial

from lakewright.errors import WriteConflictError
from lakewright.format import records
from lakewright.interop.writers import unavailable_groups
from lakewright.services.compaction import CompactionReport, slice_record
from lakewright.services.rewriting import RewritingService
from lakewright.services.service import BENEFIT_PER_FILE, Due, at_instant, left_for_later, verb
from lakewright.services.state import TableState
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup
from lakewright.text import counted
from lakewright.write.file_tasks import FileTask
from lakewright.write.slices import SliceWriter

ACTION = "logcompaction"

_DUE_AT_LOGS = 8
# The logs merge in memory, where they are several times their size. Larger ones call for a compaction.
_MEMORY_PER_LOG_BYTE = 16
_HUDIS_COMPACTOR = "org.apache.hudi.table.action.compact.LogCompactionExecutionHelper"


class LogCompaction(RewritingService[CompactionReport, FileSlice]):
    """Join each slice's small logs into one. No base file is rewritten."""

    file_counts = ("slices", "log_files")

    @classmethod
    def due(cls, state: TableState, taken: Set[FileGroup]) -> Due | None:
        selected = _select_slices(state.snapshot, state.policy.memory_budget, _DUE_AT_LOGS)
        if not (slices := [_logs_only(each) for each in selected if each.group not in taken]):
            return None
        reason = f"{counted(len(slices), 'slice')} with {_DUE_AT_LOGS} or more small logs"
        return Due.to_rewrite(slices, reason, sum(BENEFIT_PER_FILE * (len(each.logs) - 1) for each in slices))

    def plan(self) -> CompactionReport:
        slices = list(map(_logs_only, self.select(self.committer.snapshot())))
        count = self.budget.count_affordable(slices)
        return CompactionReport(dry_run=True, left=len(slices) - count).including(slices[:count])

    def execute(self) -> CompactionReport:
        self.roll_back_dead_services()
        report = CompactionReport()
        for transaction, slices in self.steps(ACTION, self.context.executor.workers):
            try:
                with transaction:
                    commit = self.commit(transaction, "log_compact", list(map(_join_task, slices)))
                report = report.including(list(map(_logs_only, slices)), commit)
            except WriteConflictError:  # a write has merged one slice's logs into a new base file
                self.roll_back_dead_services()
        return replace(report, left=len(self.left))

    @classmethod
    def describe(cls, report: CompactionReport) -> list[str]:
        work = f"{counted(report.log_files, 'log file')} of {counted(report.slices, 'file slice')}"
        joined = f"{verb(report, 'join', 'joined')} {work}{at_instant(report.instant)}"
        return [joined if report.slices else "no logs to join", *left_for_later(report.left, "file slice")]

    def select(self, snapshot: Snapshot) -> list[FileSlice]:
        return _select_slices(snapshot, self.context.policy.memory_budget, _DUE_AT_LOGS if self.due_only else 2)

    def encode_plan(self, snapshot: Snapshot, operations: Sequence[FileSlice]) -> bytes:
        plan = {
            "version": 2,
            "operations": list(map(slice_record, operations)),
            "strategy": {"compactorClassName": _HUDIS_COMPACTOR, "strategyParams": {}},
            "preserveHoodieMetadata": True,
            "extraMetadata": {records.REVOCABLE: "true"},
        }
        return records.encode(records.LOG_COMPACTION_PLAN, plan)


def _select_slices(snapshot: Snapshot, memory_budget: int, min_logs: int) -> list[FileSlice]:
    """Return the unclaimed slices whose logs fit in memory, those with the most logs first."""
    is_taken, is_named = unavailable_groups(snapshot), snapshot.timeline.dialect.names_its_writer
    due = [each for each in snapshot.file_slices if len(each.logs_to_merge) >= min_logs and not is_taken(each.group)]
    if snapshot.timeline.unfinished_writes:
        # A log whose writer neither its name nor a commit tells may be that write's, which the joined one would hide.
        due = [each for each in due if all(is_named(log.parsed) or log.committed_size is not None for log in each.logs)]
    fitting = (each for each in due if _logs_only(each).size * _MEMORY_PER_LOG_BYTE <= memory_budget)
    return sorted(fitting, key=lambda each: -len(each.logs_to_merge))


def _logs_only(file_slice: FileSlice) -> FileSlice:
    """Reduce a slice to the files that a log compaction opens."""
    return replace(file_slice, base=None, logs=file_slice.logs_to_merge)


def _join_task(file_slice: FileSlice) -> FileTask:
    return FileTask(partial(SliceWriter.join_logs, file_slice=file_slice), [_logs_only(file_slice)], writes_log=True)
