"""Compaction, log compaction and clustering all move rows between files, and share these steps."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lakewright.commit.builder import Check, CommitBuilder
from lakewright.commit.transaction import Transaction
from lakewright.errors import CorruptTableError
from lakewright.format.instants import CommitSummary, Instant
from lakewright.services import rollback
from lakewright.services.budget import Budget
from lakewright.services.scheduling import Operation
from lakewright.services.service import BENEFIT_PER_FILE, ReportT, Service
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup
from lakewright.write.file_tasks import FileTask, write_files

_COST_PER_LOG_BYTE = 4  # Merging is slower than reading.


def merge_cost(slices: Sequence[FileSlice]) -> float:
    """Estimate what the slices' logs cost each query, in the units of a service's benefit."""
    return sum(BENEFIT_PER_FILE + _COST_PER_LOG_BYTE * log.size for each in slices for log in each.logs_to_merge)


@dataclass(kw_only=True)
class RewritingService(Service[ReportT]):
    """Such a service writes the same rows to new files, and commits them."""

    max_bytes: int | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget = Budget(self.context.clock, self.max_bytes, self.max_time)

    def count_workers(self, plan: Callable[[Snapshot], Sequence[Operation]]) -> int:
        """Call this before any plan is saved, so that a cluster that is down leaves nothing on the timeline."""

        def size() -> int:
            with suppress(CorruptTableError):  # A cleaning may have run meanwhile. True damage shows again.
                return sum(each.size for each in plan(self.committer.snapshot()))
            return 0

        return self.context.executor.slots_for(size)

    def roll_back_dead_services(self) -> None:
        """Free the file groups that a dead or revoked service has claimed."""
        timeline = self.committer.snapshot().timeline
        pending = timeline.pending("compaction", "logcompaction", "clustering", "replacecommit")
        services = [each for each in pending if each not in timeline.unfinished_writes]
        may_be_dead = any(timeline.rollbacks_of(each.requested) or timeline.is_revocable(each) for each in services)
        if may_be_dead or rollback.runnable_plans(timeline):
            rollback.roll_back_dead_work(self.committer)

    def write_and_commit(
        self,
        transaction: Transaction,
        operation: str,
        tasks: Sequence[FileTask],
        replaced: Sequence[FileGroup] | None = None,
        checks: Sequence[Check] = (),
    ) -> Instant:
        """Run the tasks and complete the transaction. The schema and checkpoints are those at its completion."""
        stats = write_files(transaction, transaction.snapshot, tasks)
        if self.before_commit:
            self.before_commit()
        return CommitBuilder(transaction, CommitSummary(operation), stats, replaced=replaced, checks=[*checks]).commit()
