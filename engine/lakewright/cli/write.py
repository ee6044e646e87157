"""`load` and `ingest`: commit what the project's sources have."""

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
from lakewright.cli.options import AsJson, ProjectFile
from lakewright.cli.targets import name_in, open_project
from lakewright.cli.terminal import note, print_json, print_json_line, progress, say
from lakewright.errors import ConfigError, LakewrightError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.config.project import TableConfig
    from lakewright.ingest.batches import BatchResult
    from lakewright.project import Project

TableNames = Annotated[
    list[str] | None, typer.Argument(metavar="[TABLE]...", help="Tables of the project file.  [default: all]")
]


@dataclass(slots=True)
class _Tally:
    """What a run did to one table."""

    table: "TableConfig"
    is_load: bool
    commits: list[dict[str, object]] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    errors: list[Exception] = field(default_factory=list)

    @property
    def has_input(self) -> bool:
        return bool(self.table.initial_load if self.is_load else self.table.sources)

    def add(self, batch: "BatchResult") -> str:
        from lakewright.project.managed import batch_counts

        self.totals.update(batch_counts(batch))
        self.commits.append(_as_json(batch))
        return self.summary()

    def summary(self) -> str:
        if self.commits:
            from_database = self.is_load and self.table.initial_load and self.table.initial_load.database
            return _summary(len(self.commits), self.totals, "chunk" if from_database else "file")
        return "nothing new" if self.has_input else f"has no `{'initial_load' if self.is_load else 'sources'}`"

    def tell(self, context: typer.Context, as_json: bool) -> None:
        if not as_json and (self.commits or not self.errors):
            say(f"{self.table.name}: {self.summary()}")
        for error in {str(error): error for error in self.errors}.values():
            failures.report(context, error, self.table.name)


def load(
    context: typer.Context, tables: TableNames = None, as_json: AsJson = False, project_file: ProjectFile = None
) -> None:
    """Run the initial load; what is loaded already is skipped."""
    with open_project(project_file) as project:
        tallies = _tallies(project, tables, is_load=True)
        for tally in tallies.values():
            _write_alone(project, tally)
            tally.tell(context, as_json)
    _finish(tallies, as_json)


def ingest(
    context: typer.Context,
    tables: TableNames = None,
    continuous: Annotated[bool, typer.Option("--continuous", help="Go on until Ctrl-C or SIGTERM.")] = False,
    workers: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Tables to serve at once.")] = 4,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Take what the sources have, and commit it."""
    with open_project(project_file) as project:
        tallies = _tallies(project, tables, is_load=False)
        if continuous:
            _follow(context, project, list(tallies), workers, as_json)
            return
        if len(tallies) == 1:
            _write_alone(project, *tallies.values())
        else:
            _ingest_together(project, tallies, workers)
        for name, tally in tallies.items():
            tally.tell(context, as_json)
            _warn_if_unloaded(project, name)
    _finish(tallies, as_json)


def _warn_if_unloaded(project: "Project", name: str) -> None:
    with suppress(LakewrightError):  # a broken table has been reported, and an export may be long gone
        if project.sources(name).awaits_load():
            note(f"Warning: {name} lacks rows until its initial load has finished. Run `lakewright load {name}`.")


def _tallies(project: "Project", names: list[str] | None, *, is_load: bool) -> dict[str, _Tally]:
    named = (name_in(project.config, name) for name in names or project.config.tables)
    tallies = {name: _Tally(project.table_config(name), is_load) for name in named}
    project.check_control()
    return tallies


def _write_alone(project: "Project", tally: _Tally) -> None:
    """On this thread, so that an interrupt takes the batch back at once."""
    write, name = project.load if tally.is_load else project.ingest, tally.table.name
    try:
        with progress(f"{'Loading' if tally.is_load else 'Ingesting'} {name}") as show:
            for batch in write(name, on_step=show) if tally.has_input else ():
                show(tally.add(batch))
    except Exception as error:
        tally.errors.append(error)


def _ingest_together(project: "Project", tallies: Mapping[str, _Tally], workers: int) -> None:
    from lakewright.project import SourceFailure

    with (
        progress(f"Ingesting {counted(len(tallies), 'table')}") as show,
        closing(project.ingest_many(list(tallies), workers=workers, on_step=show)) as outcomes,
    ):
        for outcome in outcomes:
            if isinstance(outcome, SourceFailure):
                tallies[outcome.table].errors.append(outcome.error)
            else:
                show(f"{outcome.table}: {tallies[outcome.table].add(outcome)}")


def _follow(context: typer.Context, project: "Project", names: list[str], workers: int, as_json: bool) -> None:
    """A line for each commit, and nothing kept: this may run for months."""
    from lakewright.project import SourceFailure
    from lakewright.project.managed import batch_counts

    if not any(project.table_config(name).sources for name in names):
        raise ConfigError("None of these tables has `sources` to follow. Add one to the project file.")
    unchecked = set(names)
    with (
        _stopping_on_signals() as stop,
        closing(project.ingest_many(names, continuous=True, stop=stop, workers=workers, on_step=note)) as outcomes,
    ):
        for outcome in outcomes:
            if outcome.table in unchecked:  # not at the start, which would then open every table
                unchecked.remove(outcome.table)
                _warn_if_unloaded(project, outcome.table)
            if isinstance(outcome, SourceFailure):
                failures.report(context, outcome.error, outcome.table)
                if as_json:
                    error = failures.describe(outcome.error)
                    print_json_line({"table": outcome.table, "source": outcome.source, "error": error})
            elif as_json:
                print_json_line({"table": outcome.table, **_as_json(outcome)})
            else:
                lag = f"; lag {outcome.lag:,}" if outcome.lag is not None else ""
                say(f"{outcome.table}, {outcome.source}: {_summary(1, batch_counts(outcome), 'file')}{lag}")


@contextmanager
def _stopping_on_signals() -> Iterator[threading.Event]:
    """The first signal lets the commits under way finish. A second kills at once, which loses nothing either."""
    stop = threading.Event()
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]

    def ask(number: int, frame: FrameType | None) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_DFL)
        stop.set()

    before = {number: signal.signal(number, ask) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _finish(tallies: Mapping[str, _Tally], as_json: bool) -> None:
    if as_json:
        reports = [
            {"table": name, "commits": each.commits, "error": "\n".join(map(failures.describe, each.errors)) or None}
            for name, each in tallies.items()
        ]
        print_json({"tables": reports})
    if any(tally.errors for tally in tallies.values()):
        raise typer.Exit(1)


def _as_json(batch: "BatchResult") -> dict[str, object]:
    from lakewright.project.managed import batch_counts

    timing = {"lag": batch.lag, "seconds": round(batch.seconds, 3)}
    return {"source": batch.source, "instant": batch.instant.requested, **batch_counts(batch), **timing}


def _summary(commits: int, totals: Mapping[str, int], unit: str) -> str:
    fates = ["inserted", "updated", "deleted", "ignored", *(["quarantined"] if totals["rows_quarantined"] else [])]
    rows = ", ".join(f"{totals[f'rows_{fate}']:,} {fate}" for fate in fates)
    read = f"{counted(totals['files_read'], unit)} in " if totals["files_read"] else ""
    return f"{read}{counted(commits, 'commit')}; rows: {rows}"
