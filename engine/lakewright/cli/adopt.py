"""`adopt` and `import-options` take over a table or a job's options, and `migrate` rebuilds a table."""

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lakewright.cli.options import DEFAULT_PROJECT_FILE, AsJson, DryRun, ProjectFile, ProjectTable, TableArgument
from lakewright.cli.targets import locate, name_in_project, open_project
from lakewright.cli.terminal import note, print_json, progress, say
from lakewright.errors import ConfigError
from lakewright.text import counted, printable

if TYPE_CHECKING:
    from lakewright.adoption.entry import Entry
    from lakewright.services.migration import MigrationReport

Save = Annotated[bool, typer.Option("--save", help="Add the entry to the project file, or start one with it.")]
_JOB_FILE = "A properties file, spark-defaults.conf, or Hudi Streamer's command line."

_DESTINATION = "The new table's folder or URL.  [default: the old one's + -migrated]"


def adopt(
    table: TableArgument,
    properties: Annotated[Path | None, typer.Option(metavar="FILE", help=f"The job's options. {_JOB_FILE}")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="One of the job's options. May be repeated.")
    ] = None,
    services_only: Annotated[
        bool, typer.Option("--services-only", help="Run the table's services, and never write its rows.")
    ] = False,
    save: Save = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Take over a table that Spark, Flink or Hudi Streamer wrote.

    Prints its entry for the project file, and what changes. Only hoodie.properties is written, and the table's
    version stays.
    """
    import lakewright
    from lakewright.adoption.hudi import by_present_name
    from lakewright.adoption.job_file import read_job

    if not all("=" in each for each in option or ()):
        raise ConfigError("--option takes NAME=VALUE, such as hoodie.index.type=GLOBAL_BLOOM.")
    options = read_job(properties) if properties else {}
    options |= by_present_name(dict(each.partition("=")[::2] for each in option or ()))
    location, storage_options = locate(table, project_file)
    with progress(f"Inspecting {table}"):
        adoption = lakewright.adopt(
            location, dry_run=dry_run, options=options, services_only=services_only, storage_options=storage_options
        )
    if "/" not in table and not Path(table).is_dir():  # the project's name for it
        adoption = replace(adoption, entry=replace(adoption.entry, name=table))
    if as_json:
        print_json({"dry_run": dry_run, **asdict(adoption), "contract": adoption.contract.model_dump(mode="json")})
    else:
        heading = "Nothing to change in" if not adoption.properties else "Would adopt" if dry_run else "Adopted"
        say(f"# {heading} {adoption.location}.")
        _print_comment("We write no rows", [f"{adoption.write_refusal}."] if adoption.write_refusal else [])
        _print_comment("What changes", adoption.changes)
        _print_entries([adoption.entry], adoption.notes)
    if save and not dry_run:
        _save([adoption.entry], project_file)


def import_options(
    file: Annotated[Path, typer.Argument(metavar="FILE", help=_JOB_FILE)],
    save: Save = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Turn a Hudi job's options into a project file.

    Lists each option that has no effect here. No table is opened, and variables stand in for secrets.
    """
    from lakewright.adoption.entry import imported_entry
    from lakewright.adoption.job_file import read_jobs

    entries = list(map(imported_entry, read_jobs(file)))
    if len({entry.name for entry in entries}) < len(entries):
        raise ConfigError(f"Two tables of {file} have one name. Give each its own hoodie.table.name.")
    if as_json:
        print_json(entries)
    else:
        _print_entries(entries)
    if save:
        _save(entries, project_file)


def _print_comment(title: str, lines: Iterable[str]) -> None:
    """Print a list as YAML comments, so that all of the output can be saved as a project file."""
    wrapper = textwrap.TextWrapper(120, initial_indent="#   - ", subsequent_indent="#     ", break_long_words=False)
    wrapped = [part for line in dict.fromkeys(lines) for part in wrapper.wrap(printable(line))]
    if wrapped:
        say("#", f"# {title}:", *wrapped)


def _print_entries(entries: Sequence["Entry"], notes: Sequence[str] = ()) -> None:
    from lakewright.project.entries import as_project

    _print_comment("To check", [*notes, *(line for entry in entries for line in entry.notes)])
    _print_comment("No effect here", (f"{name}: {why}" for entry in entries for name, why in entry.no_effect.items()))
    say(*as_project(entries).rstrip("\n").split("\n"))


def _save(entries: Sequence["Entry"], project_file: Path | None) -> None:
    from lakewright.project.entries import add_tables

    file = project_file or DEFAULT_PROJECT_FILE
    file = file / DEFAULT_PROJECT_FILE if file.is_dir() else file
    add_tables(file, entries)
    note(f"Saved to {file}.")


def migrate(
    table: ProjectTable,
    to: Annotated[str | None, typer.Option(metavar="PATH", help=_DESTINATION)] = None,
    dry_run: DryRun = False,
    forget_deletes: Annotated[
        bool, typer.Option("--forget-deletes", help="Go on even if the tombstones cannot be carried over.")
    ] = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Rebuild a table under the project file's contract.

    The new table gets the old one's rows, checkpoints and tombstones, and is compared with it. The old one is not
    touched.
    """
    table = name_in_project(table, project_file)
    with open_project(project_file) as project, progress(f"Migrating {table}") as show:
        report = project.migrate(table, to, forget_deletes=forget_deletes, dry_run=dry_run, on_step=show)
    file = project.config.file
    line = _path_line(report.destination, file.parent)
    if as_json:
        print_json({"table": table, "dry_run": dry_run, **asdict(report), "path_line": line})
    else:
        say(*_report_lines(table, report, dry_run))
        lead = "Afterwards, to use it," if dry_run else "To use it," if report.identical else "To use it all the same,"
        say(f"{lead} give table {table!r} this line in {file}:", f"    {line}")
    if report.identical is False:
        note(
            f"Error in {table}: the new table's rows differ from the old one's. Rows that the new contract takes for "
            f"one are merged. Unless that is meant, remove {report.destination} and correct the project file."
        )
        raise typer.Exit(1)


def _report_lines(table: str, report: "MigrationReport", dry_run: bool) -> list[str]:
    built, carried = ("would build", "would carry") if dry_run else ("built", "carried")
    sources = f" ({', '.join(report.checkpoints)})" if report.checkpoints else ""
    lines = [f"the old table's {change}" for change in report.changes] or ["the contract is the same"]
    lines.append(
        f"{carried} {counted(report.rows_before, 'row')}, {counted(report.tombstones_carried, 'tombstone')} and "
        f"{counted(len(report.checkpoints), 'checkpoint')}{sources}"
    )
    if report.tombstones_dropped:
        forgot = "would forget" if dry_run else "forgot"
        lines.append(f"{forgot} {counted(report.tombstones_dropped, 'tombstone')}: a late row can revive such a key")
    if report.rows_after is not None:
        comparison = "identical" if report.identical else "they differ"
        lines.append(f"compared {counted(report.rows_before, 'old row')} with {report.rows_after:,} new: {comparison}")
    return [f"{table}: {built} {report.destination} from {report.source}", *(f"  {line}" for line in lines)]


def _path_line(location: str, project_folder: Path) -> str:
    """Write the project file's `path` line, in quotes unless YAML is sure to read it as this text."""
    from lakewright.config.document import escape_variables

    is_inside = Path(location).is_relative_to(project_folder)
    path = escape_variables(f"./{Path(location).relative_to(project_folder)}" if is_inside else location)
    is_plain = re.fullmatch(r"(s3a?://)?[A-Za-z0-9_./-]+", path)
    return f"path: {path if is_plain else json.dumps(path, ensure_ascii=False)}"
