"""The metadata table keeps its records in HFile version 3: cells sorted by key, in blocks.

    data blocks | meta blocks | index of each | file info | trailer of 4,096 bytes

Hudi reads them with a reader of its own or with HBase's, so what we write has all that either needs.
"""

import gzip
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping

from lakewright.format.records import damage_as_value_error

_DATA, _META, _INDEX, _INFO, _TRAILER = b"DATABLK*", b"METABLKc", b"IDXROOT2", b"FILEINF2", b'TRABLK"$'
# Kind, bytes that follow, bytes unpacked, the last block of its kind, checksum type and span, bytes before checksums.
_HEADER = struct.Struct(">8siiqbii")
_CELL = struct.Struct(">iih")
_KEY_END = struct.pack(">bqb", 0, 2**63 - 1, 4)  # no column family, the latest time, a put
_TRAILER_BYTES = 4096
_GZIP, _UNCOMPRESSED = 1, 2
_CHECKSUM_SPAN = 2**14
_BLOCK_BYTES = 2**16
_MOST_BLOCK_BYTES = 2**30
_COMPARATOR = b"org.apache.hudi.io.storage.HoodieHBaseKVComparator"

# Numbers of the trailer's fields.
_INFO_AT, _INDEX_AT, _INDEX_BYTES, _ALL_BYTES, _DATA_BLOCKS, _META_BLOCKS, _CELLS, _LEVELS = range(1, 9)
_FIRST_AT, _LAST_AT, _COMPARED_BY, _CODEC = range(9, 13)

Cell = tuple[bytes, bytes]


def encode_hfile(cells: Iterable[Cell], info: Mapping[str, bytes], meta: Mapping[str, bytes] | None = None) -> bytes:
    """Encode at least one cell. Keys are distinct, and shorter than 32 KiB."""
    file, ordered = _Blocks(), sorted(cells)
    index = [file.add_indexed(_DATA, block, _whole_key(first)) for first, block in _data_blocks(ordered)]
    meta_index = [file.add_indexed(_META, content, name.encode()) for name, content in sorted((meta or {}).items())]
    index_at = file.add(_INDEX, b"".join(index))
    file.add(_INDEX, b"".join(meta_index))
    entries = {
        **info,
        "hfile.LASTKEY": _whole_key(ordered[-1][0]),
        "hfile.AVG_KEY_LEN": struct.pack(">i", sum(len(key) for key, _ in ordered) // len(ordered)),
        "hfile.AVG_VALUE_LEN": struct.pack(">i", sum(len(value) for _, value in ordered) // len(ordered)),
        # Each cell ends with a sequence number, of which none is above zero.
        "KEY_VALUE_VERSION": struct.pack(">i", 1),
        "MAX_MEMSTORE_TS_KEY": bytes(8),
    }
    pairs = ((1, _message([(1, name.encode()), (2, value)])) for name, value in entries.items())
    trailer: dict[int, int | bytes] = {
        _INFO_AT: file.add(_INFO, b"PBUF" + _with_length(_message(pairs))),
        _INDEX_AT: index_at,
        _INDEX_BYTES: sum(map(len, index)),
        _ALL_BYTES: file.unpacked + _TRAILER_BYTES,
        _DATA_BLOCKS: len(index),
        _META_BLOCKS: len(meta_index),
        _CELLS: len(ordered),
        _LEVELS: 1,
        _FIRST_AT: 0,
        _LAST_AT: file.last[_DATA],
        _COMPARED_BY: _COMPARATOR,
        _CODEC: _GZIP,
    }
    end = (_TRAILER + _with_length(_message(trailer.items()))).ljust(_TRAILER_BYTES - 4, b"\0")
    return bytes(file.content) + end + bytes([3, 0, 0, 3])  # the minor version, then the major


class HFile:
    """It is read from end to end, so its index may have any depth. Damage raises ValueError."""

    def __init__(self, content: bytes) -> None:
        trailer = content[-_TRAILER_BYTES:]
        if len(trailer) < _TRAILER_BYTES or not trailer.startswith(_TRAILER) or trailer[-3:] != b"\0\0\3":
            raise ValueError("it does not end as an HFile of version 3 does")
        with damage_as_value_error():
            message = _without_length(trailer.removeprefix(_TRAILER))
            fields = {number: value for number, value in _fields(message) if isinstance(value, int)}
        if (codec := fields.get(_CODEC, _UNCOMPRESSED)) not in (_GZIP, _UNCOMPRESSED):
            raise NotImplementedError(f"an HFile with the compression {codec}, which is not gzip")
        with damage_as_value_error():
            pairs = _fields(_without_length(_decompress_block(content, fields[_INFO_AT], codec).removeprefix(b"PBUF")))
            entries = ([each for _, each in _fields(pair) if isinstance(each, bytes)] for _, pair in pairs)
            self.info = {name.decode(): value for name, value in entries}
        self._content, self._trailer, self._codec = content, fields, codec

    def cells(self) -> Iterator[Cell]:
        at = count = 0
        with damage_as_value_error():
            while at < self._trailer[_INDEX_AT]:
                kind, size, *_ = _HEADER.unpack_from(self._content, at)
                if size < 0:
                    raise ValueError("a block has a negative size")
                if kind == _DATA:
                    for cell in self._cells_of(_decompress_block(self._content, at, self._codec)):
                        count += 1
                        yield cell
                at += _HEADER.size + size
            if count != self._trailer.get(_CELLS, 0):
                raise ValueError(f"it has {count} of its {self._trailer.get(_CELLS, 0)} records")

    def _cells_of(self, block: bytes) -> Iterator[Cell]:
        at = 0
        while at < len(block):
            whole_key, value, key = _CELL.unpack_from(block, at)
            value_at = at + 8 + whole_key
            if not 0 <= key <= whole_key - 2 or not 0 <= value <= len(block) - value_at:
                raise ValueError("a record's lengths do not fit its block")
            yield block[at + _CELL.size : at + _CELL.size + key], block[value_at : value_at + value]
            at = value_at + value
            if "hfile.MAX_TAGS_LEN" in self.info:
                at += 2 + int.from_bytes(block[at : at + 2])
            at += "KEY_VALUE_VERSION" in self.info


class _Blocks:
    def __init__(self) -> None:
        self.content = bytearray()
        self.last: dict[bytes, int] = {}
        self.unpacked = 0

    def add(self, kind: bytes, data: bytes) -> int:
        """Return where the block starts. It has room for checksums, but gzip's own is the one that counts."""
        packed, start = gzip.compress(data, compresslevel=1, mtime=0), len(self.content)
        size = _HEADER.size + len(packed)
        checksums = bytes(4 * -(-size // _CHECKSUM_SPAN))
        sizes = len(packed) + len(checksums), len(data)
        header = _HEADER.pack(kind, *sizes, self.last.get(kind, -1), 0, _CHECKSUM_SPAN, size)
        self.content += header + packed + checksums
        self.last[kind] = start
        self.unpacked += _HEADER.size + len(data)
        return start

    def add_indexed(self, kind: bytes, data: bytes, key: bytes) -> bytes:
        """Return the block's entry for an index."""
        start = self.add(kind, data)
        return struct.pack(">qi", start, len(self.content) - start) + _hadoop_length(len(key)) + key


def _data_blocks(cells: Iterable[Cell]) -> Iterator[tuple[bytes, bytes]]:
    first, block = b"", bytearray()
    for key, value in cells:
        if len(block) >= _BLOCK_BYTES:
            yield first, bytes(block)
            block.clear()
        first, whole = first if block else key, _whole_key(key)
        block += struct.pack(">ii", len(whole), len(value)) + whole + value + b"\0"
    yield first, bytes(block)


def _whole_key(key: bytes) -> bytes:
    return struct.pack(">h", len(key)) + key + _KEY_END


def _decompress_block(content: bytes, at: int, codec: int) -> bytes:
    _, _, size, _, _, _, end = _HEADER.unpack_from(content, at)
    if not 0 <= size <= _MOST_BLOCK_BYTES:
        raise ValueError(f"a block claims {size} bytes, and the limit is 1 GiB")
    data = content[at + _HEADER.size : at + end]
    if codec == _GZIP:
        stream = zlib.decompressobj(wbits=31)
        data = stream.decompress(data, size + 1)
        if not stream.eof:
            raise ValueError("a block's gzip stream does not end with it")
    if len(data) != size:
        raise ValueError(f"a block has {len(data)} of its {size} bytes")
    return data


def _hadoop_length(number: int) -> bytes:
    size = -(-number.bit_length() // 8)
    return bytes([number]) if number < 128 else bytes([144 - size]) + number.to_bytes(size)


# The trailer and the file info are flat messages of Protocol Buffers, with only numbers and bytes.


def _message(fields: Iterable[tuple[int, int | bytes]]) -> bytes:
    return b"".join(
        _varint(key << 3) + _varint(value) if isinstance(value, int) else _varint(key << 3 | 2) + _with_length(value)
        for key, value in fields
    )


def _with_length(content: bytes) -> bytes:
    return _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _fields(message: int | bytes) -> Iterator[tuple[int, int | bytes]]:
    if isinstance(message, int):
        raise ValueError("a number stands where a message should")
    at = 0
    while at < len(message):
        tag, at = _take_varint(message, at)
        number, at = _take_varint(message, at)
        yield tag >> 3, message[at : at + number] if tag & 7 else number
        at += number if tag & 7 else 0


def _without_length(content: bytes) -> bytes:
    size, at = _take_varint(content, 0)
    return content[at : at + size]


def _take_varint(content: bytes, at: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(content[at : at + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, at + count + 1
    raise ValueError("a number has no end")
