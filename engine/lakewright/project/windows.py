"""A run of a maintenance window: its plan, then a turn for each table that has work."""

import heapq
from collections import Counter, defaultdict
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
from lakewright.hooks.running import Hooks
from lakewright.ingest.tables import open_if_created, open_table
from lakewright.project import planner
from lakewright.project.demands import Demand, demand_of, for_each
from lakewright.project.managed import ManagedTable
from lakewright.project.planner import Plan, Step
from lakewright.project.turns import OnStep, TableMaintenance, Turn
from lakewright.project.upkeep import Done, Upkeep

__all__ = ["OnStep", "TableMaintenance", "WindowPlan", "WindowReport", "WindowRun"]

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 60


@dataclass(frozen=True, slots=True)
class WindowPlan(Plan):
    """`failures` are the tables whose work could not be told."""

    failures: Mapping[str, Exception]

    @property
    def tables(self) -> list[str]:
        """Those that get a turn, in order. One that could not be planned is tried again in its own."""
        return list(dict.fromkeys([*(step.work.table for step in self.steps), *self.failures]))


@dataclass(frozen=True, slots=True)
class WindowReport:
    """Each table of the window is either in `tables` or, with its error, in `failures`."""

    window: str
    tables: tuple[TableMaintenance, ...]
    failures: Mapping[str, Exception]


class WindowRun:
    """`run` does it all. A caller that shows each step apart calls `begin`, and then `pause`, `serve` and `resume`."""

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
        self._turns: dict[str, Turn] = {}
        self._has_planned = False
        self._unfinished: set[str] = set()
        self._failures: dict[str, Exception] = {}
        self._attempts: Counter[str] = Counter()

    def preview(self, has_history: bool) -> WindowPlan:
        """The plan that `begin` would make. Nothing is changed."""
        return self._plan(self._demands(self.window.tables, has_history), self.window.duration)

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """Enter the block in the ledger as this window's run. No pause outlasts it."""
        with self._ledger.record("window", self.window.name) as run:
            try:
                yield
            finally:
                for turn in self._turns.values():
                    turn.abandon()
                spared = [turn for table, turn in self._turns.items() if table not in self._failures]
                cut_short = self._turns.values() if self._clock.now() >= self._deadline else spared
                run.counts = {
                    "tables": sum(bool(turn.result.done) for turn in self._turns.values()),
                    "failed": len(self._failures),
                    "carried": sum(len(turn.result.carried) for turn in spared),
                    "overran": 0 if self._is_interrupted else sum(bool(turn.steps_left) for turn in cut_short),
                }
                if self._failures:
                    run.outcome, run.error = "failed", f"It failed for: {', '.join(self._failures)}."
                elif self._unfinished or not self._has_planned:
                    run.outcome = "interrupted"

    def begin(self, tables: Sequence[str] | None = None) -> WindowPlan:
        """Plan the work of these tables, or of all, for what is left of the window."""
        demands = self._demands(tables or self.window.tables, has_history=True)
        plan = self._plan(demands, max(self._deadline - self._clock.now(), timedelta(0)))
        steps, carried = _by_table(plan.steps), _by_table(plan.carried)
        for table, demand in demands.items():
            if isinstance(demand, Demand):
                managed = self._managed(table)
                managed.waits.lengthen([work.service for work in demand.work])
                if demand.settled:
                    managed.waits.end(demand.settled)
                upkeep, hooks = partial(self._upkeep, managed), self._hooks(table)
                self._turns[table] = Turn(
                    managed, upkeep, hooks, self.window, self._deadline, self._clock, steps[table], carried[table]
                )
        self._unfinished.update(plan.tables)
        self._has_planned = True
        return plan

    def pause(self, table: str, on_step: OnStep) -> None:
        with self._turn(table) as turn:
            turn.pause(on_step)

    def serve(
        self, table: str, on_step: OnStep, on_done: Callable[[Done], None] = lambda done: None
    ) -> TableMaintenance:
        """It takes the pause itself if that is not held, as after a failure."""
        with self._turn(table) as turn:
            turn.serve(on_step, on_done)
        return turn.result

    def resume(self, table: str, on_step: OnStep) -> None:
        self._unfinished.discard(table)
        if table in self._turns:
            with self._turn(table) as turn:
                turn.resume(on_step)

    def retry_in(self, table: str) -> float | None:
        """After a table's failure, the seconds until it is worth trying again. None if it is not."""
        error, attempts = self._failures.get(table), self._attempts[table]
        seconds = min(_FIRST_RETRY_SECONDS << (attempts - 1), _LONGEST_RETRY_SECONDS) if attempts else 0
        may_pass = isinstance(error, RetryableError | StorageError | ClusterError | CommitUnknownError)
        has_time = self._clock.now() + timedelta(seconds=seconds) < self._deadline
        # Another process's service or pause is waited for as long as the window lasts.
        if may_pass and has_time and (attempts <= self.window.retries or isinstance(error, BusyError)):
            return seconds
        self._unfinished.discard(table)
        return None

    def run(self, on_step: OnStep) -> WindowReport:
        """A table's failure is reported, not raised. While it waits to be tried again, the others have their turns."""
        with self.recorded():
            on_step("Planning")
            start = self._clock.now()
            queue = [(start, number, table) for number, table in enumerate(self.begin().tables)]
            while queue:
                due, number, table = heapq.heappop(queue)
                if (wait := (due - self._clock.now()).total_seconds()) > 0:
                    self._clock.sleep(wait)
                about = partial(_tell, on_step, table)
                try:
                    self.serve(table, about)
                    self.resume(table, about)
                except Exception:
                    if seconds := self.retry_in(table):
                        heapq.heappush(queue, (self._clock.now() + timedelta(seconds=seconds), number, table))
        done = (self._turns[table].result for table in self.window.tables if table not in self._failures)
        return WindowReport(self.window.name, tuple(done), self._failures)

    @property
    def _is_interrupted(self) -> bool:
        return bool(self._unfinished) and self._clock.now() < self._deadline

    @contextmanager
    def _turn(self, table: str) -> Iterator[Turn]:
        self._failures.pop(table, None)
        try:
            if table not in self._turns and (error := self.begin([table]).failures.get(table)):
                with self._managed(table).ledger.record("window", self.window.name, "its work could not be planned"):
                    raise error
            yield self._turns[table]
        except Exception as error:
            self._failures[table] = error
            self._attempts[table] += 1
            raise

    def _demands(self, tables: Iterable[str], has_history: bool) -> dict[str, Demand | Exception]:
        def demand(name: str) -> Demand:
            managed = self._managed(name)
            table = open_if_created(self._config(managed))
            return demand_of(managed, Upkeep(table, self._retention) if table else None, self.window, has_history)

        return for_each(tables, demand)

    def _plan(self, demands: Mapping[str, Demand | Exception], length: timedelta) -> WindowPlan:
        known = [each for each in demands.values() if isinstance(each, Demand)]
        plan = planner.plan(
            length,
            [work for each in known for work in each.work],
            (measurement for each in known for measurement in each.measurements),
        )
        failures = {table: each for table, each in demands.items() if isinstance(each, Exception)}
        return WindowPlan(plan.steps, plan.carried, failures)

    def _upkeep(self, managed: ManagedTable) -> Upkeep:
        return Upkeep(open_table(self._config(managed)), self._retention, managed.ledger, managed.catalog.after_commit)

    def _config(self, managed: ManagedTable) -> TableConfig:
        """Once its hook has stopped them, outside writers need share no lock."""
        config = managed.config
        if self._hooks(config.name) is None:
            return config
        return replace(config, policy=config.policy.model_copy(update={"outside_writers": "take_turns"}))


def _by_table(steps: Iterable[Step]) -> dict[str, list[Step]]:
    tables = defaultdict(list)
    for step in steps:
        tables[step.work.table].append(step)
    return tables


def _tell(on_step: OnStep, table: str, step: str) -> None:
    on_step(f"{table}: {step}")
