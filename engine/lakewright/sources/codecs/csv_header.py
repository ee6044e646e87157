"""Finds a CSV file's header and delimiter.

DuckDB does not choose them: its sniffer answers one ragged row by dropping the rows above it, or by reading whole lines
as one column. We know which columns to expect, and look for them.
"""

import csv
import io
import itertools
import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.schema.names import fold
from lakewright.sources.codecs.dms import DMS_OPERATION, is_dms_load
from lakewright.sources.rows import Known

MAX_LINES_ABOVE_HEADER = 30
NOT_UTF8 = "is not UTF-8. Set the source's `encoding`, such as cp1252 or utf-16"

_DELIMITERS = ",;\t|"
_OPERATIONS = (["I"], ["U"], ["D"])


@dataclass(frozen=True, slots=True)
class Header:
    fields: list[str]
    delimiter: str
    line: int
    top: list[str]  # the file's lines, to the header's last
    missing_names: tuple[str, ...] = ()  # with no header: the last columns, which the first row lacks
    is_padded: bool = False  # a row may lack the last fields

    @property
    def has_space_after_delimiter(self) -> bool:
        return all(name[:1] == " " for name in self.fields[1:])

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.fields]

    @property
    def is_plain(self) -> bool:
        """Tell whether DuckDB can skip it: it is absent, or is the first line and its quotes enclose whole names."""
        if not self.top:
            return True
        name = f'(?:"[^"]*"|[^"{re.escape(self.delimiter)}]*)'
        pattern = f"{name}(?:{re.escape(self.delimiter)}{name})*"
        return len(self.top) == 1 and bool(re.fullmatch(pattern, self.top[0].rstrip("\r\n")))


def find_header(path: Path, config: SourceConfig, known: Known) -> Header | None:
    """Return the file's header, or None if the file is empty."""
    header = _likeliest_header(path, config.delimiter or _DELIMITERS, known)
    if config.format == "dms":
        header = _dms_header(path, header, config, known)
    elif header and known and not config.transform and not any(fold(name) in known for name in header.names):
        # What was taken for the header may be a row, whose values must not pass for names in later errors.
        raise DataError(
            f"has no header that names any of the columns {', '.join(known):.300}. Add one, or correct the `key`.",
            values=header.fields,
        )
    return header


def open_text(path: Path) -> TextIO:
    """The file is in UTF-8 by now. Bytes that are not pass through, so that the parser can name their line."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape", newline="")


def _top_lines(path: Path) -> list[str]:
    with open_text(path) as stream:
        return io.StringIO(stream.read(2**17 - 1), newline="").readlines()  # the csv module's longest field


def _dms_header(path: Path, found: Header | None, config: SourceConfig, known: Container[str]) -> Header | None:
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
    return Header(fields[: len(first)], delimiter, 0, [], missing_names=tuple(fields[len(first) :]))


def _likeliest_header(path: Path, delimiters: str, known: Container[str]) -> Header | None:
    """Return the first of the lines that name the most known columns, or of the widest if none names any."""
    lines = _top_lines(path)
    headers = []
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter)
        for line, fields in enumerate(itertools.islice(reader, MAX_LINES_ABOVE_HEADER + 1), start=1):
            if any(name.strip() for name in fields):
                headers.append(Header(fields, delimiter, line, lines[: reader.line_num]))

    def rank(header: Header) -> tuple[int, int, int, int]:
        named = len({name for name in map(fold, header.names) if name in known})
        width = sum(map(bool, header.names))
        # A row can hold a column's name, as the country `ID` does, and be wider than the header above it.
        return named, min(width, 2) if named else width, -header.line, len(header.fields)

    if not headers and "".join(lines).strip(f"{delimiters} \t\r\n"):
        raise DataError(f"has no header in its first {MAX_LINES_ABOVE_HEADER} lines.")
    header = max(headers, key=rank, default=None)
    if header and re.search("[\0\udc80-\udcff]", "".join(header.names)):
        raise DataError(f"line {header.line} {NOT_UTF8}.")
    return header
