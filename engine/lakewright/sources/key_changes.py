"""This module keeps the two halves of a key change in one batch.

Debezium sends one as a delete and an insert, mostly to different partitions. The insert lacks the large values that
did not change, and only the row that the delete removes has them. So a partition waits at one half for the other.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from lakewright.execution.batches import Positions
from lakewright.sources.codecs.debezium.changes import DecodedChanges
from lakewright.sources.codecs.messages import DecodedMessages, grouped


class Half(NamedTuple):
    """This is the delete or the insert of a key change. `time` is when it was sent, in epoch milliseconds."""

    time: int
    position: int
    is_insert: bool
    partition: int
    offset: int


def possible_halves(chunk: DecodedMessages) -> Iterable[tuple[int, int, bool]]:
    """List the deletes, and the inserts that lack a value: each one's index, position, and whether it is an insert."""
    if not isinstance(chunk, DecodedChanges):
        return ()
    ops, positions = chunk.log["op"], chunk.log["position"]
    found = np.flatnonzero(((ops == b"d") | chunk.incomplete_inserts()) & (positions > 0))
    return zip(found.tolist(), positions[found].tolist(), (ops[found] == b"c").tolist(), strict=True)


def whole_inserts(chunk: DecodedMessages) -> Positions:
    """Return the positions of the inserts that need no other row."""
    if not isinstance(chunk, DecodedChanges):
        return np.zeros(0, np.int64)
    return np.asarray(chunk.log["position"][(chunk.log["op"] == b"c") & ~chunk.incomplete_inserts()])


def mark_key_changes(
    chunk: DecodedChanges, partitions: Positions, halves: Sequence[Half], changes_key: Callable[[int], bool]
) -> None:
    """Mark the inserts of each transaction that is seen to change keys. A batch may end before its deletes."""
    log, inserts = chunk.log, np.flatnonzero(chunk.log["op"] == b"c")
    last_inserts = (int(inserts[places[-1]]) for _, places in grouped(partitions[inserts]))
    is_known = np.isin(log["position"], [half.position for half in halves])
    is_known[list(filter(changes_key, last_inserts))] = True
    log["changes_key"][inserts] |= np.isin(log["transaction"][inserts], log["transaction"][is_known])


def find_stops(halves: Sequence[Half], settled: Set[int], horizon: float) -> Mapping[int, Half]:
    """Return the first half in each partition that the batch must stop before.

    All that was sent before `horizon` has been read, so an older half that is alone waits for nothing.
    """
    read = {(half.position, half.is_insert) for half in halves}
    unsettled = (half for half in halves if half.position not in settled)
    bound = [half for half in unsettled if half.time >= horizon or (half.position, not half.is_insert) in read]
    stops: dict[int, Half] = {}
    while True:
        bound = [half for half in bound if half.partition not in stops or half.offset < stops[half.partition].offset]
        taken = {(half.position, half.is_insert) for half in bound}
        if not (alone := [half for half in bound if (half.position, not half.is_insert) not in taken]):
            return stops
        stops |= {half.partition: half for half in sorted(alone, key=lambda half: -half.offset)}
