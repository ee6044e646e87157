"""A file's lines as messages, as Kafka Connect's S3 sink and the console consumers write them.

Each line is a message's value, and `null` is a tombstone. A console consumer may print the time, partition, offset
and key before it, each ended by a tab.
"""

import codecs
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import Positions, as_mask
from lakewright.sources.codecs.messages import MAX_MESSAGE_BYTES, Messages

_LONGEST_LINE = 4 * MAX_MESSAGE_BYTES
_PRINTED_FIELDS = (
    r"^(?:(?:CreateTime|LogAppendTime|Partition|Offset):\d+\t)*(?:null\t|(?P<key>\{[^\t]*\})\t)?(?P<value>(?s:.*))"
)


class Cursor(NamedTuple):
    """A place in a file's unpacked text: how many bytes and line ends come before it."""

    offset: int = 0
    lines: int = 0


class Lines(NamedTuple):
    """Consecutive lines. A message's offset is its line's number."""

    messages: Messages
    start: Cursor
    ends: Positions  # the byte that follows each line, counted from `start`
    lacks_last_line_end: bool

    def cursor_after(self, count: int) -> Cursor:
        """Return the place that follows the first `count` lines."""
        line_ends = count - (self.lacks_last_line_end and count == len(self.ends))
        return Cursor(self.start.offset + int(self.ends[count - 1]), self.start.lines + line_ends)


def read_lines(path: Path, start: Cursor, nbytes: int, partition: int) -> Lines | None:
    """Read whole lines of about `nbytes` in all. Return None at the end of the file."""
    with path.open("rb") as stream:
        stream.seek(start.offset)
        block = stream.read(nbytes - 1) + (rest := stream.readline(_LONGEST_LINE))
    if len(rest) == _LONGEST_LINE:
        raise DataError(f"has a line of over {_LONGEST_LINE // 2**20} MiB. Each line must be one message.")
    if not block:
        return None
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
    if is_open := not block.endswith(b"\n"):
        ends = np.append(ends, len(block))
    text = block.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    values = pc.split_pattern(pa.array([text], pa.large_binary()), "\n").flatten()[: len(ends)]
    keys = pa.nulls(len(values), values.type)
    if b"\t" in text:
        keys, values = pc.extract_regex(values, _PRINTED_FIELDS).flatten()
    is_null = pc.or_(pc.equal(values, b"null"), pc.equal(values, b""))
    values = pc.if_else(is_null, None, values) if is_null.true_count else values
    # A tombstone is lone if it does not follow its own delete, which compaction may have removed.
    repeats_key = np.append(False, as_mask(pc.equal(keys[1:], keys[:-1]).fill_null(False)))
    lone = np.flatnonzero(as_mask(is_null) & as_mask(pc.not_equal(keys, b"").fill_null(False)) & ~repeats_key)
    tombstones = dict(zip(lone.tolist(), keys.take(lone).to_pylist(), strict=True))
    partitions, offsets = np.full(len(ends), partition, np.int64), np.arange(len(ends)) + start.lines + 1
    messages = Messages(values, partitions, offsets, lambda index: keys[index].as_py() or None, tombstones)
    return Lines(messages, start, ends, is_open)


def end_of(path: Path) -> Cursor:
    with path.open("rb") as stream:
        lines = sum(block.count(b"\n") for block in iter(lambda: stream.read(2**20), b""))
        return Cursor(stream.tell(), lines)
