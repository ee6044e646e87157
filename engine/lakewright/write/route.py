"""Sends staged rows to file slices and partitions, in bounded memory.

An input that fits in memory is settled at once. A larger one is mostly new keys that occur once: hashes find
those, and they go straight to base files. The rest is cut into shards by key, and settled a shard at a time.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.origins import numbered_by_origin
from lakewright.execution.batches import Mask, as_mask, flat, resized
from lakewright.execution.hashing import KeyFinder, hash_text
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spool import Piece, Spool, load_all
from lakewright.execution.threads import Executor
from lakewright.index.index import SLICE, Index
from lakewright.schema.meta import DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.write.stage import ARRIVAL, KEY_HASH, Chunk
from lakewright.write.tag import Tagger

_BYTES_TO_SEEK_A_KEY = 200


@dataclass
class Routes:
    """Where rows go: `changes` by position in the index's slices, `new_rows` by partition."""

    changes: dict[int, list[Piece]] = field(default_factory=partial(defaultdict, list))
    new_rows: dict[str, list[Piece]] = field(default_factory=partial(defaultdict, list))
    tombstones: list[Piece] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    # Spark cannot merge a log with a null ordering value, so these slices are rewritten.
    unordered: frozenset[int] = frozenset()

    def extend(self, other: "Routes") -> None:
        for number, pieces in other.changes.items():
            self.changes[number] += pieces
        for partition, pieces in other.new_rows.items():
            self.new_rows[partition] += pieces
        self.tombstones += other.tombstones
        self.counts += other.counts
        self.unordered |= other.unordered

    def number_by_origin(self) -> None:
        for pieces in (*self.changes.values(), *self.new_rows.values()):
            pieces[:] = map(numbered_by_origin, pieces)


@dataclass(frozen=True)
class Router:
    """`shard_bytes` is how much input is settled at once."""

    tagger: Tagger
    index: Index
    spool: Spool
    executor: Executor
    shard_bytes: int

    def route(self, chunks: Sequence[Chunk]) -> Routes:
        if not chunks:
            return Routes()
        if sum(chunk.nbytes for chunk in chunks) <= self.shard_bytes:
            rows = pa.concat_tables(chunk.load() for chunk in chunks)
            return self.settle(rows, self.index.locate(flat(rows[RECORD_KEY])))
        rounds, shard_count = self.rounds_and_shards(chunks)
        found = self._looked_up(chunks, rounds) if rounds else self.index.entries()
        return self._route_in_shards(chunks, found, shard_count)

    def rounds_and_shards(self, chunks: Sequence[Chunk]) -> tuple[int, int]:
        """In how many rounds the keys are looked up, or 0 to read all entries, and in how many shards rows settle."""
        staged_bytes = sum(chunk.nbytes for chunk in chunks)
        if staged_bytes <= self.shard_bytes:
            return 1, 1
        # A row's compressed size is about that of its index entry in memory.
        stored_bytes = sum(file_slice.size for file_slice in self.index.slices)
        sought_bytes = chunks[-1].arrivals.stop * _BYTES_TO_SEEK_A_KEY
        rounds = shards_for(sought_bytes, self.shard_bytes)
        # Each round would read the row groups again for what the key files lack.
        is_looked_up = sought_bytes < stored_bytes and (rounds == 1 or self.index.needs_no_base_file)
        found_bytes = staged_bytes if is_looked_up and not self.index.reads_values else stored_bytes
        return rounds if is_looked_up else 0, shards_for(staged_bytes + found_bytes, self.shard_bytes)

    def _looked_up(self, chunks: Sequence[Chunk], rounds: int) -> Iterator[pa.Table]:
        """The entries of an input that has few keys beside the table's."""
        keys = (pa.table({RECORD_KEY: flat(chunk.load()[RECORD_KEY])}) for chunk in chunks)
        for pieces in gather(spread(some, hash_text(some[RECORD_KEY]), rounds, self.spool) for some in keys).values():
            yield from self.index.entries(KeyFinder(pc.unique(load_all(pieces)[RECORD_KEY])))

    def _route_in_shards(self, chunks: Sequence[Chunk], found: Iterable[pa.Table], shard_count: int) -> Routes:
        def by_key(table: pa.Table) -> dict[int, Piece]:
            return spread(table, hash_text(table[RECORD_KEY]), shard_count, self.spool)

        def by_hash(chunk: Chunk) -> dict[int, Piece]:
            hashes = chunk.hashes.load()
            return spread(hashes, hashes[KEY_HASH].to_numpy(), shard_count, self.spool)

        stored = gather(map(by_key, resized(found, self.shard_bytes // 2)))
        hashes = gather(self.executor.stream(by_hash, chunks))

        def entries(shard: int) -> pa.Table:
            return load_all(stored[shard]) if stored[shard] else self.index.schema.empty_table()

        contested = np.zeros(chunks[-1].arrivals.stop, np.bool_)
        for arrivals in self.executor.stream(
            lambda shard: contested_arrivals(load_all(hashes[shard]), entries(shard)), hashes
        ):
            contested[arrivals] = True

        def sift(chunk: Chunk) -> tuple[Routes, dict[int, Piece]]:
            if not chunk.has_deletes and not contested[chunk.arrivals].any():
                return all_new(chunk.by_partition), {}
            rows = chunk.load()
            doubtful: Mask = contested[rows[ARRIVAL].to_numpy()] | as_mask(rows[DELETED])
            return all_new(self.by_partition(rows.filter(~doubtful))), by_key(rows.filter(doubtful))

        routes = Routes()
        sifted = list(self.executor.stream(sift, chunks))
        for uncontested, _ in sifted:
            routes.extend(uncontested)
        shards = gather(doubtful for _, doubtful in sifted)
        for settled in self.executor.stream(lambda shard: self.settle(load_all(shards[shard]), entries(shard)), shards):
            routes.extend(settled)
        return routes

    def settle(self, rows: pa.Table, entries: pa.Table) -> Routes:
        settled = self.tagger.settle(rows, entries)
        routes = Routes(counts=settled.counts, unordered=settled.unordered)
        changes = settled.changes.drop_columns([SLICE, PARTITION_PATH])
        for number, piece in self.spool.put_split(changes, settled.changes[SLICE].to_numpy()).items():
            routes.changes[number].append(piece)
        for partition, piece in self.by_partition(settled.new_rows):
            routes.new_rows[partition].append(piece)
        if settled.tombstones.num_rows:
            routes.tombstones += self.spool.put_all([settled.tombstones])
        return routes

    def by_partition(self, rows: pa.Table) -> list[tuple[str, Piece]]:
        paths = pc.dictionary_encode(flat(rows[PARTITION_PATH]))
        pieces = self.spool.put_split(rows.drop_columns([PARTITION_PATH]), paths.indices.to_numpy())
        return list(zip(paths.dictionary.to_pylist(), pieces.values(), strict=True))


def contested_arrivals(hashes: pa.Table, entries: pa.Table) -> np.ndarray:
    """The arrival numbers of rows whose key may occur twice in the input, or be known to the table."""
    ours = hashes[KEY_HASH].to_numpy()
    in_order = np.sort(ours)
    suspects = np.concatenate([in_order[1:][in_order[1:] == in_order[:-1]], hash_text(entries[RECORD_KEY])])
    return np.asarray(hashes[ARRIVAL].filter(pc.is_in(hashes[KEY_HASH], pa.array(suspects))))


def all_new(by_partition: Iterable[tuple[str, Piece]]) -> Routes:
    routes = Routes()
    for partition, piece in by_partition:
        routes.new_rows[partition].append(piece)
        routes.counts["inserted"] += piece.num_rows
    return routes
