"""The planner decides which work a window takes, in what order, and what it leaves for the next.

It sees no storage, database or clock, so a dry run prints the very plan that a window would follow.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from lakewright.control.deferrals import Deferral
from lakewright.project.reports import format_seconds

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
        return (
            f"{format_seconds(self.share)} of {format_seconds(self.seconds)}"
            if self.share
            else format_seconds(self.seconds)
        )

    @property
    def reason(self) -> str:
        wait = self.work.wait
        return self.work.reason + (f"; put off {wait.windows}x since {wait.since:%Y-%m-%d %H:%MZ}" if wait else "")


@dataclass(frozen=True, slots=True)
class Plan:
    """`steps` are in the order in which they run, each table's together."""

    steps: tuple[Step, ...]
    carried: tuple[Step, ...]

    @property
    def seconds(self) -> float:
        return sum(step.planned_seconds for step in self.steps)


def plan(length: timedelta, work: Sequence[Work], measurements: Iterable[Measurement] = ()) -> Plan:
    """Fill the window with overdue work, then by benefit per second. A table's steps keep their order in `work`."""
    usable = _USABLE * length.total_seconds()
    of_table, of_fleet = defaultdict(list), defaultdict(list)
    for each in measurements:
        of_table[each.table, each.service].append(each)
        of_fleet[each.service].append(each)
    fleet = {service: _Speed.of(runs) for service, runs in of_fleet.items()}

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
    tables = group_by_table(sorted(steps, key=lambda step: position[step.work])).values()
    ranked = sorted((list(its_steps.values()) for its_steps in tables), key=_rank)
    return Plan(tuple(step for its_steps in ranked for step in its_steps), tuple(carried))


def group_by_table(steps: Iterable[Step]) -> dict[str, dict[str, Step]]:
    """Key the steps by their table, and then by their service."""
    tables: dict[str, dict[str, Step]] = defaultdict(dict)
    for step in steps:
        tables[step.work.table][step.work.service] = step
    return tables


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
