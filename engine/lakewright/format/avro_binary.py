"""This module encodes and decodes Avro's plain values, a whole column at a time."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Longs = NDArray[np.int64]
Bytes = NDArray[np.uint8]

_LONGEST_VARINT = 10


def concatenate(*parts: pa.Array | bytes) -> pa.Array:
    """Join binary columns and constants, row by row."""
    return pc.binary_join_element_wise(*parts, b"")


def encode_longs(values: Longs) -> pa.Array:
    """Encode by zigzag, then seven bits a byte, with the top bit set on all but the last."""
    zigzag = ((values << 1) ^ (values >> 63)).view(np.uint64)
    width = max(1, -(-int(zigzag.max(initial=0)).bit_length() // 7))
    digits, used = np.empty((len(values), width), np.uint8), np.ones((len(values), width), bool)
    lengths = np.ones(len(values), np.uint8)
    for place in range(width - 1):
        more = zigzag > 0x7F
        digits[:, place] = zigzag.astype(np.uint8) | (more.view(np.uint8) << 7)
        used[:, place + 1] = more
        lengths += more
        zigzag >>= np.uint64(7)
    digits[:, -1] = zigzag
    return from_lengths(lengths, digits.ravel() if used.all() else digits[used])


def long(value: int) -> bytes:
    zigzag, digits = (value << 1) ^ (value >> 63), bytearray()
    while zigzag > 0x7F:
        digits.append(zigzag & 0x7F | 0x80)
        zigzag >>= 7
    return bytes([*digits, zigzag])


def encode_fixed(values: NDArray[Any]) -> pa.Array:
    """Return each row's bytes as they lie in memory."""
    raw = np.ascontiguousarray(values).view(np.uint8).ravel()
    return from_lengths(np.full(len(values), len(raw) // max(len(values), 1)), raw)


def encode_bytes(values: pa.Array) -> pa.Array:
    raw = values.cast(pa.binary())
    return concatenate(encode_longs(pc.binary_length(raw).to_numpy().astype(np.int64)), raw)


def decode_longs(data: Bytes, at: Longs) -> tuple[Longs, Longs]:
    """Return the value at each position, and where the next begins. Past its end, `data`'s last byte repeats."""
    digits = data.take(at, mode="clip")
    zigzag, after = (digits & 0x7F).astype(np.uint64), at + 1
    unfinished = np.flatnonzero(digits > 0x7F)
    for shift in range(7, 7 * _LONGEST_VARINT, 7):
        if not len(unfinished):
            break
        digits = data.take(after[unfinished], mode="clip")
        zigzag[unfinished] |= (digits & 0x7F).astype(np.uint64) << np.uint64(shift)
        after[unfinished] += 1
        unfinished = unfinished[digits > 0x7F]
    return (zigzag >> np.uint64(1)).view(np.int64) ^ -(zigzag & np.uint64(1)).view(np.int64), after


def decode_fixed(data: Bytes, at: Longs, width: int) -> Bytes:
    """Return a row of `width` bytes for each position."""
    return data.take(at[:, None] + np.arange(width), mode="clip")


def decode_bytes(data: Bytes, at: Longs) -> pa.Array:
    """Return the values at ascending positions, which the caller has found to lie within `data`."""
    lengths, starts = decode_longs(data, at)
    return spans(data, starts, starts + lengths)


def spans(data: Bytes, starts: NDArray[Any], ends: NDArray[Any]) -> pa.Array:
    """Return the bytes from each start to its end. The spans ascend, and do not overlap."""
    # Seen as one binary array, the data alternates between values and the gaps between them.
    bounds = np.append(np.column_stack([starts, ends]), len(data))
    whole = pa.Array.from_buffers(pa.large_binary(), 2 * len(starts), [None, pa.py_buffer(bounds), pa.py_buffer(data)])
    return whole.take(np.arange(0, 2 * len(starts), 2)).cast(pa.binary())


def from_lengths(lengths: NDArray[Any], raw: Bytes) -> pa.Array:
    """Make a binary column of values that lie end to end in `raw`."""
    if len(raw) >= 2**31:
        raise pa.ArrowCapacityError("a binary column holds less than 2 GiB")
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, dtype=np.int32, out=offsets[1:])
    return pa.Array.from_buffers(pa.binary(), len(lengths), [None, pa.py_buffer(offsets), pa.py_buffer(raw)])
