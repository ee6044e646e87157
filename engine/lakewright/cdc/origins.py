"""An origin says where a stored row came from: a load, a replay, or one partition of a topic.

Hudi ends a row's sequence number with any count that is unique in its commit, and every service keeps it. An origin
is a large number that is added to that count, so it needs no column. Zero stands for any other write.
"""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import Positions, flat
from lakewright.schema.hints import ORIGIN
from lakewright.schema.meta import COMMIT_SEQNO, RECORD_KEY

LOAD, REPLAY = 10**12, 2 * 10**12
# The row was inserted while another still had its key, and that one's delete may follow.
DISPLACING = 3 * 10**12

# A topic's origins read: its tag, five digits for the partition, and eight that are left for the count.
_TOPIC, _PARTITION, _TAGS = 10**13, 10**8, 900_000


def topic_origins(topic: str, partitions: Positions) -> Positions:
    return (zlib.crc32(topic.encode()) % _TAGS + 1) * _TOPIC + partitions.astype(np.int64) * _PARTITION


def stored_origins(entries: pa.Table) -> Positions:
    found = pc.extract_regex(flat(entries[COMMIT_SEQNO]), r"_(?P<count>(?:[1-8]\d{18}|9[01]\d{17}|\d{13,18}))$")
    counts = pc.struct_field(found, "count").cast(pa.int64()).fill_null(0).to_numpy()
    return np.asarray(counts - counts % np.where(counts < _TOPIC, LOAD, _PARTITION))


def refuse_moved_keys(rows: pa.Table, keys: Positions, entries: pa.Table, entry_keys: Positions) -> None:
    """Offsets order a key's messages only within one partition. `keys` and `entry_keys` number the keys alike."""
    origins = np.concatenate([stored_origins(entries), flat(rows[ORIGIN]).to_numpy()])
    owners = np.concatenate([entry_keys, keys])
    order = np.lexsort([origins // _TOPIC, owners])
    first, second = origins[order[:-1]], origins[order[1:]]
    alike = (owners[order[:-1]] == owners[order[1:]]) & (first >= _TOPIC) & (first // _TOPIC == second // _TOPIC)
    if len(moved := np.flatnonzero(alike & (first != second) & (order[1:] >= entries.num_rows))):
        key = rows[RECORD_KEY][order[moved[0] + 1] - entries.num_rows].as_py()
        was, now = (each[moved[0]] % _TOPIC // _PARTITION for each in (first, second))
        raise DataError(
            f"a key is in partition {was} and in partition {now} of its topic, so offsets cannot tell "
            "which message is newer. Nothing was written. Give the table an `ordering` column, or have the producer "
            "partition by this key. If partitions were added, set `keys_may_move: true`: the message read last wins.",
            values=f"key {key!r}",
        )
