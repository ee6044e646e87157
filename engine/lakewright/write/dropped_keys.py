"""An overwrite deletes the keys that it leaves out, so each gets a tombstone with its row's ordering value."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.table import TableContract
from lakewright.context import TableContext
from lakewright.execution.batches import all_false, as_mask, resized
from lakewright.execution.hashing import hash_text
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spill import Piece, SpillStore, load_all
from lakewright.index.tombstones import Tombstones
from lakewright.merge.precedence import number_keys, precedence_under
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, DELETED, KEY_HASH, PARTITION_PATH, RECORD_KEY
from lakewright.snapshot.files import FileSlice
from lakewright.write.stage import Chunk, row_count


def tombstones_of_dropped_keys(
    context: TableContext,
    tombstones: Tombstones,
    replaced: Sequence[FileSlice],
    chunks: Sequence[Chunk],
    instant: str,
    spill: SpillStore,
) -> list[Piece]:
    """The input's keys are known by their hashes. A false match only leaves a key with no tombstone."""
    snapshot, schema, budget = tombstones.snapshot, tombstones.schema, context.policy.memory_budget
    contract, reader = snapshot.contract, SliceReader.of(snapshot, [RECORD_KEY, *snapshot.contract.compared], budget)
    # A row's compressed size is about that of its key and ordering values in memory.
    count = shards_for(sum(each.size for each in replaced) + 8 * row_count(chunks) + 1, budget // 8)

    def rows_of(file_slice: FileSlice) -> Iterator[pa.Table]:
        for rows in reader.rows(file_slice):
            rows = rows.filter(rows[contract.compared[0]].is_valid())
            constants = {PARTITION_PATH: file_slice.partition, COMMIT_TIME: instant, COMMIT_SEQNO: ""}
            columns = (pa.repeat(constants[n], len(rows)) if n in constants else rows[n] for n in schema.names)
            yield pa.table(list(columns), schema=schema)

    def by_shard(tables: Iterator[pa.Table]) -> dict[int, list[Piece]]:
        hashed = (_with_hashes(rows, contract) for rows in resized(tables, budget // 8))
        return gather(spread(rows, rows[KEY_HASH].to_numpy(), count, spill) for rows in hashed)

    given = (_hashes_of(chunk, contract) for chunk in chunks)
    kept = gather(spread(rows, rows[KEY_HASH].to_numpy(), count, spill) for rows in given)
    stored = by_shard(rows for file_slice in replaced for rows in rows_of(file_slice))
    earlier, pieces = by_shard(rows for _, rows in tombstones.read()), []
    for shard, some in stored.items():
        rows = load_all(some)
        if kept[shard]:
            rows = rows.filter(~as_mask(pc.is_in(rows[KEY_HASH], load_all(kept[shard])[KEY_HASH])))
        if rows.num_rows and earlier[shard]:
            rows = _not_below(load_all(earlier[shard]), rows, contract)
        pieces += [spill.put(rows)] if rows.num_rows else []
    return pieces


def _hashes_of(chunk: Chunk, contract: TableContract) -> pa.Table:
    hashes = chunk.hashes.load()[KEY_HASH].to_numpy()
    if contract.key_scope == "partition":
        paths = hash_text(pa.array([path for path, _ in chunk.by_partition], pa.string()))
        hashes = hashes + np.repeat(paths, [piece.num_rows for _, piece in chunk.by_partition])
    return pa.table({KEY_HASH: hashes})


def _with_hashes(rows: pa.Table, contract: TableContract) -> pa.Table:
    hashes = hash_text(rows[RECORD_KEY])
    if contract.key_scope == "partition":
        hashes = hashes + hash_text(rows[PARTITION_PATH])
    return rows.append_column(KEY_HASH, pa.array(hashes))


def _not_below(earlier: pa.Table, rows: pa.Table, contract: TableContract) -> pa.Table:
    """A tombstone is never lowered, and an earlier overwrite may have stored a row below its key's."""
    both, keys = pa.concat_tables([earlier, rows]), number_keys(contract, earlier, rows)
    versions = both.append_column(DELETED, all_false(both.num_rows))
    winners = precedence_under(contract).winners(versions, keys.indices.to_numpy(), len(keys.dictionary))
    return both.take(winners[winners >= earlier.num_rows])
