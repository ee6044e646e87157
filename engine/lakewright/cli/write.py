"""`load` and `ingest`: commit what the project's sources have, table by table."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from lakewright.cli import failures
from lakewright.cli.options import AsJson, ProjectFile
from lakewright.cli.targets import name_in, open_project
from lakewright.cli.terminal import counted, print_json, progress, say

TableNames = Annotated[
    list[str] | None, typer.Argument(metavar="[TABLE]...", help="Tables of the project file.  [default: all]")
]


def load(
    context: typer.Context, tables: TableNames = None, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Run the initial load; files already loaded are skipped."""
    _write(context, tables, as_json, project_file, is_load=True)


def ingest(
    context: typer.Context, tables: TableNames = None, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Take what the sources have, and commit it."""
    _write(context, tables, as_json, project_file, is_load=False)


def _write(
    context: typer.Context, names: list[str] | None, as_json: bool, project_file: Path | None, *, is_load: bool
) -> None:
    from lakewright.project.managed import batch_counts

    reports: list[dict[str, Any]] = []
    with open_project(project_file) as project:
        named = (name_in(project.config, name) for name in names or project.config.tables)
        tables = [project.table_config(name) for name in dict.fromkeys(named)]
        project.check_control()
        write = project.load if is_load else project.ingest
        for table in tables:
            commits: list[dict[str, object]] = []
            totals: Counter[str] = Counter()
            error = None
            has_input = bool(table.initial_load if is_load else table.sources)
            try:
                with progress(f"{'Loading' if is_load else 'Ingesting'} {table.name}") as show:
                    for batch in write(table.name, on_step=show) if has_input else ():
                        counts = batch_counts(batch)
                        totals.update(counts)
                        commits.append({"source": batch.source, "instant": batch.instant.requested, **counts})
                        show(_summary(len(commits), totals))
            except Exception as failure:
                error = failure

            reports.append({"table": table.name, "commits": commits, "error": error and failures.describe(error)})
            if not as_json and (commits or not error):
                idle = "nothing new" if has_input else f"has no `{'initial_load' if is_load else 'sources'}`"
                say(f"{table.name}: {_summary(len(commits), totals) if commits else idle}")
            if error:
                failures.report(context, error, table.name)
    if as_json:
        print_json({"tables": reports})
    if any(report["error"] for report in reports):
        raise typer.Exit(1)


def _summary(commits: int, totals: Mapping[str, int]) -> str:
    rows = ", ".join(f"{totals[f'rows_{fate}']:,} {fate}" for fate in ("inserted", "updated", "deleted", "ignored"))
    return f"{counted(totals['files_read'], 'file')} in {counted(commits, 'commit')}; rows: {rows}"
