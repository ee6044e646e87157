"""`timeline`, `files` and `explain` show what happened to a table, what it is made of, and why a key reads so."""

from dataclasses import asdict
from datetime import date, time
from math import isfinite
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal as readable_size

from lakewright.cli.options import AsJson, ProjectFile, TableArgument
from lakewright.cli.targets import open_target
from lakewright.cli.terminal import aligned, print_json, say
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright import FileSlice, Instant

_FILE_FIELDS = ("path", "size", "instant")


def timeline(
    table: TableArgument,
    archived: Annotated[bool, typer.Option("--archived", help="Add the instants that have been archived.")] = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """List a table's instants, oldest first."""
    from lakewright.ingest.positions import recorded_moves

    with open_target(table, project_file) as target:
        instants = target.table.history(summaries=True, archived=archived)
        moves = recorded_moves(target.table, archived=archived)
    if as_json:
        print_json([_instant_as_json(each) | {"checkpoint_moved": moves.get(each.requested)} for each in instants])
        return
    header = "requested completed action state operation inserted updated deleted ignored files size"
    notes = {time: f"checkpoint of {move['source']} moved to {move['to']}" for time, move in moves.items()}
    rows = [[*_instant_as_row(instant), notes.get(instant.requested, "")] for instant in instants]
    say(*aligned([*header.split(), "note" if notes else ""], rows))


def files(
    table: TableArgument,
    all_versions: Annotated[
        bool, typer.Option("--all-versions", help="Add the older file slices that cleaning has not yet deleted.")
    ] = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """List a table's base files and log files."""
    with open_target(table, project_file) as target:
        slices = target.table.file_slices(all_versions=all_versions)
    if as_json:
        print_json([_slice_as_json(file_slice) for file_slice in slices])
        return
    listed = []
    for each in slices:
        listed += [("base", each.base)] if each.base else []
        listed += [("log", log) for log in each.logs]
    rows = [(kind, file.instant, readable_size(file.size), file.path) for kind, file in listed]
    say(*aligned(("kind", "instant", "size", "path"), rows))
    logs = sum(len(file_slice.logs) for file_slice in slices)
    counts = f"{counted(len(listed) - logs, 'base file')}, {counted(logs, 'log file')}"
    say(f"{counted(len(slices), 'file slice')}: {counts}, {readable_size(sum(file.size for _, file in listed))}")


def explain(
    table: TableArgument,
    key: Annotated[
        str, typer.Argument(metavar="KEY", help="A value, or COLUMN:VALUE,COLUMN:VALUE for several columns.")
    ],
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Show every stored version of a key, which one won, and why."""
    with open_target(table, project_file) as target:
        explanation = target.table.explain(key)
    if as_json:
        print_json(_json_value({**asdict(explanation), "winner": explanation.winner and asdict(explanation.winner)}))
    else:
        say(*str(explanation).splitlines())


def _json_value(value: object) -> object:
    """Convert a row's values to what JSON can hold."""
    match value:
        case dict():
            return {name: _json_value(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(_json_value, value))
        case bytes():
            return value.hex()
        case date() | time():
            return value.isoformat()
        case None | int() | str():
            return value
    return value if isinstance(value, float) and isfinite(value) else str(value)


def _instant_as_json(instant: "Instant") -> dict[str, object]:
    summary = instant.summary and asdict(instant.summary) | {"losers_dropped": instant.summary.losers_dropped}
    return _fields(instant, "requested", "completed", "action", "state") | {"summary": summary}


def _instant_as_row(instant: "Instant") -> list[object]:
    row: list[object] = [instant.requested, instant.completed or "-", instant.action, instant.state]
    if (summary := instant.summary) is None:
        return row + [""] * 7
    counts = summary.rows_inserted, summary.rows_updated, summary.rows_deleted, summary.rows_ignored
    return [*row, summary.operation, *counts, summary.files_written, readable_size(summary.bytes_written)]


def _slice_as_json(file_slice: "FileSlice") -> dict[str, object]:
    base = file_slice.base and _fields(file_slice.base, *_FILE_FIELDS)
    logs = [_fields(log, *_FILE_FIELDS) for log in file_slice.logs]
    return _fields(file_slice, "partition", "file_id", "instant") | {"base": base, "logs": logs}


def _fields(value: object, *names: str) -> dict[str, object]:
    return {name: getattr(value, name) for name in names}
