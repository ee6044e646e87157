"""Every table service has one interface: due, plan, execute and describe. `config.services` registers each one.

Services also share a budget, and the steps that turn a plan into an instant which this process owns.
"""

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Generic, Protocol, Self, TypeVar, cast

from pydantic import ByteSize, Field

from lakewright.clock import Clock
from lakewright.commit.committer import Committer
from lakewright.commit.ownership import wait_for_beat_or_expiry
from lakewright.commit.transaction import Transaction
from lakewright.config.services import find_service
from lakewright.config.table import ServicePolicy, Settings, validated
from lakewright.config.values import Duration
from lakewright.context import TableContext
from lakewright.errors import CorruptTableError
from lakewright.format.instants import Instant
from lakewright.interop.sharing import open_committer
from lakewright.services.retention import Retention
from lakewright.services.state import TableState
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline
from lakewright.text import counted

# A benefit is counted in bytes that a query need no longer read. These say what other things are worth in bytes.
BENEFIT_PER_FILE = 2**20  # Opening a file on an object store takes as long as reading this much.
BENEFIT_PER_DEAD_INSTANT = 2**30  # It holds up cleaning and archival.
_MOST_NAMED = 10
# Steps vary in speed, so one is planned to take only this share of the time that is left.
_MARGIN = 0.7


class Report(Protocol):
    """A report is a frozen dataclass of what a service did. Its numbers go to the ledger and to Dagster's plots."""

    @property
    def dry_run(self) -> bool: ...


ReportT = TypeVar("ReportT", bound=Report)


@dataclass(frozen=True, slots=True)
class Due:
    """This says why a service should run, how much it would read and handle, and which file groups it would take."""

    reason: str
    benefit: float
    files: int
    bytes: int = 0
    groups: Set[FileGroup] = frozenset()

    @classmethod
    def to_rewrite(cls, slices: Sequence[FileSlice], reason: str, benefit: float) -> Self:
        files, size = sum(len(each.files) for each in slices), sum(each.size for each in slices)
        return cls(reason, benefit, files, size, {each.group for each in slices})


@dataclass(kw_only=True)
class Service(ABC, Generic[ReportT]):
    """An instance is one run of a service on one table. A subclass adds its own options as fields.

    A service must be safe beside writers, first finish what a dead run left, and succeed with nothing to do.

    Attributes:
        retention: What to keep in place of the table's own retention, unless the service's options say otherwise.
        dry_run: Only report what would be done.
        due_only: Take only what has reached the table's thresholds.
        max_time: Start no step that would end later. The first step always runs.
        before_commit: Called before each commit of rewritten rows, which it stops by raising.
    """

    context: TableContext = field(kw_only=False)
    retention: Retention = field(default_factory=Retention)
    dry_run: bool = False
    due_only: bool = False
    max_time: timedelta | str | None = None
    before_commit: Callable[[], None] | None = None

    # The fields of the report that add up to `Due.files`.
    file_counts: ClassVar[tuple[str, ...]] = ("files",)
    # Whether `due` is asked during a cleaning backlog, when the table's file slices might not fit in memory.
    runs_in_backlog: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.retention = Retention.of(self.context.policy, self.retention)
        self.budget = Budget(self.context.clock, None, self.max_time)
        self.committer = open_committer(self.context)

    @classmethod
    def due(cls, state: TableState, taken: Set[FileGroup]) -> Due | None:
        """Say why the service should run, if it should, leaving out the file groups that earlier services take."""
        return None

    @classmethod
    def due_later(cls, state: TableState) -> Due | None:
        """Say why the service may become due once the others have run, so that a window can leave time for it."""
        return None

    @abstractmethod
    def plan(self) -> ReportT:
        """Report what `execute` would do now, and change nothing."""

    @abstractmethod
    def execute(self) -> ReportT:
        """Do the work, and report it."""

    @classmethod
    @abstractmethod
    def describe(cls, report: ReportT) -> list[str]:
        """Put a report into clauses for people."""

    @classmethod
    def instant_time(cls, report: ReportT) -> str | None:
        """Return the time of the instant that a report is about, if there is one."""
        instant = getattr(report, "instant", None)
        return instant.requested if instant else None

    @classmethod
    def workload(cls, counts: Mapping[str, int]) -> tuple[int, int]:
        """From a report's counts, return the bytes read and the files handled, as `Due` has them."""
        return counts.get("bytes_read", 0), sum(counts.get(name, 0) for name in cls.file_counts)

    def policy_with(self, **options: object) -> ServicePolicy:
        """Return the table's policy, overridden by those of the options that were given."""
        stored = self.context.policy.model_dump(include=set(ServicePolicy.model_fields))
        return validated(ServicePolicy, **stored | {name: each for name, each in options.items() if each is not None})


def service_class(name: str) -> type[Service[Any]]:
    return cast(type[Service[Any]], pkgutil.resolve_name(find_service(name).implementation))


def verb(report: Report, infinitive: str, past: str) -> str:
    return f"would {infinitive}" if report.dry_run else past


def at_instant(instant: Instant | None) -> str:
    return f" at {instant.requested}" if instant else ""


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and more" if names[_MOST_NAMED:] else "")


def left_for_later(number: int, noun: str) -> list[str]:
    return [f"{counted(number, noun)} left for later"] if number else []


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
