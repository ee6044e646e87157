"""This module defines what a message decoder takes and gives, some thousands of messages at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.sources.rows import Known

MAX_MESSAGE_BYTES = 16 * 2**20

# Finding a bad message by bisecting costs milliseconds, so there must be an end to it.
_MOST_BAD_MESSAGES = 1_000

_Result = TypeVar("_Result")

# Why a message gives no row, by its index in the chunk.
Problems = dict[int, str]
# Rows with the same columns, and the index of each one's message.
Decoded = tuple[Positions, pa.Table]


class DecodeError(ValueError):
    """A message cannot be decoded. The text quotes none of its values."""


def reason_for(error: Exception) -> str:
    """Say why a message cannot be decoded. Arrow's own errors quote the value, so their text is not used."""
    return f"{error!s:.300}" if isinstance(error, DecodeError) else "a value does not fit its type"


class PackedValues:
    """This keeps decoded messages compressed, since only those that are set aside are needed again."""

    def __init__(self, values: pa.Array) -> None:
        *self._layout, data = values.buffers()
        self.nbytes, self._size = values.nbytes, data.size
        self._type, self._count, self._offset = values.type, len(values), values.offset
        self._packed = pa.compress(data, "lz4_raw", asbytes=True)

    def __len__(self) -> int:
        return int(self._count)

    def __getitem__(self, index: int) -> pa.Scalar:
        return self._values[index]

    @cached_property
    def _values(self) -> pa.Array:
        data = pa.decompress(self._packed, self._size, "lz4_raw")
        return pa.Array.from_buffers(self._type, self._count, [*self._layout, data], offset=self._offset)


@dataclass(frozen=True, slots=True)
class Messages:
    """This holds raw messages, in order within each partition. A tombstone's value is null."""

    values: pa.Array  # once a topic's messages of Debezium are decoded, `PackedValues` take its place
    partitions: Positions
    offsets: Positions
    # A message's key, by its index. The answer holds only while the chunk is being decoded.
    key: Callable[[int], bytes | None]
    # The tombstones that do not follow another message at once, with their keys.
    lone_tombstones: dict[int, bytes] = field(default_factory=dict)

    def with_values(self) -> tuple[Positions, Problems]:
        """Return the indexes of the messages that have a value, but for those that are too large."""
        sizes = pc.binary_length(self.values).fill_null(-1).to_numpy()
        too_large, limit = np.flatnonzero(sizes > MAX_MESSAGE_BYTES).tolist(), MAX_MESSAGE_BYTES // 2**20
        problems = {index: f"it has {sizes[index]:,} bytes, and the limit is {limit} MiB" for index in too_large}
        return np.flatnonzero((sizes >= 0) & (sizes <= MAX_MESSAGE_BYTES)), problems

    def texts(self) -> tuple[Positions, pa.Array, Problems]:
        indexes, problems = self.with_values()
        return *as_text(take_values(self.values, indexes), indexes, problems), problems


@dataclass(frozen=True, slots=True)
class DecodedMessages:
    """This holds decoded messages. `rows` takes the declared types, and adds to the problems that it is given."""

    rows: Callable[[Known, Problems], list[Decoded]]
    problems: Problems
    is_text: bool = False
    positions: Positions | None = None  # in the log, of messages that tell theirs with no regard to earlier ones


# A message that cannot be decoded is among the chunk's problems, and raises no error.
MessageDecoder = Callable[[Messages], DecodedMessages]


def take_values(values: pa.Array, indexes: Positions) -> pa.Array:
    """Take the values at ascending `indexes`. Nothing is copied if only empty ones, such as tombstones, go."""
    if len(indexes) == len(values):
        return values
    if len(indexes) and values.type in (pa.large_binary(), pa.large_string()):
        _, offsets, data = values.buffers()
        bounds = np.frombuffer(offsets, np.int64)[values.offset :]
        starts, stops = bounds[indexes], bounds[indexes + 1]
        if np.array_equal(starts[1:], stops[:-1]) and as_mask(values.is_valid())[indexes].all():
            offsets = pa.py_buffer(np.append(starts, stops[-1]))
            return pa.Array.from_buffers(values.type, len(indexes), [None, offsets, data])
    return values.take(indexes)


def refuse(indexes: Positions, bad: Mask | Positions, reason: str | ValueError, problems: Problems) -> None:
    for index in indexes[bad].tolist():
        problems.setdefault(index, reason if isinstance(reason, str) else reason_for(reason))


def as_text(values: pa.Array, indexes: Positions, problems: Problems) -> tuple[Positions, pa.Array]:
    """Return those of the messages that are UTF-8. `values` are the messages of `indexes`."""
    try:
        return indexes, values.cast(pa.large_string())
    except pa.ArrowInvalid:
        # Arrow cannot say which are not. A text that changes when its bad bytes are dropped is one of them.
        good = np.array([raw.decode(errors="ignore").encode() == raw for raw in values.to_pylist()])
        refuse(indexes, ~good, "it is not UTF-8 text", problems)
        return indexes[good], values.filter(good).cast(pa.large_string())


def bisect(
    indexes: Positions, convert: Callable[[slice], _Result], problems: Problems
) -> Iterator[tuple[Positions, _Result]]:
    """Convert runs of messages, as long as can be. `convert` raises ValueError if a run holds a bad one."""
    waiting, found = [slice(0, len(indexes))] if len(indexes) else [], 0
    while waiting:
        run = waiting.pop()
        try:
            result = convert(run)
        except ValueError as error:
            if (middle := (run.start + run.stop) // 2) > run.start:
                waiting += [slice(middle, run.stop), slice(run.start, middle)]
                continue
            problems[int(indexes[run.start])], found = reason_for(error), found + 1
            if found > _MOST_BAD_MESSAGES:
                raise DataError(
                    f"over {_MOST_BAD_MESSAGES:,} of {len(indexes):,} messages cannot be decoded, so the source has "
                    f"probably changed. Nothing of this batch was written. One of them: {reason_for(error)}"
                ) from None
        else:
            yield indexes[run], result


def grouped(labels: Positions) -> Iterator[tuple[int, Positions]]:
    """Yield each label with the places that have it, in the order of their first places."""
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(labels) else []
    return ((int(labels[places[0]]), places) for places in sorted(groups, key=lambda places: int(places[0])))
