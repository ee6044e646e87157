"""The demo runs every job once, and prints an account of each run."""

import os
import shlex

from rich.filesize import decimal

from dagster_lakewright.local.runs import FinishedRun, run_all_jobs
from lakewright.config.project import ProjectConfig
from lakewright.text import counted

_PHRASES = {
    "rows_inserted": "{} inserted",
    "rows_updated": "{} updated",
    "rows_deleted": "{} deleted",
    "rows_ignored": "{} ignored",
    "compact_log_files": "{} compacted",
    "clean_files": "{} removed",
}
_NOUNS = {"compact_log_files": "log file", "clean_files": "old file"}


def run_demo(project: ProjectConfig) -> None:
    """Run every job of the project once, and say what each did and where to look next."""
    print("Loading, ingesting and maintaining the tables, as Dagster runs:\n", flush=True)
    run_all_jobs(project.file, on_finish=lambda run: print(_line(run), flush=True))

    option = f"--project {shlex.quote(os.path.relpath(project.file))}"
    # `uv run` puts the command on PATH only for the process that it starts.
    program = "uv run lakewright" if "UV_RUN_RECURSION_DEPTH" in os.environ else "lakewright"
    table = next(iter(project.tables))
    print(f"\nThe Hudi tables are in {project.root}. To look at one:\n")
    for command in ("read", "timeline", "files"):
        print(f"  {program} {command} {table} {option}")
    print(f"\nTo see these runs at any time: {program} ui {option}\n", flush=True)


def _line(run: FinishedRun) -> str:
    counts = [
        phrase.format(counted(run.totals[name], _NOUNS.get(name, "row")))
        for name, phrase in _PHRASES.items()
        if run.totals.get(name)
    ]
    account = ", ".join(counts) or "nothing to do"
    if run.commits:
        account += f" ({counted(run.commits, 'commit')}, {decimal(run.totals['bytes_written'])})"
    return f"  {run.title:<16} {run.seconds:5.1f} s  {account}"
