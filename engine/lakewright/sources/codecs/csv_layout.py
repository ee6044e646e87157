"""This module finds a CSV file's header and its delimiter. We know which columns to expect, and look for them."""

import csv
import io
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.schema.names import fold
from lakewright.sources.codecs.csv_blocks import NOT_UTF8
from lakewright.sources.codecs.csv_dialect import Dialect
from lakewright.sources.rows import Known

MAX_LINES_ABOVE_HEADER = 30

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 2**17 - 1  # the csv module's longest field


@dataclass(frozen=True, slots=True)
class Header:
    fields: list[str]
    delimiter: str
    line: int
    top: list[str]  # the file's lines, to the header's last

    @property
    def has_space_after_delimiter(self) -> bool:
        return all(name[:1] == " " for name in self.fields[1:])

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.fields]

    @property
    def size(self) -> int:
        """Count the bytes above the first row, but for a byte-order mark."""
        return len("".join(self.top).encode(errors="surrogateescape"))

    @property
    def line_end(self) -> str:
        last = "".join(self.top[-1:])
        return last[len(last.rstrip("\r\n")) :]


def find_header(path: Path, config: SourceConfig, known: Known) -> Header | None:
    """Return the file's header, or None if the file is empty."""
    header = likeliest_header(read_head(path), config, known)
    if header and known and not config.transform and not any(fold(name) in known for name in header.names):
        # What was taken for the header may be a row, whose values must not pass for names in later errors.
        raise DataError(
            f"has no header that names any of the columns {', '.join(known):.300}. Add one, or correct the `key`.",
            values=header.fields,
        )
    if header and _takes_in_rows(header, config):
        raise DataError(f"its header has a quote that is not closed, or over {_HEAD_CHARACTERS:,} characters.")
    if header and (line := _row_above(header, config, known)):
        raise DataError(f"line {line} looks like a row, but lies above the header. Move it below, or remove it.")
    return header


def _takes_in_rows(header: Header, config: SourceConfig) -> bool:
    """A name may be wrapped, but a later line of it that has a row's width, or no end, comes from a stray quote."""
    is_unclosed = len(list(split_fields([*header.top, ""], header.delimiter, config))) == header.line
    later_lines = (line for name in header.fields for line in name.splitlines()[1:-1])
    has_rows = any(line.count(header.delimiter) >= max(1, len(header.fields) - 1) for line in later_lines)
    return is_unclosed or has_rows or sum(map(len, header.top)) == _HEAD_CHARACTERS


def _row_above(header: Header, config: SourceConfig, known: Known) -> int | None:
    """Sorting a file's lines can put rows above its header, where they would pass for a title."""
    order = list(known)
    places = [(order.index(name), place) for place, name in enumerate(map(fold, header.names)) if name in known]
    _, key = min(places, default=(0, 0))  # the key is the first of the known columns
    above = itertools.islice(split_fields(header.top, header.delimiter, config), header.line - 1)
    for line, fields in enumerate(above, start=1):
        is_full = len(fields) == len(header.fields) > 1 and 2 * sum(map(bool, fields)) > len(fields)
        if is_full and re.fullmatch(r"\S*\d\S*", fields[key].strip()):
            return line
    return None


def split_fields(lines: Iterable[str], delimiter: str, config: SourceConfig) -> Any:
    """Return a `csv.reader` for the few lines among which the header is."""
    dialect = Dialect.of(config, delimiter)
    quote, escape = dialect.quote.decode() or None, dialect.escape.decode() or None
    return csv.reader(lines, delimiter=delimiter, quotechar=quote, escapechar=escape)


def read_head(path: Path) -> list[str]:
    """Return the file's first lines. Bytes that are not UTF-8 pass through, so that their line can be named."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as stream:
        return io.StringIO(stream.read(_HEAD_CHARACTERS), newline="").readlines()


def delimiters_of(config: SourceConfig) -> str:
    return config.delimiter or "".join(each for each in _DELIMITERS if each not in (config.quote, config.escape))


def likeliest_header(lines: list[str], config: SourceConfig, known: Known) -> Header | None:
    """Return the first of the lines that name the most known columns, or of the widest if none names any."""
    headers, delimiters = [], delimiters_of(config)
    for delimiter in delimiters:
        reader = split_fields(lines, delimiter, config)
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
