"""For each table, a window stops the writers, runs the services and restarts the writers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from lakewright.clock import Clock
from lakewright.config.upkeep import WindowConfig
from lakewright.errors import RetryableError
from lakewright.project.managed import ManagedTable
from lakewright.project.windows.hooks import outside_writers
from lakewright.project.windows.hooks.supervisor import Hooks
from lakewright.project.windows.planner import Step, Work
from lakewright.services.runner import ServiceResult, ServiceRunner
from lakewright.services.service import Report

OnStep = Callable[[str], None]
OnResult = Callable[[ServiceResult], None]

# A time limit splits work into several commits. With this many times its estimate left, it needs none.
_NO_LIMIT_FACTOR = 20


@dataclass(frozen=True, slots=True)
class TableMaintenance:
    """`results` says what ran on a table, and `carried` names the services that wait for the next window."""

    table: str
    results: tuple[ServiceResult, ...] = ()
    carried: tuple[str, ...] = ()

    @property
    def reports(self) -> dict[str, Report]:
        return {each.service: each.report for each in self.results}

    def __str__(self) -> str:
        carried = [f"carried to the next window: {', '.join(self.carried)}"] if self.carried else []
        return "; ".join([*map(str, self.results), *carried]) or "nothing to do"


@dataclass
class TableRun:
    """`pause`, `run_services` and `resume` may be apart in time. A failure resumes at once, and may be retried."""

    managed: ManagedTable
    open_services: Callable[[], ServiceRunner]
    hooks: Hooks | None
    window: WindowConfig
    deadline: datetime
    clock: Clock
    steps: dict[str, Step]  # by service
    carried: list[str]
    _results: dict[str, ServiceResult] = field(default_factory=dict)
    _exit_stack: ExitStack | None = None
    _checks: list[Callable[[], None]] = field(default_factory=list)  # Each raises if some writers are running again.

    @property
    def result(self) -> TableMaintenance:
        carried = (*self.carried, *(step.work.service for step in self.steps_left))
        return TableMaintenance(self.managed.config.name, tuple(self._results.values()), carried)

    @property
    def steps_left(self) -> list[Step]:
        return [step for service, step in self.steps.items() if service not in self._results]

    def pause(self, on_step: OnStep) -> None:
        """Stop the writers, unless none of the table's work fits in what is left of the window."""
        if self._exit_stack is not None or not any(map(self._fits, self.steps_left)):
            return
        window, self._exit_stack, self._checks = self.window, ExitStack(), []
        with self._resuming_on_failure(on_step):
            reason = "; ".join(f"{step.work.service}: {step.work.reason}" for step in self.steps_left)
            self._exit_stack.enter_context(self.managed.ledger.record("window", window.name, reason))
            restarts = self._exit_stack.enter_context(ExitStack())  # It ends after the pause: ours wait for no hook.
            if window.pause_writers:
                on_step("Pausing the writers")
                # Another's pause may last for hours, so the other tables go first, and this one is tried again.
                activity = f"window {window.name!r}"
                pause = self.managed.leases.paused(activity, self.deadline, on_step, waits_its_turn=False)
                self._checks.append(self._exit_stack.enter_context(pause))
            if self.hooks:
                stop = outside_writers.stopped(self.hooks, self._seconds_left, on_step)
                self._checks.append(restarts.enter_context(stop))

    def run_services(self, on_step: OnStep, on_result: OnResult) -> None:
        self.pause(on_step)
        if self._exit_stack is None:
            return
        with self._resuming_on_failure(on_step):
            services = self.open_services()
            for service in self.window.service_order:
                if (step := self._next_step_of(service)) and self._fits(step):
                    self._check_may_go_on()
                    on_step(f"Running {service}: {step.work.reason}")
                    # It has had its turn however it ends, or a table that always fails would always go first.
                    self.managed.deferrals.end([service])
                    self._results[service] = self._run(services, step)
                    on_result(self._results[service])

    def resume(self, on_step: OnStep, error: BaseException | None = None) -> None:
        """End the pause, and close the table's entry in the ledger with the error, if there is one."""
        stack, self._exit_stack = self._exit_stack, None
        if stack is not None:
            stack.__exit__(type(error) if error else None, error, None)
            if self.window.pause_writers:
                on_step("Resumed the writers")

    def _next_step_of(self, service: str) -> Step | None:
        if service in self._results or service in self.carried:
            return None
        if service not in self.steps and service in self.window.services and self._results:
            # It had nothing to do when the plan was made, but the services before it may have left it something.
            return Step(Work.named(self.managed.config.name, service, self.window.name), 1)
        return self.steps.get(service)

    def _fits(self, step: Step) -> bool:
        """Work that stops at a time limit, or has waited long enough, takes whatever is left."""
        return self._seconds_left > (0 if step.share or step.work.is_overdue else step.seconds)

    def _run(self, services: ServiceRunner, step: Step) -> ServiceResult:
        work, left = step.work, max(self._seconds_left, 0.001)
        if work.service == "savepoint":
            return self._create_savepoint(services, work.reason)
        limit = timedelta(seconds=min(step.share or left, left)) if step.seconds * _NO_LIMIT_FACTOR > left else None
        reason = f"window {self.window.name!r}: {work.reason}" if work.due_only else work.reason
        return services.run(
            work.service, reason, due_only=work.due_only, max_time=limit, before_commit=self._check_may_go_on
        )

    def _create_savepoint(self, services: ServiceRunner, reason: str) -> ServiceResult:
        """A savepoint holds up cleaning and archival, so the window releases those that it made earlier."""
        comment = f"Made by window {self.window.name}"
        result = services.run("savepoint", reason, comment=comment)
        ours = [each for each in services.savepoints() if each.comment == comment]
        for old in ours[: -self.window.keep_savepoints]:
            services.run("release_savepoint", f"window {self.window.name!r} has made a newer one", at=old.commit)
        return result

    def _check_may_go_on(self) -> None:
        if self._seconds_left <= 0:
            raise RetryableError(
                f"The window ended before its work on table {self.managed.config.name!r} did. No row is lost, and "
                "the next run takes the work up again. If this recurs, give the window a longer `duration`."
            )
        for check in self._checks:
            check()

    @property
    def _seconds_left(self) -> float:
        return (self.deadline - self.clock.now()).total_seconds()

    @contextmanager
    def _resuming_on_failure(self, on_step: OnStep) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.resume(on_step, error)
            raise
