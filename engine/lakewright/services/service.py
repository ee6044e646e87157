"""Every table service has one interface: due, plan, execute and describe. `config.services` registers each one."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from lakewright.config.services import find_service
from lakewright.config.table import ServicePolicy, validated
from lakewright.context import TableContext
from lakewright.format.instants import Instant
from lakewright.interop.sharing import open_committer
from lakewright.services.retention import Retention
from lakewright.services.scheduling import Budget
from lakewright.services.state import TableState
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.timeline import FileGroup
from lakewright.text import counted

# A benefit is counted in bytes that a query need no longer read. These say what other things are worth in bytes.
BENEFIT_PER_FILE = 2**20  # Opening a file on an object store takes as long as reading this much.
BENEFIT_PER_DEAD_INSTANT = 2**30  # It holds up cleaning and archival.
_MOST_NAMED = 10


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
        retention: What the table keeps, unless the service's own options say otherwise.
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
    implementation: type[Service[Any]] = pkgutil.resolve_name(find_service(name).implementation)
    return implementation


def verb(report: Report, infinitive: str, past: str) -> str:
    return f"would {infinitive}" if report.dry_run else past


def at_instant(instant: Instant | None) -> str:
    return f" at {instant.requested}" if instant else ""


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and more" if names[_MOST_NAMED:] else "")


def left_for_later(number: int, noun: str) -> list[str]:
    return [f"{counted(number, noun)} left for later"] if number else []
