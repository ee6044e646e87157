"""A 64-bit hash of text, for finding keys and spreading them over shards. Equal hashes only make keys candidates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakewright.execution.batches import Positions, as_mask, flat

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
        shortest = left.min()
        running ^= words[at] if shortest >= 8 else words[at] & _LOW_BYTES.take(left, mode="clip")
        running *= _MULTIPLIER
        running ^= running >> np.uint64(29)
        at += 8
        left -= 8
        if shortest <= 8:
            hashes[rows] = running
            more = left > 0
            rows, running, at, left = rows[more], running[more], at[more], left[more]
    return hashes


class KeyFinder:
    """Finds distinct keys among many others. Arrow's `index_in` would build its hash table anew for each batch."""

    def __init__(self, keys: pa.Array) -> None:
        self._keys = keys
        hashes = hash_text(keys)
        self._order = np.argsort(hashes)
        self._hashes = hashes[self._order]
        self._collides = bool((self._hashes[1:] == self._hashes[:-1]).any())
        # A sieve small enough for the processor's cache turns most strangers away.
        bits = (8 * len(keys) + 1).bit_length()
        self._shift = np.uint64(64 - bits)
        self._sieve = np.zeros(2**bits, np.bool_)
        self._sieve[(hashes >> self._shift).view(np.int64)] = True

    def find(self, column: pa.Array | pa.ChunkedArray) -> tuple[Positions, Positions]:
        """The rows of `column` that hold one of the keys, and for each the position of its key."""
        column = flat(column)
        if self._collides or column.null_count:
            found = pc.index_in(column, value_set=self._keys)
            return np.flatnonzero(as_mask(found.is_valid())), found.drop_null().to_numpy()
        hashes = hash_text(column)
        rows = np.flatnonzero(self._sieve[(hashes >> self._shift).view(np.int64)])
        positions = self._order.take(np.searchsorted(self._hashes, hashes[rows]), mode="clip")
        equal = as_mask(pc.equal(column.take(rows), self._keys.take(positions)))
        return rows[equal], positions[equal]
