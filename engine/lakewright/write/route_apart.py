"""The router's steps as jobs for a cluster, for rows that its workers have staged. This process handles only pieces."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import as_mask, replacing, resized, split_by
from lakewright.execution.hashing import KeyFinder, hash_text
from lakewright.execution.shards import gather, spread
from lakewright.execution.spool import Piece, Spool, load_all
from lakewright.execution.threads import Executor
from lakewright.index.index import SLICE, Index
from lakewright.schema.meta import DELETED, RECORD_KEY
from lakewright.write.dispatch import Dispatcher, excerpted
from lakewright.write.route import Router, Routes, all_new, contested_arrivals
from lakewright.write.splits import in_shares
from lakewright.write.stage import ARRIVAL, KEY_HASH, Chunk

_Spreads = list[dict[int, Piece]]


def route_apart(router: Router, chunks: Sequence[Chunk], dispatcher: Dispatcher) -> Routes:
    if not chunks:
        return Routes()
    index, size, scratch = router.index, router.shard_bytes, dispatcher.scratch
    rounds, count = router.rounds_and_shards(chunks)
    # A worker's router is handed the entries, and has no use for an index.
    far = replace(router, index=cast(Any, None), spool=scratch, executor=Executor(1))

    stored = gather(_stored(router, chunks, rounds, count, dispatcher))

    pieces = in_shares((chunk.hashes for chunk in chunks), lambda piece: piece.nbytes, size)
    hashes = gather(dispatcher.stream(partial(_spread_hashes, some, count, scratch) for some in pieces))
    starts = np.array([chunk.arrivals.start for chunk in chunks])
    contests = (partial(_contest, hashes[n], stored[n], index.schema, starts, scratch) for n in hashes)
    contested = gather(dispatcher.stream(contests))

    doubtful = [number for number, chunk in enumerate(chunks) if chunk.has_deletes or number in contested]
    sifts = (partial(_sift, far, chunks[number], contested[number], count) for number in doubtful)
    sifted = dict(zip(doubtful, dispatcher.stream(sifts), strict=True))
    routes = Routes()
    for number, chunk in enumerate(chunks):
        routes.extend(sifted[number][0] if number in sifted else all_new(chunk.by_partition))
    shards = gather(rows for _, rows in sifted.values())
    for settled in dispatcher.stream(partial(_settle, far, shards[n], stored[n], index.schema) for n in shards):
        routes.extend(settled)
    return routes


def _stored(router: Router, chunks: Sequence[Chunk], rounds: int, count: int, dispatcher: Dispatcher) -> _Spreads:
    """The entries of the input's keys, or with no `rounds` all entries."""
    index, size, scratch = router.index, router.shard_bytes, dispatcher.scratch
    has_tombstones = any(True for _ in index.tombstones.read())
    if not (index.slices or has_tombstones):
        return []
    sought, share_bytes = None, 4 * size
    if rounds:
        shares = in_shares(chunks, lambda chunk: chunk.nbytes, size)
        keys = gather(dispatcher.stream(partial(_spread_keys, some, rounds, scratch) for some in shares))
        sought = list(keys.values())
        # Each task reads all of the keys, so their number follows the cluster, and not the table.
        share_bytes = max(share_bytes, sum(each.size for each in index.slices) // (2 * dispatcher.slots()))
    numbers = in_shares(range(len(index.slices)), lambda number: index.slices[number].size, share_bytes)
    jobs = (partial(_spread_entries, _cut(index, some), some[0], sought, count, size, scratch) for some in numbers)
    found = [each for spreads in dispatcher.stream(jobs) for each in spreads]
    if has_tombstones:
        found += _spread_entries(replace(index, slices=()), 0, sought, count, size, scratch)
    return found


class _NoTombstones:
    def read(self) -> Iterable[tuple[str, pa.Table]]:
        return ()


def _cut(index: Index, numbers: Sequence[int]) -> Index:
    slices = [index.slices[number] for number in numbers]
    reader = excerpted(index.reader, slices)
    tombstones = cast(Any, _NoTombstones())
    # With no instant it stores no missing key file, which two runs of a task would write under one name.
    return replace(index, slices=slices, reader=reader, tombstones=tombstones, executor=Executor(1), instant="")


def _spread_keys(chunks: Sequence[Chunk], rounds: int, spool: Spool) -> dict[int, Piece]:
    keys = pa.concat_tables(chunk.load().select([RECORD_KEY]) for chunk in chunks)
    return spread(keys, hash_text(keys[RECORD_KEY]), rounds, spool)


def _spread_entries(
    index: Index, first: int, sought: Sequence[Sequence[Piece]] | None, count: int, nbytes: int, spool: Spool
) -> _Spreads:
    """`first` is the number that its first slice has in the whole index. `sought` has the keys of each round."""
    offset = pa.scalar(first, pa.int32())
    finders = [None] if sought is None else (KeyFinder(pc.unique(load_all(each)[RECORD_KEY])) for each in sought)
    found = (rows for keys in finders for rows in index.entries(keys))
    entries = (replacing(rows, {SLICE: pc.add(rows[SLICE], offset)}) for rows in found)
    return [spread(rows, hash_text(rows[RECORD_KEY]), count, spool) for rows in resized(entries, nbytes)]


def _spread_hashes(pieces: Sequence[Piece], count: int, spool: Spool) -> dict[int, Piece]:
    hashes = load_all(pieces)
    return spread(hashes, hashes[KEY_HASH].to_numpy(), count, spool)


def _entries(pieces: Sequence[Piece], schema: pa.Schema) -> pa.Table:
    return load_all(pieces) if pieces else schema.empty_table()


def _contest(
    hashes: Sequence[Piece], stored: Sequence[Piece], schema: pa.Schema, starts: np.ndarray, spool: Spool
) -> dict[int, Piece]:
    """One shard's contested arrivals, by the number of their chunk."""
    arrivals = contested_arrivals(load_all(hashes), _entries(stored, schema))
    parts = split_by(pa.table({ARRIVAL: arrivals}), np.searchsorted(starts, arrivals, side="right") - 1)
    return dict(zip(parts, spool.put_all(parts.values()), strict=True))


def _sift(router: Router, chunk: Chunk, contested: Sequence[Piece], count: int) -> tuple[Routes, dict[int, Piece]]:
    rows = chunk.load()
    doubtful = as_mask(rows[DELETED])
    if contested:
        doubtful = doubtful | np.isin(rows[ARRIVAL].to_numpy(), load_all(contested)[ARRIVAL].to_numpy())
    new_rows, rest = router.by_partition(rows.filter(~doubtful)), rows.filter(doubtful)
    return all_new(new_rows), spread(rest, hash_text(rest[RECORD_KEY]), count, router.spool)


def _settle(router: Router, rows: Sequence[Piece], stored: Sequence[Piece], schema: pa.Schema) -> Routes:
    return router.settle(load_all(rows), _entries(stored, schema))
