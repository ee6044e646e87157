"""`load` and `ingest` commit what the project's sources have."""

import signal
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Annotated

import typer

from lakewright.cli import failures
from lakewright.cli.options import AsJson, ProjectFile, ProjectTables
from lakewright.cli.targets import open_project, selected_tables
from lakewright.cli.terminal import note, print_json, progress, say
from lakewright.errors import ConfigError, LakewrightError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.config.project import TableConfig
    from lakewright.ingest.loop import BatchResult
    from lakewright.project import Project


@dataclass(slots=True)
class _TableRun:
    """This collects what a run did to one table."""

    table: "TableConfig"
    is_load: bool
    commits: list[dict[str, object]] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    errors: list[Exception] = field(default_factory=list)

    @property
    def has_input(self) -> bool:
        return bool(self.table.initial_load if self.is_load else self.table.sources)

    def add(self, batch: "BatchResult") -> str:
        self.totals.update(_counts(batch))
        self.commits.append(_as_json(batch))
        return self.summary()

    def summary(self) -> str:
        if self.commits:
            from_database = self.is_load and self.table.initial_load and self.table.initial_load.database
            return _summary(len(self.commits), self.totals, "chunk" if from_database else "file")
        return "nothing new" if self.has_input else f"has no `{'initial_load' if self.is_load else 'sources'}`"

    def report(self, context: typer.Context, as_json: bool) -> None:
        if not as_json and (self.commits or not self.errors):
            say(f"{self.table.name}: {self.summary()}")
        for error in {str(error): error for error in self.errors}.values():
            failures.report(context, error, self.table.name)


def load(
    context: typer.Context, tables: ProjectTables = None, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Run the initial load; what is loaded already is skipped."""
    with open_project(project_file) as project:
        runs = _start_runs(project, tables, is_load=True)
        for run in runs.values():
            _write_one_table(project, run)
            run.report(context, as_json)
    _finish(runs, as_json)


def ingest(
    context: typer.Context,
    tables: ProjectTables = None,
    continuous: Annotated[bool, typer.Option("--continuous", help="Go on until Ctrl-C or SIGTERM.")] = False,
    workers: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Tables to serve at once.")] = 4,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Take what the sources have, and commit it."""
    with open_project(project_file) as project:
        runs = _start_runs(project, tables, is_load=False)
        if continuous:
            _ingest_continuously(context, project, list(runs), workers, as_json)
            return
        if len(runs) == 1:
            _write_one_table(project, *runs.values())
        else:
            _ingest_many_tables(project, runs, workers)
        for name, run in runs.items():
            run.report(context, as_json)
            _warn_if_unloaded(project, name)
    _finish(runs, as_json)


def _warn_if_unloaded(project: "Project", name: str) -> None:
    with suppress(LakewrightError):  # a broken table has been reported, and an export may be long gone
        if project.sources(name).awaits_load():
            note(f"Warning: {name} lacks rows until its initial load has finished. Run `lakewright load {name}`.")


def _start_runs(project: "Project", names: list[str] | None, *, is_load: bool) -> dict[str, _TableRun]:
    runs = {name: _TableRun(project.table_config(name), is_load) for name in selected_tables(project, names)}
    project.check_control()
    return runs


def _write_one_table(project: "Project", run: _TableRun) -> None:
    """Write one table on this thread, so that an interrupt takes its batch back at once."""
    write, name = project.load if run.is_load else project.ingest, run.table.name
    try:
        with progress(f"{'Loading' if run.is_load else 'Ingesting'} {name}") as show:
            for batch in write(name, on_step=show) if run.has_input else ():
                show(run.add(batch))
    except Exception as error:
        run.errors.append(error)


def _ingest_many_tables(project: "Project", runs: Mapping[str, _TableRun], workers: int) -> None:
    from lakewright.project import SourceFailure

    with progress(f"Ingesting {counted(len(runs), 'table')}") as show:
        results = project.ingest_many(list(runs), workers=workers, on_step=show)
        with closing(results):
            for result in results:
                if isinstance(result, SourceFailure):
                    runs[result.table].errors.append(result.error)
                else:
                    show(f"{result.table}: {runs[result.table].add(result)}")


def _ingest_continuously(
    context: typer.Context, project: "Project", names: list[str], workers: int, as_json: bool
) -> None:
    """Print a line for each commit, and keep nothing, since this may run for months."""
    from lakewright.project import SourceFailure

    if not any(project.table_config(name).sources for name in names):
        raise ConfigError("None of these tables has `sources` to follow. Add one to the project file.")
    unchecked = set(names)
    with (
        _stopping_on_signals() as stop,
        closing(project.ingest_many(names, continuous=True, stop=stop, workers=workers, on_step=note)) as results,
    ):
        for result in results:
            if result.table in unchecked:  # not at the start, which would then open every table
                unchecked.remove(result.table)
                _warn_if_unloaded(project, result.table)
            if isinstance(result, SourceFailure):
                failures.report(context, result.error, result.table)
                if as_json:
                    error = failures.describe(result.error)
                    print_json({"table": result.table, "source": result.source, "error": error}, indent=None)
            elif as_json:
                print_json({"table": result.table, **_as_json(result)}, indent=None)
            else:
                lag = f"; lag {result.lag:,}" if result.lag is not None else ""
                say(f"{result.table}, {result.source}: {_summary(1, _counts(result), 'file')}{lag}")


@contextmanager
def _stopping_on_signals() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second signal kills at once, which loses nothing either."""
    stop, numbers = threading.Event(), failures.stop_signals()

    def request_stop(number: int, frame: FrameType | None) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_DFL)
        stop.set()

    before = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _finish(runs: Mapping[str, _TableRun], as_json: bool) -> None:
    if as_json:
        reports = [
            {"table": name, "commits": each.commits, "error": "\n".join(map(failures.describe, each.errors)) or None}
            for name, each in runs.items()
        ]
        print_json({"tables": reports})
    if any(run.errors for run in runs.values()):
        raise typer.Exit(1)


def _as_json(batch: "BatchResult") -> dict[str, object]:
    from lakewright.project.managed import batch_counts

    timing = {"lag": batch.lag, "seconds": round(batch.seconds, 3)}
    return {"source": batch.source, "instant": batch.instant.requested, **batch_counts(batch), **timing}


def _counts(batch: "BatchResult") -> Counter[str]:
    from lakewright.project.managed import batch_counts

    return Counter(batch_counts(batch) | {"alterations": int(batch.altered_columns)})


def _summary(commits: int, totals: Counter[str], unit: str) -> str:
    kinds = ["inserted", "updated", "deleted", "ignored", *(["quarantined"] if totals["rows_quarantined"] else [])]
    rows = ", ".join(f"{totals[f'rows_{kind}']:,} {kind}" for kind in kinds)
    read = f"{counted(totals['files_read'], unit)} in " if totals["files_read"] else ""
    altered = "; columns altered" if totals["alterations"] else ""
    return f"{read}{counted(commits, 'commit')}{altered}; rows: {rows}"
