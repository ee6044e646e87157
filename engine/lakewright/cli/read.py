"""`read` and `changes` send a table's rows to the terminal, a pipe or a file."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, Literal

import typer

from lakewright.cli.options import ProjectFile, TableArgument, comma_separated
from lakewright.cli.targets import open_target
from lakewright.cli.terminal import note, progress
from lakewright.errors import ConfigError
from lakewright.text import counted

if TYPE_CHECKING:
    import pyarrow as pa

    from lakewright import Scan

_View = Literal["snapshot", "read_optimized", "all_versions"]
_Format = Literal["table", "csv", "jsonl", "parquet"]

_VIEW_HELP = "read_optimized leaves out the log files; all_versions does not merge."
_TABLE_ROW_LIMIT = 50
_FORMAT_OF_SUFFIX: dict[str, _Format] = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}

_Columns = Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Such as order_id,status.")]
_Partitions = Annotated[list[str] | None, typer.Option(metavar="PATHS", help="Such as region=eu,region=us.")]
_Where = Annotated[str | None, typer.Option(metavar="SQL", help="Such as \"status = 'paid' AND amount > 100\".")]
_OutputFormat = Annotated[
    _Format | None, typer.Option("--format", help="[default: by the extension of --output, or table]")
]
_Output = Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, whole or not at all.")]
_Exact = Annotated[
    bool, typer.Option("--exact", help="In CSV, put no apostrophe before text that a spreadsheet would run, like =1+1.")
]
_Limit = Annotated[
    int | None, typer.Option(min=0, metavar="N", help=f"At most N rows.  [default: all; {_TABLE_ROW_LIMIT} as a table]")
]


def read(
    table: TableArgument,
    view: Annotated[_View, typer.Option(help=_VIEW_HELP)] = "snapshot",
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="An instant time, or a time such as 2026-03-01T10:00Z.")
    ] = None,
    columns: _Columns = None,
    partitions: _Partitions = None,
    where: _Where = None,
    output_format: _OutputFormat = None,
    output: _Output = None,
    limit: _Limit = None,
    exact: _Exact = False,
    project_file: ProjectFile = None,
) -> None:
    """Print or export a table's rows."""
    with open_target(table, project_file) as target:
        scan = target.table.scan(view, as_of=as_of, where=where, **_selection(columns, partitions))
        _export(scan, table, output_format, output, limit, exact)


def changes(
    table: TableArgument,
    since: Annotated[str, typer.Option(metavar="TIME", help="Commits that completed after this time, or `earliest`.")],
    until: Annotated[str | None, typer.Option(metavar="TIME", help="The last completion time.  [default: now]")] = None,
    cdc: Annotated[bool, typer.Option("--cdc", help="Every change, deletes too, with its before and after.")] = False,
    columns: _Columns = None,
    partitions: _Partitions = None,
    where: _Where = None,
    output_format: _OutputFormat = None,
    output: _Output = None,
    limit: _Limit = None,
    exact: _Exact = False,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
    project_file: ProjectFile = None,
) -> None:
    """Print or export the rows that changed."""
    with open_target(table, project_file) as target:
        scan = target.table.changes(since, until, cdc=cdc, where=where, **_selection(columns, partitions))
        if _export(scan, table, "jsonl" if as_json else output_format, output, limit, exact):
            note(f"For the next changes, give --since {scan.until}")


def _selection(columns: list[str] | None, partitions: list[str] | None) -> dict[str, Any]:
    """Split the values of --columns and --partitions into the arguments of a scan."""
    paths: list[str] = []
    for given in partitions or ():
        # A value may hold a comma, so only one before the first column's name begins another partition.
        column, has_names, _ = given.partition("=")
        paths += re.split(rf",\s*(?={re.escape(column)}=)", given) if has_names else given.split(",")
    return {"columns": comma_separated(columns), "partitions": paths or None}


def _export(
    scan: "Scan", table: str, output_format: _Format | None, output: Path | None, limit: int | None, exact: bool
) -> bool:
    """Write the scan's rows, and return whether the limit let all of them through."""
    from lakewright.cli.formats import WRITERS, write_csv

    output_format = output_format or (_FORMAT_OF_SUFFIX.get(output.suffix.lower()) if output else "table")
    if output_format is None:
        raise ConfigError(f"The name {output} does not tell its format. Give --format csv, jsonl or parquet.")
    to_terminal = output is None and sys.stdout.isatty()
    if output_format == "parquet" and to_terminal:
        raise ConfigError("Parquet is not for a terminal. Give --output FILE, or redirect the output.")
    if limit is None and output_format == "table":
        limit = _TABLE_ROW_LIMIT
    write = partial(write_csv, exact=exact) if output_format == "csv" else WRITERS[output_format]
    count, has_more = 0, False

    def up_to_limit(batches: Iterable["pa.RecordBatch"]) -> Iterator["pa.RecordBatch"]:
        nonlocal count, has_more
        for batch in batches:
            has_more = limit is not None and count + batch.num_rows > limit
            taken = batch.slice(0, limit - count) if limit is not None and has_more else batch
            count += taken.num_rows
            show(counted(count, "row"))
            if taken.num_rows:
                yield taken
            if has_more:
                return

    with progress(f"Reading {table}", hidden=to_terminal) as show, _open_output(output) as sink, scan:
        write(scan.schema, up_to_limit(scan.to_reader()), sink)
        sink.flush()
    if output:
        note(f"Wrote {counted(count, 'row')} to {output}")
    if output_format == "table" and has_more:
        note(f"Showing the first {counted(count, 'row')}. For more, give --limit N, or --format csv for all.")
    return not has_more


def _open_output(output: Path | None) -> AbstractContextManager[BinaryIO]:
    from lakewright.project.atomic import atomic_write

    if output is None:
        return nullcontext(sys.stdout.buffer)
    # A pipe or a device must be written to, not replaced.
    return output.open("wb") if output.exists() and not output.is_file() else atomic_write(output)
