"""`adopt` and `import-options` move a table, or a job's options, to us. Both print a project file."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lakewright.cli.options import DEFAULT_PROJECT_FILE, AsJson, DryRun, ProjectFile, TableArgument
from lakewright.cli.targets import locate
from lakewright.cli.terminal import note, print_json, progress, say
from lakewright.errors import ConfigError
from lakewright.text import printable

if TYPE_CHECKING:
    from lakewright.adoption.entry import Entry

Save = Annotated[bool, typer.Option("--save", help="Add the entry to the project file, or start one with it.")]
_JOB_FILE = "A properties file, spark-defaults.conf, or Hudi Streamer's command line."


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
    from lakewright.adoption.job import by_present_name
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
        print_json(list(map(asdict, entries)))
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
    from lakewright.project.entries import as_yaml

    cleaning = entries[0].cleaning
    if any(entry.cleaning != cleaning for entry in entries):
        notes = [*notes, "A project has one `cleaning`, and these jobs differ in theirs. This is the first's."]
    _print_comment("To check", [*notes, *(line for entry in entries for line in entry.notes)])
    _print_comment("No effect here", (f"{name}: {why}" for entry in entries for name, why in entry.no_effect.items()))
    tables = {entry.name: entry.settings for entry in entries}
    say(*as_yaml({**({"cleaning": cleaning} if cleaning else {}), "tables": tables}).rstrip("\n").split("\n"))


def _save(entries: Sequence["Entry"], project_file: Path | None) -> None:
    from lakewright.project.entries import add_tables

    file = project_file or DEFAULT_PROJECT_FILE
    file = file / DEFAULT_PROJECT_FILE if file.is_dir() else file
    has_cleaning = add_tables(file, {entry.name: entry.settings for entry in entries}, entries[0].cleaning)
    caveat = "" if has_cleaning else " Its `cleaning` holds for all its tables, so we left it as it was."
    note(f"Saved to {file}.{caveat}")
