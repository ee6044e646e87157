"""`read`: a table's rows, to the terminal, a pipe or a file."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, Literal

import typer

from lakewright.cli.options import ProjectFile, TableArgument
from lakewright.cli.targets import open_target
from lakewright.cli.terminal import counted, note, progress
from lakewright.errors import ConfigError

if TYPE_CHECKING:
    import pyarrow as pa

_Format = Literal["table", "csv", "jsonl", "parquet"]

_ROWS_IN_A_TABLE = 50
_FORMAT_OF_SUFFIX: dict[str, _Format] = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
# A partition's value may hold a comma, but never a bare "=", which Hudi escapes.
_BETWEEN_PARTITIONS = re.compile(r",\s*(?=[^,/=]+=)")


def read(
    table: TableArgument,
    view: Annotated[
        Literal["snapshot", "read_optimized"], typer.Option(help="read_optimized leaves out the log files.")
    ] = "snapshot",
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="An instant time, or a time such as 2026-03-01T10:00Z.")
    ] = None,
    columns: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Such as order_id,status.")] = None,
    partitions: Annotated[list[str] | None, typer.Option(metavar="PATHS", help="Such as region=eu,region=us.")] = None,
    output_format: Annotated[
        _Format | None, typer.Option("--format", help="[default: by the extension of --output, or table]")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, whole or not at all.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help=f"At most N rows.  [default: all; {_ROWS_IN_A_TABLE} as a table]"),
    ] = None,
    project_file: ProjectFile = None,
) -> None:
    """Print or export a table's rows."""
    from lakewright.cli.formats import WRITERS

    output_format = output_format or _format_for(output)
    to_terminal = output is None and sys.stdout.isatty()
    if output_format == "parquet" and to_terminal:
        raise ConfigError("Parquet is not for a terminal. Give --output FILE, or redirect the output.")
    if limit is None and output_format == "table":
        limit = _ROWS_IN_A_TABLE

    with open_target(table, project_file) as target:
        scan = target.table.scan(
            view=view,
            as_of=as_of,
            columns=columns and [name.strip() for names in columns for name in names.split(",")],
            partitions=partitions and [path for paths in partitions for path in _BETWEEN_PARTITIONS.split(paths)],
        )
        with (
            progress(f"Reading {table}", hidden=to_terminal) as show,
            _sink(output) as sink,
            scan.to_reader() as reader,
        ):
            rows = _Rows(reader, limit, show)
            WRITERS[output_format](reader.schema, rows, sink)
            sink.flush()

    if output:
        note(f"Wrote {counted(rows.count, 'row')} to {output}")
    if output_format == "table" and rows.has_more:
        note(f"Showing the first {counted(rows.count, 'row')}. For more, give --limit N, or --format csv for all.")


class _Rows:
    """A reader's batches up to a limit, counted as they pass."""

    def __init__(self, reader: "pa.RecordBatchReader", limit: int | None, show: Callable[[str], None]) -> None:
        self._reader, self._limit, self._show = reader, limit, show
        self.count = 0
        self.has_more = False

    def __iter__(self) -> Iterator["pa.RecordBatch"]:
        for batch in self._reader:
            taken = batch if self._limit is None else batch.slice(0, min(self._limit - self.count, batch.num_rows))
            self.count += taken.num_rows
            self._show(counted(self.count, "row"))
            if taken.num_rows:
                yield taken
            if taken.num_rows < batch.num_rows:
                self.has_more = True
                return


def _format_for(output: Path | None) -> _Format:
    if output is None:
        return "table"
    if found := _FORMAT_OF_SUFFIX.get(output.suffix.lower()):
        return found
    raise ConfigError(f"The name {output} does not tell its format. Give --format csv, jsonl or parquet.")


def _sink(output: Path | None) -> AbstractContextManager[BinaryIO]:
    from lakewright.project.atomic import atomic_write

    if output is None:
        return nullcontext(sys.stdout.buffer)
    # A pipe or a device must be written to, not replaced.
    return output.open("wb") if output.exists() and not output.is_file() else atomic_write(output)
