"""The commands `window`, `pause` and `resume` stop and restart a project's writers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal as readable_size

from lakewright.cli import failures
from lakewright.cli.options import AsJson, DryRun, ProjectFile, ProjectTable, duration
from lakewright.cli.targets import name_in, open_project
from lakewright.cli.terminal import aligned, as_json_value, print_json, progress, say
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.config.upkeep import WindowConfig
    from lakewright.project.windows.planner import Step, WindowPlan
    from lakewright.project.windows.run import WindowReport


def window(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A window of the project file.")],
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Run a maintenance window now: plan, pause, maintain, resume."""
    from lakewright.project.windows.run import WindowReport

    with open_project(project_file) as project, progress(f"Window {name}") as show:
        result = project.plan_window(name) if dry_run else project.run_window(name, on_step=show)
    if not isinstance(result, WindowReport):
        _print_plan(project.window_config(name), result, as_json)
    elif as_json:
        print_json({"window": result.window, "tables": list(_tables_as_json(result))})
    else:
        for each in result.tables:
            say(f"{each.table}: {each}")
    for table, error in result.failures.items():
        failures.report(context, error, table)
    if result.failures:
        raise typer.Exit(1)


def pause(
    table: ProjectTable,
    period: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 2h.  [default: until `resume`]")
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown to whoever finds the table paused.")] = "",
    project_file: ProjectFile = None,
) -> None:
    """Stop a table's writers, and wait for their last batch. Services go on."""
    with open_project(project_file) as project, progress(f"Pausing {table}") as show:
        table = name_in(project.config, table)
        project.pause(table, reason, duration("--for", period), show)
    say(f"{table}: paused {f'for {period}' if period else f'until `lakewright resume {table}`'}")


def resume(table: ProjectTable, project_file: ProjectFile = None) -> None:
    """End a pause that `pause` began, and restart the outside writers that a window has left stopped."""
    with open_project(project_file) as project:
        table = name_in(project.config, table)
        state = "resumed" if project.resume(table) else "was not paused by hand"
        state += "; its outside writers are restarted" if project.restart_outside_writers(table) else ""
        holder = project.paused_by(table)
    say(f"{table}: {state}{f'; its writers still wait for {holder}' if holder else ''}")


def _tables_as_json(report: "WindowReport") -> Iterator[dict[str, object]]:
    for each in report.tables:
        yield {"table": each.table, "services": each.results, "carried": each.carried, "error": None}
    for table, error in report.failures.items():
        yield {"table": table, "services": [], "carried": [], "error": failures.describe(error)}


def _print_plan(config: "WindowConfig", plan: "WindowPlan", as_json: bool) -> None:
    from lakewright.project.reports import format_seconds

    if as_json:
        steps, carried = list(map(_step_as_json, plan.steps)), list(map(_step_as_json, plan.carried))
        errors = {table: failures.describe(error) for table, error in plan.failures.items()}
        summary = {"window": config.name, "dry_run": True, "estimated_seconds": plan.seconds}
        print_json({**summary, "steps": steps, "carried": carried, "errors": errors})
        return
    tables = counted(len({step.work.table for step in plan.steps}), "table")
    work = f"would work on {tables} for about {format_seconds(plan.seconds)}" if plan.steps else "has nothing to do"
    say(f"Window {config.name} ({format_seconds(config.duration.total_seconds())}) {work}.")
    for title, group in (([], plan.steps), (["Carried to the next window:"], plan.carried)):
        rows = [
            (s.work.table, s.work.service, readable_size(s.work.bytes) if s.work.bytes else "", s.estimate, s.reason)
            for s in group
        ]
        if rows:
            say("", *title, *aligned(("table", "service", "reads", "time", "why"), rows))


def _step_as_json(step: "Step") -> dict[str, object]:
    return {**as_json_value(step.work), "estimated_seconds": step.seconds, "share_seconds": step.share}
