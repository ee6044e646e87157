"""Each maintenance window has a job, which plans, and then takes three steps for each table that has work.

The pause is a lease that the run's process holds from a table's first step to its last. No step relies on another for
it: the one that fails gives it up, and `run_services` takes it again when it is retried or re-executed alone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import dagster as dg

from dagster_lakewright.fleet import Fleet
from dagster_lakewright.instance import DUE_TAG
from dagster_lakewright.jobs.tables import checked_tables, step_for_each, table_of_step
from dagster_lakewright.reporting import (
    clear_alerts,
    errors_as_failures,
    open_alert,
    safe_message,
    service_event,
    step_failure,
)
from dagster_lakewright.resource import LakewrightResource
from lakewright.config.upkeep import WindowConfig
from lakewright.config.values import identifier

if TYPE_CHECKING:
    from lakewright.project.windows.run import WindowRun

_AFTER = {"after": dg.In(dg.Nothing)}
_DONE = dg.Out(dg.Nothing)
_MOST_RETRIES = 10_000  # The engine decides when to give up.


class WindowJobConfig(dg.Config):
    dry_run: bool = False


def build_window_job(fleet: Fleet, window: WindowConfig) -> dg.JobDefinition:
    name = identifier(window.name)

    def op(step: str, priority: int, **options: Any) -> Callable[..., Callable[..., Any]]:
        # Later steps go first, so that a table is finished before the next is paused.
        define = dg.op(name=fleet.op_name(f"{name}__{step}"), tags={"dagster/priority": str(priority)}, **options)
        return lambda function: define(function).alias(step)

    @contextmanager
    def table_step(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> Iterator[tuple["WindowRun", str]]:
        with errors_as_failures():
            run = lakewright.window_of_run(context.run_id, window.name, _scheduled_time(context.run))
            table = table_of_step(context, fleet)
            try:
                yield run, table
            except Exception as error:
                if seconds := run.retry_in(table):
                    context.log.warning(f"{safe_message(error)} It is tried again in {seconds:g} seconds.")
                    raise dg.RetryRequested(_MOST_RETRIES, seconds) from None
                is_alerted = open_alert(context, lakewright.project_of_run(context.run_id), table, error)
                raise step_failure(safe_message(error), is_alerted) from None

    @op("plan", 0, out=dg.DynamicOut(dg.Nothing), description="Order the work, and carry what will not fit.")
    def plan_step(
        context: dg.OpExecutionContext, config: WindowJobConfig, lakewright: LakewrightResource
    ) -> Iterator[dg.DynamicOutput[None]]:
        if (due := _scheduled_time(context.run)) and due + window.duration <= datetime.now(UTC):
            # It stays out of the ledger, and so is alerted as missed.
            context.log.warning(f"The window was due at {due:%Y-%m-%d %H:%M %Z}, and is over. No table is touched.")
            return
        with errors_as_failures():
            project = lakewright.project_of_run(context.run_id)
            if config.dry_run:
                plan = project.plan_window(window.name)
            else:
                plan = lakewright.window_of_run(context.run_id, window.name, due).begin()
                clear_alerts(context, project, *set(window.tables).difference(plan.tables))
            tables = checked_tables(fleet, project, plan.tables)
        lines = [
            *(f"{s.work.table}: {s.work.service}, about {s.estimate}: {s.reason}" for s in plan.steps),
            *(f"{s.work.table}: {s.work.service} is carried to the next window: {s.reason}" for s in plan.carried),
            *(f"{table} could not be planned: {safe_message(error)}" for table, error in plan.failures.items()),
        ]
        context.log.info("\n".join(lines) or "No table has work.")
        yield from step_for_each([] if config.dry_run else tables)

    @op("stop_writers", 1, ins=_AFTER, out=_DONE, description="Pause the table, and wait for its last batch.")
    def stop_writers(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> None:
        with table_step(context, lakewright) as (run, table):
            run.pause(table, context.log.info)

    @op("run_services", 2, ins=_AFTER, out=_DONE, description="If it fails, it restarts the writers itself.")
    def run_services(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> None:
        with table_step(context, lakewright) as (run, table):
            key = fleet.key(table)
            result = run.run_services(table, context.log.info, lambda each: context.log_event(service_event(key, each)))
            if not window.pause_writers:
                run.resume(table, context.log.info)
        context.log.info(f"{table}: {result}")
        clear_alerts(context, lakewright.project_of_run(context.run_id), table)

    @op("restart_writers", 3, ins=_AFTER, out=_DONE, description="End the table's pause.")
    def restart_writers(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> None:
        with table_step(context, lakewright) as (run, table):
            run.resume(table, context.log.info)

    def for_table(start: Any) -> Any:
        return restart_writers(run_services(stop_writers(start))) if window.pause_writers else run_services(start)

    services = ", ".join("what is due" if each == "auto" else each for each in window.services)
    how = f"stop its writers, run {services}, restart them" if window.pause_writers else f"run {services}"
    tags = {"dagster/max_runtime": str(int(window.duration.total_seconds())), **fleet.one_at_a_time(name)}
    return fleet.job(
        name, lambda: plan_step().map(for_table), f"For each table that has work: {how}.", "maintenance", tags
    )


def _scheduled_time(run: dg.DagsterRun) -> datetime | None:
    """Return when a schedule meant the run to begin. A re-execution inherits the tag, but is meant for now."""
    time = None if run.parent_run_id else run.tags.get(DUE_TAG)
    return datetime.fromisoformat(time) if time else None
