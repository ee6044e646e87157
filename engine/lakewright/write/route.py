"""This module tags a whole input in bounded memory, and sorts the result by file slice and partition.

An input that fits in memory is tagged at once. A larger one is mostly new keys that occur once: hashes find those,
and they go straight to base files. The rest is cut into shards by key, and tagged a shard at a time. Each step is a
task that takes and gives spilled rows, so it runs alike on threads and on a cluster.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Positions, as_mask, flat, resized
from lakewright.execution.hashing import KeyFinder, hash_text
from lakewright.execution.memory import release_free_memory
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spill import Piece, SpillStore, load_all
from lakewright.execution.splits import pack
from lakewright.format.commits import WriteStat
from lakewright.index.index import SLICE, Index
from lakewright.schema.meta import DELETED, KEY_HASH, PARTITION_PATH, RECORD_KEY
from lakewright.snapshot.files import FileSlice
from lakewright.write.runner import TaskRunner
from lakewright.write.stage import ARRIVAL, Chunk, load_with_paths, row_count
from lakewright.write.tag import LATE, Tagger

_BYTES_TO_SEEK_A_KEY = 200

_Shards = Mapping[int, Sequence[Piece]]


@dataclass
class Routes:
    """Routes say where rows go: `changes` by position in `slices`, `new_rows` by partition."""

    slices: Sequence[FileSlice] = ()
    changes: dict[int, list[Piece]] = field(default_factory=partial(defaultdict, list))
    new_rows: dict[str, list[Piece]] = field(default_factory=partial(defaultdict, list))
    tombstones: list[Piece] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    # Spark cannot merge a log with a null ordering value, so these slices are rewritten.
    unordered: frozenset[int] = frozenset()
    with_late_updates: frozenset[int] = frozenset()
    written: Sequence[WriteStat] = ()  # base files of new rows that a load has written already

    def extend(self, other: "Routes") -> None:
        for number, pieces in other.changes.items():
            self.changes[number] += pieces
        for partition, pieces in other.new_rows.items():
            self.new_rows[partition] += pieces
        self.tombstones += other.tombstones
        self.counts += other.counts
        self.unordered |= other.unordered
        self.with_late_updates |= other.with_late_updates


def route(chunks: Sequence[Chunk], tagger: Tagger, index: Index, runner: TaskRunner, shard_bytes: int) -> Routes:
    """`shard_bytes` is how much input is tagged at once."""
    routes = Routes(index.slices)
    if not chunks:
        return routes
    # Rows that workers have staged never pass through this process.
    if sum(chunk.nbytes for chunk in chunks) <= shard_bytes and not chunks[-1].hashes.is_shared:
        rows = load_with_paths([pair for chunk in chunks for pair in chunk.by_partition])
        by_fingerprint = tagger.needs_only_precedence
        entries = index.locate_by_fingerprint(rows) if by_fingerprint else index.locate(flat(rows[RECORD_KEY]))
        return replace(_tag(tagger, rows, entries, runner.spill), slices=index.slices)

    rounds, shard_count = _rounds_and_shards(chunks, index, shard_bytes)
    steps = _Steps(tagger, index.schema, runner.spill, shard_count, shard_bytes)
    known = _look_up(chunks, index, rounds, steps, runner)
    repeats = _find_repeats(chunks, known, steps, runner)

    mixed = [number for number, chunk in enumerate(chunks) if chunk.has_deletes or number in repeats]
    tasks = (partial(steps.separate, chunks[number], repeats[number]) for number in mixed)
    separated = dict(zip(mixed, runner.stream(tasks), strict=True))
    for number, chunk in enumerate(chunks):
        for partition, inserts in separated[number][0] if number in separated else chunk.by_partition:
            routes.new_rows[partition].append(inserts)
            routes.counts["inserted"] += inserts.num_rows
    if shards := gather(to_tag for _, to_tag in separated.values()):
        release_free_memory()
    for tagged in runner.stream(partial(steps.tag, shards[number], known[number]) for number in shards):
        routes.extend(tagged)
    return routes


def _rounds_and_shards(chunks: Sequence[Chunk], index: Index, shard_bytes: int) -> tuple[int, int]:
    """Decide in how many rounds the keys are looked up, or 0 to read all entries, and in how many shards to tag."""
    if (staged_bytes := sum(chunk.nbytes for chunk in chunks)) <= shard_bytes:
        return 1, 1
    # A row's compressed size is about that of its index entry in memory.
    stored_bytes = index.stored_bytes
    sought_bytes = row_count(chunks) * _BYTES_TO_SEEK_A_KEY
    rounds = shards_for(sought_bytes, shard_bytes)
    # Each round would read the row groups again, and only their keys are cached.
    is_looked_up = sought_bytes < stored_bytes and (rounds == 1 or index.reads_keys_only)
    found_bytes = staged_bytes if is_looked_up and not index.reads_values else stored_bytes
    # Several shards are tagged at once, and each is copied a few times on the way.
    return rounds if is_looked_up else 0, shards_for(staged_bytes + found_bytes, shard_bytes // 2)


def _look_up(chunks: Sequence[Chunk], index: Index, rounds: int, steps: "_Steps", runner: TaskRunner) -> _Shards:
    """Return by shard the entries of the input's keys, or with no `rounds` all entries."""
    sought = None
    if rounds:
        groups = pack(chunks, lambda chunk: chunk.nbytes, runner.min_task_bytes)
        sought = list(gather(runner.stream(partial(steps.spread_keys, some, rounds) for some in groups)).values())
    # Each task reads all of the sought keys, and holds a slice for each thread. So their number follows the runner.
    part_bytes = sum(each.size for each in index.slices) // runner.fan_out()
    parts = index.parts(max(4 * steps.shard_bytes, part_bytes))
    found = list(runner.stream(partial(steps.spread_entries, part, sought) for part in parts))
    if index.tombstones and index.tombstones.count:
        found.append(steps.spread_entries(replace(index, slices=()), sought))
    return gather(shards for some in found for shards in some)


def _find_repeats(chunks: Sequence[Chunk], entries: _Shards, steps: "_Steps", runner: TaskRunner) -> _Shards:
    """Return by chunk the arrival numbers of the rows whose key may occur twice, or be known to the table."""
    groups = pack((chunk.hashes for chunk in chunks), lambda piece: piece.nbytes, runner.min_task_bytes)
    hashes = gather(runner.stream(partial(steps.spread_hashes, some) for some in groups))
    starts = np.array([chunk.arrivals.start for chunk in chunks])
    return gather(runner.stream(partial(steps.find_repeats, hashes[n], entries[n], starts) for n in hashes))


@dataclass(frozen=True)
class _Steps:
    """Each method is a task."""

    tagger: Tagger
    entry_schema: pa.Schema
    spill: SpillStore
    shard_count: int
    shard_bytes: int

    def spread_keys(self, chunks: Sequence[Chunk], rounds: int) -> dict[int, Piece]:
        keys = pa.table({RECORD_KEY: pa.concat_arrays([flat(chunk.load()[RECORD_KEY]) for chunk in chunks])})
        return spread(keys, hash_text(keys[RECORD_KEY]), rounds, self.spill)

    def spread_entries(self, index: Index, sought: Sequence[Sequence[Piece]] | None) -> list[dict[int, Piece]]:
        """`sought` has the keys of each round."""
        finders = [None] if sought is None else (KeyFinder(pc.unique(load_all(each)[RECORD_KEY])) for each in sought)
        entries = (rows for keys in finders for rows in index.entries(keys))
        return [self._spread_by_key(rows) for rows in resized(entries, self.shard_bytes // 2)]

    def spread_hashes(self, pieces: Sequence[Piece]) -> dict[int, Piece]:
        hashes = load_all(pieces)
        return spread(hashes, hashes[KEY_HASH].to_numpy(), self.shard_count, self.spill)

    def find_repeats(self, pieces: Sequence[Piece], entries: Sequence[Piece], starts: Positions) -> dict[int, Piece]:
        """`starts` has each chunk's first arrival number."""
        hashes = load_all(pieces)
        in_order = np.sort(hashes[KEY_HASH].to_numpy())
        known = hash_text(self._load_entries(entries)[RECORD_KEY])
        if not len(suspects := pa.array(np.concatenate([in_order[1:][in_order[1:] == in_order[:-1]], known]))):
            return {}
        arrivals = np.asarray(hashes[ARRIVAL].filter(pc.is_in(hashes[KEY_HASH], suspects)))
        return self.spill.put_split(pa.table({ARRIVAL: arrivals}), np.searchsorted(starts, arrivals, side="right") - 1)

    def separate(self, chunk: Chunk, repeats: Sequence[Piece]) -> tuple[Sequence[tuple[str, Piece]], dict[int, Piece]]:
        """Return a chunk's plain inserts by partition, and its other rows by shard. Only pieces with such are read."""
        arrivals, first = chunk.hashes.load()[ARRIVAL].to_numpy(), chunk.arrivals.start
        is_repeat = np.zeros(len(arrivals), np.bool_)
        if repeats:
            is_repeat[load_all(repeats)[ARRIVAL].to_numpy() - first] = True
        starts = np.cumsum([0, *(piece.num_rows for _, piece in chunk.by_partition[:-1])])
        is_mixed = np.logical_or.reduceat(is_repeat[arrivals - first], starts) | chunk.has_deletes
        rows = load_with_paths(list(compress(chunk.by_partition, is_mixed)))
        to_tag = is_repeat[rows[ARRIVAL].to_numpy() - first] | as_mask(rows[DELETED])
        inserts = [*compress(chunk.by_partition, ~is_mixed), *_by_partition(rows.filter(~to_tag), self.spill)]
        return inserts, self._spread_by_key(rows if to_tag.all() else rows.filter(to_tag))

    def tag(self, rows: Sequence[Piece], entries: Sequence[Piece]) -> Routes:
        return _tag(self.tagger, load_all(rows), self._load_entries(entries), self.spill)

    def _spread_by_key(self, rows: pa.Table) -> dict[int, Piece]:
        return spread(rows, hash_text(rows[RECORD_KEY]), self.shard_count, self.spill)

    def _load_entries(self, pieces: Sequence[Piece]) -> pa.Table:
        return load_all(pieces) if pieces else self.entry_schema.empty_table()


def _tag(tagger: Tagger, rows: pa.Table, entries: pa.Table, spill: SpillStore) -> Routes:
    tagged = tagger.tag(rows, entries)
    by_slice = spill.put_split(tagged.changes.drop_columns([SLICE, PARTITION_PATH]), tagged.changes[SLICE].to_numpy())
    new_rows = {partition: [piece] for partition, piece in _by_partition(tagged.new_rows, spill)}
    tombstones = [spill.put(tagged.tombstones)] if tagged.tombstones.num_rows else []
    late = frozenset(pc.unique(tagged.changes[SLICE].filter(tagged.changes[LATE])).to_pylist())
    return Routes((), gather([by_slice]), new_rows, tombstones, tagged.counts, tagged.unordered, late)


def _by_partition(rows: pa.Table, spill: SpillStore) -> list[tuple[str, Piece]]:
    paths = pc.dictionary_encode(flat(rows[PARTITION_PATH]))
    pieces = spill.put_split(rows.drop_columns([PARTITION_PATH]), paths.indices.to_numpy())
    return list(zip(paths.dictionary.to_pylist(), pieces.values(), strict=True))
