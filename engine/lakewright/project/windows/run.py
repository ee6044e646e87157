"""A run of a maintenance window makes its plan, then runs the services of each table that has work."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

from lakewright import Retention
from lakewright.clock import Clock
from lakewright.config.project import TableConfig
from lakewright.config.upkeep import WindowConfig
from lakewright.control.ledger import TableLedger
from lakewright.errors import BusyError, ClusterError, CommitUnknownError, RetryableError, StorageError
from lakewright.ingest.tables import open_if_created, open_table
from lakewright.project.managed import ManagedTable
from lakewright.project.parallel import map_tables
from lakewright.project.services import RecordingRunner
from lakewright.project.windows import planner
from lakewright.project.windows.hooks.commands import Hooks
from lakewright.project.windows.planner import Plan
from lakewright.project.windows.table_run import OnStep, TableMaintenance, TableRun
from lakewright.project.windows.work import PendingWork, find_pending_work
from lakewright.services.runner import ServiceResult, ServiceRunner

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 60


@dataclass(frozen=True, slots=True)
class WindowPlan(Plan):
    """`failures` are the tables whose work could not be told."""

    failures: Mapping[str, Exception]

    @property
    def tables(self) -> list[str]:
        """These tables are served, in this order. One that could not be planned is planned again when it is next."""
        return list(dict.fromkeys([*(step.work.table for step in self.steps), *self.failures]))


@dataclass(frozen=True, slots=True)
class WindowReport:
    """Each table of the window is either in `tables` or, with its error, in `failures`."""

    window: str
    tables: tuple[TableMaintenance, ...]
    failures: Mapping[str, Exception]


class WindowRun:
    """`run` does it all. To show each step apart, call `begin`, and then `pause`, `run_services` and `resume`."""

    def __init__(
        self,
        window: WindowConfig,
        managed: Callable[[str], ManagedTable],
        hooks: Callable[[str], Hooks | None],
        retention: Retention,
        ledger: TableLedger,
        clock: Clock,
        due: datetime,
    ) -> None:
        self.window, self._hooks = window, hooks
        self._managed, self._retention, self._ledger, self._clock = managed, retention, ledger, clock
        self._deadline = due + window.duration
        self._table_runs: dict[str, TableRun] = {}
        self._has_planned = False
        self._unfinished: set[str] = set()
        self._failures: dict[str, Exception] = {}
        self._attempts: Counter[str] = Counter()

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
                    table_run.abandon()
                run.counts = self._counts()
                if self._failures:
                    run.outcome, run.error = "failed", f"It failed for: {', '.join(self._failures)}."
                elif self._unfinished or not self._has_planned:
                    run.outcome = "interrupted"

    def begin(self, tables: Sequence[str] | None = None) -> WindowPlan:
        """Plan the work of these tables, or of all, for what is left of the window."""
        found = self._find_work(tables or self.window.tables, has_history=True)
        plan = self._plan(found, max(self._deadline - self._clock.now(), timedelta(0)))
        steps, carried = planner.group_by_table(plan.steps), planner.group_by_table(plan.carried)
        for table, pending in found.items():
            if isinstance(pending, PendingWork):
                managed = self._managed(table)
                managed.deferrals.add_window([work.service for work in pending.work])
                if pending.no_longer_needed:
                    managed.deferrals.end(pending.no_longer_needed)
                services, hooks = partial(self._open_services, managed), self._hooks(table)
                self._table_runs[table] = TableRun(
                    managed,
                    services,
                    hooks,
                    self.window,
                    self._deadline,
                    self._clock,
                    steps[table],
                    list(carried[table]),
                )
        self._unfinished.update(plan.tables)
        self._has_planned = True
        return plan

    def pause(self, table: str, on_step: OnStep) -> None:
        with self._attempt(table) as table_run:
            table_run.pause(on_step)

    def run_services(
        self, table: str, on_step: OnStep, on_result: Callable[[ServiceResult], None] = lambda result: None
    ) -> TableMaintenance:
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

    def _find_work(self, tables: Iterable[str], has_history: bool) -> dict[str, PendingWork | Exception]:
        def find(name: str) -> PendingWork:
            managed = self._managed(name)
            table = open_if_created(self._config(managed))
            services = ServiceRunner(table.context, self._retention) if table else None
            return find_pending_work(managed, services, self.window, has_history)

        return map_tables(find, tables)

    def _plan(self, found: Mapping[str, PendingWork | Exception], length: timedelta) -> WindowPlan:
        known = [each for each in found.values() if isinstance(each, PendingWork)]
        plan = planner.plan(
            length,
            [work for each in known for work in each.work],
            (measurement for each in known for measurement in each.measurements),
        )
        failures = {table: each for table, each in found.items() if isinstance(each, Exception)}
        return WindowPlan(plan.steps, plan.carried, failures)

    def _open_services(self, managed: ManagedTable) -> ServiceRunner:
        context = open_table(self._config(managed)).context
        return RecordingRunner(context, self._retention, managed=managed)

    def _config(self, managed: ManagedTable) -> TableConfig:
        """Once its hook has stopped them, outside writers need share no lock."""
        config = managed.config
        if self._hooks(config.name) is None:
            return config
        return replace(config, policy=config.policy.model_copy(update={"outside_writers": "take_turns"}))
