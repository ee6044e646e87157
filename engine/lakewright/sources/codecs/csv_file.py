"""CSV as columns of text.

DuckDB parses, strictly. It does not choose the header: its sniffer answers one ragged row by dropping the rows above
it, or by reading whole lines as one column. We know which columns to expect, and look for them.
"""

import csv
import io
import itertools
import re
import tempfile
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TextIO

import duckdb
import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import BATCH_ROWS, Workspace, cause, literal, path_literal
from lakewright.schema.names import check_distinct, fold
from lakewright.sources.codecs.dms import DMS_OPERATION, is_dms_load
from lakewright.sources.codecs.line_ends import (
    MAX_LINE_BYTES,
    TOO_LONG,
    UNCLOSED_QUOTE,
    ends_inside,
    has_regular_line_ends,
    split_rows,
    with_line_feeds,
)
from lakewright.sources.rows import Rejected, Rows, Spellings

MAX_LINES_ABOVE_HEADER = 30
_DELIMITERS = ",;\t|"
_OPERATIONS = (["I"], ["U"], ["D"])
_MAX_REJECTS = 10_000
_UNNAMED = "has more fields a row than the source's `columns` name. Add the new ones."
_REMEDIES = {
    "INVALID ENCODING": "is not UTF-8. Set the source's `encoding`, such as cp1252 or utf-16",
    "MISSING COLUMNS": "has fewer fields than the header. If it is still being written, run again when it is done",
    "TOO MANY COLUMNS": "has more fields than the header. Put quotes around a value that holds the separator",
    "UNQUOTED VALUE": UNCLOSED_QUOTE,
    "LINE SIZE OVER MAXIMUM": TOO_LONG,
}


class _WidenedError(DataError):
    """A file with no header has gained a column part way. No replay could mend its wider rows."""


@dataclass(frozen=True, slots=True)
class _Header:
    fields: list[str]
    delimiter: str
    line: int
    top: list[str]  # the file's lines, to the header's last
    spare: tuple[str, ...] = ()  # where there is no header: the last columns, which the first row lacks
    is_padded: bool = False  # a row may lack the last fields

    @property
    def spaced(self) -> bool:
        return all(name[:1] == " " for name in self.fields[1:])

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.fields]

    @property
    def is_plain(self) -> bool:
        """The file has none, or it is the file's first line and its quotes enclose whole names."""
        if not self.top:
            return True
        name = f'(?:"[^"]*"|[^"{re.escape(self.delimiter)}]*)'
        pattern = f"{name}(?:{re.escape(self.delimiter)}{name})*"
        return len(self.top) == 1 and bool(re.fullmatch(pattern, self.top[0].rstrip("\r\n")))


@contextmanager
def open_csv(
    path: Path, config: SourceConfig, known: Mapping[str, pa.DataType | None], workspace: Workspace
) -> Iterator[Rows]:
    header = _find_header(path, config.delimiter or _DELIMITERS, known)
    if config.format == "dms":
        header = _dms_header(path, header, config, known)
    elif header and known and not config.transform and not any(fold(name) in known for name in header.names):
        # What was taken for the header may be a row, whose values must not pass for names in later errors.
        raise DataError(
            f"has no header that names any of the columns {', '.join(known):.300}. Add one, or correct the `key`.",
            values=header.fields,
        )
    if header is None:
        yield Rows(pa.schema([]), lambda: iter(()), is_text=True)
    elif header.is_plain and has_regular_line_ends(path, header.delimiter):
        yield _read_below(header, path, workspace)
    else:
        # A stray quote or line break in the lines that DuckDB skips makes it skip the whole file, with no error.
        with tempfile.NamedTemporaryFile(dir=workspace.scratch) as copy, _open_text(path) as lines:
            for _ in header.top:
                lines.readline()
            copy.write(b"-\n" * header.line)
            copy.writelines(map(_as_bytes, with_line_feeds(lines, header.delimiter, header.line + 1)))
            copy.flush()
            yield _read_below(header, Path(copy.name), workspace)


def _open_text(path: Path) -> TextIO:
    """The file is in UTF-8 by now. Bytes that are not pass through, so that the parser can name their line."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape", newline="")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _top_lines(path: Path) -> list[str]:
    with _open_text(path) as stream:
        return io.StringIO(stream.read(2**17 - 1), newline="").readlines()  # the csv module's longest field


def _read_below(header: _Header, path: Path, workspace: Workspace) -> Rows:
    columns = {f"c{number}": name for number, name in enumerate(header.names, 1)}
    empty_row = " AND ".join(f"coalesce(trim({column}), '') = ''" for column in columns)
    header_again = " AND ".join(f"coalesce(trim({column}), '') = {literal(name)}" for column, name in columns.items())

    def scan(file: Path, skip: int, fields: list[str], longest: int) -> str:
        # The parallel reader takes a line break inside quotes for a row's end, at the edges of its buffers.
        return f"""
            FROM read_csv(
                {path_literal(file)}, auto_detect = false, header = false, skip = {skip},
                columns = {{{", ".join(f"{field}: 'VARCHAR'" for field in fields)}}},
                delim = {literal(header.delimiter)}, quote = '"', escape = '"', allow_quoted_nulls = false,
                compression = 'none', hive_partitioning = false, max_line_size = {longest},
                buffer_size = {2 * longest}, store_rejects = true, rejects_limit = {_MAX_REJECTS},
                null_padding = {header.is_padded}, parallel = false
            )
            WHERE NOT ({empty_row}) AND NOT ({header_again if len(columns) > 1 else "false"})
        """

    rows = scan(path, header.line, list(columns), MAX_LINE_BYTES)
    unreadable: list[Rejected] = []

    def run(query: str) -> Iterator[pa.RecordBatch]:
        with workspace.connect() as connection:
            try:
                yield from connection.sql(query).to_arrow_reader(BATCH_ROWS)
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                raise DataError("not valid CSV. Check its quotes and its `encoding`.", values=cause(error)) from None
            unreadable[:] = _rejects(connection, header, path)

    spelt = cache(lambda: _with_spellings(header, path, workspace.scratch / "spelt.csv"))

    def spellings() -> Iterator[pa.RecordBatch]:
        """The same reader passes over the same lines, so an index means the same row."""
        with workspace.connect() as connection:
            query = f"SELECT c0 {scan(spelt(), 0, ['c0', *columns], 3 * MAX_LINE_BYTES + 4)}"
            with suppress(duckdb.Error, pa.ArrowException, OSError):  # the pass over the file itself reports it
                yield from connection.sql(query).to_arrow_reader(BATCH_ROWS)

    # Spreadsheets save columns with neither a name nor a value.
    kept = {
        column: name or f"column_{column[1:]}"
        for column, name in columns.items()
        if name or sum(batch.num_rows for batch in run(f"SELECT 1 {rows} AND {column} <> '' LIMIT 1"))
    }
    if not header.top and not all(map(columns.get, kept)):
        raise DataError(_UNNAMED)
    check_distinct(kept.values())
    schema = pa.schema([(name, pa.string()) for name in kept.values()])
    values = (f"nullif(ltrim({column}), '')" if header.spaced and column != "c1" else column for column in kept)
    query = f"SELECT {', '.join(values)} {rows}"

    def batches() -> Iterator[pa.RecordBatch]:
        return (batch.rename_columns(schema.names) for batch in run(query))

    try:
        for _ in run(f"SELECT count(COLUMNS(*)) {rows}") if header.spare else ():
            pass
    except _WidenedError:
        wide = replace(header, fields=[*header.fields, *header.spare], spare=(), is_padded=True)
        return _read_below(wide, path, workspace)
    return Rows(schema, batches, is_text=True, raw=Spellings(spellings).at, unreadable=lambda: unreadable)


def _with_spellings(header: _Header, path: Path, copy: Path) -> Path:
    """A copy of the rows, each with its own text as an added first field."""
    with _open_text(path) as lines, copy.open("wb") as target:
        for _ in range(header.line):
            lines.readline()
        for rows in split_rows(lines, header.delimiter, header.line + 1):
            quoted = (row.replace('"', '""') for row in rows)
            target.write(_as_bytes("".join(map('"{}"{}{}\n'.format, quoted, itertools.repeat(header.delimiter), rows))))
    return copy


def _dms_header(path: Path, found: _Header | None, config: SourceConfig, known: Container[str]) -> _Header | None:
    """DMS writes a header only if asked to. Without one, the source's `columns` are the file's, in order."""
    if found is None:
        return None
    lines = _top_lines(path)
    rows = {each: next(filter(any, csv.reader(lines, delimiter=each)), []) for each in config.delimiter or _DELIMITERS}
    delimiter, first = max(rows.items(), key=lambda row: (row[1][:1] in _OPERATIONS, len(row[1])))
    names = [name for name in config.columns if name != DMS_OPERATION]
    has_operation = first[:1] in _OPERATIONS
    if names:
        has_header = not has_operation and all(fold(name) in set(map(fold, found.names)) for name in names[:2])
    else:
        has_header = not has_operation and any(fold(name) in known for name in found.names)
    if has_header:
        return found
    if not names:
        raise DataError(
            "has no header. List its columns in order under the source's `columns`, or set DMS's AddColumnName."
        )
    # A file of changes always begins with the operation. One from before a column was added lacks the last.
    is_load = is_dms_load(path.name)
    if (has_operation and not is_load) or (len(first) > len(names) and (has_operation or not first[0])):
        names = [DMS_OPERATION, *names]
    space = " " * all(value[:1] == " " for value in first[1:])
    fields = [space + name for name in [*names, *[""] * (len(first) - len(names))]]
    return _Header(fields[: len(first)], delimiter, 0, [], spare=tuple(fields[len(first) :]))


def _find_header(path: Path, delimiters: str, known: Container[str]) -> _Header | None:
    """The first of the lines that name the most known columns, or of the widest if none names any."""
    lines = _top_lines(path)
    headers = []
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter)
        for line, fields in enumerate(itertools.islice(reader, MAX_LINES_ABOVE_HEADER + 1), start=1):
            if any(name.strip() for name in fields):
                headers.append(_Header(fields, delimiter, line, lines[: reader.line_num]))

    def rank(header: _Header) -> tuple[int, int, int, int]:
        named = len({name for name in map(fold, header.names) if name in known})
        width = sum(map(bool, header.names))
        # A row can hold a column's name, as the country `ID` does, and be wider than the header above it.
        return named, min(width, 2) if named else width, -header.line, len(header.fields)

    if not headers and "".join(lines).strip(f"{delimiters} \t\r\n"):
        raise DataError(f"has no header in its first {MAX_LINES_ABOVE_HEADER} lines.")
    header = max(headers, key=rank, default=None)
    if header and re.search("[\0\udc80-\udcff]", "".join(header.names)):
        raise DataError(f"line {header.line} {_REMEDIES['INVALID ENCODING']}.")
    return header


def _rejects(connection: duckdb.DuckDBPyConnection, header: _Header, path: Path) -> list[Rejected]:
    """The lines with too few or too many fields. Any other fault puts the whole file in doubt, and is raised."""
    # A line that is too long also seems to have too many fields, so that fault comes last.
    rejects = connection.sql(
        "SELECT line, error_type::VARCHAR AS kind, csv_line FROM reject_errors ORDER BY line, kind LIKE '%COLUMNS'"
    ).fetchall()
    lines = {}  # a line is listed once for each field that it lacks
    for line, kind, text in rejects:
        if not text.strip(f"{header.delimiter} \t\r\n") and len(rejects) < _MAX_REJECTS:
            continue
        remedy, raw = _REMEDIES.get(kind, "is not valid CSV"), text.strip("\r\n").encode()
        if kind == "TOO MANY COLUMNS" and not header.top:
            raise _WidenedError(f"line {line} {_UNNAMED}")
        if "COLUMNS" not in kind or len(rejects) >= _MAX_REJECTS or ends_inside(path, raw):
            raise DataError(f"line {line} {remedy}.", values=f"{text.strip()!r:.80}")
        lines[line] = Rejected(f"line {line}", raw, f"it {remedy}")
    return list(lines.values())
