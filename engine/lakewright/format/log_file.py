"""Log files: blocks end to end, each framed with big-endian integers.

    "#HUDI#" | i64 N | i32 version | i32 type | header | i64 size | content | footer | i64 N + 6

N counts the bytes after it. A header or footer is an i32 count, then i32 key, i32 length and text for each entry.
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import pyarrow as pa

_MAGIC = b"#HUDI#"
_FORMAT_VERSION = 1


class BlockType(IntEnum):
    COMMAND = 0
    DELETE = 1
    CORRUPT = 2
    AVRO = 3
    HFILE = 4
    PARQUET = 5
    CDC = 6


class Header(IntEnum):
    INSTANT = 0
    SCHEMA = 2


@dataclass(frozen=True, slots=True)
class LogBlock:
    type: BlockType
    header: Mapping[int, str]
    content: pa.Buffer


def write_block(sink: pa.NativeFile, block: LogBlock) -> None:
    head = struct.pack(">iii", _FORMAT_VERSION, block.type, len(block.header))
    for key, text in block.header.items():
        value = text.encode()
        head += struct.pack(">ii", key, len(value)) + value
    head += struct.pack(">q", block.content.size)
    size = len(head) + block.content.size + struct.calcsize(">iq")
    sink.write(_MAGIC + struct.pack(">q", size) + head)
    sink.write(block.content)
    sink.write(struct.pack(">iq", 0, size + len(_MAGIC)))


def read_blocks(source: pa.NativeFile) -> Iterator[LogBlock]:
    """Raise ValueError where the framing is broken. No length is believed beyond the bytes that are there."""
    file = _Cursor(source, source.size())
    while file.left:
        if file.take(len(_MAGIC)).to_pybytes() != _MAGIC:
            raise ValueError("a block does not start with #HUDI#")
        size = file.integer(8)
        block = _Cursor(pa.BufferReader(file.take(size)), size)
        if (version := block.integer(4)) != _FORMAT_VERSION:
            raise ValueError(f"a block has the unknown format version {version}")
        kind = BlockType(block.integer(4))
        header = block.entries()
        content = block.take(block.integer(8))
        block.entries()
        if block.integer(8) != size + len(_MAGIC) or block.left:
            raise ValueError("a block's two lengths disagree")
        yield LogBlock(kind, header, content)


@dataclass
class _Cursor:
    source: pa.NativeFile
    left: int

    def take(self, size: int) -> pa.Buffer:
        if not 0 <= size <= self.left:
            raise ValueError(f"it claims {size} more bytes where {self.left} are left")
        self.left -= size
        return self.source.read_buffer(size)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size).to_pybytes(), "big", signed=True)

    def entries(self) -> dict[int, str]:
        return {self.integer(4): self.take(self.integer(4)).to_pybytes().decode() for _ in range(self.integer(4))}
