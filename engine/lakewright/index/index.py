"""The index finds keys through key files in large base files, and elsewhere by reading key and ordering columns.

An entry has the reader's columns, `DELETED`, `SLICE` and its partition, and is one of:

- a live row in that slice;
- a key deleted in that slice's logs, and still in its base file or its bucket;
- a tombstone, whose slice is `NO_SLICE`.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Positions, all_false, as_mask, flat, replacing, resized
from lakewright.execution.hashing import Hashes, KeyFinder
from lakewright.execution.lazy import lazy
from lakewright.execution.splits import pack
from lakewright.execution.threads import Executor
from lakewright.format import key_file
from lakewright.index.cache import CachedSlice
from lakewright.index.confirmation import UNCONFIRMED, keys_to_confirm
from lakewright.index.key_files import FEW_KEYS, Candidates, KeyFiles
from lakewright.index.key_writer import has_key_file
from lakewright.index.slice_filter import KeyRange, SliceFilter
from lakewright.index.stored_keys import stored_keys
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
    is_confirmed: bool = True


# A slice that has been searched comes with the hashes of all its keys, if those are at hand.
_Searched = tuple[FileSlice, Hashes | None, list[_Match]]


@dataclass(frozen=True)
class Index:
    """`SLICE` is a position in `slices`. With `reads_values` the reader has wide columns, which are read sparingly."""

    slices: Sequence[FileSlice]
    reader: SliceReader
    tombstones: Tombstones | None
    executor: Executor
    reads_values: bool
    key_range: KeyRange = field(default_factory=KeyRange)  # no key outside it is ever asked for
    instant: str = ""  # of the write that may store the key files which it finds missing
    first_slice: int = 0  # the number of the first of `slices`, if this is a part of an index

    def __reduce__(self) -> tuple[object, ...]:
        """A worker gets a view of the timeline. It stores no key file, which two runs would write under one name."""
        reader = self.reader.on(TimelineView.of(self.reader.moment.timeline, self.slices))
        fields = (self.slices, reader, self.tombstones, self.executor, self.reads_values, self.key_range)
        return Index, (*fields, "", self.first_slice)

    def parts(self, least_bytes: int) -> Iterator[Self]:
        """Cut the index by its slices. No part has the tombstones."""
        first = self.first_slice
        for slices in pack(self.slices, lambda each: each.size, least_bytes):
            yield replace(self, slices=slices, tombstones=None, first_slice=first)
            first += len(slices)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self._projection.schema, (SLICE, pa.int32()), (PARTITION_PATH, pa.string())])

    @property
    def stored_bytes(self) -> int:
        """This is the size of the slices that may hold a key."""
        return sum(each.size for each in self.slices if self.key_range.may_be_in(each))

    @lazy
    def reads_keys_only(self) -> bool:
        """Tell whether the reader has no column but the record key and those that order its versions."""
        stored = self._key_files
        return stored is not None and set(self._projection.names) <= {RECORD_KEY, *stored.ordering.names}

    def locate(self, keys: pa.Array) -> pa.Table:
        """Return the entries of these keys."""
        return pa.concat_tables([self.schema.empty_table(), *self.entries(KeyFinder(pc.unique(keys)))])

    def locate_by_fingerprint(self, rows: pa.Table) -> pa.Table:
        """Return entries against which the table's precedence does with these rows what it would against the true ones.

        Only the matches that could change that are confirmed, so most batches read no base file.
        """
        if not self._can_assume:
            return self.locate(flat(rows[RECORD_KEY]))
        numbered = pc.dictionary_encode(flat(rows[RECORD_KEY]))
        keys, contract = KeyFinder(numbered.dictionary), self._projection.properties.contract
        entries = pa.concat_tables(self._entries(keys, confirms=False))
        if pc.any(entries[UNCONFIRMED]).as_py():
            entries = entries.combine_chunks()
            _, entry_keys = keys.find(entries[RECORD_KEY])
            doubtful = keys_to_confirm(rows, numbered.indices.to_numpy(), entries, entry_keys, contract)
            if doubtful.any():
                confirmed = self._entries(KeyFinder(keys.keys.filter(doubtful)), confirms=True)
                entries = pa.concat_tables([entries.filter(~doubtful[entry_keys]), *confirmed])
        return entries.drop_columns(UNCONFIRMED)

    def entries(self, keys: KeyFinder | None = None) -> Iterator[pa.Table]:
        """Stream the entries of some keys, or of all, a few slices at a time."""
        return (rows.drop_columns(UNCONFIRMED) for rows in self._entries(keys, confirms=True))

    def _entries(self, keys: KeyFinder | None, confirms: bool) -> Iterator[pa.Table]:
        held: list[_Match] = []
        size = 0
        for matches in self._by_slice(keys, confirms):
            held += matches
            if (size := size + sum(each.rows.get_total_buffer_size() for each in matches)) >= _STEP_BYTES:
                yield self._merge(held)
                held, size = [], 0
        yield self._merge(held)
        for rows in _with_keys(keys, (rows for _, rows in (self.tombstones.read() if self.tombstones else ()))):
            deletes = self._projection.deletes(rows).append_column(UNCONFIRMED, all_false(rows.num_rows))
            yield _with_location(deletes, np.full(rows.num_rows, NO_SLICE), rows[PARTITION_PATH])

    @property
    def _projection(self) -> Projection:
        return self.reader.file_reader.projection

    @lazy
    def _key_files(self) -> KeyFiles | None:
        return KeyFiles.of(self.reader.storage, self.reader.projection)

    @property
    def _can_assume(self) -> bool:
        """A key must be in its own bucket. Texts are checked against the stored spelling, which no ceiling has."""
        properties, merger = self._projection.properties, self._projection.merger
        if not self.reads_keys_only or properties.contract.buckets or merger.settings.fills != "nothing":
            return False
        is_text = any(self._projection.schema.field(name).type == pa.string() for name in merger.rule.ordering)
        return not is_text and merger.rule.ordering == properties.contract.compared

    def _by_slice(self, keys: KeyFinder | None, confirms: bool) -> Iterator[list[_Match]]:
        storage = self.reader.storage
        slice_filter = SliceFilter.take(storage, len(self.slices)) if keys else None
        numbers = slice_filter.may_hold(self.slices, keys.hashes) if keys and slice_filter else range(len(self.slices))
        slices = {number: self.slices[number] for number in numbers if self.key_range.may_be_in(self.slices[number])}
        for file_slice, hashes, matches in self._search(slices, keys, confirms):
            if slice_filter and hashes is not None:
                slice_filter.learn(file_slice, hashes)
            yield matches
        if slice_filter:
            slice_filter.put_back(storage)

    def _search(self, slices: Mapping[int, FileSlice], keys: KeyFinder | None, confirms: bool) -> Iterator[_Searched]:
        """A base file that is large, or whose wide columns are wanted, is searched apart from its logs."""
        large = {n: each.base for n, each in slices.items() if each.base and has_key_file(each.base)}
        stored, work = self._key_files, {}
        found = stored.find(large, keys.hashes, self.executor.workers) if stored and keys and large else {}
        for number, each in sorted(slices.items(), key=lambda pair: largest_first(pair[1])):
            is_apart = self.reads_values or number in large
            cached = CachedSlice.of(self.reader, replace(each, base=None) if is_apart else each)
            work[each.group] = number, each.base if is_apart else None, cached

        def search(unread: FileSlice) -> Generator[_Searched, None, None]:
            number, base, cached = work.pop(unread.group)
            matches, all_hashes = [], None
            if keys and (candidates := found.get(number)):
                assert base
                matches += self._candidate_rows(number, base, candidates, keys, confirms)
            elif base:
                matches += (_Match(number, False, rows) for rows in self._read_base(base, keys, number in found))
            for versions in cached.versions():
                rows, unlogged, all_hashes = versions.rows, versions.in_base, None if base else versions.hashes
                if keys:
                    hits, _ = keys.find(rows[RECORD_KEY], versions.hashes)
                    rows, unlogged = rows.take(hits) if len(hits) else rows[:0], int(np.searchsorted(hits, unlogged))
                matches += [_Match(number, False, rows.slice(0, unlogged)), _Match(number, True, rows.slice(unlogged))]
            yield slices[number], all_hashes, [each for each in matches if each.rows.num_rows]

        def reads_base(number: int) -> bool:
            return not (candidates := found.get(number)) or (confirms and len(candidates.rows) > 0)

        unread = [cached.unread for *_, cached in work.values()]
        # Small files cost mostly Python, in which threads only wait for each other.
        scanned = (base for number, base, _ in work.values() if base and reads_base(number))
        is_light = sum(each.size for each in unread) + sum(base.size for base in scanned) < _LIGHT_BYTES
        executor = Executor(1) if is_light and (not keys or len(keys.keys) <= FEW_KEYS) else self.executor
        return interleaved(executor, self.reader.storage, unread, search, first_ranges)

    def _candidate_rows(
        self, number: int, base: DataFile, candidates: Candidates, keys: KeyFinder, confirms: bool
    ) -> list[_Match]:
        """Return the versions that a key file points at: as stored, or else with the file's ceiling, if it has one."""
        if not (count := len(candidates.rows)):
            return []
        files, names = self.reader.file_reader, self._projection.names
        if not confirms and not any(values.null_count for values in candidates.ceiling.columns):
            columns = {name: pa.repeat(candidates.ceiling[name][0], count) for name in candidates.ceiling.column_names}
            assumed = pa.table(columns | {RECORD_KEY: keys.keys.take(candidates.keys)}).select(names)
            return [_Match(number, False, assumed.append_column(DELETED, all_false(count)), is_confirmed=False)]
        rows = candidates.rows[np.diff(candidates.rows, prepend=-1) > 0]
        stored = stored_keys(files, base, rows) if self.reads_keys_only else files.base_rows(base, rows)
        return [_Match(number, False, rows) for rows in _with_keys(keys, stored)]

    def _read_base(self, base: DataFile, keys: KeyFinder | None, lacks_key_file: bool) -> Iterable[pa.Table]:
        files, projection, stored = self.reader.file_reader, self._projection, self._key_files
        if lacks_key_file and stored and self.instant and files.row_count(base) <= key_file.MOST_ROWS:
            wider = replace(files, projection=projection.only([*projection.names, *stored.ordering.names]))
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
        changes = projection.merger.merge(logged, numbers, len(pairs)).select(stored.column_names)

        rows, positions = KeyFinder(keys.dictionary).find(stored[RECORD_KEY])
        theirs = slices[rows] << 32 | positions
        numbers = np.searchsorted(pairs, theirs)
        is_changed = pairs.take(numbers, mode="clip") == theirs
        rows, numbers = rows[is_changed], numbers[is_changed]
        versions = pa.concat_tables([stored.take(rows), changes])
        changes = projection.merger.merge(versions, np.concatenate([numbers, np.arange(len(pairs))]), len(pairs))
        # A log that loses to a ceiling may yet beat the stored row. With no ordering value, the entry gets confirmed.
        if pc.any(is_open := changes[UNCONFIRMED]).as_py():
            ordering = projection.merger.rule.ordering
            changes = replacing(changes, {name: pc.if_else(is_open, None, changes[name]) for name in ordering})

        unchanged = np.ones(stored.num_rows, np.bool_)
        unchanged[rows] = False
        is_entry = ~as_mask(changes[DELETED]) | bool(projection.properties.contract.buckets)
        is_entry[numbers] = True
        slices = np.concatenate([slices[unchanged], pairs[is_entry] >> 32])
        return self._located(pa.concat_tables([stored.filter(unchanged), changes.filter(is_entry)]), slices)

    def _located(self, versions: pa.Table, slices: Positions) -> pa.Table:
        is_present = np.bincount(slices) > 0
        partitions = pa.array([self.slices[n].partition for n in np.flatnonzero(is_present).tolist()], pa.string())
        return _with_location(versions, slices + self.first_slice, partitions.take(np.cumsum(is_present)[slices] - 1))


def _with_keys(keys: KeyFinder | None, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    for table in resized(tables, _STEP_BYTES // 2):
        yield table if keys is None else table.take(keys.find(table[RECORD_KEY])[0])


def _concatenate(matches: Sequence[_Match], schema: pa.Schema) -> tuple[pa.Table, Positions]:
    rows = pa.concat_tables([schema.empty_table(), *(each.rows for each in matches)], promote_options="default")
    counts = [each.rows.num_rows for each in matches]
    is_unconfirmed = np.repeat(np.array([not each.is_confirmed for each in matches], np.bool_), counts)
    slices = np.repeat(np.array([each.slice for each in matches], np.int64), counts)
    return rows.append_column(UNCONFIRMED, pa.array(is_unconfirmed)), slices


def _with_location(versions: pa.Table, slices: Positions, partitions: pa.Array) -> pa.Table:
    return versions.append_column(SLICE, pa.array(slices, pa.int32())).append_column(PARTITION_PATH, partitions)
