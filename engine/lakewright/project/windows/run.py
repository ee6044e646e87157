"""A run of a maintenance window makes its plan, then runs the services of each table that has work."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from lakewright import Table
from lakewright.clock import Clock
from lakewright.config.project import TableConfig
from lakewright.config.services import find_service
from lakewright.config.upkeep import WindowConfig
from lakewright.control.ledger import TableLedger
from lakewright.errors import BusyError, ClusterError, CommitUnknownError, RetryableError, StorageError
from lakewright.execution.grouping import group_by
from lakewright.ingest.tables import open_if_created, open_table
from lakewright.project.managed import ManagedTable
from lakewright.project.parallel import map_tables
from lakewright.project.windows import planner
from lakewright.project.windows.hooks.supervisor import Hooks
from lakewright.project.windows.planner import Measurement, Step, WindowPlan, Work
from lakewright.project.windows.table_run import OnResult, OnStep, TableMaintenance, TableRun
from lakewright.services.health import measure_health
from lakewright.services.runner import ServiceRunner
from lakewright.services.service import service_class

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 60
_RUNS_MEASURED = 10
_BENEFIT_OF_A_SAVEPOINT = 2**40  # It is there to come before the rest.


@dataclass(frozen=True, slots=True)
class WindowReport:
    """Each table of the window is either in `tables` or, with its error, in `failures`."""

    window: str
    tables: tuple[TableMaintenance, ...]
    failures: Mapping[str, Exception]


class _PendingWork(NamedTuple):
    """The planner must know a table's pending work, how long that has waited, and its earlier runs."""

    work: Sequence[Work]
    measurements: Sequence[Measurement] = ()
    no_longer_needed: Sequence[str] = ()  # services that earlier windows put off


@dataclass
class WindowRun:
    """`run` does it all. To show each step apart, call `begin`, and then `pause`, `run_services` and `resume`."""

    window: WindowConfig
    _managed: Callable[[str], ManagedTable]
    _hooks: Callable[[str], Hooks | None]
    _services: Callable[[Table, ManagedTable], ServiceRunner]
    _ledger: TableLedger
    _clock: Clock
    _deadline: datetime
    _table_runs: dict[str, TableRun] = field(default_factory=dict)
    _has_planned: bool = False
    _unfinished: set[str] = field(default_factory=set)
    _failures: dict[str, Exception] = field(default_factory=dict)
    _attempts: Counter[str] = field(default_factory=Counter)

    def preview(self, has_history: bool) -> WindowPlan:
        """Return the plan that `begin` would make, and change nothing."""
        return self._plan(self._find_work(self.window.tables, has_history), self.window.duration)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Enter the block in the ledger as this window's run. No pause outlasts it."""
        with self._ledger.record("window", self.window.name) as run:
            try:
                yield
            finally:
                for table_run in self._table_runs.values():
                    table_run.resume(lambda step: None, KeyboardInterrupt())  # if it is between its steps
                run.counts = self._counts()
                if self._failures:
                    run.outcome, run.error = "failed", f"It failed for: {', '.join(self._failures)}."
                elif self._unfinished or not self._has_planned:
                    run.outcome = "interrupted"

    def begin(self, tables: Sequence[str] | None = None) -> WindowPlan:
        """Plan the work of these tables, or of all, for what is left of the window."""
        found = self._find_work(tables or self.window.tables, has_history=True)
        plan = self._plan(found, max(self._deadline - self._clock.now(), timedelta(0)))
        steps, carried = (group_by(some, lambda step: step.work.table) for some in (plan.steps, plan.carried))
        for table, pending in found.items():
            if isinstance(pending, _PendingWork):
                managed = self._managed(table)
                managed.deferrals.add_window([work.service for work in pending.work])
                if pending.no_longer_needed:
                    managed.deferrals.end(pending.no_longer_needed)
                self._table_runs[table] = self._table_run(managed, steps[table], carried[table])
        self._unfinished.update(plan.tables)
        self._has_planned = True
        return plan

    def pause(self, table: str, on_step: OnStep) -> None:
        with self._attempt(table) as table_run:
            table_run.pause(on_step)

    def run_services(self, table: str, on_step: OnStep, on_result: OnResult = lambda result: None) -> TableMaintenance:
        """Run the table's services. This takes the pause itself if that is not held, as after a failure."""
        with self._attempt(table) as table_run:
            table_run.run_services(on_step, on_result)
        return table_run.result

    def resume(self, table: str, on_step: OnStep) -> None:
        self._unfinished.discard(table)
        if table in self._table_runs:
            with self._attempt(table) as table_run:
                table_run.resume(on_step)

    def retry_in(self, table: str) -> float | None:
        """After a table's failure, return the seconds until it is worth trying again, or None if it is not."""
        error, attempts = self._failures.get(table), self._attempts[table]
        seconds = min(_FIRST_RETRY_SECONDS << (attempts - 1), _LONGEST_RETRY_SECONDS) if attempts else 0
        is_transient = isinstance(error, RetryableError | StorageError | ClusterError | CommitUnknownError)
        has_time = self._clock.now() + timedelta(seconds=seconds) < self._deadline
        # Another process's service or pause is waited for as long as the window lasts.
        if is_transient and has_time and (attempts <= self.window.retries or isinstance(error, BusyError)):
            return seconds
        self._unfinished.discard(table)
        return None

    def run(self, on_step: OnStep) -> WindowReport:
        """A table's failure is reported, not raised. While it waits to be tried again, the others are served."""
        with self.recording():
            on_step("Planning")
            start = self._clock.now()
            queue = [(start, number, table) for number, table in enumerate(self.begin().tables)]
            while queue:
                due, number, table = heapq.heappop(queue)
                if (wait := (due - self._clock.now()).total_seconds()) > 0:
                    self._clock.sleep(wait)
                try:
                    self._run_table(table, on_step)
                except Exception:
                    if seconds := self.retry_in(table):
                        heapq.heappush(queue, (self._clock.now() + timedelta(seconds=seconds), number, table))
        results = (self._table_runs[table].result for table in self.window.tables if table not in self._failures)
        return WindowReport(self.window.name, tuple(results), self._failures)

    def _run_table(self, table: str, on_step: OnStep) -> None:
        self.run_services(table, lambda step: on_step(f"{table}: {step}"))
        self.resume(table, lambda step: on_step(f"{table}: {step}"))

    def _counts(self) -> dict[str, int]:
        """Count the tables for the ledger. None has overrun if the run was interrupted before the window's end."""
        runs, is_over = self._table_runs.values(), self._clock.now() >= self._deadline
        succeeded = [each for table, each in self._table_runs.items() if table not in self._failures]
        may_have_overrun = runs if is_over else [] if self._unfinished else succeeded
        return {
            "tables": sum(bool(each.result.results) for each in runs),
            "failed": len(self._failures),
            "carried": sum(len(each.result.carried) for each in succeeded),
            "overran": sum(bool(each.steps_left) for each in may_have_overrun),
        }

    @contextmanager
    def _attempt(self, table: str) -> Iterator[TableRun]:
        self._failures.pop(table, None)
        try:
            if table not in self._table_runs and (error := self.begin([table]).failures.get(table)):
                with self._managed(table).ledger.record("window", self.window.name, "its work could not be planned"):
                    raise error
            yield self._table_runs[table]
        except Exception as error:
            self._failures[table] = error
            self._attempts[table] += 1
            raise

    def _find_work(self, tables: Iterable[str], has_history: bool) -> dict[str, _PendingWork | Exception]:
        def find(name: str) -> _PendingWork:
            managed = self._managed(name)
            table = open_if_created(self._config(managed))
            work = list(_work_of(name, self._services(table, managed), self.window)) if table else []
            if not has_history:  # The control database is then not opened.
                return _PendingWork(work)
            waits, names = managed.deferrals.by_service(), [each.service for each in work]
            work = [replace(each, wait=waits.get(each.service)) for each in work]
            unneeded = [service for service in waits if service not in names and service in self.window.service_order]
            return _PendingWork(work, list(_measurements(managed, names)), unneeded)

        return map_tables(find, tables)

    def _plan(self, found: Mapping[str, _PendingWork | Exception], length: timedelta) -> WindowPlan:
        known = [each for each in found.values() if isinstance(each, _PendingWork)]
        work, runs = [w for each in known for w in each.work], [run for each in known for run in each.measurements]
        failures = {table: each for table, each in found.items() if isinstance(each, Exception)}
        return replace(planner.plan(length, work, runs), failures=failures)

    def _table_run(self, managed: ManagedTable, steps: list[Step], carried: list[Step]) -> TableRun:
        def services() -> ServiceRunner:
            return self._services(open_table(self._config(managed)), managed)

        by_service, later = {step.work.service: step for step in steps}, [step.work.service for step in carried]
        hooks = self._hooks(managed.config.name)
        return TableRun(managed, services, hooks, self.window, self._deadline, self._clock, by_service, later)

    def _config(self, managed: ManagedTable) -> TableConfig:
        """Once its hook has stopped them, outside writers need share no lock."""
        config = managed.config
        if self._hooks(config.name) is None:
            return config
        return replace(config, policy=config.policy.model_copy(update={"outside_writers": "take_turns"}))


def _work_of(table: str, services: ServiceRunner, window: WindowConfig) -> Iterator[Work]:
    for name in dict.fromkeys(window.services):
        if name == "auto":
            health = measure_health(services.state())
            needs = (need for need in (*health.needs, *health.later_needs) if need.service not in window.services)
            yield from (Work(table, n.service, n.reason, n.bytes, n.files, n.benefit) for n in needs)
        elif name == "savepoint":
            if measure_health(services.state()).file_groups and not services.run(name, dry_run=True).report.existed:
                yield replace(Work.named(table, name, window.name), benefit=_BENEFIT_OF_A_SAVEPOINT)
        else:
            size, files = service_class(name).workload(services.run(name, dry_run=True).counts)
            if files:
                yield Work.named(table, name, window.name, size, files)


def _measurements(managed: ManagedTable, services: Sequence[str]) -> Iterator[Measurement]:
    for service in services:
        for run in managed.ledger.runs(_RUNS_MEASURED, [find_service(service).ledger_kind]):
            size, files = service_class(service).workload(run.counts)
            # A compaction that was only scheduled reports its slices, and has read none.
            did_work = run.counts.get("bytes_written", files)
            if run.outcome == "succeeded" and run.ended_at and did_work:
                yield Measurement(run.table, service, size, files, (run.ended_at - run.started_at).total_seconds())
