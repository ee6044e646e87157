"""Scheduling turns a service's plan into an instant that this process owns."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from lakewright.commit.committer import Committer
from lakewright.commit.ownership import wait_for_beat_or_expiry
from lakewright.commit.transaction import Transaction
from lakewright.errors import CorruptTableError
from lakewright.format.instants import Instant
from lakewright.services.budget import Budget
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline


class Operation(Protocol):
    """An operation is a plan's work on some file groups, which needs nothing from the plan's other operations."""

    @property
    def size(self) -> int: ...

    @property
    def groups(self) -> Sequence[FileGroup]: ...


OperationT = TypeVar("OperationT", bound=Operation)


def resume_pending(committer: Committer, pending: Callable[[Timeline], list[Instant]]) -> Iterator[Transaction]:
    """Take over, oldest first, the plans that earlier runs left. Finish each before asking for the next."""
    while waiting := pending(committer.snapshot().timeline):
        wait_for_beat_or_expiry(committer.storage, committer.clock, waiting[0])
        with committer.locked():
            snapshot = committer.snapshot()
            if not (waiting := pending(snapshot.timeline)):
                return
            transaction = Transaction.resume(committer, snapshot, waiting[0])
        yield transaction


@contextmanager
def plan_and_lock(
    committer: Committer, planner: Callable[[Snapshot], list[OperationT]]
) -> Iterator[tuple[Snapshot, list[OperationT]]]:
    """Give a plan that is valid now, and hold the table's lock for the block unless the plan is empty.

    Planning lists the table, so it runs outside the lock, and again inside only if the timeline has changed.
    """
    planned_from, plan = committer.snapshot(), None
    with suppress(CorruptTableError):  # A cleaning may have run meanwhile. True damage shows again below.
        plan = planner(planned_from)
    if plan == []:
        yield planned_from, []
        return
    with committer.locked():
        snapshot = committer.snapshot()
        if plan and snapshot.timeline == planned_from.timeline:
            yield planned_from, plan
        else:
            yield snapshot, planner(snapshot)


@dataclass
class PlanSteps(Generic[OperationT]):
    """This splits a service's work into a series of instants, worst first, while the budget lasts.

    Each file group is taken once, so a run ends however busy the writers are. `left` is what did not fit.
    """

    committer: Committer
    action: str
    plan: Callable[[Snapshot], list[OperationT]]
    encode: Callable[[Snapshot, Sequence[OperationT]], bytes]
    budget: Budget
    workers: int
    max_step_bytes: float = math.inf
    left: list[OperationT] = field(default_factory=list)
    _groups_left: set[FileGroup] | None = None

    def __iter__(self) -> Iterator[tuple[Transaction, list[OperationT]]]:
        while True:
            with plan_and_lock(self.committer, self._plan_next_step) as (snapshot, step):
                if not step:
                    return
                transaction = Transaction.request(self.committer, snapshot, self.action, self.encode(snapshot, step))
            yield transaction, step
            self.budget.spend(step)
            self._groups_left = {group for operation in self.left for group in operation.groups}
            if not self._groups_left:
                return

    def _plan_next_step(self, snapshot: Snapshot) -> list[OperationT]:
        wanted = self._groups_left
        operations = [each for each in self.plan(snapshot) if wanted is None or not wanted.isdisjoint(each.groups)]
        count = self.budget.count_for_next_step(operations, self.workers, self.max_step_bytes)
        self.left = operations[count:]
        return operations[:count]
