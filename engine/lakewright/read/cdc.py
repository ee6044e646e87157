"""This finds each change, with its before and after images, by comparing file groups before and after each commit.

It needs nothing from the writer. As in Spark's CDC query, a row that moves to another file group is a delete
and an insert.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import TimeRangeError
from lakewright.execution.batches import as_mask, flat, if_within, resized, rows_differ
from lakewright.execution.hashing import KeyFinder
from lakewright.execution.shards import joint_shards
from lakewright.execution.spill import Piece, SpillStore
from lakewright.format.instants import Instant
from lakewright.read.changes import Changes, CommitRange, groups_changed_by
from lakewright.read.logs import committed_blocks
from lakewright.read.request import ReadRequest
from lakewright.read.slices import SliceReader, drop_rows, merge_by_key, merge_into_base
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, RECORD_KEY
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Moment

INSERT, UPDATE, DELETE = "i", "u", "d"

_IDENTITY = (RECORD_KEY, COMMIT_TIME, COMMIT_SEQNO)
_BATCH_BYTES = 32 * 2**20
_EXPANSION = 4  # Logs are about this much larger in memory.


class _GroupState(NamedTuple):
    """This reads a file group as it was just before or just after a commit."""

    reader: SliceReader
    file_slice: FileSlice | None

    def rows(self, merged_logs: pa.Table | None = None) -> Iterable[pa.Table]:
        return self.reader.rows(self.file_slice, merged_logs) if self.file_slice else ()

    def read(
        self, columns: Sequence[str], keys: pa.Array | None = None, logs: pa.Table | None = None
    ) -> Iterator[pa.Table]:
        """Read some columns of all keys or of `keys`. If given, the merged `logs` stand in for the slice's own."""
        reader = self.reader.only([*columns, *(self.reader.where.schema.names if self.reader.where else ())])
        if keys is not None:
            is_sought = pc.field(RECORD_KEY).isin(keys)
            reader = reader.matching(reader.where.expression & is_sought if reader.where else is_sought)
        tables = chain([reader.projection.schema.empty_table()], self._replace(reader=reader).rows(logs))
        return (rows.select(list(dict.fromkeys(columns))) for rows in tables)


class _MergedLogCache:
    """This keeps each group's logs as merged after its last commit, so that the next does not read them all again."""

    def __init__(self, memory_budget: int) -> None:
        self.max_bytes = memory_budget // 4
        self._kept: dict[FileGroup, tuple[DataFile | None, str, pa.Table]] = {}

    def around(
        self, reader: SliceReader, file_slice: FileSlice, added: list[pa.Table] | None, instant: str
    ) -> Sequence[pa.Table]:
        """Return the merged logs before and after a commit that `added` versions, or none if they cannot be kept."""
        base, last, old = self._kept.pop(file_slice.group, (None, "", None))
        # Logs apply in order of request, so a commit that overlapped another may not come last.
        is_overtaken = any(log.instant > instant for log in file_slice.logs)
        if added is None or is_overtaken or file_slice.log_size * _EXPANSION > self.max_bytes:
            return ()
        if old is None or base != file_slice.base or last > instant:
            if (versions := if_within(self.max_bytes, reader.log_versions(file_slice))) is None:
                return ()
            old = merge_by_key(reader.concatenate(versions), reader.projection.merger)
        new = merge_by_key(reader.concatenate([old, *added]), reader.projection.merger)
        if sum(table.nbytes for _, _, table in list(self._kept.values())) + new.nbytes <= self.max_bytes:
            self._kept[file_slice.group] = file_slice.base, instant, new
        return old, new


def change_data(commit_range: CommitRange, request: ReadRequest) -> Changes:
    """Plan a read of every change that the range's writes made, in their order of completion."""
    snapshot, timeline = request.snapshot, request.snapshot.timeline
    if commit_range.since < timeline.start:
        _refuse_if_archive_lost_commits(snapshot, commit_range.since)
    reader = request.with_original_times().reading(request.schema.names)
    # The rows of two states are held at once, and so are the changes that wait.
    reader = replace(reader, memory_budget=reader.memory_budget // 2)
    steps = [(commit, _states_around(commit, snapshot, reader)) for commit in commit_range.writes]
    image = pa.struct(field.with_nullable(True) for field in request.schema)
    schema = pa.schema({"op": pa.string(), "instant": pa.string(), "before": image, "after": image})

    def read(_: Sequence[str]) -> Generator[pa.Table, None, None]:
        logs = _MergedLogCache(reader.memory_budget)
        for commit, pairs in steps:
            files_written = frozenset(file.name for file in timeline.metadata(commit).files)
            differ = _Differ(commit.requested, files_written, schema, snapshot.properties.has_meta_columns, logs)
            # A commit's deletes come first, so that replaying the changes in order leaves a moved key alive.
            with SpillStore(reader.memory_budget // 2) as spill:
                waiting: list[Piece] = []
                for changes in request.executor.interleave(differ.changes(*pair) for pair in pairs):
                    if changes["op"][0].as_py() == DELETE:
                        yield changes
                    else:
                        waiting += spill.put_all([changes])
                yield from (piece.load() for piece in waiting)

    return Changes(schema, read, commit_range.until)


def _refuse_if_archive_lost_commits(snapshot: Snapshot, since: str) -> None:
    timeline = snapshot.timeline
    for file in (file for slices, _ in snapshot.stored_groups() for each in slices for file in each.files):
        # A log of version 6 is named after its slice, so only its blocks tell who wrote it.
        unclaimed = not timeline.dialect.names_its_writer(file.parsed) and file.committed_size is None
        times = [block.instant for block in committed_blocks([file], snapshot.moment)] if unclaimed else [file.instant]
        if lost := [time for time in times if since < time < timeline.start and time not in timeline.commits]:
            raise TimeRangeError(
                f"The changes of {timeline.storage.location} cannot be read that far back: its archive has lost the "
                f"commit {lost[0]}. Give a `since` at or after {timeline.start}."
            )


def _states_around(commit: Instant, snapshot: Snapshot, reader: SliceReader) -> list[tuple[_GroupState, _GroupState]]:
    """Return the states before and after a commit of each file group that it changed."""

    def state(group: FileGroup, moment: Moment) -> _GroupState:
        slices = snapshot.inventory.slices(group, moment)
        return _GroupState(replace(reader, moment=moment), snapshot.checked(slices[-1]) if slices else None)

    after = Moment(snapshot.timeline, completed_by=commit.completion)
    groups = sorted(groups_changed_by(snapshot.timeline, commit))
    return [(state(group, replace(after, without=commit.requested)), state(group, after)) for group in groups]


class _Differ(NamedTuple):
    """This finds the changes of one commit."""

    instant: str
    files_written: frozenset[str]
    schema: pa.Schema
    has_meta_columns: bool
    logs: _MergedLogCache

    def changes(self, before: _GroupState, after: _GroupState) -> Generator[pa.Table, None, None]:
        """Yield tables that each have one kind of change, and at least one row."""
        if before.file_slice and after.file_slice:
            # Without meta columns only the values tell an update, so all of them are compared.
            projection = before.reader.projection
            columns = [*projection.names, *_IDENTITY] if self.has_meta_columns else [*projection.stored.names]
            sides = self._candidates(before, after, columns)
            for old, new in joint_shards(sides, RECORD_KEY, before.reader.memory_budget // 4):
                yield from (part for some in self._compare(old, new) for part in resized([some], _BATCH_BYTES))
        else:
            yield from (self._events(DELETE, rows, None) for rows in before.rows())
            yield from (self._events(INSERT, None, rows) for rows in after.rows())

    def _compare(self, old: pa.Table, new: pa.Table) -> Iterator[pa.Table]:
        if self.has_meta_columns:
            old, new = _without_shared(old, new)
        old_keys, new_keys = flat(old[RECORD_KEY]), flat(new[RECORD_KEY])
        # A key may have several rows. Its first of each side make an update, and the rest come or go.
        partner = pc.index_in(new_keys, value_set=old_keys)
        is_first = pc.index_in(new_keys, value_set=new_keys).to_numpy() == np.arange(len(new_keys))
        paired = as_mask(partner.is_valid()) & is_first
        partners = partner.filter(paired).to_numpy()
        yield self._events(DELETE, drop_rows(old, partners), None)
        updates = self._events(UPDATE, old.take(partners), new.filter(paired))
        yield updates if self.has_meta_columns else updates.filter(rows_differ(old.take(partners), new.filter(paired)))
        yield self._events(INSERT, None, new.filter(~paired))

    def _candidates(self, before: _GroupState, after: _GroupState, columns: Sequence[str]) -> list[Iterator[pa.Table]]:
        """Return each state's rows of the keys that the commit may have changed."""
        old_slice, new_slice, reader = before.file_slice, after.file_slice, before.reader.only(columns)
        keys = merged_logs = None
        if old_slice and new_slice and old_slice.base == new_slice.base:
            logs = [log for log in new_slice.logs if log.name in self.files_written]
            blocks = [block for block in committed_blocks(logs, after.reader.moment) if block.instant == self.instant]
            added = if_within(self.logs.max_bytes, chain.from_iterable(map(reader.file_reader.block, blocks)))
            narrow = reader.only([RECORD_KEY])
            versions = chain.from_iterable(map(narrow.file_reader.block, blocks)) if added is None else added
            keys = pc.unique(narrow.concatenate([rows.select([RECORD_KEY]) for rows in versions])[RECORD_KEY])
            merged_logs = self.logs.around(reader, old_slice, added, self.instant)
            if merged_logs and (sides := self._from_one_read(reader, old_slice.base, KeyFinder(keys), merged_logs)):
                return [(rows.select(list(dict.fromkeys(columns))) for rows in side) for side in sides]
        elif self.has_meta_columns:
            old, new = (pa.concat_tables(state.read(_IDENTITY)) for state in (before, after))
            keys = pc.unique(pa.concat_tables(_without_shared(old, new))[RECORD_KEY])
        old_logs, new_logs = merged_logs or (None, None)
        return [before.read(columns, keys, old_logs), after.read(columns, keys, new_logs)]

    def _from_one_read(
        self, reader: SliceReader, base: DataFile | None, keys: KeyFinder, merged_logs: Sequence[pa.Table]
    ) -> list[Iterator[pa.Table]] | None:
        """Both states have one base file. Return None if its rows of the keys are too large to hold."""

        def of_keys(rows: pa.Table) -> pa.Table:
            return rows.take(keys.find(rows[RECORD_KEY])[0])

        found = map(of_keys, reader.file_reader.base_with_keys(base, keys) if base else ())
        if (stored := if_within(self.logs.max_bytes, found)) is None:
            return None
        sides = (merge_into_base(of_keys(logs), stored, reader.projection.merger, False) for logs in merged_logs)
        return [map(reader.where.apply, side) if reader.where else side for side in sides]

    def _events(self, operation: str, before: pa.Table | None, after: pa.Table | None) -> pa.Table:
        kind = self.schema.field("before").type
        count = next(rows.num_rows for rows in (before, after) if rows is not None)
        columns = [pa.repeat(operation, count), pa.repeat(self.instant, count)]
        for rows in (before, after):
            if rows is None:
                columns.append(pa.nulls(count, kind))
            else:
                columns.append(pa.StructArray.from_arrays([flat(rows[name]) for name in kind.names], fields=list(kind)))
        return pa.Table.from_arrays(columns, schema=self.schema)


def _without_shared(old: pa.Table, new: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Drop the versions that both have. A version keeps its commit time and sequence number wherever it is copied."""
    parts = (rows.select(_IDENTITY).columns for rows in (old, new))
    old_ids, new_ids = (flat(pc.binary_join_element_wise(*each, "\n", null_handling="replace")) for each in parts)
    return old.filter(pc.invert(pc.is_in(old_ids, new_ids))), new.filter(pc.invert(pc.is_in(new_ids, old_ids)))
