"""Settles each key of a batch against what is stored: does its row win, and where does it go?

Hudi's readers forget deletes and compare within one file group only. Deciding here, and writing no row
that they would misjudge, is what lets a stock reader see our rows.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Positions, as_mask, flat
from lakewright.index.index import NO_SLICE, SLICE
from lakewright.merge.rules import MergeRule, last_rows, unordered_deletes
from lakewright.schema.meta import DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.write.stage import ARRIVAL


@dataclass(frozen=True, slots=True)
class Settled:
    """`changes` has the slice that each row or delete goes to. `new_rows` go to base files."""

    changes: pa.Table
    new_rows: pa.Table
    tombstones: pa.Table
    counts: Counter[str]


@dataclass(frozen=True)
class Settler:
    """`slice_partitions` is each stored slice's partition. `keep_losers` logs updates that lose to a live row."""

    rule: MergeRule
    slice_partitions: pa.Array
    keep_losers: bool

    def settle(self, rows: pa.Table, entries: pa.Table) -> Settled:
        """`rows` are staged rows with their partition, in any order; `entries` are the index's for their keys."""
        rows = rows.take(pc.sort_indices(rows[ARRIVAL]))
        numbered = pc.dictionary_encode(flat(rows[RECORD_KEY]))
        stored = _Stored(entries, numbered.dictionary)
        latest, won = self._contest(rows, numbered.indices.to_numpy(), stored)

        # From here on, position k of every array speaks of key k.
        deletes, live = as_mask(latest[DELETED]), stored.live_slice != NO_SLICE
        stays = live & self._in_partition(stored.live_slice, latest[PARTITION_PATH])
        leaves = won & live & (deletes | ~stays)
        updates = ~deletes & stays & (won | self.keep_losers)
        arrives = won & ~deletes & ~stays
        # Spark's index looks only in base files, so a key that one still holds must return to that group.
        home = self._former_slice(stored, latest[PARTITION_PATH])
        returns = arrives & (home != NO_SLICE)

        target = np.where(returns, home, stored.live_slice)
        as_deletes = latest.set_column(latest.schema.get_field_index(DELETED), DELETED, pa.array(leaves))
        changes = [
            latest.append_column(SLICE, pa.array(target)).filter(updates | returns),
            as_deletes.append_column(SLICE, pa.array(stored.live_slice)).filter(leaves),
        ]
        remembered = won & deletes & ~unordered_deletes(latest, self.rule.ordering) & bool(self.rule.ordering)
        counts = Counter(
            inserted=int((won & ~deletes & ~live).sum()),
            updated=int((won & ~deletes & live).sum()),
            deleted=int((won & deletes & live).sum()),
        )
        return Settled(
            pa.concat_tables(changes),
            latest.filter(arrives & ~returns),
            latest.select([RECORD_KEY, *self.rule.ordering]).filter(remembered),
            counts,
        )

    def _contest(self, rows: pa.Table, keys: Positions, stored: "_Stored") -> tuple[pa.Table, np.ndarray]:
        """For each key, the batch's best row, and whether it beats the stored one."""
        compared = [*self.rule.ordering, DELETED]
        rivals, rival_keys = stored.rivals
        versions = pa.concat_tables([rivals.select(compared), rows.select(compared)])
        all_keys = np.concatenate([rival_keys, keys])
        versions = self._with_inherited_ordering(versions, all_keys, stored.key_count)
        batch = versions.slice(rivals.num_rows)
        for name in self.rule.ordering:
            rows = rows.set_column(rows.schema.get_field_index(name), name, batch[name])
        latest = rows.take(self.rule.winners(batch, keys, stored.key_count))
        return latest, self.rule.winners(versions, all_keys, stored.key_count) >= rivals.num_rows

    def _with_inherited_ordering(self, versions: pa.Table, keys: Positions, key_count: int) -> pa.Table:
        """Give a delete that has no ordering value that of the version it removes, so that late rows still lose."""
        unordered = unordered_deletes(versions, self.rule.ordering)
        if not unordered.any():
            return versions
        source = np.arange(versions.num_rows)
        last_delete = last_rows(source[unordered], keys, key_count)
        earlier = source[(source < last_delete[keys]) & ~unordered]
        removed = self.rule.winners(versions.take(earlier), keys[earlier], key_count)
        source[last_delete[removed >= 0]] = earlier[removed[removed >= 0]]
        return versions.select(self.rule.ordering).take(source).append_column(DELETED, versions[DELETED])

    def _former_slice(self, stored: "_Stored", partitions: pa.ChunkedArray) -> Positions:
        keys, slices = stored.deleted_in_logs
        matching = self._in_partition(slices, partitions.take(keys))
        home = np.full(stored.key_count, NO_SLICE, np.int32)
        home[keys[matching]] = slices[matching]
        return home

    def _in_partition(self, slices: Positions, partitions: pa.ChunkedArray) -> np.ndarray:
        theirs = self.slice_partitions.take(pa.array(slices, mask=slices == NO_SLICE))
        return as_mask(pc.equal(theirs, partitions).fill_null(False))


class _Stored:
    """The index's entries, by the number that the batch gave each key."""

    def __init__(self, entries: pa.Table, keys: pa.Array) -> None:
        found = flat(pc.index_in(entries[RECORD_KEY], value_set=keys))
        self.key_count = len(keys)
        self._entries = entries.filter(found.is_valid())
        self._keys = found.drop_null().to_numpy()
        self._slices = flat(self._entries[SLICE]).to_numpy()
        self._live = ~as_mask(self._entries[DELETED])

    @cached_property
    def live_slice(self) -> Positions:
        slices = np.full(self.key_count, NO_SLICE, np.int32)
        slices[self._keys[self._live]] = self._slices[self._live]
        return slices

    @property
    def rivals(self) -> tuple[pa.Table, Positions]:
        """What a new row must beat: the key's live row, or else its tombstones."""
        chosen = self._live | ((self._slices == NO_SLICE) & (self.live_slice[self._keys] == NO_SLICE))
        return self._entries.filter(chosen), self._keys[chosen]

    @property
    def deleted_in_logs(self) -> tuple[Positions, Positions]:
        chosen = ~self._live & (self._slices != NO_SLICE)
        return self._keys[chosen], self._slices[chosen]
