"""This reads CSV as columns of text, from a file or from messages of any number of rows. DuckDB parses it, strictly."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import BATCH_ROWS, Workspace, cause, literal, path_literal, shared_workspace
from lakewright.schema.names import check_distinct, fold
from lakewright.sources.codecs import csv_layout
from lakewright.sources.codecs.csv_layout import Header
from lakewright.sources.codecs.messages import (
    Decoded,
    DecodedMessages,
    DecodeError,
    Messages,
    Problems,
    as_file,
    bisect,
)
from lakewright.sources.rows import NOTE_PREFIX, ColumnRoles, Known, RawRows, Rejected, Rows

_MAX_REJECTS = 10_000
_UNNAMED = "has more fields a row than the source's `columns` name. Add the new ones."
_REMEDIES = {
    "INVALID ENCODING": csv_layout.NOT_UTF8,
    "MISSING COLUMNS": "has fewer fields than the header. If it is still being written, run again when it is done",
    "TOO MANY COLUMNS": "has more fields than the header. Put quotes around a value that holds the separator",
    "UNQUOTED VALUE": csv_layout.UNCLOSED_QUOTE,
    "LINE SIZE OVER MAXIMUM": csv_layout.TOO_LONG,
}
_INDEX = f"{NOTE_PREFIX}message"


class _WidenedError(DataError):
    """A file with no header has gained a column part way. No replay could mend its wider rows."""


@contextmanager
def open_csv(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    header = csv_layout.find_header(path, config, known)
    if header is None:
        yield Rows(pa.schema([]), lambda: iter(()), is_text=True)
    elif header.is_plain and csv_layout.are_regular(path, header.delimiter):
        yield _CsvBody(header, path, workspace).rows()
    else:
        # A stray quote or line break in the lines that DuckDB skips makes it skip the whole file, with no error.
        with tempfile.NamedTemporaryFile(dir=workspace.scratch) as copy:
            copy.write(b"-\n" * header.line)
            for number, rows in enumerate(filter(None, _split_body(path, header, len(header.top)))):
                copy.write(("\n" * bool(number) + "\n".join(rows)).encode(errors="surrogateescape"))
            copy.flush()
            yield _CsvBody(header, Path(copy.name), workspace).rows()


def _split_body(path: Path, header: Header, top_lines: int) -> Iterator[list[str]]:
    with csv_layout.open_text(path) as lines:
        for _ in range(top_lines):
            lines.readline()
        yield from csv_layout.split_rows(lines, header.delimiter, header.line + 1)


class _CsvBody:
    """This reads the lines below the header. In queries the fields are called c1, c2 and so on."""

    def __init__(self, header: Header, path: Path, workspace: Workspace) -> None:
        self._header, self._path, self._workspace = header, path, workspace
        self._names = {f"c{number}": name for number, name in enumerate(header.names, 1)}
        self._from_file = self._scan(path, header.line, list(self._names), csv_layout.MAX_LINE_BYTES)
        self._unreadable: list[Rejected] = []

    def rows(self) -> Rows:
        header, names = self._header, self._columns_in_use()
        if header.missing_names and self._gains_columns():
            wide = replace(header, fields=[*header.fields, *header.missing_names], missing_names=(), is_padded=True)
            return _CsvBody(wide, self._path, self._workspace).rows()
        schema = pa.schema([(name, pa.string()) for name in names.values()])
        trims = header.has_space_after_delimiter
        values = (f"nullif(ltrim({column}), '')" if trims and column != "c1" else column for column in names)
        query = f"SELECT {', '.join(values)} {self._from_file}"

        def batches() -> Iterator[pa.RecordBatch]:
            return (batch.rename_columns(schema.names) for batch in self._run(query))

        raw = RawRows(self._raw_rows).at
        return Rows(schema, batches, True, raw=raw, unreadable=lambda: self._unreadable, delimiter=header.delimiter)

    def _columns_in_use(self) -> dict[str, str]:
        """Spreadsheets save columns with neither a name nor a value, and those are left out."""
        names = {
            column: name or f"column_{column[1:]}"
            for column, name in self._names.items()
            if name or sum(map(len, self._run(f"SELECT 1 {self._from_file} AND {column} <> '' LIMIT 1")))
        }
        if not self._header.top and not all(map(self._names.get, names)):
            raise DataError(_UNNAMED)
        check_distinct(names.values())
        return names

    def _gains_columns(self) -> bool:
        try:
            list(self._run(f"SELECT count(COLUMNS(*)) {self._from_file}"))
        except _WidenedError:
            return True
        return False

    def _scan(self, file: Path, skip: int, fields: list[str], longest_line: int) -> str:
        """Return a FROM and a WHERE clause, which pass over empty rows and repeats of the header."""
        is_empty = " AND ".join(f"coalesce(trim({column}), '') = ''" for column in self._names)
        is_header = " AND ".join(f"coalesce(trim({column}), '') = {literal(n)}" for column, n in self._names.items())
        # The parallel reader takes a line break inside quotes for a row's end, at the edges of its buffers.
        return f"""
            FROM read_csv(
                {path_literal(file)}, auto_detect = false, header = false, skip = {skip},
                columns = {{{", ".join(f"{field}: 'VARCHAR'" for field in fields)}}},
                delim = {literal(self._header.delimiter)}, quote = '"', escape = '"', allow_quoted_nulls = false,
                compression = 'none', hive_partitioning = false, max_line_size = {longest_line},
                buffer_size = {2 * longest_line}, store_rejects = true, rejects_limit = {_MAX_REJECTS},
                null_padding = {self._header.is_padded}, parallel = false
            )
            WHERE NOT ({is_empty}) AND NOT ({is_header if len(self._names) > 1 else "false"})
        """

    def _run(self, query: str) -> Iterator[pa.RecordBatch]:
        with self._workspace.connect() as connection:
            try:
                yield from connection.sql(query).to_arrow_reader(BATCH_ROWS)
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                raise DataError("not valid CSV. Check its quotes and its `encoding`.", values=cause(error)) from None
            self._unreadable = _ragged_lines(connection, self._header, self._path)

    def _raw_rows(self) -> Iterator[pa.RecordBatch]:
        """The same reader passes over the same lines, so an index means the same row."""
        scan = self._scan(self._with_raw_rows, 0, ["c0", *self._names], 3 * csv_layout.MAX_LINE_BYTES + 4)
        # The pass over the file itself reports any error.
        with self._workspace.connect() as connection, suppress(duckdb.Error, pa.ArrowException, OSError):
            yield from connection.sql(f"SELECT c0 {scan}").to_arrow_reader(BATCH_ROWS)

    @cached_property
    def _with_raw_rows(self) -> Path:
        """This is a copy of the rows, each with its own text as an added first field."""
        header, copy = self._header, self._workspace.scratch / "raw.csv"
        with copy.open("w", encoding="utf-8", errors="surrogateescape", newline="") as target:
            for rows in _split_body(self._path, header, header.line):
                quoted = (row.replace('"', '""') for row in rows)
                target.write("".join(map('"{}"{}{}\n'.format, quoted, repeat(header.delimiter), rows)))
        return copy


def _ragged_lines(connection: duckdb.DuckDBPyConnection, header: Header, path: Path) -> list[Rejected]:
    """Return the lines with too few or too many fields. Any other fault may spoil the whole file, and is raised."""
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
        if "COLUMNS" not in kind or len(rejects) >= _MAX_REJECTS or csv_layout.ends_inside(path, raw):
            raise DataError(f"line {line} {remedy}.", values=f"{text.strip()!r:.80}")
        lines[line] = Rejected(f"line {line}", raw, f"it {remedy}")
    return list(lines.values())


class CsvDecoder:
    """This joins the messages that have one header into a file, so that they give the rows that a file would."""

    def __init__(self, config: SourceConfig, roles: ColumnRoles) -> None:
        self._delimiter, self._key = config.delimiter or ",", roles.key
        self._config = config.model_copy(update={"delimiter": self._delimiter})

    def __call__(self, messages: Messages) -> DecodedMessages:
        indexes, texts, problems = messages.texts()
        return DecodedMessages(
            partial(self._rows, dict(zip(indexes.tolist(), texts.to_pylist(), strict=True))), problems, True
        )

    def _rows(self, texts: dict[int, str], known: Known, problems: Problems) -> list[Decoded]:
        by_header: dict[str, dict[int, str]] = {}
        for index, text in texts.items():
            try:
                header, *lines = self._lines(text, known)
            except DataError as error:
                problems[index] = str(error).rstrip(".")
            else:
                by_header.setdefault(header, {})[index] = "".join(f"{index}{self._delimiter}{line}\n" for line in lines)
        return [
            (rows[_INDEX].cast(pa.int64()).to_numpy(), rows.drop_columns(_INDEX))
            for header, bodies in by_header.items()
            for _, rows in bisect(np.array(list(bodies)), partial(self._read, header, [*bodies.values()]), problems)
        ]

    def _lines(self, text: str, known: Known) -> list[str]:
        """Return the header and then the rows. A message that has no header has the source's `columns`, in order."""
        stream = io.StringIO(text.removeprefix("\ufeff"), newline="")
        lines = [line for some in csv_layout.split_rows(stream, self._delimiter, 1) for line in some if line]
        first = {fold(name) for line in lines[:1] for name in line.split(self._delimiter)}
        declared = list(self._config.columns)
        # One value can look like a column's name, as the country `ID` does. Two at once seldom do.
        if declared:
            return lines if first.issuperset(map(fold, declared[:2])) else [self._delimiter.join(declared), *lines]
        if first.isdisjoint([*known, *map(fold, self._key)]):
            raise DataError("it has no header. List its columns in order under the source's `columns`.")
        return lines

    def _read(self, header: str, bodies: list[str], run: slice) -> pa.Table:
        content = "".join([f"{_INDEX}{self._delimiter}{header}\n", *bodies[run]]).encode()
        with as_file(content) as path, open_csv(path, self._config, {_INDEX: None}, shared_workspace()) as rows:
            table = pa.Table.from_batches(rows.batches(), rows.schema)
            if unreadable := rows.unreadable():
                raise DecodeError(unreadable[0].reason)
            return table
