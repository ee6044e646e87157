"""This module hashes text to 64 bits, to find keys and spread them over shards. Equal hashes only make keys candidates.

Key files store it, so it must never change.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakewright.execution.batches import Positions, as_mask, flat, offsets_and_bytes

Hashes = NDArray[np.uint64]

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], dtype=np.uint64)
# So many values, and what is computed of them, stay in the processor's cache.
_STEP = 2**15
_MOST_PROBES = 64


def hash_text(column: pa.Array | pa.ChunkedArray) -> Hashes:
    """Mix in eight bytes of every value at a time. The column is `string`."""
    hashes, done = np.empty(len(column), np.uint64), 0
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        for start in range(0, len(chunk), _STEP):
            offsets, data = offsets_and_bytes(chunk.slice(start, _STEP))
            lengths = np.diff(offsets)
            is_even = 8 <= lengths[0] == lengths.min() == lengths.max()
            some = hashes[done : done + len(lengths)]
            some[:] = _of_one_length(data, int(lengths[0])) if is_even else _of_any_lengths(data, offsets, lengths)
            done += len(lengths)
    return hashes


def _mix(running: Hashes, words: Hashes) -> None:
    running ^= words
    running *= _MULTIPLIER
    running ^= running >> np.uint64(29)


def _of_one_length(data: NDArray[np.uint8], length: int) -> Hashes:
    running = np.full(len(data) // length, length, np.uint64)
    for at in range(0, length, 8):
        start = min(at, length - 8)  # the last word reaches back, and is shifted
        words: Hashes = np.ndarray(running.shape, np.uint64, data, start, (length,))
        _mix(running, words >> np.uint64(8 * (at - start)) if at > start else words)
    return running


def _of_any_lengths(data: NDArray[np.uint8], offsets: Positions, lengths: Positions) -> Hashes:
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    words: Hashes = np.ndarray((len(padded) - 7,), np.uint64, padded, strides=(1,))
    at, left = (offsets[:-1] - offsets[0]).astype(np.int64), lengths.astype(np.int64)
    rows, running = np.arange(len(left)), left.astype(np.uint64)
    hashes = np.empty(len(left), np.uint64)
    while len(rows):
        shortest = left.min()
        _mix(running, words[at] if shortest >= 8 else words[at] & _LOW_BYTES.take(left, mode="clip"))
        at += 8
        left -= 8
        if shortest <= 8:
            hashes[rows] = running
            more = np.flatnonzero(left > 0)
            rows, running, at, left = rows[more], running[more], at[more], left[more]
    return hashes


class KeyFinder:
    """This finds distinct keys among many others. Arrow's `index_in` would build its hash table anew for each batch."""

    def __init__(self, keys: pa.Array) -> None:
        self.keys, self.hashes = keys, hash_text(keys)
        bits = (6 * len(keys) + 1).bit_length()
        self._shift = np.uint64(64 - bits)
        # Open addressing. `_taken` is small enough for the processor's cache, and rules most other keys out.
        self._slots = np.full(2**bits + _MOST_PROBES, -1, np.int32)
        self._collides = not self._fill_slots()
        self._taken = self._slots >= 0

    def find(self, column: pa.Array | pa.ChunkedArray, hashes: Hashes | None = None) -> tuple[Positions, Positions]:
        """Return the rows of `column` that hold one of the keys, and for each the position of its key."""
        column = flat(column)
        if self._collides or column.null_count:
            found = pc.index_in(column, value_set=self.keys)
            return np.flatnonzero(as_mask(found.is_valid())), found.drop_null().to_numpy()
        rows, positions = self._with_equal_hashes(hash_text(column) if hashes is None else hashes)
        if len(rows):
            equal = pc.equal(column.take(rows), self.keys.take(positions))
            if equal.false_count:
                return rows[as_mask(equal)], positions[as_mask(equal)]
        return rows, positions

    def _fill_slots(self) -> bool:
        """Return False if two keys have one hash, or crowd each other as no chance would have it."""
        waiting, slots = np.arange(len(self.hashes), dtype=np.int32), (self.hashes >> self._shift).view(np.int64)
        for _ in range(_MOST_PROBES):
            if not len(waiting):
                return True
            free = self._slots[slots] < 0
            self._slots[slots[free]] = waiting[free]
            holders = self._slots[slots]
            left = np.flatnonzero(holders != waiting)
            waiting, slots = waiting[left], slots[left] + 1
            if (self.hashes[holders[left]] == self.hashes[waiting]).any():
                break
        return False

    def _with_equal_hashes(self, hashes: Hashes) -> tuple[Positions, Positions]:
        slots = (hashes >> self._shift).view(np.int64)
        rows = np.flatnonzero(self._taken.take(slots))
        slots, hashes = slots.take(rows), hashes.take(rows)
        found, seeking = np.full(len(rows), -1, np.int32), np.arange(len(rows))
        while len(seeking):
            holders = self._slots.take(slots)
            is_equal = self.hashes.take(holders) == hashes
            found[seeking] = np.where(is_equal, holders, -1)
            slots += 1
            left = np.flatnonzero(~is_equal & self._taken.take(slots))
            seeking, slots, hashes = seeking.take(left), slots.take(left), hashes.take(left)
        matched = np.flatnonzero(found >= 0)
        return rows.take(matched), found.take(matched)
