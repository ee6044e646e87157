"""A log file is blocks end to end, each framed with big-endian integers.

    "#HUDI#" | i64 N | i32 version | i32 type | header | i64 size | content | footer | i64 N + 6

N counts the bytes after it. A header or footer is an i32 count, then i32 key, i32 length and text for each entry.
"""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import pyarrow as pa

_MAGIC = b"#HUDI#"
_FORMAT_VERSION = 1
_WINDOW_BYTES = 2**14
_MOST_ENTRIES = 64

# Gives the bytes at a start, of a size.
ReadRange = Callable[[int, int], pa.Buffer]


class BlockType(IntEnum):
    COMMAND, DELETE, CORRUPT, AVRO, HFILE, PARQUET, CDC = range(7)


class Header(IntEnum):
    INSTANT, ROLLED_BACK, SCHEMA, COMMAND, COMPACTED_INSTANTS = range(5)
    IS_PARTIAL = 7


@dataclass(frozen=True, slots=True)
class LogBlock:
    """This describes a block whose framing is sound. Its content, still unread, is `size` bytes from `start`."""

    type: BlockType
    header: Mapping[int, str]
    start: int
    size: int


@dataclass(frozen=True, slots=True)
class Damage:
    """This marks bytes from `start` that are no block. A failed write leaves such, and a later one may append."""

    start: int
    reason: str


def write_block(sink: pa.NativeFile, kind: BlockType, header: Mapping[Header, str], content: pa.Buffer) -> None:
    head = struct.pack(">iii", _FORMAT_VERSION, kind, len(header))
    for key, text in header.items():
        value = text.encode()
        head += struct.pack(">ii", key, len(value)) + value
    head += struct.pack(">q", content.size)
    size = len(head) + content.size + struct.calcsize(">iq")
    sink.write(_MAGIC + struct.pack(">q", size) + head)
    sink.write(content)
    sink.write(struct.pack(">iq", 0, size + len(_MAGIC)))


def find_blocks(read: ReadRange, size: int) -> Iterator[LogBlock | Damage]:
    """Walk a file of `size` bytes. No length is believed beyond the bytes that are there."""
    file = _Cursor(read, size)
    while (start := file.position) < size:
        try:
            yield _next_block(file)
        except ValueError as error:
            yield Damage(start, str(error))
            file.seek_magic(start + 1)


def _next_block(file: "_Cursor") -> LogBlock:
    if file.take(len(_MAGIC)) != _MAGIC:
        raise ValueError("a block does not start with #HUDI#")
    length = file.integer(8)
    end = file.position + length
    if (version := file.integer(4)) != _FORMAT_VERSION:
        raise ValueError(f"a block has the unknown format version {version}")
    kind = BlockType(file.integer(4))
    header = file.entries()
    size = file.integer(8)
    start = file.skip(size)
    file.entries()
    if file.integer(8) != length + len(_MAGIC) or file.position != end:
        raise ValueError("a block's lengths disagree")
    return LogBlock(kind, header, start, size)


class _Cursor:
    def __init__(self, read: ReadRange, size: int) -> None:
        self.position = 0
        self._read, self._size = read, size
        self._window, self._window_start = b"", 0

    def skip(self, size: int) -> int:
        left = self._size - self.position
        if not 0 <= size <= left:
            raise ValueError(f"it claims {size} more bytes where {left} are left")
        self.position += size
        return self.position - size

    def take(self, size: int) -> bytes:
        start = self.skip(size)
        if start < self._window_start or start + size > self._window_start + len(self._window):
            self._window = self._read(start, min(max(size, _WINDOW_BYTES), self._size - start)).to_pybytes()
            self._window_start = start
        return self._window[start - self._window_start : start - self._window_start + size]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "big", signed=True)

    def entries(self) -> dict[int, str]:
        if not 0 <= (count := self.integer(4)) <= _MOST_ENTRIES:
            raise ValueError(f"a header claims {count} entries")
        return {self.integer(4): self.take(self.integer(4)).decode() for _ in range(count)}

    def seek_magic(self, start: int) -> None:
        self.position = start
        while self.position < self._size:
            start = self.position
            if (found := self.take(min(_WINDOW_BYTES, self._size - start)).find(_MAGIC)) >= 0:
                self.position = start + found
                return
            if self.position < self._size:
                self.position -= len(_MAGIC) - 1
