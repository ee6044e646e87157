"""Compaction, log compaction and clustering all move rows between files, and share these steps."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic

from lakewright.commit.builder import CommitBuilder
from lakewright.commit.transaction import Transaction
from lakewright.errors import CorruptTableError
from lakewright.format.instants import CommitSummary, Instant
from lakewright.services import rollback
from lakewright.services.service import BENEFIT_PER_FILE, Budget, OperationT, ReportT, Service, plan_and_lock
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup
from lakewright.write.file_tasks import FileTask, write_files

_COST_PER_LOG_BYTE = 4  # Merging is slower than reading.


def merge_cost(slices: Sequence[FileSlice]) -> float:
    """Estimate what the slices' logs cost each query, in the units of a service's benefit."""
    return sum(BENEFIT_PER_FILE + _COST_PER_LOG_BYTE * log.size for each in slices for log in each.logs_to_merge)


@dataclass(kw_only=True)
class RewritingService(Service[ReportT], Generic[ReportT, OperationT]):
    """Such a service writes the same rows to new files, and commits them."""

    max_bytes: int | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget = Budget(self.context.clock, self.max_bytes, self.max_time)
        self.left: list[OperationT] = []  # what did not fit in the budget

    @abstractmethod
    def select(self, snapshot: Snapshot) -> list[OperationT]:
        """Return all the work that there is, worst first."""

    @abstractmethod
    def encode_plan(self, snapshot: Snapshot, operations: Sequence[OperationT]) -> bytes: ...

    def steps(
        self, action: str, workers: int, max_bytes: float = math.inf
    ) -> Iterator[tuple[Transaction, list[OperationT]]]:
        """Request one instant after another while the budget lasts. No group is taken twice, so a run always ends."""
        wanted: set[FileGroup] | None = None

        def plan_step(snapshot: Snapshot) -> list[OperationT]:
            operations = [
                each for each in self.select(snapshot) if wanted is None or not wanted.isdisjoint(each.groups)
            ]
            count = self.budget.count_for_next_step(operations, workers, max_bytes)
            self.left = operations[count:]
            return operations[:count]

        while wanted is None or wanted:
            with plan_and_lock(self.committer, plan_step) as (snapshot, step):
                if not step:
                    return
                transaction = Transaction.request(self.committer, snapshot, action, self.encode_plan(snapshot, step))
            yield transaction, step
            self.budget.spend(step)
            wanted = {group for operation in self.left for group in operation.groups}

    def count_workers(self) -> int:
        """Call this before any plan is saved, so that a cluster that is down leaves nothing on the timeline."""

        def size() -> int:
            with suppress(CorruptTableError):  # A cleaning may have run meanwhile. True damage shows again.
                return sum(each.size for each in self.select(self.committer.snapshot()))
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

    def commit(self, transaction: Transaction, operation: str, tasks: Sequence[FileTask], **options: Any) -> Instant:
        """Run the tasks and commit, with the schema and checkpoints of that moment. `CommitBuilder` takes `options`."""
        stats = write_files(transaction, transaction.snapshot, tasks)
        if self.before_commit:
            self.before_commit()
        return CommitBuilder(transaction, CommitSummary(operation), stats, **options).commit()
