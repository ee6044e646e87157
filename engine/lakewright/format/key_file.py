"""A key file is a hash table from the fingerprints of one base file's record keys to their rows, usable in place.

    pages | each page's start | a sum for each block | ceiling | footer, as JSON | u32 their size | u32 CRC-32 | magic

A key's hash picks a page, and a bucket in it. A page has a u16 for the start of each bucket and one for the end, and
then its entries. An entry has 7 bytes: a row's number below the low bits of its key's hash. The ceiling is an Arrow
stream with the highest value of each ordering column. All is little-endian. A look-up touches one page for a key, and
checks each block that it touches against the sum of its words.
"""

import json
import struct
import zlib
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lakewright.execution.batches import Positions
from lakewright.execution.hashing import Hashes
from lakewright.format.avro_binary import Bytes
from lakewright.format.log_file import ReadRange

MAGIC = b"LWKEYS02"
BLOCK_BYTES = 2**10
MOST_ROWS = 2**26
# Only these bits of a hash count. With few, tests make most matches false.
HASH_MASK = np.uint64(2**64 - 1)

# This gives the whole file, of which only the bytes from each start to its end need be there.
Load = Callable[[Positions, Positions], Bytes]

_END = struct.Struct("<II8s")
_ENTRY_BYTES, _ENTRY_MASK = 7, np.uint64(2**56 - 1)
_BUCKETS, _ROWS_PER_PAGE = 125, 350
_DIRECTORY_BYTES = 2 * (_BUCKETS + 1)
_HALF, _LOW_HALF = np.uint64(32), np.uint64(2**32 - 1)


def block_sums(blocks: Bytes) -> NDArray[np.uint32]:
    sums = blocks.view(np.uint64).reshape(-1, BLOCK_BYTES // 8).sum(axis=1)
    return np.asarray(sums ^ sums >> _HALF).astype(np.uint32)


def _pages_and_buckets(hashes: Hashes, page_count: int) -> tuple[Positions, Positions]:
    scaled = (hashes >> _HALF) * np.uint64(page_count)
    return (scaled >> _HALF).view(np.int64), ((scaled & _LOW_HALF) * np.uint64(_BUCKETS) >> _HALF).view(np.int64)


def encode(hashes: Hashes, ceiling: pa.Table, subject: str) -> list[Bytes | bytes] | None:
    """Return the key file of a base file's rows, or None if one key has more rows than a page can hold.

    `subject` says what it was made from, which a reader must know.
    """
    hashes, count = hashes & HASH_MASK, len(hashes)
    page_count, row_bits = count // _ROWS_PER_PAGE + 1, np.uint64(count.bit_length())
    pages, buckets = _pages_and_buckets(hashes, page_count)
    buckets += pages * _BUCKETS
    del pages
    directories = np.zeros((page_count, _BUCKETS + 1), np.int64)
    sizes = np.bincount(buckets, minlength=page_count * _BUCKETS).reshape(page_count, _BUCKETS)
    np.cumsum(sizes, axis=1, out=directories[:, 1:])
    if directories[:, -1].max() >= 2**16:
        return None
    rows = np.arange(count, dtype=np.uint64)
    hashes <<= row_bits
    hashes |= rows
    # Sorting numbers that carry their rows is several times as fast as an argsort.
    rows |= buckets.view(np.uint64) << _HALF
    rows.sort()
    entries = _entries(hashes.take((rows & _LOW_HALF).view(np.int64)).view(np.uint8), 8).copy().view(np.uint8)
    firsts = np.concatenate([[0], np.cumsum(directories[:, -1])])
    spans = zip(directories.astype(np.uint16).view(np.uint8), pairwise((firsts * _ENTRY_BYTES).tolist()), strict=True)
    starts = firsts * _ENTRY_BYTES + np.arange(page_count + 1) * _DIRECTORY_BYTES
    # An entry is read as 8 bytes, so at least one follows the last.
    padding = np.zeros(BLOCK_BYTES - starts[-1] % BLOCK_BYTES, np.uint8)
    blocks = np.concatenate([*(part for head, (start, end) in spans for part in (head, entries[start:end])), padding])

    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, ceiling.schema) as writer:
        writer.write_table(ceiling)
    footer = {"subject": subject, "rows": count, "pages": page_count, "blocks": len(blocks) // BLOCK_BYTES}
    footer_bytes = json.dumps(footer).encode()
    arrays = starts.astype(np.uint32).tobytes() + block_sums(blocks).tobytes()
    tail = arrays + stream.getvalue().to_pybytes() + b"\n" + footer_bytes
    return [blocks, tail + _END.pack(len(tail), zlib.crc32(tail), MAGIC)]


def _entries(content: Bytes, stride: int) -> NDArray[np.void]:
    return np.ndarray((len(content) // stride,), f"V{_ENTRY_BYTES}", content, strides=(stride,))


class LookupKeys:
    """These hashes are ready to be looked up in many files. In their order, they cross each file once."""

    def __init__(self, hashes: Hashes) -> None:
        hashes = hashes & HASH_MASK
        self.order = (np.sort(hashes & ~_LOW_HALF | np.arange(len(hashes), dtype=np.uint64)) & _LOW_HALF).view(np.int64)
        self.hashes = hashes.take(self.order)


class KeyFile:
    """This looks hashes up in a key file. One that is unfinished, damaged or of another subject raises ValueError."""

    def __init__(self, read: ReadRange, size: int, subject: str) -> None:
        guess = min(size, size // 128 + 2**12)
        tail = read(size - guess, guess).to_pybytes()
        length, crc32, magic = _END.unpack(tail[-_END.size :].rjust(_END.size))
        if magic != MAGIC or length > size - _END.size:
            raise ValueError("it is unfinished")
        start = size - _END.size - length
        tail = tail[-_END.size - length : -_END.size] if size - start <= len(tail) else read(start, length).to_pybytes()
        arrays, _, footer_bytes = tail.rpartition(b"\n")
        if zlib.crc32(tail) != crc32 or (footer := json.loads(footer_bytes))["blocks"] * BLOCK_BYTES != start:
            raise ValueError("its footer is damaged")
        if footer["subject"] != subject:
            raise ValueError("it was made from another file")
        self.rows: int = footer["rows"]
        self._starts = np.frombuffer(arrays, np.uint32, footer["pages"] + 1).astype(np.int64)
        self.sums = np.frombuffer(arrays, np.uint32, footer["blocks"], 4 * len(self._starts))
        self.ceiling = pa.ipc.open_stream(arrays[4 * (len(self._starts) + len(self.sums)) :]).read_all()

    def find(self, load: Load, sought: LookupKeys) -> tuple[Positions, Positions]:
        """Return the rows whose key has the fingerprint of a sought one, in order, and for each that key's position."""
        pages, buckets = _pages_and_buckets(sought.hashes, len(self._starts) - 1)
        starts = self._starts.take(pages)
        content = load(starts, self._starts[1:].take(pages))
        bounds = _unaligned(content, np.uint32)[starts + 2 * buckets]
        firsts = (bounds & 0xFFFF).astype(np.int64)
        counts = (bounds >> 16) - firsts
        owners = np.repeat(np.arange(len(counts)), counts)
        # Each candidate lies one entry after the last, but for a bucket's first.
        starts += _DIRECTORY_BYTES + _ENTRY_BYTES * (firsts + counts - np.cumsum(counts))
        places = starts.take(owners) + np.arange(0, _ENTRY_BYTES * len(owners), _ENTRY_BYTES)
        row_bits = self.rows.bit_length()
        rows = _unaligned(content, np.uint64)[places] ^ (sought.hashes << np.uint64(row_bits)).take(owners)
        rows &= _ENTRY_MASK
        matches = np.flatnonzero(rows < 2**row_bits)
        pairs = np.sort(rows[matches].view(np.int64) << 32 | sought.order[owners[matches]])
        return pairs >> 32, pairs & 2**32 - 1


def _unaligned(content: Bytes, kind: type[np.uint32 | np.uint64]) -> NDArray[np.uint64]:
    """Return a view with a number at every byte."""
    return np.ndarray((len(content) - np.dtype(kind).itemsize + 1,), kind, content, strides=(1,))
