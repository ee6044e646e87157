"""The index finds keys through key files in large base files, and elsewhere by reading key and ordering columns.

An entry has the reader's columns, `DELETED`, `SLICE` and its partition, and is one of:

- a live row in that slice;
- a key deleted in that slice's logs, and still in its base file or its bucket;
- a tombstone, whose slice is `NO_SLICE`.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Positions, as_mask, flat, resized
from lakewright.execution.hashing import KeyFinder
from lakewright.execution.lazy import lazy
from lakewright.execution.splits import pack
from lakewright.execution.threads import Executor
from lakewright.format import key_file
from lakewright.index.cache import CachedSlice
from lakewright.index.key_files import Found, KeyFiles
from lakewright.index.key_writer import has_key_file
from lakewright.index.tombstones import Tombstones
from lakewright.read.fetching import first_ranges, interleaved
from lakewright.read.projection import Projection
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.snapshot.files import DataFile, FileSlice, largest_first
from lakewright.snapshot.timeline_view import TimelineView

SLICE = "lakewright.slice"
NO_SLICE = -1

# Small parts are joined, since each search and each merge has a fixed cost.
_STEP_BYTES = 8 * 2**20
_LIGHT_BYTES = 2 * 2**20


class _Match(NamedTuple):
    """These versions are from a slice's base file, or from its logs."""

    slice: int
    is_logged: bool
    rows: pa.Table


@dataclass(frozen=True)
class Index:
    """`SLICE` is a position in `slices`. With `reads_values` the reader has wide columns, which are read sparingly."""

    slices: Sequence[FileSlice]
    reader: SliceReader
    tombstones: Tombstones | None
    executor: Executor
    reads_values: bool
    instant: str = ""  # of the write that may store the key files which it finds missing
    first_slice: int = 0  # the number of the first of `slices`, if this is a part of an index

    def __reduce__(self) -> tuple[object, ...]:
        """A worker gets a view of the timeline. It stores no key file, which two runs would write under one name."""
        reader = self.reader.on(TimelineView.of(self.reader.moment.timeline, self.slices))
        return Index, (self.slices, reader, self.tombstones, self.executor, self.reads_values, "", self.first_slice)

    def parts(self, least_bytes: int) -> Iterator[Self]:
        """Cut the index by its slices. No part has the tombstones."""
        first = self.first_slice
        for slices in pack(self.slices, lambda each: each.size, least_bytes):
            yield replace(self, slices=slices, tombstones=None, first_slice=first)
            first += len(slices)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self._projection.schema, (SLICE, pa.int32()), (PARTITION_PATH, pa.string())])

    def locate(self, keys: pa.Array) -> pa.Table:
        """Return the entries of these keys."""
        return pa.concat_tables([self.schema.empty_table(), *self.entries(KeyFinder(pc.unique(keys)))])

    def entries(self, keys: KeyFinder | None = None) -> Iterator[pa.Table]:
        """Stream the entries of some keys, or of all, a few slices at a time."""
        held: list[_Match] = []
        size = 0
        for matches in self._by_slice(keys):
            held += matches
            if (size := size + sum(each.rows.get_total_buffer_size() for each in matches)) >= _STEP_BYTES:
                yield self._merge(held)
                held, size = [], 0
        if held:
            yield self._merge(held)
        for rows in _with_keys(keys, (rows for _, rows in (self.tombstones.read() if self.tombstones else ()))):
            slices = np.full(rows.num_rows, NO_SLICE)
            yield _with_location(self._projection.deletes(rows), slices, rows[PARTITION_PATH])

    @lazy
    def needs_no_base_file(self) -> bool:
        """Tell whether key files have all of the reader's columns."""
        stored = KeyFiles.of(self.reader.storage, self.reader.projection)
        return stored is not None and set(self._projection.names) <= set(stored.schema.names)

    @property
    def _projection(self) -> Projection:
        return self.reader.file_reader.projection

    @lazy
    def _partitions(self) -> pa.Array:
        return pa.array([each.partition for each in self.slices], pa.string())

    def _by_slice(self, keys: KeyFinder | None) -> Iterator[list[_Match]]:
        """A base file that is large, or whose wide columns are wanted, is searched apart from its logs."""
        stored = KeyFiles.of(self.reader.storage, self.reader.projection)
        large = {n: each.base for n, each in enumerate(self.slices) if each.base and has_key_file(each.base)}
        found, work = stored.find(large, keys, self.executor.workers) if stored and keys and large else {}, {}
        for number, each in sorted(enumerate(self.slices), key=lambda pair: largest_first(pair[1])):
            is_apart = self.reads_values or number in large
            cached = CachedSlice.of(self.reader, replace(each, base=None) if is_apart else each)
            work[each.group] = number, each.base if is_apart else None, cached

        def search(unread: FileSlice) -> Generator[list[_Match], None, None]:
            number, base, cached = work.pop(unread.group)
            in_base = self._in_base(base, keys, stored if number in found else None, found.get(number)) if base else ()
            matches = [_Match(number, False, rows) for rows in in_base]
            for versions in cached.versions():
                rows, unlogged = versions.rows, versions.in_base
                if keys:
                    hits, _ = keys.find(rows[RECORD_KEY], versions.hashes)
                    rows, unlogged = rows.take(hits) if len(hits) else rows[:0], int(np.searchsorted(hits, unlogged))
                matches += [_Match(number, False, rows.slice(0, unlogged)), _Match(number, True, rows.slice(unlogged))]
            yield [each for each in matches if each.rows.num_rows]

        unread = [cached.unread for *_, cached in work.values()]
        # Small files cost mostly Python, in which threads only wait for each other.
        scanned = (base for n, base, _ in work.values() if base and not (found.get(n) and self.needs_no_base_file))
        is_light = sum(each.size for each in unread) + sum(base.size for base in scanned) < _LIGHT_BYTES
        executor = Executor(1) if is_light else self.executor
        return interleaved(executor, self.reader.storage, unread, search, first_ranges)

    def _in_base(
        self, base: DataFile, keys: KeyFinder | None, stored: KeyFiles | None, found: Found | None
    ) -> Iterable[pa.Table]:
        files, projection = self.reader.file_reader, self._projection
        if found and self.needs_no_base_file:
            return [found.values.select(projection.names).append_column(DELETED, pa.repeat(False, len(found.rows)))]
        if found:
            return _with_keys(keys, files.base_with_rows(base, found.rows)) if len(found.rows) else ()
        if stored and self.instant and files.row_count(base) <= key_file.MOST_ROWS:
            wider = replace(files, projection=projection.only([*projection.names, *stored.schema.names]))
            rebuilt = stored.rebuilding(base, wider.base(base), self.instant)
            return (rows.select(projection.schema.names) for rows in _with_keys(keys, rebuilt))
        return _with_keys(keys, files.base_with_keys(base, keys) if keys and self.reads_values else files.base(base))

    def _merge(self, matches: Sequence[_Match]) -> pa.Table:
        """Return the entries of whole slices. Only the keys that have been logged need merging."""
        projection = self._projection
        stored, slices = _concatenate([each for each in matches if not each.is_logged], projection.schema)
        logged, logged_slices = _concatenate([each for each in matches if each.is_logged], projection.schema)
        if not logged.num_rows:
            return self._located(stored, slices)
        keys = pc.dictionary_encode(flat(logged[RECORD_KEY]))
        pairs, numbers = np.unique(logged_slices << 32 | keys.indices.to_numpy(), return_inverse=True)
        changes = projection.merger.merge(logged, numbers, len(pairs)).select(projection.schema.names)

        rows, positions = KeyFinder(keys.dictionary).find(stored[RECORD_KEY])
        theirs = slices[rows] << 32 | positions
        numbers = np.searchsorted(pairs, theirs)
        is_changed = pairs.take(numbers, mode="clip") == theirs
        rows, numbers = rows[is_changed], numbers[is_changed]
        versions = pa.concat_tables([stored.take(rows), changes])
        changes = projection.merger.merge(versions, np.concatenate([numbers, np.arange(len(pairs))]), len(pairs))

        unchanged = np.ones(stored.num_rows, np.bool_)
        unchanged[rows] = False
        is_entry = ~as_mask(changes[DELETED]) | bool(projection.properties.contract.buckets)
        is_entry[numbers] = True
        slices = np.concatenate([slices[unchanged], pairs[is_entry] >> 32])
        return self._located(pa.concat_tables([stored.filter(unchanged), changes.filter(is_entry)]), slices)

    def _located(self, versions: pa.Table, slices: Positions) -> pa.Table:
        return _with_location(versions, slices + self.first_slice, self._partitions.take(slices))


def _with_keys(keys: KeyFinder | None, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    for table in resized(tables, _STEP_BYTES // 2):
        yield table if keys is None else table.take(keys.find(table[RECORD_KEY])[0])


def _concatenate(matches: Sequence[_Match], schema: pa.Schema) -> tuple[pa.Table, Positions]:
    rows = pa.concat_tables([schema.empty_table(), *(each.rows for each in matches)], promote_options="default")
    slices = np.array([each.slice for each in matches], np.int64)
    return rows, np.repeat(slices, [each.rows.num_rows for each in matches])


def _with_location(versions: pa.Table, slices: Positions, partitions: pa.Array) -> pa.Table:
    return versions.append_column(SLICE, pa.array(slices, pa.int32())).append_column(PARTITION_PATH, partitions)
