"""A batch's rows against what is stored, under the table's merge rule: what does each key become?"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from lakewright.cdc.unchanged import reflagged
from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask, flat, replacing, rows_differ
from lakewright.merge.custom import MergeRule
from lakewright.merge.precedence import first_rows, last_rows, precedence_under, unordered_deletes
from lakewright.merge.strategies import combine
from lakewright.merge.text_times import refuse_unsortable_times
from lakewright.schema.meta import DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.schema.partitions import path_column
from lakewright.write.conform import Conformer


@dataclass(frozen=True, slots=True)
class Outcome:
    """Position k of each speaks of key k. `used` counts the batch's rows that went into a winner."""

    latest: pa.Table
    won: Mask
    used: Positions


class RecordMerger:
    """`rows` are in order of arrival. A key's rival is its live row, or else its tombstone.

    Under a user's rule it may have both, the tombstone first.
    """

    def __init__(
        self,
        conformer: Conformer,
        rows: pa.Table,
        keys: Positions,
        key_count: int,
        rivals: pa.Table,
        rival_keys: Positions,
    ) -> None:
        self._conformer, self._contract = conformer, conformer.contract
        self._precedence = precedence_under(self._contract)
        self._rivals, self._first_row, self._key_count = rivals, rivals.num_rows, key_count
        # The versions are the rivals, then the rows.
        self._keys = np.concatenate([rival_keys, keys])
        self._positions = np.arange(len(self._keys))
        compared = [*self._precedence.ordering, DELETED]
        self._versions = self._with_inherited_ordering(
            pa.concat_tables([rivals.select(compared), rows.select(compared)])
        )
        self._deleted = as_mask(self._versions[DELETED])
        self._rows = replacing(
            rows, {name: self._versions[name][self._first_row :] for name in self._precedence.ordering}
        )
        for name in self._precedence.ordering:
            if self._versions[name].type == pa.string():
                record_keys = pa.concat_arrays([flat(rivals[RECORD_KEY]), flat(rows[RECORD_KEY])])
                refuse_unsortable_times(flat(self._versions[name]), self._keys, key_count, record_keys, name)

    def decide(self, rule: MergeRule | None) -> Outcome:
        if self._contract.merge == "first_wins":
            return self._first_wins()
        if self._contract.combines_rows:
            return self._combined(rule)
        return self._selected(self._positions)

    def late_updates(self) -> Mask:
        """Which rows are no deletes, and lose to their key's live row."""
        live = last_rows(
            self._positions[: self._first_row][~self._deleted[: self._first_row]], self._keys, self._key_count
        )
        rivals, behind = live[self._keys[self._first_row :]], np.False_
        for ranks in (self._precedence.ranks(self._versions[name]) for name in reversed(self._precedence.ordering)):
            ours, theirs = ranks[self._first_row :], ranks[rivals]
            behind = (ours < theirs) | ((ours == theirs) & behind)
        return np.asarray((rivals >= 0) & behind & ~self._deleted[self._first_row :])

    def highest_deletes(self) -> tuple[pa.Table, Mask]:
        """For each key the batch's highest delete, won or lost, and whether it has one."""
        highest = self._highest(self._deleted & (self._positions >= self._first_row))
        return self._outcome(highest, highest >= 0).latest, highest >= 0

    def _highest(self, among: Mask) -> Positions:
        """For each key, the position of the version with the highest place, or -1."""
        chosen = np.flatnonzero(among)
        top = np.full(self._key_count, -1)
        np.maximum.at(top, self._keys[chosen], self._places[chosen])
        return last_rows(chosen[self._places[chosen] == top[self._keys[chosen]]], self._keys, self._key_count)

    def _selected(self, among: Positions) -> Outcome:
        best = among[self._precedence.winners(self._versions.take(among), self._keys[among], self._key_count)]
        return self._outcome(best, best >= self._first_row)

    def _outcome(self, chosen: Positions, won: Mask) -> Outcome:
        """A key that did not win is given any row of its own, which is never written."""
        any_row = last_rows(self._positions, self._keys, self._key_count)
        return Outcome(self._rows.take(np.where(won, chosen, any_row) - self._first_row), won, won.astype(np.int64))

    def _first_wins(self) -> Outcome:
        """Only a delete can follow a key's first row, and nothing can follow a delete."""
        first = first_rows(self._positions, self._keys, self._key_count)[self._keys]
        return self._selected(self._positions[(self._positions == first) | (self._deleted & ~self._deleted[first])])

    def _combined(self, rule: MergeRule | None) -> Outcome:
        keys, places, from_batch = self._keys, self._places, self._positions >= self._first_row
        # What a delete has beaten gives nothing to a later row.
        death, delete = self._highest(self._deleted), self._highest(self._deleted & from_batch)
        # A tombstone has no hold on the live row, which came after it.
        bar = np.where(from_batch, death[keys], delete[keys])
        giving = ~self._deleted & ((bar < 0) | (places > places[bar]))
        if rule is None and not self._contract.conventions.late_rows_fill:
            giving[self._first_row :] &= ~self.late_updates()
        used = np.bincount(keys[giving & from_batch], minlength=self._key_count)
        givers = np.bincount(keys[giving], minlength=self._key_count)
        live = np.bincount(keys[~from_batch & ~self._deleted], minlength=self._key_count) > 0
        deletes = (givers == 0) & (delete >= 0) & (live | (delete == death))
        outcome = self._outcome(np.where(used > 0, self._highest(from_batch), delete), (used > 0) | deletes)
        if not len(several := np.flatnonzero(givers > 1)):
            return outcome

        # A partial update applies in the order of its ordering values. A user's rule sees the order of arrival.
        chosen = np.argsort(places if rule is None else keys, kind="stable")
        chosen = chosen[giving[chosen] & (givers[keys[chosen]] > 1)]
        names = self._conformer.schema.names
        versions = pa.concat_tables([self._rivals.select(names), self._rows.select(names)]).take(chosen)
        numbers, won = np.searchsorted(several, keys[chosen]), outcome.won.copy()
        latest = outcome.latest.take(several)
        if rule is None:
            strategies = self._contract.strategies
            columns = {
                n: combine(flat(versions[n]), numbers, len(several), strategies.get(n, "overwrite"), n) for n in names
            }
            latest = replacing(latest, columns)
        else:
            merged = self._folded(rule, versions, numbers, latest[RECORD_KEY])
            latest = replacing(latest, {name: merged[name] for name in [*names, DELETED]})
            first = first_rows(np.arange(len(chosen)), numbers, len(several))
            won[several] = from_batch[chosen[first]] | rows_differ(merged.select(names), versions.take(first))
        latest = reflagged(latest)
        if self._contract.key_scope == "table":
            paths = path_column(latest, self._contract.partition_by, self._contract.conventions)
            latest = replacing(latest, {PARTITION_PATH: paths})
        order = np.arange(self._key_count)
        order[several] = self._key_count + np.arange(len(several))
        return Outcome(pa.concat_tables([outcome.latest, latest]).take(order), won, np.maximum(used, 1) * won)

    def _folded(self, rule: MergeRule, versions: pa.Table, keys: Positions, record_keys: pa.ChunkedArray) -> pa.Table:
        """Merge each key's first version with its second, the result with its third, and so on."""
        counts = np.bincount(keys)
        starts, active = np.cumsum(counts) - counts, np.arange(len(counts))
        older, finished, owners = versions.take(starts), [], []
        for depth in range(1, counts.max()):
            merged = self._asked(rule, older, versions.take(starts[active] + depth), record_keys.take(active))
            more = counts[active] > depth + 1
            finished.append(merged.filter(~more))
            owners.append(active[~more])
            older, active = merged.filter(more).select(versions.column_names), active[more]
        return pa.concat_tables(finished).take(np.argsort(np.concatenate(owners)))

    def _asked(self, rule: MergeRule, older: pa.Table, newer: pa.Table, record_keys: pa.ChunkedArray) -> pa.Table:
        fixed = self._contract.partition_columns if self._contract.key_scope == "partition" else ()
        try:
            result = pa.table(rule.merge(older, newer))
            if missing := set(older.column_names) - set(result.column_names):
                raise DataError(f"its result lacks the column {min(missing)!r}")
            merged = self._conformer.conform(result, 0)
            if not merged[RECORD_KEY].equals(record_keys) or any(
                not merged[name].equals(newer[name]) for name in fixed
            ):
                raise DataError("its result must have a row for each key that it was given, in the same order")
        except Exception as error:
            cause, values = (error, error.values) if isinstance(error, DataError) else (type(error).__name__, error)
            raise DataError(
                f"The merge rule {rule.name} failed: {cause}. Nothing was written: correct the rule.", values=values
            ).with_traceback(error.__traceback__) from None
        return merged

    @cached_property
    def _places(self) -> Positions:
        """Each version's place when sorted by key, then ordering value, then arrival."""
        ordering = (self._precedence.ranks(self._versions[name]) for name in reversed(self._precedence.ordering))
        places = np.empty(len(self._keys), np.int64)
        places[np.lexsort([*ordering, self._keys])] = self._positions
        return places

    def _with_inherited_ordering(self, versions: pa.Table) -> pa.Table:
        """Give a delete that has no ordering value that of the version it removes, so that late rows still lose."""
        unordered = unordered_deletes(versions, self._precedence.ordering)
        if not unordered.any():
            return versions
        keys, source = self._keys, self._positions.copy()
        last_delete = last_rows(source[unordered], keys, self._key_count)
        earlier = source[(source < last_delete[keys]) & ~unordered]
        removed = self._precedence.winners(versions.take(earlier), keys[earlier], self._key_count)
        source[last_delete[removed >= 0]] = earlier[removed[removed >= 0]]
        return replacing(versions, {name: versions[name].take(source) for name in self._precedence.ordering})
