"""Finds where the rows of a CSV file end, for the files in which DuckDB would drop rows with no error."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from lakewright.errors import DataError

MAX_LINE_BYTES = 16 * 2**20
UNCLOSED_QUOTE = 'has a quote that is not closed. Inside quotes, write a quote as ""'
TOO_LONG = f"is longer than {MAX_LINE_BYTES // 2**20} MiB, or has a quote that is not closed"

_BLOCK = 2**20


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
