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

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import BATCH_ROWS, Workspace, cause, literal, path_literal
from lakewright.ingest.quarantine.rejects import Rejected
from lakewright.schema.names import check_distinct, fold
from lakewright.sources.codecs.dms import DMS_OPERATION, is_dms_load
from lakewright.sources.codecs.line_ends import ends_inside, mixes_line_ends, split_rows, with_line_feeds
from lakewright.sources.rows import Rows, Spellings

MAX_LINE_BYTES = 16 * 2**20
MAX_LINES_ABOVE_HEADER = 30
_DELIMITERS = ",;\t|"
_OPERATIONS = (["I"], ["U"], ["D"])
_MAX_REJECTS = 10_000
_UNNAMED = "has more fields a row than the source's `columns` name. Add the new ones."
_REMEDIES = {
    "INVALID ENCODING": "is not UTF-8. Set the source's `encoding`, such as cp1252",
    "MISSING COLUMNS": "has fewer fields than the header. If it is still being written, run again when it is done",
    "TOO MANY COLUMNS": "has more fields than the header. Put quotes around a value that holds the separator",
    "UNQUOTED VALUE": 'has a quote that is not closed. Inside quotes, write a quote as ""',
    "LINE SIZE OVER MAXIMUM": f"is longer than {MAX_LINE_BYTES // 2**20} MiB, or has a quote that is not closed",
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
    def delimiter_bytes(self) -> str:
        """For a file that is read as Latin-1, which lets any byte through."""
        return self.delimiter.encode().decode("latin-1")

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
    if header is None:
        yield Rows(pa.schema([]), lambda: iter(()), is_text=True)
    elif header.is_plain and not mixes_line_ends(path):
        yield _read_below(header, path, workspace)
    else:
        # A stray quote or line break in the lines that DuckDB skips makes it skip the whole file, with no error.
        with (
            path.open(encoding="latin-1", newline="") as lines,
            tempfile.NamedTemporaryFile("w", encoding="latin-1", newline="", dir=workspace.scratch) as copy,
        ):
            for _ in header.top:
                lines.readline()
            copy.write("-\n" * header.line)
            copy.writelines(with_line_feeds(lines, header.delimiter_bytes, MAX_LINE_BYTES))
            copy.flush()
            yield _read_below(header, Path(copy.name), workspace)


def _read_below(header: _Header, path: Path, workspace: Workspace) -> Rows:
    columns = {f"c{number}": name for number, name in enumerate(header.names, 1)}
    empty_row = " AND ".join(f"coalesce(trim({column}), '') = ''" for column in columns)
    header_again = " AND ".join(f"coalesce(trim({column}), '') = {literal(name)}" for column, name in columns.items())

    def scan(file: Path, skip: int, fields: list[str], longest: int) -> str:
        return f"""
            FROM read_csv(
                {path_literal(file)}, auto_detect = false, header = false, skip = {skip},
                columns = {{{", ".join(f"{field}: 'VARCHAR'" for field in fields)}}},
                delim = {literal(header.delimiter)}, quote = '"', escape = '"', allow_quoted_nulls = false,
                compression = 'none', hive_partitioning = false, max_line_size = {longest},
                buffer_size = {2 * longest}, store_rejects = true, rejects_limit = {_MAX_REJECTS}
                {", null_padding = true, parallel = false" * header.is_padded}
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
                raise DataError(f"not valid CSV: {cause(error)}") from error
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
    with path.open(encoding="latin-1", newline="") as lines, copy.open("w", encoding="latin-1", newline="") as target:
        if lines.read(3) != "\xef\xbb\xbf":
            lines.seek(0)
        for _ in range(header.line):
            lines.readline()
        for rows in split_rows(lines, header.delimiter_bytes, MAX_LINE_BYTES):
            text = pa.array(rows, pa.string())
            quoted = pc.replace_substring(text, '"', '""')
            both = pc.binary_join_element_wise('"', quoted, f'"{header.delimiter_bytes}', text, "\n", "")
            target.writelines(both.to_pylist())
    return copy


def _dms_header(path: Path, found: _Header | None, config: SourceConfig, known: Container[str]) -> _Header | None:
    """DMS writes a header only if asked to. Without one, the source's `columns` are the file's, in order."""
    if found is None:
        return None
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
        lines = io.StringIO(stream.read(2**17 - 1), newline="").readlines()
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
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
        top = stream.read(2**17 - 1)  # the csv module's longest field
    if 4 * top[:200].count("\0") > len(top[:200]):
        raise DataError("not UTF-8 text. If it is UTF-16, set the source's `encoding` to utf-16.")
    lines = io.StringIO(top, newline="").readlines()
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

    if not headers and top.strip(f"{delimiters} \t\r\n"):
        raise DataError(f"has no header in its first {MAX_LINES_ABOVE_HEADER} lines.")
    header = max(headers, key=rank, default=None)
    if header and any("\ufffd" in name for name in header.names):
        raise DataError(f"line {header.line} {_REMEDIES['INVALID ENCODING']}.")
    return header


def _rejects(connection: duckdb.DuckDBPyConnection, header: _Header, path: Path) -> list[Rejected]:
    """The lines with too few or too many fields. Any other fault puts the whole file in doubt, and is raised."""
    rejects = connection.sql("SELECT line, error_type::VARCHAR, csv_line FROM reject_errors ORDER BY line").fetchall()
    lines = {}  # a line is listed once for each field that it lacks
    for line, kind, text in rejects:
        if not text.strip(f"{header.delimiter} \t\r\n") and len(rejects) < _MAX_REJECTS:
            continue
        remedy, raw = _REMEDIES.get(kind, "is not valid CSV"), text.strip("\r\n").encode()
        if kind == "TOO MANY COLUMNS" and not header.top:
            raise _WidenedError(f"line {line} {_UNNAMED}")
        if "COLUMNS" not in kind or len(rejects) >= _MAX_REJECTS or ends_inside(path, raw):
            raise DataError(f"line {line} ({text.strip()[:80]!r}) {remedy}.")
        lines[line] = Rejected(f"line {line}", raw, f"{text.strip()[:80]!r} {remedy}")
    return list(lines.values())
