"""Keeps the two halves of a key change in one batch.

Debezium sends one as a delete and an insert, mostly to different partitions. The insert lacks the large values that
did not change, and only the row that the delete removes has them. So a partition waits at one half for the other.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from lakewright.sources.codecs.messages import Chunk, Messages

_HEADERS = frozenset({"__debezium.newkey", "__debezium.oldkey"})


@dataclass(frozen=True, slots=True, order=True)
class Half:
    """The delete or the insert of a key change. `time` is when it was sent, in epoch milliseconds."""

    time: int
    position: int
    is_insert: bool
    partition: int
    offset: int


def find_halves(messages: Messages, chunk: Chunk, records: Sequence[Any]) -> Iterator[Half]:
    """Find the halves by the headers of the client's `records`. An insert that lacks no value is left out."""
    if chunk.ops is None or chunk.positions is None or chunk.incomplete is None:
        return
    for index in np.flatnonzero((chunk.ops == b"d") | ((chunk.ops == b"c") & chunk.incomplete)).tolist():
        if not _HEADERS.isdisjoint(dict(records[index].headers() or ())):
            place = int(messages.partitions[index]), int(messages.offsets[index])
            yield Half(records[index].timestamp()[1], int(chunk.positions[index]), chunk.ops[index] == b"c", *place)


def complete_inserts(chunks: Iterable[Chunk], positions: Sequence[int]) -> set[int]:
    """Return the positions at which an insert lacks nothing, and so needs no other row."""
    found: set[int] = set()
    for chunk in chunks if positions else ():
        if chunk.positions is not None and chunk.incomplete is not None:
            found.update(np.intersect1d(chunk.positions[(chunk.ops == b"c") & ~chunk.incomplete], positions).tolist())
    return found


def find_stops(halves: Sequence[Half], settled: Set[int], horizon: float) -> Mapping[int, Half]:
    """Return the first half in each partition that the batch must stop before.

    All that was sent before `horizon` has been read, so an older half that is alone waits for nothing.
    """
    read = {(half.position, half.is_insert) for half in halves}
    bound = [
        half
        for half in halves
        if half.position not in settled and (half.time >= horizon or (half.position, not half.is_insert) in read)
    ]
    stops: dict[int, Half] = {}
    while True:
        bound = [half for half in bound if half.partition not in stops or half.offset < stops[half.partition].offset]
        taken = {(half.position, half.is_insert) for half in bound}
        if not (alone := [half for half in bound if (half.position, not half.is_insert) not in taken]):
            return stops
        stops |= {half.partition: half for half in sorted(alone, key=lambda half: -half.offset)}
