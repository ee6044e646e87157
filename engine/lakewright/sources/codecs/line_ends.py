"""One kind of line end for a CSV file. Given several, DuckDB fails, or drops rows with no error."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

_BLOCK = 2**20


def mixes_line_ends(path: Path) -> bool:
    """Line breaks inside quotes count too."""
    kinds: set[str] = set()
    with path.open("rb") as stream:
        while len(kinds) < 2 and (block := stream.read(_BLOCK) + stream.readline(_BLOCK)):
            if b"\r" in block:
                pairs = block.count(b"\r\n")
                counts = {"CRLF": pairs, "CR": block.count(b"\r") - pairs, "LF": block.count(b"\n") - pairs}
                kinds.update(kind for kind, count in counts.items() if count)
            elif b"\n" in block:
                kinds.add("LF")
    return len(kinds) > 1


def split_rows(stream: TextIO, delimiter: str, longest_row: int) -> Iterator[list[str]]:
    """The stream's rows without their line ends, some at a time. The last list is what follows the last line end."""
    starts_a_field = rf"(?<![^{re.escape(delimiter)}\r\n])"
    quoted = rf'(?:{starts_a_field}|(?<={starts_a_field} ))"(?:[^"]++|"")*+(?:"|\Z)'
    row = re.compile(rf'((?:[^"\r\n]++|{quoted}|")*+)(?:\r\n?|\n|\Z)')
    rest = ""
    while block := stream.read(_BLOCK) + stream.readline(_BLOCK):
        # The added character makes sure that the last row found is the unfinished one.
        *rows, unfinished, _ = row.findall(f"{rest}{block}.")
        yield rows
        rest = unfinished[:-1]
        if len(rest) > longest_row:
            break  # the parser refuses this row, and so the file
    yield [rest]


def with_line_feeds(stream: TextIO, delimiter: str, longest_row: int) -> Iterator[str]:
    """The stream's text, with each row ended by LF. What is inside quotes stays as it is."""
    for number, rows in enumerate(filter(None, split_rows(stream, delimiter, longest_row))):
        yield "\n" * bool(number) + "\n".join(rows)


def ends_inside(path: Path, line: bytes) -> bool:
    """Whether the file stops in this line, with no line end: its writer may have more to add."""
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - len(line)))
        return stream.read() == line
