"""Avro's binary encoding of plain values, a whole column at a time."""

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
    """Zigzag, then seven bits a byte, with the top bit set on all but the last."""
    zigzag = ((values << 1) ^ (values >> 63)).view(np.uint64)
    shifted = zigzag[:, None] >> np.arange(0, 7 * _LONGEST_VARINT, 7, dtype=np.uint64)
    used = shifted != 0
    used[:, 0] = True
    digits = (shifted & np.uint64(0x7F)).astype(np.uint8) | ((shifted > 0x7F).astype(np.uint8) << 7)
    return _binary(used.sum(axis=1), digits[used])


def long(value: int) -> bytes:
    return bytes(encode_longs(np.array([value]))[0].as_py())


def encode_fixed(values: NDArray[Any]) -> pa.Array:
    """Each row's bytes as they lie in memory."""
    raw = np.ascontiguousarray(values).view(np.uint8).ravel()
    return _binary(np.full(len(values), len(raw) // max(len(values), 1)), raw)


def encode_bytes(values: pa.Array) -> pa.Array:
    raw = values.cast(pa.binary())
    return concatenate(encode_longs(pc.binary_length(raw).to_numpy().astype(np.int64)), raw)


def decode_longs(data: Bytes, at: Longs) -> tuple[Longs, Longs]:
    """The value at each position, and where the next begins. Past the end of `data`, its last byte repeats."""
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
    """A row of `width` bytes for each position."""
    return data.take(at[:, None] + np.arange(width), mode="clip")


def decode_bytes(data: Bytes, at: Longs) -> pa.Array:
    """The values at ascending positions, which the caller has found to lie within `data`."""
    lengths, starts = decode_longs(data, at)
    # Seen as one binary array, the data alternates between values and the gaps between them.
    bounds = np.append(np.column_stack([starts, starts + lengths]), len(data))
    spans = pa.Array.from_buffers(pa.large_binary(), 2 * len(at), [None, pa.py_buffer(bounds), pa.py_buffer(data)])
    return spans.take(np.arange(0, 2 * len(at), 2)).cast(pa.binary())


def _binary(lengths: Longs, raw: Bytes) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.Array.from_buffers(pa.binary(), len(lengths), [None, pa.py_buffer(offsets), pa.py_buffer(raw)])
