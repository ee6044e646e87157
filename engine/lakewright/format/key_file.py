"""A key file holds some columns of one base file, with a hash table over the record keys, usable in place.

    parts | directory | entries | a sum for each block | footer, as JSON | u32 its size | u32 CRC-32 of both | magic

A part has the columns of some consecutive rows. A bucket of the directory is two u32: where its entries begin, and a
filter in which each of its keys sets two bits. An entry is a u32: a row's number below some bits of its key's hash.
All is little-endian. A look-up touches few blocks, and checks each against the sum of its 64-bit words.
"""

import json
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakewright.execution.batches import Positions, as_mask, offsets_and_bytes
from lakewright.execution.hashing import Hashes, hash_text
from lakewright.format.avro_binary import Bytes, from_lengths, spans
from lakewright.format.log_file import ReadRange

BLOCK_BYTES = 2**16
MOST_ROWS = 2**26

# Gives the whole file, of which only the bytes from each start to its end need be there.
Load = Callable[[Positions, Positions], Bytes]

_MAGIC = b"LWKEYS01"
_END = struct.Struct("<II8s")
_TAIL_GUESS = 2**15
_ROW_BITS = np.uint32(MOST_ROWS - 1)
_NOWHERE = -1
_STEP = 2**16
_SHORT_TEXT = 64


class _Place(NamedTuple):
    """This locates a column in a part. Values of one width have no offsets, and those with no null no validity."""

    values: int
    width: int
    offsets: int
    validity: int


def block_sums(blocks: Bytes) -> NDArray[np.uint64]:
    return np.asarray(blocks.view(np.uint64).reshape(-1, BLOCK_BYTES // 8).sum(axis=1))


def _buckets(hashes: Hashes, bits: int) -> Positions:
    return (hashes >> np.uint64(64 - bits)).view(np.int64)


def _filter_bits(hashes: Hashes) -> NDArray[np.uint32]:
    high, one, place = (hashes >> np.uint64(32)).astype(np.uint32), np.uint32(1), np.uint32(31)
    return np.asarray(one << (high & place) | one << (high >> np.uint32(5) & place))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.binary())


class KeyFileEncoder:
    """This takes a base file's rows in order. The first column is the record key."""

    def __init__(self, sink: pa.NativeFile) -> None:
        self._sink = sink
        self._sums: list[NDArray[np.uint64]] = []
        self._size = 0
        self._hashes: list[Hashes] = []
        self._places: list[list[_Place]] = []

    def add_part(self, rows: pa.Table) -> None:
        pending: list[Bytes] = []

        def put(*arrays: NDArray[np.generic]) -> int:
            start = self._size + sum(map(len, pending))
            pending.extend(array.view(np.uint8) for array in arrays)
            return start

        self._places.append([_put_column(column, put) for column in rows.columns])
        self._hashes.append(hash_text(rows.column(0)))
        self._write(pending)

    def finish(self, subject: str) -> None:
        """`subject` says what it was made from, which a reader must know."""
        counts = list(map(len, self._hashes))
        packed = np.concatenate([np.empty(0, np.uint64), *self._hashes])
        self._hashes.clear()
        packed &= ~np.uint64(_ROW_BITS)
        for start in range(0, len(packed), _STEP):
            packed[start : start + _STEP] |= np.arange(start, min(start + _STEP, len(packed)), dtype=np.uint64)
        packed.sort()
        bits = max(1, (len(packed) // 4).bit_length())
        directory = self._size
        self._write([_directory(packed, bits).ravel().view(np.uint8)])
        entries = self._size
        self._write([packed.astype(np.uint32).view(np.uint8)])
        layout = {"rows": counts, "places": self._places, "bits": bits, "directory": directory, "entries": entries}
        footer = json.dumps({"subject": subject, "blocks": self._size // BLOCK_BYTES, **layout}).encode()
        tail = np.concatenate(self._sums).tobytes() + footer
        self._sink.write(tail + _END.pack(len(tail), zlib.crc32(tail), _MAGIC))

    def _write(self, pieces: Sequence[Bytes]) -> None:
        blocks = np.concatenate([*pieces, np.zeros(-sum(map(len, pieces)) % BLOCK_BYTES, np.uint8)])
        self._sums.append(block_sums(blocks))
        self._sink.write(pa.py_buffer(blocks))
        self._size += len(blocks)


def _put_column(column: pa.ChunkedArray, put: Callable[..., int]) -> _Place:
    validity = put(as_mask(column.is_valid())) if column.null_count else _NOWHERE
    column = column.cast(pa.int8()) if column.type == pa.bool_() else column
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    if not _is_text(column.type):
        width = column.type.byte_width
        values = (np.frombuffer(each.buffers()[1], np.uint8, len(each) * width, each.offset * width) for each in chunks)
        return _Place(put(*values), width, _NOWHERE, validity)
    offsets, texts = zip(*map(offsets_and_bytes, chunks), strict=True)
    lengths = np.concatenate([np.diff(each) for each in offsets])
    if lengths.min() == lengths.max():
        return _Place(put(*texts), int(lengths[0]), _NOWHERE, validity)
    return _Place(put(*texts), 0, put(np.zeros(1, np.uint32), np.cumsum(lengths, dtype=np.uint32)), validity)


def _directory(packed: Hashes, bits: int) -> NDArray[np.uint32]:
    directory = np.zeros((2**bits + 1, 2), np.uint32)
    for start in range(0, len(packed), _STEP):
        some = packed[start : start + _STEP]
        buckets = _buckets(some, bits)
        firsts = np.flatnonzero(np.diff(buckets, prepend=-1))
        used = buckets[firsts]
        directory[:, 1][used] |= np.bitwise_or.reduceat(_filter_bits(some), firsts)
        directory[1:, 0][used] += np.diff(firsts, append=len(some)).astype(np.uint32)
    directory[:, 0] = np.cumsum(directory[:, 0], dtype=np.uint32)
    return directory


class LookupKeys:
    """These keys are ready to be looked up in many files. In the order of their hashes, they cross each once."""

    def __init__(self, keys: pa.Array, hashes: Hashes) -> None:
        self.keys = keys
        self.order = np.argsort(hashes)
        self.hashes = hashes[self.order]
        self.filter_bits = _filter_bits(self.hashes)


class KeyFile:
    """This looks keys up in a key file. One that is unfinished, damaged or of another subject raises ValueError."""

    def __init__(self, read: ReadRange, size: int, subject: str) -> None:
        tail = read(max(0, size - _TAIL_GUESS), min(size, _TAIL_GUESS)).to_pybytes()
        length, crc32, magic = _END.unpack(tail[-_END.size :].rjust(_END.size))
        if magic != _MAGIC or length > size - _END.size:
            raise ValueError("it is unfinished")
        start = size - _END.size - length
        tail = tail[-_END.size - length : -_END.size] if size - start <= len(tail) else read(start, length).to_pybytes()
        blocks = start // BLOCK_BYTES
        if zlib.crc32(tail) != crc32 or (footer := json.loads(tail[8 * blocks :]))["blocks"] * BLOCK_BYTES != start:
            raise ValueError("its footer is damaged")
        if footer["subject"] != subject:
            raise ValueError("it was made from another file")
        self.places = np.array(footer["places"], np.int64).transpose(1, 2, 0)  # by column, field of `_Place`, and part
        self.first_rows = np.cumsum([0, *footer["rows"][:-1]])
        self.sums = np.frombuffer(tail, np.uint64, blocks)
        self.bits, self.directory, self.entries = footer["bits"], footer["directory"], footer["entries"]

    def find(self, load: Load, sought: LookupKeys) -> tuple[Positions, Positions]:
        """Return the rows that hold one of the keys, in order, and for each the position of its key."""
        rows, positions = self._candidates(load, sought)
        if not len(rows):
            return rows, positions
        equal = as_mask(pc.equal(self.take(load, 0, pa.string(), rows), sought.keys.take(positions)).fill_null(False))
        return rows[equal], positions[equal]

    def take(self, load: Load, column: int, kind: pa.DataType, rows: Positions) -> pa.Array:
        """Return a column's values in at least one row. `rows` ascend."""
        parts = np.searchsorted(self.first_rows, rows, "right") - 1
        rows = rows - self.first_rows[parts]
        values, width, offsets, validity = self.places[column][:, parts]
        starts = values + rows * width
        ends = starts + width
        if len(uneven := np.flatnonzero(offsets != _NOWHERE)):
            bounds = _items(load, offsets[uneven] + 4 * rows[uneven], 8).view(np.uint32)
            starts[uneven] += bounds[0::2]
            ends[uneven] += bounds[1::2]
        if _is_text(kind):
            found = _texts(load, starts, ends).view(kind)
        else:
            stored = pa.int8() if kind == pa.bool_() else kind
            content = pa.py_buffer(_items(load, starts, stored.byte_width))
            found = pa.Array.from_buffers(stored, len(rows), [None, content]).cast(kind)
        if len(nullable := np.flatnonzero(validity != _NOWHERE)):
            valid = np.ones(len(rows), np.bool_)
            valid[nullable] = _items(load, validity[nullable] + rows[nullable], 1)
            return pc.if_else(valid, found, None)
        return found

    def _candidates(self, load: Load, sought: LookupKeys) -> tuple[Positions, Positions]:
        if not len(buckets := _buckets(sought.hashes, self.bits)):
            return buckets, buckets
        at = self.directory + 8 * buckets
        directory = load(at, at + 12)[self.directory :][: 8 * (2**self.bits + 1)].view(np.uint32)
        filters = (directory.view(np.uint64).take(buckets) >> np.uint64(32)).astype(np.uint32)
        in_filter = np.flatnonzero(filters & sought.filter_bits == sought.filter_bits)
        if not len(in_filter):
            return in_filter, in_filter
        firsts, lasts = (directory.take(2 * buckets[in_filter] + step).astype(np.int64) for step in (0, 2))
        counts = lasts - firsts
        owners = np.repeat(in_filter, counts)
        numbers = np.arange(len(owners)) + np.repeat(lasts - np.cumsum(counts), counts)
        content = load(self.entries + 4 * firsts, self.entries + 4 * lasts)[self.entries : len(self.sums) * BLOCK_BYTES]
        entries = content.view(np.uint32).take(numbers)
        same_hash = np.flatnonzero(entries ^ sought.hashes.take(owners).astype(np.uint32) <= _ROW_BITS)
        pairs = np.sort((entries[same_hash] & _ROW_BITS).astype(np.int64) << 32 | sought.order[owners[same_hash]])
        return pairs >> 32, pairs & 2**32 - 1


def _items(load: Load, starts: Positions, width: int) -> Bytes:
    return _gather(load(starts, starts + width), starts, width)


def _gather(content: Bytes, starts: Positions, width: int) -> Bytes:
    return np.ndarray((len(content) - width + 1,), f"V{width}", content, strides=(1,))[starts].view(np.uint8)


def _texts(load: Load, starts: Positions, ends: Positions) -> pa.Array:
    content, lengths = load(starts, ends), ends - starts
    if 0 < (longest := lengths.max()) <= _SHORT_TEXT:
        # Equal windows are quick to gather. What one has beyond its value is dropped, so it need not be loaded.
        windows = _gather(content, starts, longest)
        is_even = lengths.min() == longest
        return from_lengths(lengths, windows if is_even else windows[(np.arange(longest) < lengths[:, None]).ravel()])
    is_new = np.diff(starts, prepend=-1) + np.diff(ends, prepend=-1) > 0  # two keys may have one candidate
    return spans(content, starts[is_new], ends[is_new]).take(np.cumsum(is_new) - 1)
