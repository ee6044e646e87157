"""Tagging resolves each key of a batch against what is stored: does its row win, and in which file group does it go?

Hudi's readers forget deletes, compare within one file group only, and know nothing of our other merge rules.
Deciding here, and writing no row that they would misjudge, is what lets a stock reader see our rows.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.table import TableContract
from lakewright.execution.batches import Mask, Positions, as_mask, flat, replacing
from lakewright.execution.hashing import KeyFinder
from lakewright.index.index import NO_SLICE, SLICE
from lakewright.merge.key_versions import KeyVersions, MergeResult
from lakewright.merge.precedence import Precedence, last_rows, number_keys, precedence_under, unordered_deletes
from lakewright.merge.record_merger import RecordMerger
from lakewright.schema.hints import ORIGIN
from lakewright.schema.keys import identities
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.schema.partitions import lacks_partition_value, unplaced_delete_error
from lakewright.write.conform import Conformer
from lakewright.write.prepare import MergeHooks
from lakewright.write.stage import ARRIVAL

# This is true for the delete that takes a row out of its old partition.
MOVED = "lakewright.moved"
# This is true for an update that has lost, and is logged only as evidence.
LATE = "lakewright.late"


@dataclass(frozen=True, slots=True)
class Tagged:
    """`changes` has the slice that each row or delete goes to. `new_rows` have no file group yet."""

    changes: pa.Table
    new_rows: pa.Table
    tombstones: pa.Table
    counts: Counter[str] = field(default_factory=Counter)
    unordered: frozenset[int] = frozenset()  # slices in which a change meets a stored row with no ordering value


class _Entries:
    """These are the index's entries of a batch's keys, which are numbered as the batch numbers them."""

    def __init__(self, entries: pa.Table, keys: pa.Array, contract: TableContract) -> None:
        found, self.keys = KeyFinder(keys).find(identities(entries, contract))
        self.key_count = len(keys)
        self.rows = (entries if len(found) == entries.num_rows else entries.take(found)).combine_chunks()
        self.slices: Positions = flat(self.rows[SLICE]).to_numpy()
        self.deleted = as_mask(self.rows[DELETED])
        # These give each key's position among the entries, or -1.
        self.live = last_rows(np.flatnonzero(~self.deleted), self.keys, self.key_count)
        self.tombstone = last_rows(np.flatnonzero(self.slices == NO_SLICE), self.keys, self.key_count)

    def at(self, positions: Positions, columns: Sequence[str] | None = None) -> pa.Table:
        """Return those entries, with a row of nulls for -1."""
        return self.rows.select(columns or self.rows.column_names).take(pa.array(positions, mask=positions < 0))


@dataclass(frozen=True, slots=True)
class _Placement:
    """This says where each key's winning row goes. Position k of every field speaks of key k."""

    won: Mask
    live_row: pa.Table  # its partition, slice and ordering values, or nulls if the key has none
    live_slice: Positions
    target_slice: Positions  # NO_SLICE unless a row is written to a file group that knows the key
    leaves: Mask  # the live row is deleted, or moves to another partition
    is_new: Mask  # the row needs a file group


@dataclass(frozen=True)
class Tagger:
    merger: RecordMerger
    conformer: Conformer
    hooks: MergeHooks
    read_precedence: Precedence  # how readers will merge what is written
    instant: str
    logs_late_updates: bool
    expired_before: str  # a record that was committed before this time takes no part in merging
    is_overwrite: bool  # the batch is the truth, whatever is stored
    is_shared: bool = False  # another engine writes to the table, and its index may miss a new key that is in a log

    @property
    def needs_only_precedence(self) -> bool:
        """Tell whether a row that beats its key's entry does the same as it would with no entry."""
        return self.merger.follows_precedence and self.hooks.arrives_now and not (self.is_overwrite or self.is_shared)

    def tag(self, rows: pa.Table, entries: pa.Table) -> Tagged:
        """`rows` are staged rows with their partition, in any order. `entries` are the index's for their keys."""
        rows, numbered, remerged_count = self._in_merge_order(rows, entries)
        if not rows.num_rows:
            return Tagged(_for_slices(rows, np.zeros(0, np.int32), np.zeros(0, np.bool_)), rows, rows)
        keys, stored = numbered.indices.to_numpy(), _Entries(entries, numbered.dictionary, self.merger.contract)
        self.hooks.check_keys(rows, keys, stored.rows, stored.keys)
        is_remerged = np.bincount(keys[rows.num_rows - remerged_count :], minlength=stored.key_count) > 0
        versions = self._versions(rows, keys, stored, is_remerged)
        result = self._merge(versions)
        if self.merger.contract.key_scope == "partition":
            self._refuse_unplaced_deletes(rows, keys, entries, stored)
        placement = self._place(result, stored)
        result = replace(result, won=placement.won, used=result.used - is_remerged)

        late = np.zeros(rows.num_rows, np.bool_)
        if self.logs_late_updates and len(stored.keys):
            late = versions.late_updates() & ~placement.leaves[keys]
        changes = [
            _for_slices(rows, placement.live_slice[keys], late, are_late=True),
            _for_slices(result.rows, placement.target_slice, placement.target_slice != NO_SLICE),
            self._deletes_of_live_rows(result, placement),
        ]
        return Tagged(
            changes=pa.concat_tables(changes),
            new_rows=result.rows.filter(placement.is_new),
            tombstones=self._tombstones(*self.merger.latest_deletes(versions, result), stored),
            counts=_count_rows(result, stored.live >= 0, late),
            unordered=self._unordered_slices(placement),
        )

    def _in_merge_order(self, rows: pa.Table, entries: pa.Table) -> tuple[pa.Table, pa.DictionaryArray, int]:
        """Return the rows, their keys' numbers, and how many at their end are stored rows that are merged again."""
        rows, numbered = _in_batch_order(rows, self.merger.contract)
        kept, remerged = self.hooks.before_merge(rows, entries)
        if kept is rows and not remerged.num_rows:
            return rows, numbered, 0
        rows = pa.concat_tables([kept, remerged])
        return rows, number_keys(self.merger.contract, rows), remerged.num_rows

    def _versions(self, rows: pa.Table, keys: Positions, stored: _Entries, is_remerged: Mask) -> KeyVersions:
        """Put before the rows the existing records that they must beat."""

        def after(existing: Positions) -> KeyVersions:
            precedence, all_keys = precedence_under(self.merger.contract), np.concatenate([stored.keys[existing], keys])
            return KeyVersions(precedence, stored.rows.take(existing), rows, all_keys, stored.key_count)

        needs_tombstone = (stored.live < 0) | self.merger.merges_late_rows
        existing = np.concatenate([np.where(needs_tombstone, stored.tombstone, -1), stored.live])
        existing = existing[existing >= 0]
        existing = existing[~is_remerged[stored.keys[existing]]]
        if self.expired_before:
            existing = existing[as_mask(pc.greater_equal(stored.rows[COMMIT_TIME].take(existing), self.expired_before))]
        if self.is_overwrite and len(existing):
            # Its rows stand, but a key that it deletes is merged as in any other write.
            deleted = np.zeros(stored.key_count, np.bool_)
            if as_mask(rows[DELETED]).any():
                deleted = self._merge(after(existing[:0])).deleted
            existing = existing[deleted[stored.keys[existing]]]
        return after(existing)

    def _merge(self, versions: KeyVersions) -> MergeResult:
        result = self.merger.merge(self.merger.with_stored_values(versions), self.conformer)
        return replace(result, rows=self.hooks.after_combining(result.rows)) if self.merger.combines_rows else result

    def _place(self, result: MergeResult, stored: _Entries) -> _Placement:
        won, deleted = result.won, result.deleted
        live_row = stored.at(stored.live, [PARTITION_PATH, SLICE, *self.read_precedence.ordering])
        live_slice = live_row[SLICE].fill_null(NO_SLICE).to_numpy()
        stays = as_mask(pc.equal(live_row[PARTITION_PATH], result.rows[PARTITION_PATH]).fill_null(False))
        former_slice, may_return = self._former_slices(stored, result.rows)
        if self.merger.contract.buckets:  # a key has no place but its bucket, so a logged delete has the last word
            won = won & (deleted | stays | (former_slice == NO_SLICE) | may_return)
        is_written = won & ~deleted
        target = np.select([is_written & stays, is_written & may_return], [live_slice, former_slice], NO_SLICE)
        leaves = won & (stored.live >= 0) & (deleted | ~stays)
        return _Placement(won, live_row, live_slice, target, leaves, is_new=is_written & (target == NO_SLICE))

    def _former_slices(self, stored: _Entries, winners: pa.Table) -> tuple[Positions, Mask]:
        """Find the slice of its partition in whose logs each key was deleted, and whether its row would be seen there.

        Spark's index looks only in base files, so a key that one still holds should return to that group.
        """
        logged = np.flatnonzero(stored.deleted & (stored.slices != NO_SLICE))
        paths = stored.rows[PARTITION_PATH].take(logged), winners[PARTITION_PATH].take(stored.keys[logged])
        deletes = last_rows(logged[as_mask(pc.equal(*paths).fill_null(False))], stored.keys, stored.key_count)
        slices, is_seen = np.full(stored.key_count, NO_SLICE, np.int32), np.zeros(stored.key_count, np.bool_)
        if len(keys := np.flatnonzero(deletes >= 0)):
            slices[keys] = stored.slices[deletes[keys]]
            # After an overwrite, or once its tombstone has expired, a row can be older than that delete.
            is_seen[keys] = self.read_precedence.beats(winners.take(keys), stored.at(deletes[keys]))
        return slices, is_seen

    def _deletes_of_live_rows(self, result: MergeResult, placement: _Placement) -> pa.Table:
        deletes = replacing(result.rows, {DELETED: pa.array(placement.leaves)})
        if self.is_overwrite:  # it may be older than the row that it moves, so its delete takes that row's ordering
            deletes = replacing(deletes, {name: placement.live_row[name] for name in self.read_precedence.ordering})
        return _for_slices(deletes, placement.live_slice, placement.leaves, moved=placement.leaves & ~result.deleted)

    def _unordered_slices(self, placement: _Placement) -> frozenset[int]:
        is_live = placement.live_slice != NO_SLICE
        nulls = (is_live & as_mask(placement.live_row[name].is_null()) for name in self.read_precedence.ordering)
        return frozenset(number for null in nulls for number in np.unique(placement.live_slice[null]).tolist())

    def _tombstones(self, rows: pa.Table, is_delete: Mask, stored: _Entries) -> pa.Table:
        """`rows` has one row for each key."""
        contract, needed = self.merger.contract, is_delete
        if not self.merger.deletes_are_final:
            # Only an ordering value can keep a row out. A null partition's tombstone also marks a retry as one.
            is_ordered = ~unordered_deletes(rows, contract.compared) & bool(contract.compared)
            was_null = lacks_partition_value(rows, contract) & (stored.live >= 0)
            needed = is_ordered | (was_null & (contract.key_scope == "partition"))
        chosen = is_delete & self.hooks.choose_tombstones(rows, needed)
        deletes, earlier = rows.filter(chosen), stored.at(stored.tombstone[chosen])
        earlier = replacing(earlier, {DELETED: pa.repeat(True, earlier.num_rows)})
        rises = precedence_under(contract).beats(deletes, earlier)  # a tombstone is never lowered
        origins = deletes[ORIGIN] if ORIGIN in deletes.column_names else pa.nulls(deletes.num_rows)
        columns = {
            RECORD_KEY: deletes[RECORD_KEY],
            PARTITION_PATH: pc.coalesce(stored.at(stored.live[chosen])[PARTITION_PATH], deletes[PARTITION_PATH]),
            COMMIT_TIME: pa.repeat(self.instant, deletes.num_rows),
            # A tombstone's sequence number has no count, and only keeps the delete's origin.
            COMMIT_SEQNO: pc.binary_join_element_wise(f"{self.instant}_0_", origins.cast(pa.string()), ""),
        }
        return pa.table(columns | {name: pc.if_else(rises, deletes[name], earlier[name]) for name in contract.compared})

    def _refuse_unplaced_deletes(self, rows: pa.Table, keys: Positions, entries: pa.Table, stored: _Entries) -> None:
        """Many sources send a delete with its key alone. Taken for one of the null partition, it would be lost."""
        contract, deleted = self.merger.contract, as_mask(rows[DELETED])
        has_row = (stored.live >= 0) | (np.bincount(keys[~deleted], minlength=stored.key_count) > 0)
        if not (missed := deleted & lacks_partition_value(rows, contract) & ~has_row[keys]).any():
            return
        deletes, tombstones = rows.filter(missed), stored.tombstone[keys[missed]]
        earlier = replacing(stored.at(tombstones), {DELETED: pa.repeat(False, len(tombstones))})
        is_no_newer = precedence_under(contract).beats(earlier, deletes)
        is_repeat = (tombstones >= 0) & (unordered_deletes(deletes, contract.compared) | is_no_newer)
        suspects = deletes[RECORD_KEY].filter(~is_repeat)
        for table in (entries, rows):
            if (found := table.filter(pc.and_not(pc.is_in(table[RECORD_KEY], suspects), table[DELETED]))).num_rows:
                raise unplaced_delete_error(found, contract)


def _in_batch_order(rows: pa.Table, contract: TableContract) -> tuple[pa.Table, pa.DictionaryArray]:
    """Return the rows with each key's in the order in which they count as having arrived, and their keys' numbers."""
    keys, arrivals = number_keys(contract, rows), rows[ARRIVAL].to_numpy()
    numbers, columns = keys.indices.to_numpy(), contract.conventions.batch_order
    repeated = np.flatnonzero(np.bincount(numbers)[numbers] > 1)
    repeated = repeated[np.argsort(numbers[repeated], kind="stable")]
    if ((np.diff(numbers[repeated]) == 0) & (np.diff(arrivals[repeated]) < 0)).any():
        rows = rows.take(np.argsort(arrivals, kind="stable"))
        keys = number_keys(contract, rows)
    if columns and len(repeated):
        # Hudi's payloads that let the latest write win still deduplicate one batch by the ordering field.
        places, numbers = np.arange(rows.num_rows), keys.indices.to_numpy()
        # A delete with no ordering value keeps its place: after what came before it, and before the rest.
        barriers = last_rows(places[unordered_deletes(rows, columns)], numbers, len(keys.dictionary))
        values = (Precedence(columns).ranks(rows[name]) for name in reversed(columns))
        rows = rows.take(np.lexsort([*values, places >= barriers[numbers]]))
        keys = number_keys(contract, rows)
    return rows, keys


def _count_rows(result: MergeResult, is_live: Mask, late: Mask) -> Counter[str]:
    is_written, is_deleted = result.won & ~result.deleted, result.won & result.deleted & is_live
    inserted = int((is_written & ~is_live).sum())
    updated = int(result.used[is_written].sum()) - inserted
    return Counter(inserted=inserted, updated=updated, deleted=int(is_deleted.sum()), losers_kept=int(late.sum()))


def _for_slices(
    rows: pa.Table, slices: Positions, chosen: Mask, moved: Mask | None = None, are_late: bool = False
) -> pa.Table:
    """Return the chosen rows, each with the slice that it goes to."""
    if not chosen.all():
        rows = rows.filter(chosen) if chosen.any() else rows[:0]
    moved = np.zeros(rows.num_rows, np.bool_) if moved is None else moved[chosen]
    columns = {SLICE: slices[chosen].astype(np.int32), MOVED: moved, LATE: np.full(rows.num_rows, are_late)}
    for name, values in columns.items():
        rows = rows.append_column(name, pa.array(values))
    return rows
