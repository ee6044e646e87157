"""This module finds a CSV file's header, its delimiter and the ends of its rows, for which DuckDB cannot be trusted.

Its sniffer answers one ragged row by dropping the rows above it, or by reading whole lines as one column. We know which
columns to expect, and look for them. Its reader drops rows with no error where line ends are irregular.
"""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator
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
MAX_LINE_BYTES = 16 * 2**20
UNCLOSED_QUOTE = 'has a quote that is not closed. Inside quotes, write a quote as ""'
TOO_LONG = f"is longer than {MAX_LINE_BYTES // 2**20} MiB, or has a quote that is not closed"

_BLOCK = 2**20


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
        delimiter = re.escape(self.delimiter)
        name = f'(?:"[^"]*"|[^"{delimiter}]*)'
        pattern = f"{name}(?:{delimiter}{name})*"
        return len(self.top) <= 1 and all(re.fullmatch(pattern, line.rstrip("\r\n")) for line in self.top)


def find_header(path: Path, config: SourceConfig, known: Known) -> Header | None:
    """Return the file's header, or None if the file is empty."""
    with open_text(path) as stream:
        lines = io.StringIO(stream.read(2**17 - 1), newline="").readlines()  # the csv module's longest field
    header = _likeliest_header(lines, config.delimiter or _DELIMITERS, known)
    if header and config.format == "dms":
        return _dms_header(lines, header, config, known, is_dms_load(path.name))
    if header and known and not config.transform and not any(fold(name) in known for name in header.names):
        # What was taken for the header may be a row, whose values must not pass for names in later errors.
        raise DataError(
            f"has no header that names any of the columns {', '.join(known):.300}. Add one, or correct the `key`.",
            values=header.fields,
        )
    return header


def open_text(path: Path) -> TextIO:
    """The file is in UTF-8 by now. Bytes that are not pass through, so that the parser can name their line."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape", newline="")


def _dms_header(lines: list[str], found: Header, config: SourceConfig, known: Known, is_load: bool) -> Header:
    """DMS writes a header only if asked to. Without one, the source's `columns` are the file's, in order."""
    rows = {each: next(filter(any, csv.reader(lines, delimiter=each)), []) for each in config.delimiter or _DELIMITERS}
    delimiter, first = max(rows.items(), key=lambda row: (row[1][:1] in _OPERATIONS, len(row[1])))
    names = [name for name in config.columns if name != DMS_OPERATION]
    has_operation, found_names = first[:1] in _OPERATIONS, set(map(fold, found.names))
    has_names = found_names.issuperset(map(fold, names[:2])) if names else not found_names.isdisjoint(known)
    if has_names and not has_operation:
        return found
    if not names:
        remedy = "List its columns in order under the source's `columns`, or set DMS's AddColumnName."
        raise DataError(f"has no header. {remedy}")
    # A file of changes always begins with the operation. One from before a column was added lacks the last.
    if (has_operation and not is_load) or (len(first) > len(names) and (has_operation or not first[0])):
        names = [DMS_OPERATION, *names]
    space = " " * all(value[:1] == " " for value in first[1:])
    fields = [space + name for name in [*names, *[""] * (len(first) - len(names))]]
    return Header(fields[: len(first)], delimiter, 0, [], missing_names=tuple(fields[len(first) :]))


def _likeliest_header(lines: list[str], delimiters: str, known: Known) -> Header | None:
    """Return the first of the lines that name the most known columns, or of the widest if none names any."""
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


def are_regular(path: Path, delimiter: str) -> bool:
    """Tell, without parsing, that DuckDB will find the end of every row. When unsure, say no.

    It drops rows if the file has several kinds of line end, ends inside quotes, or ends inside a very long line.
    """
    kinds: set[str] = set()
    may_end_in_quotes, unended_bytes = False, 0
    before_a_field = tuple(f"{start}{space}".encode() for start in (delimiter, "\r", "\n") for space in ("", " "))
    with path.open("rb") as stream:
        while len(kinds) < 2 and (block := stream.read(_BLOCK) + stream.readline(_BLOCK)):
            ends = _line_end_kinds(block)
            kinds |= ends
            unended_bytes = 0 if ends else unended_bytes + len(block)
            # Only doubled quotes can follow one that is never closed, and that one starts a field.
            if block.endswith(b'""', 0, block.rfind(b'"') + 1):
                block = block.replace(b'""', b"")
            if (last := block.rfind(b'"')) >= 0:
                may_end_in_quotes = last < len(codecs.BOM_UTF8) + 2 or block.endswith(before_a_field, 0, last)
    return len(kinds) < 2 and not may_end_in_quotes and unended_bytes < MAX_LINE_BYTES - 2 * _BLOCK


def _line_end_kinds(block: bytes) -> set[str]:
    """Line breaks inside quotes count too."""
    if b"\r" not in block:
        return {"LF"} if b"\n" in block else set()
    pairs = block.count(b"\r\n")
    counts = {"CRLF": pairs, "CR": block.count(b"\r") - pairs, "LF": block.count(b"\n") - pairs}
    return {kind for kind, count in counts.items() if count}


def split_rows(stream: TextIO, delimiter: str, first_line: int) -> Iterator[list[str]]:
    """Yield the rows without their line ends, some at a time. The last list holds what follows the last line end."""
    starts_a_field = rf"(?<![^{re.escape(delimiter)}\r\n])"
    quoted = rf'(?:{starts_a_field}|(?<={starts_a_field} ))"(?:[^"]++|"")*+(?:"|\Z)'
    row = re.compile(rf'((?:[^"\r\n]++|{quoted}|")*+)(?:\r\n?|\n|\Z)')
    rest, line = "", first_line
    while block := stream.read(_BLOCK) + stream.readline(_BLOCK):
        # The added character makes sure that the last row found is the unfinished one.
        *rows, unfinished, _ = row.findall(f"{rest}{block}.")
        yield rows
        rest, line = unfinished[:-1], line + len(rows)
        if len(rest.encode(errors="surrogateescape")) > MAX_LINE_BYTES:
            raise DataError(f"line {line} {TOO_LONG}.")
    if row.findall(f"{rest}\n")[0] != rest:
        raise DataError(f"line {line} {UNCLOSED_QUOTE}.", values=f"{rest!r:.80}")
    yield [rest]


def ends_inside(path: Path, line: bytes) -> bool:
    """Tell whether the file stops in this line, with no line end. If so, its writer may have more to add."""
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - len(line)))
        return stream.read() == line
