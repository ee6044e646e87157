"""This module holds the versions of a batch's keys, and the ways in which merge rules choose among them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Mask, Positions, as_mask, flat, replacing
from lakewright.execution.lazy import lazy
from lakewright.merge.precedence import Precedence, last_rows, unordered_deletes
from lakewright.merge.text_times import refuse_unsortable_times
from lakewright.schema.meta import DELETED, RECORD_KEY


@dataclass(frozen=True, slots=True)
class MergeResult:
    """This is what each key becomes. Position k of every field speaks of key k."""

    rows: pa.Table
    won: Mask  # if not, the existing record stands, and the row is never written
    used: Positions  # how many incoming rows went into a winner

    @property
    def deleted(self) -> Mask:
        return as_mask(self.rows[DELETED])


@dataclass
class KeyVersions:
    """The existing records of some keys come first, followed by their incoming rows in order of arrival.

    A position counts through both. Keys are numbered from 0 to below `key_count`. A key's existing record is its
    live row, or else its tombstone. A rule that merges late rows may get both, the tombstone first.
    """

    precedence: Precedence
    existing: pa.Table
    incoming: pa.Table
    keys: Positions
    key_count: int

    def __post_init__(self) -> None:
        existing, incoming, self._first_incoming = self.existing, self.incoming, self.existing.num_rows
        self.positions = np.arange(len(self.keys))
        self.is_incoming = self.positions >= existing.num_rows
        ordering = self.precedence.ordering
        compared = pa.concat_tables(side.select([*ordering, DELETED]) for side in (existing, incoming))
        self._compared = self._with_inherited_ordering(compared)
        self.deleted = as_mask(self._compared[DELETED])
        self.incoming = replacing(incoming, {name: self._compared[name][existing.num_rows :] for name in ordering})
        for name in ordering:
            if self._compared[name].type == pa.string():
                record_keys = pa.concat_arrays([flat(existing[RECORD_KEY]), flat(incoming[RECORD_KEY])])
                refuse_unsortable_times(flat(self._compared[name]), self.keys, self.key_count, record_keys, name)

    @lazy
    def ranks(self) -> Positions:
        """Each version's rank is its place when all are sorted by key, then ordering value, then arrival."""
        ordering = (self.precedence.ranks(self._compared[name]) for name in reversed(self.precedence.ordering))
        ranks = np.empty(len(self.keys), np.int64)
        ranks[np.lexsort([*ordering, self.keys])] = self.positions
        return ranks

    def winners(self, among: Positions) -> MergeResult:
        """Give each key the one of these versions that the table's precedence picks."""
        best = among[self.precedence.winners(self._compared.take(among), self.keys[among], self.key_count)]
        return self.result(best, best >= self._first_incoming)

    def result(self, chosen: Positions, won: Mask) -> MergeResult:
        """Give each key that `won` its chosen incoming row. The others get any row of their own."""
        any_row = last_rows(self.positions, self.keys, self.key_count)
        rows = self.incoming.take(np.where(won, chosen, any_row) - self._first_incoming)
        return MergeResult(rows, won, won.astype(np.int64))

    def highest(self, among: Mask) -> Positions:
        """Return for each key the position of its version with the highest rank, or -1."""
        chosen = np.flatnonzero(among)
        top = np.full(self.key_count, -1)
        np.maximum.at(top, self.keys[chosen], self.ranks[chosen])
        return last_rows(chosen[self.ranks[chosen] == top[self.keys[chosen]]], self.keys, self.key_count)

    def count(self, among: Mask) -> Positions:
        """Return how many of these versions each key has."""
        return np.bincount(self.keys[among], minlength=self.key_count)

    def values(self, names: list[str], positions: Positions) -> pa.Table:
        return pa.concat_tables([self.existing.select(names), self.incoming.select(names)]).take(positions)

    def late_updates(self) -> Mask:
        """Tell which incoming rows are no deletes, and are older than their key's live row."""
        incoming = slice(self._first_incoming, None)
        live_rows = last_rows(np.flatnonzero(~self.is_incoming & ~self.deleted), self.keys, self.key_count)
        live, is_older = live_rows[self.keys[incoming]], np.False_
        for name in reversed(self.precedence.ordering):
            ranks = self.precedence.ranks(self._compared[name])
            ours, theirs = ranks[incoming], ranks[live]
            is_older = (ours < theirs) | ((ours == theirs) & is_older)
        return np.asarray((live >= 0) & is_older & ~self.deleted[incoming])

    def _with_inherited_ordering(self, versions: pa.Table) -> pa.Table:
        """Give a delete that has no ordering value that of the version it removes, so that late rows still lose."""
        unordered = unordered_deletes(versions, self.precedence.ordering)
        if not unordered.any():
            return versions
        keys, source = self.keys, self.positions.copy()
        last_delete = last_rows(source[unordered], keys, self.key_count)
        earlier = source[(source < last_delete[keys]) & ~unordered]
        removed = self.precedence.winners(versions.take(earlier), keys[earlier], self.key_count)
        source[last_delete[removed >= 0]] = earlier[removed[removed >= 0]]
        return replacing(versions, {name: versions[name].take(source) for name in self.precedence.ordering})
