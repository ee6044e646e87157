"""Spark's bloom index reads a filter of the record keys, and their range, from a base file's footer."""

import base64
import math
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakewright.execution.batches import flat

TYPE = "SIMPLE"

# A wrong "maybe" for one key in 170,000, until the filter reaches its limit: every read of the file parses it.
_BITS_PER_KEY, _MOST_HASHES, _MOST_BITS = 32, 8, 2**24
_KEYS_AT_ONCE = 2**16
_MURMUR, _MULTIPLIER = 1, np.uint32(0x5BD1E995)

# Java compares text by UTF-16, where U+E000 to U+FFFF come last. So their first bytes are moved past all others.
_LATE, _MOVED = b"\xee\xef", b"\xf5\xf6"
_TO_JAVAS_ORDER, _FROM_JAVAS_ORDER = bytes.maketrans(_LATE, _MOVED), bytes.maketrans(_MOVED, _LATE)


def _encode(hashes: int, bits: NDArray[np.bool_]) -> str:
    head = struct.pack(">iibi", -1, hashes, _MURMUR, len(bits))
    return base64.b64encode(head + np.packbits(bits, bitorder="little").tobytes()).decode()


ALWAYS_MAYBE = _encode(1, np.ones(8, np.bool_))


def footer(keys: Sequence[pa.Array | pa.ChunkedArray]) -> dict[str, str]:
    """Return the footer's entries. With no keys, the filter rules nothing out: the index crashes without one."""
    entries = {"hoodie_bloom_filter_type_code": TYPE, "org.apache.hudi.bloomfilter": ALWAYS_MAYBE}
    if not (count := sum(map(len, keys))):
        return entries
    bits, bounds = np.zeros(_bits(count), np.bool_), list[bytes]()
    hashes = max(1, min(_MOST_HASHES, round(math.log(2) * len(bits) / count)))
    for offsets, data in _pieces(keys):
        for hashed in _murmur_chain(offsets, data, hashes):
            bits[np.abs(hashed.view(np.int32).astype(np.int64)) % len(bits)] = True
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data.translate(_TO_JAVAS_ORDER))]
        bounds += pc.min_max(pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)).as_py().values()
    return entries | {
        "org.apache.hudi.bloomfilter": _encode(hashes, bits),
        "hoodie_min_record_key": min(bounds).translate(_FROM_JAVAS_ORDER).decode(),
        "hoodie_max_record_key": max(bounds).translate(_FROM_JAVAS_ORDER).decode(),
    }


def footer_size(keys: int) -> int:
    return _bits(keys) // 6  # in base64


def _bits(keys: int) -> int:
    return min(_BITS_PER_KEY * keys, _MOST_BITS)


def _pieces(keys: Sequence[pa.Array | pa.ChunkedArray]) -> Iterator[tuple[NDArray[np.int64], bytes]]:
    for column in keys:
        for start in range(0, len(column), _KEYS_AT_ONCE):
            texts = flat(column.slice(start, _KEYS_AT_ONCE)).cast(pa.large_string())
            _, offset_buffer, data = texts.buffers()
            offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, texts.offset * 8)
            yield offsets - offsets[0], data[offsets[0] : offsets[-1]].to_pybytes()


def _murmur_chain(offsets: NDArray[np.int64], data: bytes, count: int) -> Iterator[NDArray[np.uint32]]:
    """Yield MurmurHash 2 of every key, each time seeded with the last. Keys go longest first, to form prefixes."""
    order = np.argsort(-np.diff(offsets), kind="stable")
    starts, lengths = offsets[order], np.diff(offsets)[order]
    padded = np.frombuffer(data + bytes(4), np.int8)
    words: NDArray[np.uint32] = np.ndarray((len(padded) - 3,), "<u4", padded, strides=(1,))
    positions = np.arange(0, lengths[0] - 3, 4)
    mixed = []
    for position, reaching in zip(positions, np.searchsorted(-lengths, -(positions + 4), "right"), strict=True):
        word = words[starts[:reaching] + position] * _MULTIPLIER
        mixed.append((word ^ word >> 24) * _MULTIPLIER)

    left = lengths & 3
    tail = np.zeros(len(starts), np.uint32)
    for number in range(3):  # Hudi takes these from the end, and signed
        byte = padded[starts + lengths - 1 - number].astype(np.int32) << 8 * number
        tail ^= np.where(left > number, byte, 0).astype(np.uint32)
    after_tail = np.where(left > 0, _MULTIPLIER, np.uint32(1))

    hashed, seeds = np.zeros(len(starts), np.uint32), lengths.astype(np.uint32)
    for _ in range(count):
        hashed = hashed ^ seeds
        for word in mixed:
            hashed[: len(word)] *= _MULTIPLIER
            hashed[: len(word)] ^= word
        hashed = (hashed ^ tail) * after_tail
        hashed = (hashed ^ hashed >> 13) * _MULTIPLIER
        hashed ^= hashed >> 15
        yield hashed
