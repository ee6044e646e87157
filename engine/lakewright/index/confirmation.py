"""This module decides which of a key file's matches must be confirmed against the base file.

An unconfirmed entry says that its key is in a slice, with the highest ordering value of that slice's base file. If the
key's incoming rows beat that value and stay in the partition, they are written to that slice. That is right whatever
value is stored, and also if the match was false: the slice then gains a key that is nowhere else.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.table import TableContract
from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.merge.precedence import last_rows, precedence_under
from lakewright.schema.meta import DELETED, PARTITION_PATH

UNCONFIRMED = "lakewright.unconfirmed"


def keys_to_confirm(
    rows: pa.Table, keys: Positions, entries: pa.Table, entry_keys: Positions, contract: TableContract
) -> Mask:
    """Tell for each key whether a false match, or the stored value, could change what its rows do.

    `keys` and `entry_keys` number the record keys of the incoming `rows` and of the `entries` alike.
    """
    count, precedence = int(keys.max()) + 1, precedence_under(contract)
    is_unconfirmed, is_live = as_mask(entries[UNCONFIRMED]), ~as_mask(entries[DELETED])
    assumed = last_rows(np.flatnonzero(is_unconfirmed), entry_keys, count)
    doubtful = np.bincount(entry_keys[is_live], minlength=count) > 1

    met = np.flatnonzero(assumed[keys] >= 0)
    compared = [*precedence.ordering, DELETED, PARTITION_PATH]
    incoming, stored = rows.select(compared).take(met), entries.select(compared).take(assumed[keys[met]])
    is_safe = as_mask(pc.equal(incoming[PARTITION_PATH], stored[PARTITION_PATH]))
    if contract.key_scope == "table":
        is_safe = is_safe | as_mask(incoming[DELETED])
    for name in precedence.ordering:  # a delete with no ordering value would take the stored one
        is_safe = is_safe & as_mask(pc.and_(incoming[name].is_valid(), stored[name].is_valid()))
    doubtful[keys[met[~(is_safe & precedence.beats(incoming, stored))]]] = True

    # After a false match it would be a delete that the rows have to beat.
    deletes = np.flatnonzero(~is_live & (assumed[entry_keys] >= 0))
    if len(deletes):
        ceilings = entries.select(compared).take(assumed[entry_keys[deletes]])
        doubtful[entry_keys[deletes[~precedence.beats(ceilings, entries.select(compared).take(deletes))]]] = True
    return np.asarray(doubtful & (assumed >= 0))
