"""The commands `window`, `pause` and `resume` stop and restart a project's writers."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal as readable_size

from lakewright.cli import failures
from lakewright.cli.options import AsJson, DryRun, ProjectFile, duration
from lakewright.cli.targets import name_in, open_project
from lakewright.cli.terminal import aligned, print_json, progress, say
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.config.upkeep import WindowConfig
    from lakewright.project.windows.planner import Step
    from lakewright.project.windows.run import WindowPlan, WindowReport

ProjectTable = Annotated[str, typer.Argument(metavar="TABLE", help="A table of the project file.")]


def window(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A window of the project file.")],
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Run a maintenance window now: plan, pause, maintain, resume."""
    with open_project(project_file) as project, progress(f"Window {name}") as show:
        config = project.window_config(name)
        plan = project.plan_window(name) if dry_run else None
        report = None if dry_run else project.run_window(name, on_step=show)
    if plan:
        _print_plan(config, plan, as_json)
    elif report:
        _print_report(report, as_json)
    failed = next(each.failures for each in (plan, report) if each)
    for table, error in failed.items():
        failures.report(context, error, table)
    if failed:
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


def _print_report(report: "WindowReport", as_json: bool) -> None:
    from lakewright.project import reports

    if as_json:
        done = [
            {"table": each.table, "services": reports.as_json(each.results), "carried": each.carried, "error": None}
            for each in report.tables
        ]
        failed = [
            {"table": table, "services": [], "carried": [], "error": failures.describe(error)}
            for table, error in report.failures.items()
        ]
        print_json({"window": report.window, "tables": [*done, *failed]})
        return
    for each in report.tables:
        say(f"{each.table}: {each}")


def _print_plan(config: "WindowConfig", plan: "WindowPlan", as_json: bool) -> None:
    from lakewright.project.reports import format_seconds

    if as_json:
        print_json(
            {
                "window": config.name,
                "dry_run": True,
                "estimated_seconds": plan.seconds,
                "steps": list(map(_step_as_json, plan.steps)),
                "carried": list(map(_step_as_json, plan.carried)),
                "errors": {table: failures.describe(error) for table, error in plan.failures.items()},
            }
        )
        return
    tables = counted(len({step.work.table for step in plan.steps}), "table")
    work = f"would work on {tables} for about {format_seconds(plan.seconds)}" if plan.steps else "has nothing to do"
    say(f"Window {config.name} ({format_seconds(config.duration.total_seconds())}) {work}.")
    for title, steps in (([], plan.steps), (["Carried to the next window:"], plan.carried)):
        rows = [
            (s.work.table, s.work.service, readable_size(s.work.bytes) if s.work.bytes else "", s.estimate, s.reason)
            for s in steps
        ]
        if rows:
            say("", *title, *aligned(("table", "service", "reads", "time", "why"), rows))


def _step_as_json(step: "Step") -> dict[str, object]:
    from lakewright.project import reports

    return {**reports.as_json(step.work), "estimated_seconds": step.seconds, "share_seconds": step.share}
