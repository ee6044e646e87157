"""The planner decides which work a window takes, in what order, and what it leaves for the next.

It sees no storage, database or clock, so a dry run prints the very plan that a window would follow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from lakewright.control.deferrals import Deferral
from lakewright.execution.grouping import group_by
from lakewright.project.reports import format_seconds
from lakewright.services.service import BENEFIT_PER_FILE

# After so many windows have put work off, it goes before all that has waited less.
MAX_DEFERRALS = 2

_USABLE = 0.9  # of a window: estimates err
_LEAST_SHARE = 0.25  # of a window, for work that no window could hold
# What is assumed until runs have been measured. It also outweighs runs too small to say anything about speed.
_START_SECONDS = 1.0
_BYTES_PER_SECOND = 20 * 2**20
_ASSUMED_BYTES = 32 * 2**20
_BYTES_PER_FILE = 2**18  # handling a file takes as long as reading this


@dataclass(frozen=True, slots=True)
class Work:
    """Work is one service for one table. With `due_only` it takes what has reached the thresholds, and else all."""

    table: str
    service: str
    reason: str
    bytes: int
    files: int
    benefit: float
    due_only: bool = True
    wait: Deferral | None = None

    @classmethod
    def named(cls, table: str, service: str, window: str, size: int = 0, files: int = 0) -> "Work":
        """Describe a service that the window names. It takes all that it can, and each file counts as its benefit."""
        return cls(table, service, f"window {window!r} names it", size, files, BENEFIT_PER_FILE * files, due_only=False)

    @property
    def is_overdue(self) -> bool:
        return self.wait is not None and self.wait.windows >= MAX_DEFERRALS


@dataclass(frozen=True, slots=True)
class Measurement:
    """A measurement is the size and duration of an earlier run of a service."""

    table: str
    service: str
    bytes: int
    files: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Step:
    """`seconds` is the estimate for all of the work. Work larger than a window stops after its `share` of seconds."""

    work: Work
    seconds: float
    share: float | None = None

    @property
    def planned_seconds(self) -> float:
        return self.share or self.seconds

    @property
    def estimate(self) -> str:
        whole = format_seconds(self.seconds)
        return f"{format_seconds(self.share)} of {whole}" if self.share else whole

    @property
    def reason(self) -> str:
        wait = self.work.wait
        return self.work.reason + (f"; put off {wait.windows}x since {wait.since:%Y-%m-%d %H:%MZ}" if wait else "")


@dataclass(frozen=True, slots=True)
class WindowPlan:
    """`steps` are in the order in which they run, each table's together. `failures` could not be planned."""

    steps: tuple[Step, ...]
    carried: tuple[Step, ...]
    failures: Mapping[str, Exception] = field(default_factory=dict)

    @property
    def tables(self) -> list[str]:
        """These tables are served, in this order. One that could not be planned is planned again when it is next."""
        return list(dict.fromkeys([*(step.work.table for step in self.steps), *self.failures]))

    @property
    def seconds(self) -> float:
        return sum(step.planned_seconds for step in self.steps)


def plan(length: timedelta, work: Sequence[Work], runs: Sequence[Measurement] = ()) -> WindowPlan:
    """Fill the window with overdue work, then by benefit per second. A table's steps keep their order in `work`."""
    usable = _USABLE * length.total_seconds()
    of_table = group_by(runs, lambda run: (run.table, run.service))
    fleet = {service: _Speed.of(its_runs) for service, its_runs in group_by(runs, lambda run: run.service).items()}

    def step_for(each: Work) -> Step:
        own = of_table.get((each.table, each.service))
        seconds = (_Speed.of(own) if own else fleet.get(each.service, _Speed())).seconds_for(each)
        return Step(each, seconds, _LEAST_SHARE * usable if seconds > usable else None)

    steps, carried, left = [], [], usable
    for step in sorted(map(step_for, work), key=lambda step: _rank([step])):
        if 0 < step.planned_seconds <= left:
            steps.append(step)
            left -= step.planned_seconds
        else:
            carried.append(step)
    if open_ended := sum(step.share is not None for step in steps):
        steps = [replace(step, share=step.share + left / open_ended) if step.share else step for step in steps]
    # Each table's steps go together, so that it is paused once.
    position = {each: number for number, each in enumerate(work)}
    tables = group_by(sorted(steps, key=lambda step: position[step.work]), lambda step: step.work.table).values()
    return WindowPlan(tuple(step for its_steps in sorted(tables, key=_rank) for step in its_steps), tuple(carried))


def _rank(steps: Sequence[Step]) -> tuple[float, float]:
    """Sort overdue work first, by how long it has waited, and the rest by benefit per second."""
    waits = [step.work.wait.since.timestamp() for step in steps if step.work.wait and step.work.is_overdue]
    per_second = sum(step.work.benefit for step in steps) / sum(step.seconds for step in steps)
    return min(waits, default=float("inf")), -per_second


@dataclass(frozen=True, slots=True)
class _Speed:
    """A service takes a fixed time to start, and then works at a steady rate."""

    start_seconds: float = _START_SECONDS
    bytes_per_second: float = _BYTES_PER_SECOND

    @classmethod
    def of(cls, runs: Sequence[Measurement]) -> "_Speed":
        start = max(min(_START_SECONDS, *(run.seconds for run in runs)), 0.01)
        seconds = sum(max(run.seconds - start, 0) for run in runs) + _ASSUMED_BYTES / _BYTES_PER_SECOND
        return cls(start, (sum(map(_volume, runs)) + _ASSUMED_BYTES) / seconds)

    def seconds_for(self, work: Work) -> float:
        return self.start_seconds + _volume(work) / self.bytes_per_second


def _volume(each: Work | Measurement) -> int:
    return each.bytes + _BYTES_PER_FILE * each.files
