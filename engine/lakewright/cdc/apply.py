"""What a database's log asks of a write beyond merging: truncates, later snapshots and unchanged values.

Each needs the stored rows, and some need another key's, so this comes before the rows are routed by key.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.backfill import Backfill
from lakewright.cdc.origins import LOAD, stored_origins
from lakewright.cdc.unchanged import UNAVAILABLE, completed, concerned, filled, named_in
from lakewright.config.source import LOAD_POSITION, POSITION
from lakewright.execution.batches import as_mask, flat, replacing, resized
from lakewright.execution.hashing import KeyFinder, hash_text
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spool import Piece, Spool, load_all
from lakewright.execution.threads import Executor
from lakewright.index.index import NO_SLICE, SLICE, Index
from lakewright.index.tombstones import Tombstones
from lakewright.read.slices import SliceReader
from lakewright.schema.hints import NAMES, ORIGIN, UNCHANGED
from lakewright.schema.keys import identities
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, DELETED, PARTITION_PATH, RECORD_KEY, nullable
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.stage import ARRIVAL, Chunk

# Kept among the checkpoints, so that it is carried, restored and migrated with them. No source has such a name.
TRUNCATED = "lakewright:truncated"


def truncated_at(checkpoints: Mapping[str, str]) -> int:
    """The position of the last truncate, or 0."""
    return int(checkpoints.get(TRUNCATED, 0))


@dataclass(frozen=True)
class LogChanges:
    """`floor` is the position of the last truncate, this write's included. No row below it is stored."""

    snapshot: Snapshot
    executor: Executor
    spool: Spool
    memory_budget: int
    floor: int
    backfill: Backfill | None

    def applied(self, chunks: Sequence[Chunk]) -> tuple[pa.Schema, Iterator[pa.Table]] | None:
        """The table's schema and the rows to write in place of `chunks`, or None if those will do as they are."""
        schema = self.snapshot.schema
        if POSITION not in schema.names:
            return None
        lowest = min((chunk.lowest_position for chunk in chunks), default=self.floor)
        truncates = self.floor > truncated_at(self.snapshot.timeline.extra_metadata.checkpoints)
        is_old = self.backfill is not None or lowest <= LOAD_POSITION
        repairs = self._repairs(chunks) if is_old and UNAVAILABLE in schema.names else []
        is_incomplete = lowest < 0 or any(chunk.has_unchanged for chunk in chunks)
        if not (truncates or repairs or is_incomplete or lowest < self.floor or (self.floor and self.backfill)):
            return None

        batches: Iterator[pa.Table] = (self._above_floor(_in_order(chunk)) for chunk in chunks)
        if is_incomplete:  # only a stream's batch is, and that fits in memory
            rows = self._above_floor(self._with_snapshot_positions(pa.concat_tables(map(_in_order, chunks))))
            pieces = []
            for part in self._with_unchanged_values(pa.concat_tables([*repairs, rows])):
                if UNAVAILABLE not in schema.names and UNAVAILABLE in part.column_names:
                    schema = schema.append(pa.field(UNAVAILABLE, NAMES))
                pieces += self.spool.put_all([part])
            batches, repairs = (piece.load() for piece in pieces), []
        hints = [pa.field(ORIGIN, pa.int64())] * any(chunk.has_origins for chunk in chunks)
        shape = pa.schema([*nullable(schema), *hints, (RECORD_KEY, pa.string()), (DELETED, pa.bool_())])
        parts = (self._truncated_rows() if truncates else (), repairs, batches)
        return schema, (_shaped(rows, shape) for part in parts for rows in part)

    def _above_floor(self, rows: pa.Table) -> pa.Table:
        if not self.floor:
            return rows
        # A load has no position in a table that is ordered otherwise.
        is_load = self.backfill is not None and self.backfill.origin == LOAD
        return rows.filter(pc.greater_equal(rows[POSITION], self.floor).fill_null(not is_load))

    def _truncated_rows(self) -> Iterator[pa.Table]:
        contract = self.snapshot.contract
        columns = [RECORD_KEY, POSITION, *contract.key, *contract.partition_columns, *contract.ordering]
        reader = SliceReader.of(self.snapshot, columns, self.memory_budget)
        for rows in (rows for each in self.snapshot.file_slices for rows in reader.rows(each)):
            rows = replacing(rows.select(reader.shape.names), {POSITION: rows[POSITION].fill_null(LOAD_POSITION)})
            rows = rows.filter(pc.less(rows[POSITION], self.floor))
            yield rows.append_column(DELETED, pa.repeat(True, rows.num_rows))

    def _with_snapshot_positions(self, rows: pa.Table) -> pa.Table:
        """A negative position marks a row of a later snapshot, and says how far the log had come by then.

        A transaction that was open meanwhile has lower positions and must still win. So such a row takes no more
        than the position of the version that it replaces.
        """
        positions = flat(rows[POSITION]).fill_null(LOAD_POSITION).to_numpy()
        if not (marked := positions < 0).any():
            return rows
        contract = self.snapshot.contract
        stored = self._index([POSITION]).locate(flat(rows[RECORD_KEY].filter(marked)))
        keys = pa.chunked_array([*identities(stored, contract).chunks, *identities(rows, contract).chunks], pa.string())
        numbers = pc.dictionary_encode(flat(keys)).indices.to_numpy().astype(np.int64)
        known = np.concatenate([flat(stored[POSITION]).fill_null(LOAD_POSITION).to_numpy(), positions])
        values, ranks = np.unique(np.maximum(known, self.floor), return_inverse=True)
        order, highest = np.argsort(numbers, kind="stable"), np.empty_like(known)
        highest[order] = values[np.maximum.accumulate((numbers * len(values) + ranks)[order]) % len(values)]
        taken = np.where(marked, np.minimum(-positions, highest[stored.num_rows :]), positions)
        return replacing(rows, {POSITION: pa.array(taken)})

    def _with_unchanged_values(self, rows: pa.Table) -> Iterator[pa.Table]:
        """The rows, each key's still in order. The values that they gain can be far larger, so they come in parts."""
        names, contract = self.snapshot.schema.names, self.snapshot.contract
        if UNCHANGED not in rows.column_names or not (columns := named_in(rows[UNCHANGED])):
            yield rows
            return
        columns, flagged = [name for name in columns if name in names], UNAVAILABLE in names
        renamed, chosen = concerned(rows)
        yield rows.filter(~chosen)
        rows, index = rows.filter(chosen), self._index([POSITION, *columns, *[UNAVAILABLE] * flagged])
        entries = index.entries(KeyFinder(pc.unique(flat(rows[RECORD_KEY]))))
        live = (self._above_floor(some.filter(pc.invert(some[DELETED]))) for some in entries)
        found = [piece for some in resized(live, self.memory_budget // 8) for piece in self.spool.put_all([some])]
        count = shards_for(sum(piece.nbytes for piece in found) + 1, self.memory_budget // 4)

        def by_key(table: pa.Table) -> dict[int, Piece]:
            # A value passes from key to key when one is changed, so all of those share a shard.
            hashes = hash_text(table[RECORD_KEY]) * ~as_mask(pc.is_in(table[RECORD_KEY], renamed))
            return spread(table, hashes, count, self.spool)

        shards = gather(by_key(piece.load()) for piece in found)
        for shard, piece in by_key(rows).items():
            stored = load_all(shards[shard]) if shards[shard] else index.schema.empty_table()
            if not flagged:
                stored = stored.append_column(UNAVAILABLE, pa.nulls(stored.num_rows, NAMES))
            yield filled(piece.load(), stored, columns, contract)

    def _repairs(self, chunks: Sequence[Chunk]) -> list[pa.Table]:
        """The stored rows that lack a value which a load or a first snapshot now brings, with that value."""
        contract, names = self.snapshot.contract, self.snapshot.schema.names
        if contract.combines_rows or contract.merge == "first_wins":  # these would not take the row a second time
            return []
        flagged = (
            some[RECORD_KEY].filter(some[UNAVAILABLE].is_valid()) for some in self._index([UNAVAILABLE]).entries()
        )
        keys = pa.chunked_array([part for some in flagged for part in some.chunks], pa.string()).combine_chunks()
        found = [rows.filter(pc.is_in(rows[RECORD_KEY], keys)) for rows in map(_in_order, chunks if len(keys) else ())]
        if not any(rows.num_rows for rows in found):
            return []
        older = self._above_floor(pa.concat_tables(found))
        older = older.filter(pc.and_not(pc.equal(older[POSITION], LOAD_POSITION).fill_null(True), older[DELETED]))
        entries = self._index([*names, COMMIT_TIME, COMMIT_SEQNO]).locate(flat(older[RECORD_KEY]))
        # A key that was deleted since is another row now.
        buried = identities(entries.filter(pc.equal(entries[SLICE], NO_SLICE)), contract)
        stored = self._above_floor(entries.filter(entries[UNAVAILABLE].is_valid()))
        stored = stored.filter(pc.invert(pc.is_in(identities(stored, contract), flat(buried))))
        older = older.take(np.arange(older.num_rows)[::-1])
        places = pc.index_in(identities(stored, contract), value_set=flat(identities(older, contract)))
        older = older.take(places.drop_null())
        stored = completed(stored.filter(places.is_valid()), older)
        columns = {name: stored[name] for name in (*names, PARTITION_PATH)}
        hints = {ORIGIN: pa.array(stored_origins(stored)), UNCHANGED: stored[UNAVAILABLE]}
        given = {name: values for name, values in hints.items() if name in older.column_names}
        return [replacing(older, columns | given)] if stored.num_rows else []

    def _index(self, columns: Sequence[str]) -> Index:
        reader = SliceReader.of(self.snapshot, [RECORD_KEY, *columns], self.memory_budget)
        return Index(self.snapshot.file_slices, reader, Tombstones(self.snapshot), self.executor, reads_values=True)


def _in_order(chunk: Chunk) -> pa.Table:
    rows = chunk.load()
    return rows.take(pc.sort_indices(rows[ARRIVAL]))


def _shaped(rows: pa.Table, shape: pa.Schema) -> pa.Table:
    def column(field: pa.Field) -> pa.ChunkedArray | pa.Array:
        if field.name in rows.column_names:
            return rows[field.name]
        return pa.repeat(0, rows.num_rows) if field.name == ORIGIN else pa.nulls(rows.num_rows, field.type)

    return pa.Table.from_arrays(list(map(column, shape)), schema=shape)
