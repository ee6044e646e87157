"""Settles each key of a batch against what is stored: does its row win, and where does it go?

Hudi's readers forget deletes, compare within one file group only, and know nothing of our other merge rules.
Deciding here, and writing no row that they would misjudge, is what lets a stock reader see our rows.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.backfill import Backfill
from lakewright.cdc.origins import refuse_moved_keys, sequence_numbers
from lakewright.config.source import POSITION
from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask, flat, replacing
from lakewright.execution.hashing import KeyFinder
from lakewright.index.index import NO_SLICE, SLICE
from lakewright.merge.custom import MergeRule
from lakewright.merge.precedence import Precedence, last_rows, precedence_under, unordered_deletes
from lakewright.schema.hints import ORIGIN
from lakewright.schema.keys import identities
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.schema.partitions import lacks_partition_value
from lakewright.write.batch_order import in_batch_order, number_keys
from lakewright.write.conform import Conformer
from lakewright.write.record_merger import RecordMerger

MOVED = "lakewright.moved"


@dataclass(frozen=True, slots=True)
class Tagged:
    """`changes` has the slice that each row or delete goes to. `new_rows` have no file group yet."""

    changes: pa.Table
    new_rows: pa.Table
    tombstones: pa.Table
    counts: Counter[str]
    unordered: frozenset[int] = frozenset()  # slices in which a change meets a stored row with no ordering value


@dataclass(frozen=True)
class Tagger:
    conformer: Conformer
    rule: MergeRule | None
    in_files: Precedence  # how readers will merge what is written
    instant: str
    keep_late_updates: bool
    remembered_since: str  # under `first_wins`, a row committed before this no longer keeps others out
    overwriting: bool  # the batch is the truth, whatever is stored
    backfill: Backfill | None
    buries_every_delete: bool  # so that a load or a replay cannot undo even one that has no ordering value
    floor: int  # the position of the last truncate, which keeps out lower rows without tombstones

    def settle(self, rows: pa.Table, entries: pa.Table) -> Tagged:
        """`rows` are staged rows with their partition, in any order; `entries` are the index's for their keys."""
        contract = self.conformer.contract
        rows, numbered = in_batch_order(rows, contract)
        on_top = rows[:0]
        if self.backfill:
            rows, on_top = self.backfill.sift(rows, entries, contract)
            rows = pa.concat_tables([rows, on_top])
            numbered = number_keys(rows, contract)
        if not rows.num_rows:
            return Tagged(_placed(rows, np.zeros(0, np.int32), np.zeros(0, np.bool_)), rows, rows, Counter())
        keys = numbered.indices.to_numpy()
        stored = _Stored(
            entries, *KeyFinder(numbered.dictionary).find(identities(entries, contract)), len(numbered.dictionary)
        )
        if ORIGIN in rows.column_names and not self.backfill:
            refuse_moved_keys(rows, keys, stored.entries, stored.keys)
        rewritten = np.bincount(keys[rows.num_rows - on_top.num_rows :], minlength=stored.key_count) > 0
        rivals = self._rivals(stored)
        rivals = rivals[~rewritten[stored.keys[rivals]]]

        def against(rivals: Positions) -> RecordMerger:
            return RecordMerger(
                self.conformer, rows, keys, stored.key_count, stored.entries.take(rivals), stored.keys[rivals]
            )

        if self.overwriting:
            # Its rows stand, but a key that it deletes is contested as in any other write.
            deleted = np.zeros(stored.key_count, np.bool_)
            if len(rivals) and as_mask(rows[DELETED]).any():
                deleted = as_mask(against(rivals[:0]).decide(self.rule).latest[DELETED])
            rivals = rivals[deleted[stored.keys[rivals]]]
        contest = against(rivals)
        outcome = contest.decide(self.rule)
        if contract.key_scope == "partition":
            self._refuse_unplaced_deletes(rows, keys, entries, stored)

        # From here on, position k of every array speaks of key k.
        latest, won, live = outcome.latest, outcome.won, stored.live >= 0
        deletes, former = (
            as_mask(latest[DELETED]),
            stored.at(stored.live, [PARTITION_PATH, SLICE, *self.in_files.ordering]),
        )
        stays = as_mask(pc.equal(former[PARTITION_PATH], latest[PARTITION_PATH]).fill_null(False))
        home, welcome = self._former_home(stored, latest)
        if contract.buckets:  # its bucket is the only place for a key, so a delete in its logs has the last word
            won = won & (deletes | stays | (home == NO_SLICE) | welcome)
        leaves = won & live & (deletes | ~stays)
        arrives = won & ~deletes & ~stays
        returns = arrives & welcome
        live_slice = former[SLICE].fill_null(NO_SLICE).to_numpy()

        late = np.zeros(rows.num_rows, np.bool_)
        if self.keep_late_updates and len(rivals) and not (self.overwriting or self.backfill):
            late = contest.late_updates() & ~leaves[keys]
        # An overwrite may be older than the row that it moves, so its delete takes that row's ordering value.
        leaving = replacing(latest, {name: former[name] for name in self.in_files.ordering if self.overwriting})
        changes = [
            _placed(rows, live_slice[keys], late),
            _placed(latest, np.where(returns, home, live_slice), (won & ~deletes & stays) | returns),
            _placed(replacing(leaving, {DELETED: pa.array(leaves)}), live_slice, leaves, moved=leaves & ~deletes),
        ]
        inserted = won & ~deletes & ~live
        counts = Counter(
            inserted=int(inserted.sum()),
            updated=int((outcome.used - rewritten)[won & ~deletes].sum() - inserted.sum()),
            deleted=int((won & deletes & live).sum()),
            losers_kept=int(late.sum()),
        )
        dead, buried = latest, won & deletes
        if self.rule and contract.compared and as_mask(rows[DELETED]).any():
            # The rule sees late rows, so even a delete that was overtaken must go on keeping older ones out.
            highest, has_delete = contest.highest_deletes()
            own = np.arange(stored.key_count)
            dead = pa.concat_tables([latest, highest]).take(np.where(buried, own, own + stored.key_count))
            buried = buried | has_delete
        tombstones = self._tombstones(dead, buried, stored)
        nulls = (as_mask(former[name].is_null()) for name in self.in_files.ordering)
        unordered = frozenset(number for null in nulls for number in np.unique(live_slice[live & null]).tolist())
        return Tagged(pa.concat_tables(changes), latest.filter(arrives & ~returns), tombstones, counts, unordered)

    def _rivals(self, stored: "_Stored") -> Positions:
        """What a new row must beat: its key's live row, or else its last tombstone. A user's rule needs both."""
        rivals = np.concatenate([np.where((stored.live < 0) | bool(self.rule), stored.tombstone, -1), stored.live])
        rivals = rivals[rivals >= 0]
        if self.remembered_since:
            times = stored.entries[COMMIT_TIME].take(rivals)
            rivals = rivals[as_mask(pc.greater_equal(times, self.remembered_since))]
        return rivals

    def _former_home(self, stored: "_Stored", latest: pa.Table) -> tuple[Positions, Mask]:
        """The slice of its partition in whose logs a key was deleted, and whether its row would be seen there.

        Spark's index looks only in base files, so a key that one still holds should return to that group.
        """
        dead = np.flatnonzero(stored.deleted & (stored.slices != NO_SLICE))
        paths = stored.entries[PARTITION_PATH].take(dead), latest[PARTITION_PATH].take(stored.keys[dead])
        graves = last_rows(dead[as_mask(pc.equal(*paths).fill_null(False))], stored.keys, stored.key_count)
        home, welcome = np.full(stored.key_count, NO_SLICE, np.int32), np.zeros(stored.key_count, np.bool_)
        if len(keys := np.flatnonzero(graves >= 0)):
            home[keys] = stored.slices[graves[keys]]
            # After an overwrite, or once its tombstone has expired, a row can be older than that delete.
            welcome[keys] = _beats(latest.take(keys), stored.at(graves[keys]), self.in_files)
        return home, welcome

    def _tombstones(self, deletes: pa.Table, buried: Mask, stored: "_Stored") -> pa.Table:
        contract = self.conformer.contract
        if self.floor:
            buried = buried & ~as_mask(pc.less(deletes[POSITION], self.floor).fill_null(False))
        if contract.merge != "first_wins" and not self.buries_every_delete:
            # Only an ordering value can keep a row out. A null partition's tombstone also marks a retry as one.
            ordered = ~unordered_deletes(deletes, contract.compared) & bool(contract.compared)
            was_null = lacks_partition_value(deletes, contract) & (stored.live >= 0)
            buried = buried & (ordered | (was_null & (contract.key_scope == "partition")))
        deletes, before = deletes.filter(buried), stored.at(stored.tombstone[buried])
        rises = _beats(deletes, before, precedence_under(contract))  # a tombstone is never lowered
        return pa.table(
            {
                RECORD_KEY: deletes[RECORD_KEY],
                PARTITION_PATH: pc.coalesce(stored.at(stored.live[buried])[PARTITION_PATH], deletes[PARTITION_PATH]),
                **{name: pc.if_else(rises, deletes[name], before[name]) for name in contract.compared},
                COMMIT_TIME: pa.repeat(self.instant, deletes.num_rows),
                COMMIT_SEQNO: sequence_numbers(deletes, self.instant),
            }
        )

    def _refuse_unplaced_deletes(self, rows: pa.Table, keys: Positions, entries: pa.Table, stored: "_Stored") -> None:
        """Many sources send a delete with its key alone. Taken for one of the null partition, it would be lost."""
        contract, deleted = self.conformer.contract, as_mask(rows[DELETED])
        has_row = (stored.live >= 0) | (np.bincount(keys[~deleted], minlength=stored.key_count) > 0)
        if not (missed := deleted & lacks_partition_value(rows, contract) & ~has_row[keys]).any():
            return
        deletes, tombstones = rows.filter(missed), stored.tombstone[keys[missed]]
        repeated = unordered_deletes(deletes, contract.compared) | _beats(
            replacing(stored.at(tombstones), {DELETED: pa.repeat(False, len(tombstones))}),
            deletes,
            precedence_under(contract),
        )
        suspects = deletes[RECORD_KEY].filter(~(repeated & (tombstones >= 0)))
        for table in (entries, rows):
            if (found := table.filter(pc.and_not(pc.is_in(table[RECORD_KEY], suspects), table[DELETED]))).num_rows:
                raise DataError(
                    "A delete has a null partition value, but its key is in another partition, "
                    "and keys are unique only within a partition here. "
                    f"Nothing was written: give deletes their {', '.join(contract.partition_columns)} (in Postgres, "
                    "with REPLICA IDENTITY FULL), or migrate the table to key_scope 'table'.",
                    values=f"key {found[RECORD_KEY][0].as_py()!r} in {found[PARTITION_PATH][0].as_py()!r}",
                )


def _beats(rows: pa.Table, deletes: pa.Table, precedence: Precedence) -> Mask:
    """Whether each row wins over the delete beside it, which came first."""
    compared, count = [*precedence.ordering, DELETED], rows.num_rows
    pairs = pa.concat_tables(
        [replacing(deletes, {DELETED: pa.repeat(True, count)}).select(compared), rows.select(compared)]
    )
    return np.asarray(precedence.winners(pairs, np.tile(np.arange(count), 2), count) >= count)


def _placed(rows: pa.Table, slices: Positions, chosen: Mask, moved: Mask | None = None) -> pa.Table:
    moved = np.zeros_like(chosen) if moved is None else moved
    return rows.append_column(SLICE, pa.array(slices, pa.int32())).append_column(MOVED, pa.array(moved)).filter(chosen)


class _Stored:
    """The index's entries, by the number that the batch gave each key."""

    def __init__(self, entries: pa.Table, known: Positions, numbers: Positions, key_count: int) -> None:
        self.key_count = key_count
        self.entries = (entries if len(known) == entries.num_rows else entries.take(known)).combine_chunks()
        self.keys = numbers
        self.slices: Positions = flat(self.entries[SLICE]).to_numpy()
        self.deleted = as_mask(self.entries[DELETED])
        self.live = self.last(~self.deleted)
        self.tombstone = self.last(self.slices == NO_SLICE)

    def last(self, among: Mask) -> Positions:
        """For each key, the position of its last such entry, or -1."""
        return last_rows(np.flatnonzero(among), self.keys, self.key_count)

    def at(self, positions: Positions, columns: Sequence[str] | None = None) -> pa.Table:
        """Those entries, with a row of nulls for -1."""
        return self.entries.select(columns or self.entries.column_names).take(pa.array(positions, mask=positions < 0))
