"""Under a deferrable key, two rows may hold one key until their transaction ends.

`SET id = id + 1` inserts key 2 and then deletes it, and that delete is of the row which had the key before. An insert
over a live row has displaced it, so the next delete of that key in the same transaction leaves the insert standing.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.origins import DISPLACING, stored_origins
from lakewright.config.source import LOAD_POSITION, POSITION
from lakewright.config.table import TableContract
from lakewright.execution.batches import as_mask, flat, replacing
from lakewright.merge.precedence import number_keys
from lakewright.schema.hints import ORIGIN, TRANSACTION
from lakewright.schema.meta import DELETED, RECORD_KEY
from lakewright.write.stage import ARRIVAL, Chunk


def keys_in_doubt(chunks: Sequence[Chunk]) -> pa.Array:
    """Return the keys that one transaction both inserts and deletes, or may do so with its rows in another batch."""
    marked = [each for each in chunks if TRANSACTION in each.statistics and each.statistics[TRANSACTION].has_values]
    if not marked:
        return pa.array([], pa.string())
    rows = pa.concat_tables(each.load().select([RECORD_KEY, TRANSACTION, DELETED, POSITION]) for each in marked)
    rows = rows.filter(rows[TRANSACTION].is_valid())
    inserts, deletes = rows.filter(pc.invert(rows[DELETED])), rows.filter(rows[DELETED])
    pairs = inserts.join(deletes, [RECORD_KEY, TRANSACTION], join_type="inner", right_suffix="_later")
    found = (
        pairs.filter(pc.less(pairs[POSITION], pairs[f"{POSITION}_later"])),
        rows.filter(pc.less(rows[TRANSACTION], 0)),
    )
    return pc.unique(pa.concat_arrays([flat(each[RECORD_KEY]) for each in found]))


def resolve_displaced(
    rows: pa.Table, stored: pa.Table, contract: TableContract, whole_rows: Callable[[pa.Table], pa.Table]
) -> pa.Table | None:
    """Return `rows` as they should be written, or None if no row is displaced.

    `stored` are the live entries of their keys, and `whole_rows` gives some of those with all their columns.
    """
    if not rows.num_rows:
        return None
    count = stored.num_rows

    def both(name: str, of_stored: np.ndarray, null: int = 0) -> np.ndarray:
        return np.concatenate([of_stored, flat(rows[name]).fill_null(null).to_numpy(zero_copy_only=False)])

    keys = number_keys(contract, stored, rows).indices.to_numpy()
    positions = both(POSITION, flat(stored[POSITION]).fill_null(LOAD_POSITION).to_numpy())
    hints, deleted = both(TRANSACTION, np.zeros(count, np.int64)), both(DELETED, np.zeros(count, np.bool_), False)
    was_marked = np.append(stored_origins(stored) == DISPLACING, np.zeros(rows.num_rows, np.bool_))

    # A change that is sent again has the position of its first copy, and shares that one's fate.
    order = np.lexsort([positions, keys])
    is_first = np.append(True, np.any([np.diff(each[order]) != 0 for each in (keys, positions, deleted)], axis=0))
    versions, copy_of = order[is_first], np.empty(len(order), np.int64)
    copy_of[order] = np.cumsum(is_first) - 1
    key, position, hint, is_delete = keys[versions], positions[versions], hints[versions], deleted[versions]
    is_stored, is_marked = versions < count, was_marked[versions]
    # This tells of each version but the first whether it is a delete, in such a transaction, of the live one before it.
    ends = (key[1:] == key[:-1]) & ~is_delete[:-1] & is_delete[1:] & (hint[1:] != 0)
    # The insert takes the delete's position, by which the delete is known if it comes again.
    is_repeat = is_stored[:-1] & (position[:-1] == position[1:])
    spares_stored = np.append(False, ends & (is_repeat | (is_marked[:-1] & (position[:-1] >= np.abs(hint[1:])))))
    # An insert and then a delete in one transaction leave a key as live as it was.
    is_pair = ends & (hint[:-1] == hint[1:])
    decides = ~(np.append(is_pair, False) | np.append(False, is_pair))
    last = np.append(-1, np.maximum.accumulate(np.where(decides, np.arange(len(key)), -1))[:-1])
    was_live = (last >= 0) & (key[last] == key) & (~is_delete | spares_stored)[last]
    displaces = was_live & ~is_delete & (hint != 0)
    spares = spares_stored | np.append(False, is_pair & displaces[:-1])
    is_spared = np.append(spares[1:], False)
    # The delete may come in a later batch. A topic that is ordered by offsets needs the origin for itself.
    waits = ((displaces & (hint < 0)) | is_marked) & np.append(key[1:] != key[:-1], True)
    waits &= ORIGIN not in rows.column_names
    if not (spares.any() or waits.any()):
        return None

    raised = np.where(is_spared, np.roll(position, -1), position)[copy_of]
    rows = replacing(rows, {POSITION: pa.array(raised[count:], mask=as_mask(rows[POSITION].is_null()))})
    if ORIGIN not in rows.column_names:
        rows = rows.append_column(ORIGIN, pa.array(waits[copy_of][count:] * DISPLACING))
    # A stored row is written again in place of its delete, unless the merge rule would count it twice.
    again = np.flatnonzero(is_spared & is_stored & np.append(~is_repeat, False))
    deletes, rows = rows.take(versions[again + 1] - count), rows.filter(~spares[copy_of][count:])
    if len(again) and contract.merge_spec.is_native:
        whole = whole_rows(stored.take(versions[again]))
        values = {name: whole[name] for name in rows.column_names if name in whole.column_names and name != POSITION}
        rows = pa.concat_tables([rows, replacing(deletes, values)])
    return rows.sort_by(ARRIVAL)
