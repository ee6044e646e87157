"""This rewrites a batch of changes in the light of the stored rows: truncates, later snapshots and unchanged values.

Some of these need another key's rows, so this comes before the batch is cut into shards by key.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.backfill import Backfill
from lakewright.cdc.deferred_keys import keys_in_doubt, resolve_displaced
from lakewright.cdc.origins import stored_origins
from lakewright.cdc.truncate import Truncation
from lakewright.cdc.unchanged import UNAVAILABLE, fill_from_older, fill_unchanged, rows_to_fill
from lakewright.config.source import LOAD_POSITION, POSITION
from lakewright.execution.batches import Positions, as_mask, flat, replacing, resized
from lakewright.execution.hashing import KeyFinder, hash_text
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spill import Piece, SpillStore, load_all
from lakewright.execution.threads import Executor
from lakewright.index.index import NO_SLICE, SLICE, Index
from lakewright.index.tombstones import Tombstones
from lakewright.merge.precedence import latest_of_each_key, number_keys
from lakewright.read.slices import SliceReader
from lakewright.schema.hints import ABSENT, NAMES, ORIGIN, UNCHANGED, names_in
from lakewright.schema.keys import identities
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, DELETED, PARTITION_PATH, RECORD_KEY, nullable
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.stage import ARRIVAL, Chunk


@dataclass(frozen=True)
class ChangeApplier:
    executor: Executor
    budget: int
    snapshot: Snapshot
    spill: SpillStore
    truncation: Truncation
    backfill: Backfill | None

    def apply(self, chunks: Sequence[Chunk]) -> tuple[pa.Schema, Iterator[pa.Table]] | None:
        """Return the table's schema and the rows to write in place of `chunks`, or None if those will do."""
        schema, watermark = self.snapshot.schema, self.truncation.watermark
        if POSITION not in schema.names:
            return None
        minimums = (chunk.statistics[POSITION].minimum for chunk in chunks if POSITION in chunk.statistics)
        lowest = min((minimum for minimum in minimums if minimum is not None), default=2**63 - 1)
        is_old = self.backfill is not None or lowest <= LOAD_POSITION
        repairs = self._repairs(chunks) if is_old and UNAVAILABLE in schema.names else []
        has_unchanged = any(UNCHANGED in c.statistics and c.statistics[UNCHANGED].has_values for c in chunks)
        keys = keys_in_doubt(chunks)
        displaced = self._without_displaced(chunks, keys) if len(keys) else None
        changes: Iterable[pa.Table]
        if lowest < 0 or has_unchanged or displaced is not None:
            rows = pa.concat_tables(map(_in_arrival_order, chunks))
            if displaced is not None:
                others = rows.filter(pc.invert(pc.is_in(rows[RECORD_KEY], keys)))
                rows = pa.concat_tables([others, displaced], promote_options="default").sort_by(ARRIVAL)
            schema, changes = self._complete(rows, repairs)
        elif self.truncation.is_new or repairs or lowest < watermark or (watermark and self.backfill):
            changes = chain(repairs, (self._above_watermark(_in_arrival_order(chunk)) for chunk in chunks))
        else:
            return None
        deletes = self.truncation.deletes(self.budget) if self.truncation.is_new else ()
        has_origins = displaced is not None or any(ORIGIN in chunk.statistics for chunk in chunks)
        hints = [(ORIGIN, pa.int64())] if has_origins else []
        hints += [(ABSENT, pa.string())] if any(chunk.absent for chunk in chunks) else []
        columns = pa.schema([*nullable(schema), *hints, (RECORD_KEY, pa.string()), (DELETED, pa.bool_())])
        return schema, (_with_columns(rows, columns) for rows in chain(deletes, changes))

    def _without_displaced(self, chunks: Sequence[Chunk], keys: pa.Array) -> pa.Table | None:
        """Return the rows of these keys as they should be written, or None if they will do as they are."""
        found = (rows.filter(pc.is_in(rows[RECORD_KEY], keys)) for rows in (chunk.load() for chunk in chunks))
        rows = self._above_watermark(self._with_snapshot_positions(pa.concat_tables(found).sort_by(ARRIVAL)))
        contract, names = self.snapshot.contract, self.snapshot.schema.names

        def live(columns: Sequence[str], keys: pa.Array) -> pa.Table:
            entries = self._index(columns).locate(keys)
            return self._above_watermark(entries.filter(pc.invert(entries[DELETED])))

        def whole_rows(entries: pa.Table) -> pa.Table:
            stored = live(names, flat(entries[RECORD_KEY]))
            return stored.take(pc.index_in(identities(entries, contract), flat(identities(stored, contract))))

        return resolve_displaced(rows, live([POSITION, COMMIT_SEQNO], keys), contract, whole_rows)

    def _complete(self, rows: pa.Table, repairs: Sequence[pa.Table]) -> tuple[pa.Schema, Iterator[pa.Table]]:
        """Give the rows their missing positions and values. Such a batch is a stream's, and fits in memory."""
        rows = self._above_watermark(self._with_snapshot_positions(rows))
        schema, pieces = self.snapshot.schema, []
        for part in self._with_unchanged_values(pa.concat_tables([*repairs, rows], promote_options="default")):
            if UNAVAILABLE not in schema.names and UNAVAILABLE in part.column_names:
                schema = schema.append(pa.field(UNAVAILABLE, NAMES))
            pieces.append(self.spill.put(part))
        return schema, (piece.load() for piece in pieces)

    def _above_watermark(self, rows: pa.Table) -> pa.Table:
        if not (watermark := self.truncation.watermark):
            return rows
        # A load has no position in a table that is ordered otherwise.
        is_load = self.backfill is not None and self.backfill.is_load
        return rows.filter(pc.greater_equal(rows[POSITION], watermark).fill_null(not is_load))

    def _with_snapshot_positions(self, rows: pa.Table) -> pa.Table:
        """A negative position marks a row of a later snapshot, and says how far the log had come by then.

        A transaction that was open meanwhile has lower positions and must still win. So such a row takes no more
        than the position of the version that it replaces.
        """
        positions = flat(rows[POSITION]).fill_null(LOAD_POSITION).to_numpy()
        if not (is_snapshot := positions < 0).any():
            return rows
        stored = self._index([POSITION]).locate(flat(rows[RECORD_KEY].filter(is_snapshot)))
        numbers = number_keys(self.snapshot.contract, stored, rows).indices.to_numpy().astype(np.int64)
        known = np.concatenate([flat(stored[POSITION]).fill_null(LOAD_POSITION).to_numpy(), positions])
        highest = _running_maximum(np.maximum(known, self.truncation.watermark), numbers)[stored.num_rows :]
        return replacing(rows, {POSITION: pa.array(np.where(is_snapshot, np.minimum(-positions, highest), positions))})

    def _with_unchanged_values(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Yield the rows, each key's still in order. The values that they gain can be far larger, so in parts."""
        names, contract = self.snapshot.schema.names, self.snapshot.contract
        if UNCHANGED not in rows.column_names or not (columns := names_in(rows[UNCHANGED])):
            yield rows
            return
        columns, has_unavailable = [name for name in columns if name in names], UNAVAILABLE in names
        changed_keys, to_fill = rows_to_fill(rows)
        yield rows.filter(~to_fill)
        rows, index = rows.filter(to_fill), self._index([POSITION, *columns, *[UNAVAILABLE] * has_unavailable])
        entries = index.entries(KeyFinder(pc.unique(flat(rows[RECORD_KEY]))))
        live = (self._above_watermark(some.filter(pc.invert(some[DELETED]))) for some in entries)
        found = list(map(self.spill.put, resized(live, self.budget // 8)))
        shard_count = shards_for(sum(piece.nbytes for piece in found) + 1, self.budget // 4)

        def by_key(table: pa.Table) -> dict[int, Piece]:
            # A value passes from key to key when one is changed, so all of those share a shard.
            hashes = hash_text(table[RECORD_KEY]) * ~as_mask(pc.is_in(table[RECORD_KEY], changed_keys))
            return spread(table, hashes, shard_count, self.spill)

        shards = gather(by_key(piece.load()) for piece in found)
        for shard, piece in by_key(rows).items():
            stored = load_all(shards[shard]) if shards[shard] else index.schema.empty_table()
            if not has_unavailable:
                stored = stored.append_column(UNAVAILABLE, pa.nulls(stored.num_rows, NAMES))
            yield fill_unchanged(piece.load(), stored, columns, contract)

    def _repairs(self, chunks: Sequence[Chunk]) -> list[pa.Table]:
        """Return the stored rows that lack a value which a load or a first snapshot now brings, with that value."""
        contract, names = self.snapshot.contract, self.snapshot.schema.names
        # Any other rule would not take the row a second time.
        if not contract.merge_spec.is_native or (older := self._loaded_rows_of_incomplete_keys(chunks)) is None:
            return []
        entries = self._index([*names, COMMIT_TIME, COMMIT_SEQNO]).locate(flat(older[RECORD_KEY]))
        # A key that was deleted since is another row now.
        tombstoned = identities(entries.filter(pc.equal(entries[SLICE], NO_SLICE)), contract)
        stored = self._above_watermark(entries.filter(entries[UNAVAILABLE].is_valid()))
        stored = stored.filter(pc.invert(pc.is_in(identities(stored, contract), flat(tombstoned))))
        older = latest_of_each_key(older, contract)
        places = pc.index_in(identities(stored, contract), value_set=flat(identities(older, contract)))
        older = older.take(places.drop_null())
        stored = fill_from_older(stored.filter(places.is_valid()), older)
        columns = {name: stored[name] for name in (*names, PARTITION_PATH)}
        hints = {ORIGIN: pa.array(stored_origins(stored)), UNCHANGED: stored[UNAVAILABLE]}
        columns |= {name: values for name, values in hints.items() if name in older.column_names}
        return [replacing(older, columns)] if stored.num_rows else []

    def _loaded_rows_of_incomplete_keys(self, chunks: Sequence[Chunk]) -> pa.Table | None:
        entries = self._index([UNAVAILABLE]).entries()
        incomplete = [flat(some[RECORD_KEY].filter(some[UNAVAILABLE].is_valid())) for some in entries]
        if not len(keys := pa.chunked_array(incomplete, pa.string()).combine_chunks()):
            return None
        found = [rows.filter(pc.is_in(rows[RECORD_KEY], keys)) for rows in map(_in_arrival_order, chunks)]
        if not any(rows.num_rows for rows in found):
            return None
        rows = self._above_watermark(pa.concat_tables(found))
        return rows.filter(pc.and_not(pc.equal(rows[POSITION], LOAD_POSITION).fill_null(True), rows[DELETED]))

    def _index(self, columns: Sequence[str]) -> Index:
        snapshot = self.snapshot
        reader = SliceReader.of(snapshot, [RECORD_KEY, *columns], self.budget)
        return Index(snapshot.file_slices, reader, Tombstones(snapshot), self.executor, reads_values=True)


def _in_arrival_order(chunk: Chunk) -> pa.Table:
    rows = chunk.load()
    return rows.take(pc.sort_indices(rows[ARRIVAL]))


def _running_maximum(values: Positions, keys: Positions) -> Positions:
    """Return for each value the highest of its key so far."""
    distinct, ranks = np.unique(values, return_inverse=True)
    order, highest = np.argsort(keys, kind="stable"), np.empty_like(values)
    # Each key's ranks are lifted above those of the keys before it, so one pass serves all.
    highest[order] = distinct[np.maximum.accumulate((keys * len(distinct) + ranks)[order]) % len(distinct)]
    return highest


def _with_columns(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    if ORIGIN in schema.names and ORIGIN not in rows.column_names:
        rows = rows.append_column(ORIGIN, pa.repeat(0, rows.num_rows))
    elif ORIGIN in schema.names:
        rows = replacing(rows, {ORIGIN: rows[ORIGIN].fill_null(0)})
    columns = [rows[each.name] if each.name in rows.column_names else pa.nulls(len(rows), each.type) for each in schema]
    return pa.Table.from_arrays(columns, schema=schema)
