"""A 64-bit hash of text, for spreading keys over shards. Equal hashes only make keys candidates."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lakewright.execution.batches import flat

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], dtype=np.uint64)


def hash_text(column: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """Mix in eight bytes of every value at a time. The column is `string`, with no nulls."""
    texts = flat(column)
    if not len(texts):
        return np.empty(0, np.uint64)
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, texts.offset * 4).astype(np.int64)
    padded = np.concatenate([np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], np.zeros(8, np.uint8)])
    words: NDArray[np.uint64] = np.ndarray((len(padded) - 7,), np.uint64, padded, strides=(1,))

    at, left = offsets[:-1] - offsets[0], np.diff(offsets)
    rows, running = np.arange(len(texts)), left.astype(np.uint64)
    hashes = np.empty(len(texts), np.uint64)
    while len(rows):
        running = (running ^ (words[at] & _LOW_BYTES[np.minimum(left, 8)])) * _MULTIPLIER
        running ^= running >> np.uint64(29)
        at, left = at + 8, left - 8
        if not (more := left > 0).all():
            hashes[rows] = running
            rows, running, at, left = rows[more], running[more], at[more], left[more]
    return hashes
