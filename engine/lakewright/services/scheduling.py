"""Scheduling turns a service's plan into an instant that this process owns, and sizes it to the run's budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import accumulate
from typing import Annotated, Protocol, TypeVar

from pydantic import ByteSize, Field

from lakewright.clock import Clock
from lakewright.commit.committer import Committer
from lakewright.commit.ownership import wait_for_beat_or_expiry
from lakewright.commit.transaction import Transaction
from lakewright.config.table import Settings, validated
from lakewright.config.values import Duration
from lakewright.errors import CorruptTableError
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline

# Steps vary in speed, so one is planned to take only this share of the time that is left.
_MARGIN = 0.7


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


class _Limits(Settings):
    max_bytes: Annotated[ByteSize, Field(gt=0)] | None = None
    max_time: Duration | None = None


class Budget:
    """This limits bytes read and time. The first item is always taken, or a large one would never be done."""

    def __init__(self, clock: Clock, max_bytes: int | str | None, max_time: timedelta | str | None) -> None:
        limits = validated(_Limits, max_bytes=max_bytes, max_time=max_time)
        self._clock, self._started = clock, clock.elapsed()
        self._bytes = limits.max_bytes or math.inf
        self._seconds = limits.max_time.total_seconds() if limits.max_time else math.inf
        self._spent = 0

    @property
    def is_over(self) -> bool:
        return self._clock.elapsed() - self._started >= self._seconds

    def spend(self, items: Sequence[Operation]) -> None:
        self._spent += sum(item.size for item in items)

    def count_affordable(self, items: Sequence[Operation]) -> int:
        """Count how many of the first items fit in the bytes that are left."""
        return min(len(items), max(_count_within(items, self._bytes - self._spent), int(not self._spent)))

    def count_for_next_step(self, items: Sequence[Operation], workers: int, max_step_bytes: float) -> int:
        """Count the items to start now. Under a time limit the first step is small, and measures the speed."""
        count = min(self.count_affordable(items), max(_count_within(items, max_step_bytes), workers))
        if self._seconds == math.inf:
            return count
        if not self._spent:
            return min(count, workers)
        elapsed = max(self._clock.elapsed() - self._started, 1e-3)
        return min(count, _count_within(items, self._spent / elapsed * (self._seconds - elapsed) * _MARGIN))


def _count_within(items: Sequence[Operation], nbytes: float) -> int:
    return sum(total <= nbytes for total in accumulate(item.size for item in items))
