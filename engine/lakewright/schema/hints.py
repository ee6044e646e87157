"""Hints are columns that tell a write more about its rows. They are not stored."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask

# This lists the columns that a change left as they were, and has no value for. It is null for a whole row.
UNCHANGED = "_lakewright_unchanged"
# This lists, with commas, the columns and struct fields that a row's input does not have. They keep their values.
ABSENT = "_lakewright_absent"
# This number is added to the count in a row's sequence number, where it tells later writes where the row came from.
ORIGIN = "_lakewright_origin"
# This tells apart the transactions that both insert and delete, by the position of their first such row. It is
# negative if the transaction may have rows in another batch.
TRANSACTION = "_lakewright_transaction"

NAMES = pa.list_(pa.field("element", pa.string()))
HINTS = {UNCHANGED: NAMES, ORIGIN: pa.int64(), ABSENT: pa.string(), TRANSACTION: pa.int64()}


def names_in(lists: pa.ChunkedArray) -> list[str]:
    """Return every name that a column of `NAMES` holds."""
    return sorted(pc.unique(pc.list_flatten(lists)).to_pylist())


def names_by_row(masks: Mapping[str, Mask], count: int) -> pa.Array:
    """Return for each row the names whose mask is set, or null if none is."""
    if not masks:
        return pa.nulls(count, NAMES)
    table = np.column_stack(list(masks.values()))
    lengths = table.sum(axis=1)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    names = pa.array(list(masks), pa.string()).take(np.nonzero(table)[1])
    return pa.ListArray.from_arrays(offsets, names, NAMES, mask=pa.array(lengths == 0))
