"""This module marks the transactions in which two rows may hold one key for a while, as a deferrable key allows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.sources.codecs.messages import grouped


class OpenTransaction(NamedTuple):
    """A partition's last transaction may go on in the next batch. `start` is the position of its first row there."""

    id: int
    start: int
    inserts: bool
    deletes: bool


def mark_transactions(
    events: np.ndarray, positions: Positions, partitions: Positions, before: Mapping[int, OpenTransaction]
) -> tuple[Positions, dict[int, OpenTransaction]]:
    """Return each event's `TRANSACTION` hint or zero, and the transactions that are then open, by partition."""
    ops, ids, hints = events["op"], _transaction_ids(events), np.zeros(len(events), np.int64)
    is_change = ((ops == b"c") | (ops == b"u") | (ops == b"d")) & (ids != 0) & ~events["is_binlog"]
    inserts, deletes = (is_change & ((ops == op) | events["changes_key"]) for op in (b"c", b"d"))
    places, changes, carried = np.flatnonzero(inserts | deletes), np.flatnonzero(is_change), list(before.values())
    last = {partition: int(ids[changes[some[-1]]]) for partition, some in grouped(partitions[changes])}

    def with_carried(values: np.ndarray, name: str) -> np.ndarray:
        return np.append(values[places], np.array([getattr(each, name) for each in carried], values.dtype))

    distinct, numbers = np.unique(with_carried(ids, "id"), return_inverse=True)

    def has_any(mask: Mask) -> Mask:
        return np.bincount(numbers[mask], minlength=len(distinct)) > 0

    starts = np.full(len(distinct), 2**63 - 1)
    np.minimum.at(starts, numbers, with_carried(positions, "start"))
    has_inserts, has_deletes = has_any(with_carried(inserts, "inserts")), has_any(with_carried(deletes, "deletes"))
    is_partial = np.isin(distinct, [*last.values(), *(each.id for each in carried)])
    hints[places] = (np.where(is_partial, -starts, starts) * (has_inserts & has_deletes))[numbers[: len(places)]]

    after = {}
    for partition, id in ({partition: each.id for partition, each in before.items()} | last).items():
        if (at := np.searchsorted(distinct, id)) < len(distinct) and distinct[at] == id:
            after[partition] = OpenTransaction(id, int(starts[at]), bool(has_inserts[at]), bool(has_deletes[at]))
    return hints, after


def _transaction_ids(events: np.ndarray) -> Positions:
    """An id comes round again, or is missing, so the time counts too. Key changes go by the id alone.

    So do Oracle's changes, which have no position, and whose time is each one's own rather than their commit's.
    """
    own, positions = events["transaction"], events["position"]
    ids = own * 2**20 + events["time"] * ((positions > 0) | (own == 0))
    inserts, deletes = events["op"] == b"c", events["op"] == b"d"
    # NumPy's own set operations are several times slower.
    shared = (of_inserts := positions[inserts])[as_mask(pc.is_in(pa.array(of_inserts), pa.array(positions[deletes])))]
    halves = np.flatnonzero((inserts | deletes) & np.isin(positions, shared[shared > 0]))
    _, first, numbers = np.unique(own[halves], return_index=True, return_inverse=True)
    ids[halves] = np.maximum(ids[halves[first]], 1)[numbers]
    return np.asarray(ids)
