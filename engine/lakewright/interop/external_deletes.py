"""Other engines' commits change the tombstones: their deletes add some, and the keys that they revive lose theirs.

They record neither, so both are read from the file groups that they changed, for as long as those files are stored.
Events go by their commits' times, so applying a commit twice changes nothing.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.commit.conflicts import conflict
from lakewright.errors import CorruptTableError
from lakewright.execution.batches import as_mask, flat, resized
from lakewright.execution.hashing import KeyFinder, hash_text
from lakewright.execution.lazy import lazy
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spill import Piece, SpillStore, load_all
from lakewright.execution.threads import Executor
from lakewright.format.commits import ExtraMetadata
from lakewright.format.file_names import DataFileName
from lakewright.index.tombstones import Amendment, Tombstones
from lakewright.merge.precedence import last_rows, precedence_under, unordered_deletes
from lakewright.merge.registry import record_merger
from lakewright.read.changes import groups_changed_by
from lakewright.read.logs import before_log_compaction, committed_blocks
from lakewright.read.slices import SliceReader
from lakewright.schema.keys import identities
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline
from lakewright.text import get_logger

_log = get_logger(__name__)

_Reading = Callable[[], Iterator[pa.Table]]
_FILE = "lakewright.file"  # of a stored tombstone: its file's place among them
_NOT_STORED = -1
_CLEANED_TOO_SOON = (
    "%s: another engine deleted rows at %s, and cleaned their files before we could read their keys. A late row would "
    "bring such a key back. Delete those keys again through lakewright, and leave cleaning to it."
)


def with_external_deletes(
    tombstones: Tombstones, executor: Executor, spill: SpillStore, memory_budget: int
) -> Tombstones:
    """Return the tombstones as they are after every completed commit. They can be read until `spill` closes."""
    snapshot = tombstones.snapshot
    if not snapshot.properties.is_ours or not record_merger(snapshot.contract).deletes_keep_rows_out:
        return tombstones
    if any("." in name for name in snapshot.contract.compared):  # adopted for services alone
        return tombstones
    commits = _UncoveredCommits(snapshot)
    if time := commits.first_with_cleaned_deletes():
        _log.warning(_CLEANED_TOO_SOON, snapshot.storage.location, time)
    events = _spill_events(_EventReader(tombstones, commits, memory_budget), executor, spill) if commits.groups else []
    return replace(tombstones, amendment=_amendment(tombstones, events, spill, memory_budget)) if events else tombstones


def _spill_events(reader: "_EventReader", executor: Executor, spill: SpillStore) -> list[Piece]:
    """Set aside other engines' events for each key that was ever deleted, and the stored tombstones of those keys."""
    tombstones, put = reader.tombstones, partial(_put, spill, reader.memory_budget)

    def read(readings: Iterable[_Reading]) -> Iterator[pa.Table]:
        return executor.interleave(map(_skipping_cleaned_files, readings))

    events = put(read(reader.of_logs_and_rewrites()))
    deletes = (rows.filter(rows[DELETED]) for rows in (piece.load() for piece in events))
    if not (deleted := _KeyFilter([*map(_hashes, deletes), *(_hashes(rows) for _, rows in tombstones.read())])):
        return []
    events = put(deleted.keep(piece.load()) for piece in events) + put(map(deleted.keep, read(reader.of_bases())))
    if not (changed := _KeyFilter([_hashes(piece.load()) for piece in events])):
        return []
    for number, instant in enumerate(tombstones.files):
        events += put(_as_events(changed.keep(rows), True, number) for _, rows in tombstones.read([instant]))
    return events


def _amendment(tombstones: Tombstones, events: Sequence[Piece], spill: SpillStore, memory_budget: int) -> Amendment:
    """Resolve the events a shard of keys at a time."""
    count = shards_for(sum(piece.nbytes for piece in events), memory_budget // 8)
    shards = gather(spread(rows, _hashes(rows), count, spill) for rows in (piece.load() for piece in events))
    added, revived_by_shard = [], []
    for pieces in shards.values():
        new, revived = _resolve_events(load_all(pieces), tombstones.snapshot)
        added += _put(spill, memory_budget, [new.select(tombstones.schema.names)])
        revived_by_shard.append(revived)
    revived = pa.concat_tables(revived_by_shard)
    first_file = list(tombstones.files)[pc.min(revived[_FILE]).as_py()] if revived.num_rows else None
    return Amendment(added, flat(identities(revived, tombstones.snapshot.contract)), first_file)


def _put(spill: SpillStore, memory_budget: int, tables: Iterable[pa.Table]) -> list[Piece]:
    return [piece for rows in resized(tables, memory_budget // 16) for piece in spill.put_all([rows])]


@dataclass(frozen=True)
class ExternalDeletesUpdate:
    """This checks and records that the `tombstones` of the write `instant` include other engines' deletes."""

    instant: str
    tombstones: Tombstones

    def check(self, now: Timeline) -> None:
        covered_by = self.tombstones.snapshot.timeline.extra_metadata.interop.covered_by
        if self.tombstones.amendment and now.extra_metadata.interop.covered_by != covered_by:
            raise conflict(now, None, "stored the tombstones of another engine's deletes")

    def contribute(self, extra: ExtraMetadata, now: Timeline) -> ExtraMetadata:
        """Record which commits the tombstones now cover, unless a later write has covered more."""
        if extra.interop.covered_by > self.instant:
            return extra
        pending = tuple(each.requested for each in self.tombstones.snapshot.timeline.unfinished_writes)
        interop = replace(extra.interop, covered_by=self.instant, previous_write=extra.interop.covered_by)
        return replace(extra, interop=replace(interop, pending=pending))


class _UncoveredCommits:
    """This finds the commits that the stored tombstones do not cover, and their files."""

    def __init__(self, snapshot: Snapshot) -> None:
        timeline, covered = snapshot.timeline, snapshot.timeline.extra_metadata.interop
        self.snapshot, self.after = snapshot, covered.covered_by
        # These commits began before our last write, and may have completed later.
        late = (time for time, commit in timeline.commits.items() if time < self.after < commit.last_time)
        self.earlier = frozenset([*covered.pending, *late])
        self._reaches_the_archive = min([self.after, *self.earlier]) < timeline.start
        self._commits = [commit for time, commit in timeline.commits.items() if self.includes(time)]
        timeline.read_ahead(self._commits)
        recorded = ((commit.requested, timeline.metadata(commit)) for commit in self._commits)
        theirs = {time: each for time, each in recorded if not each.extra_metadata}
        self._their_files = {(file.partition, file.name) for each in theirs.values() for file in each.files}
        # As with ours, an overwrite that brings no rows only drops them.
        self.overwritten_at = {
            FileGroup._make(group): time
            for time, each in theirs.items()
            if each.summary.operation in ("insert_overwrite", "insert_overwrite_table") and each.files
            for group in each.replaced
        }

    def includes(self, time: str) -> bool:
        return time > self.after or time in self.earlier

    def first_with_cleaned_deletes(self) -> str | None:
        """Find a commit since our last write that deleted rows, and changed a slice which is no longer stored."""
        snapshot = self.snapshot
        for commit in self._commits if self.after else ():
            if (metadata := snapshot.timeline.metadata(commit)).extra_metadata or not metadata.summary.rows_deleted:
                continue
            for file in metadata.files:
                if file.previous and (name := DataFileName.parse(file.name)):
                    stored = snapshot.inventory.stored_slices(FileGroup(file.partition, name.file_id), snapshot.moment)
                    if all(each.instant > file.previous for each in stored):
                        return commit.requested
        return None

    def is_theirs(self, file: DataFile) -> bool:
        if file.is_ours:
            return False
        # Once the commit of a log of version 6 is archived, only its blocks say when it was written.
        is_undated = self._reaches_the_archive and not self.snapshot.dialect.names_its_writer(file.parsed)
        return self.includes(file.instant) or is_undated or (file.partition, file.name) in self._their_files

    @lazy
    def groups(self) -> list[list[FileSlice]]:
        """Return the stored slices of each file group that they may have changed, or none if every commit is ours."""
        timeline, moment = self.snapshot.timeline, self.snapshot.moment
        if not (self._their_files or self._reaches_the_archive):
            return []
        inventory = self.snapshot.inventory
        if self._reaches_the_archive:
            groups = inventory.groups
            files = (file for group in groups for file in inventory.files(group))
            if not (self._their_files or any(not file.missing and self.is_theirs(file) for file in files)):
                return []
        else:
            groups = sorted(set().union(*(groups_changed_by(timeline, commit) for commit in self._commits)))
        return [inventory.stored_slices(group, moment) for group in groups]


@dataclass(frozen=True)
class _EventReader:
    """This reads events: rows shaped as tombstones, each of a key that was `DELETED` or else written."""

    tombstones: Tombstones
    uncovered: _UncoveredCommits
    memory_budget: int

    def of_logs_and_rewrites(self) -> Iterator[_Reading]:
        """Yield readers of other engines' logs and rewritten base files, which hold every delete."""
        for slices in self.uncovered.groups:
            logged = (each for each in slices if any(map(self.uncovered.is_theirs, each.logs)))
            yield from (partial(self._log_events, each) for each in logged)
            rewritten = (pair for pair in pairwise(slices) if self._may_have_deleted(pair[1].base))
            yield from (partial(self._dropped_by_rewrite, *pair) for pair in rewritten)
            if slices and (time := self.uncovered.overwritten_at.get(slices[-1].group)):
                yield partial(self._dropped_by_overwrite, slices[-1], time)

    def of_bases(self) -> Iterator[_Reading]:
        """A row keeps its commit's time through any service, so it tells of a revival whose own files are cleaned."""
        for base in (each.base for slices in self.uncovered.groups for each in slices if each.base):
            if self.uncovered.is_theirs(base) or self.uncovered.includes(base.notes.last_write):
                yield partial(self._base_events, base)

    @lazy
    def _reader(self) -> SliceReader:
        snapshot = self.tombstones.snapshot
        return SliceReader.of(snapshot, [RECORD_KEY, *snapshot.contract.compared], self.memory_budget)

    def _may_have_deleted(self, base: DataFile | None) -> bool:
        if not base or not self.uncovered.is_theirs(base):
            return False
        timeline = self.tombstones.snapshot.timeline
        commit = timeline.commits.get(base.instant)
        return commit is None or timeline.metadata(commit).summary.rows_deleted > 0

    def _dropped_by_rewrite(self, before: FileSlice, after: FileSlice) -> Iterator[pa.Table]:
        assert after.base
        keys = replace(self._reader.file_reader, projection=self._reader.projection.only([RECORD_KEY]))
        kept = pa.chunked_array([flat(rows[RECORD_KEY]) for rows in keys.base(after.base)], pa.string())
        finder = KeyFinder(pc.unique(kept))
        for rows in self._reader.rows(before):
            gone = np.ones(rows.num_rows, np.bool_)
            gone[finder.find(rows[RECORD_KEY])[0]] = False
            yield self._events(rows.filter(gone), before.partition, pa.repeat(after.instant, int(gone.sum())), True)

    def _dropped_by_overwrite(self, last: FileSlice, time: str) -> Iterator[pa.Table]:
        """Every key counts as deleted. Those that the overwrite wrote again have a later event, and live."""
        contract = self.tombstones.snapshot.contract
        if contract.compared and not record_merger(contract).deletes_are_final:
            for rows in self._reader.rows(last):
                yield self._events(rows, last.partition, pa.repeat(time, rows.num_rows), True)

    def _log_events(self, file_slice: FileSlice) -> Iterator[pa.Table]:
        """Only a version that was winning when it arrived is an event."""
        files, compared = self._reader.file_reader, self.tombstones.snapshot.contract.compared
        names = files.projection.schema.names

        def with_time(rows: pa.Table, time: str | None) -> pa.Table:
            return rows.select(names).append_column(COMMIT_TIME, pa.repeat(pa.scalar(time, pa.string()), len(rows)))

        parts = [with_time(files.projection.schema.empty_table(), None)]
        for block in before_log_compaction(committed_blocks(file_slice.logs, self._reader.moment)):
            is_new = self.uncovered.includes(block.instant) and not block.file.is_ours
            parts += (with_time(rows, block.instant if is_new else None) for rows in files.block(block))
        versions = pa.concat_tables(parts)
        deletes = versions.filter(pc.and_(versions[DELETED], versions[COMMIT_TIME].is_valid()))
        if deletes.num_rows and file_slice.base:
            finder = KeyFinder(pc.unique(deletes[RECORD_KEY]))
            stored = (rows.take(finder.find(rows[RECORD_KEY])[0]) for rows in files.base(file_slice.base))
            versions = pa.concat_tables([*(with_time(rows, None) for rows in stored), versions])
        if not versions.num_rows:
            return
        keys = pc.dictionary_encode(flat(versions[RECORD_KEY])).indices.to_numpy().astype(np.int64)
        leading = np.flatnonzero(files.projection.merger.rule.leaders(versions, keys))
        leading = leading[np.argsort(keys[leading], kind="stable")]
        # A delete with no ordering value takes that of the row which it removes.
        inherits = unordered_deletes(versions, compared)[leading] & (np.diff(keys[leading], prepend=-1) == 0)
        theirs = as_mask(versions[COMMIT_TIME].is_valid())[leading]
        own, valued = versions.take(leading[theirs]), np.where(inherits, np.roll(leading, 1), leading)[theirs]
        yield self._events(versions.take(valued), file_slice.partition, own[COMMIT_TIME], own[DELETED])

    def _base_events(self, base: DataFile) -> Iterator[pa.Table]:
        projection = self._reader.projection.only([RECORD_KEY, COMMIT_TIME])
        earlier = pa.array(sorted(self.uncovered.earlier), pa.string())
        for rows in replace(self._reader.file_reader, projection=projection).base(base):
            times = rows[COMMIT_TIME]
            new = rows.filter(pc.or_(pc.greater(times, self.uncovered.after), pc.is_in(times, earlier)))
            yield self._events(new, base.partition, new[COMMIT_TIME], False)

    def _events(self, rows: pa.Table, partition: str, times: pa.Array, deleted: pa.Array | bool) -> pa.Table:
        schema, count = self.tombstones.schema, rows.num_rows
        given = {PARTITION_PATH: pa.repeat(partition, count), COMMIT_TIME: times}
        given = {name: rows[name] for name in rows.column_names if name != COMMIT_SEQNO} | given
        columns = [given[field.name] if field.name in given else pa.nulls(count, field.type) for field in schema]
        return _as_events(pa.table(columns, schema=schema), deleted, _NOT_STORED)


def _skipping_cleaned_files(reading: _Reading) -> Generator[pa.Table, None, None]:
    """Another engine's cleaner may take an old slice at any moment. A write meets damage to a current one itself."""
    try:
        yield from reading()
    except CorruptTableError as error:
        _log.warning("Some of another engine's deletes may leave no tombstone: %s", error)


def _as_events(rows: pa.Table, deleted: pa.Array | bool, file: int) -> pa.Table:
    rows = rows.append_column(DELETED, pa.repeat(deleted, len(rows)) if isinstance(deleted, bool) else deleted)
    return rows.append_column(_FILE, pa.repeat(pa.scalar(file, pa.int32()), len(rows)))


def _resolve_events(events: pa.Table, snapshot: Snapshot) -> tuple[pa.Table, pa.Table]:
    """From all the events of some keys, return the new tombstones, and the stored ones that no longer count."""
    contract = snapshot.contract
    # A key that moves is deleted and written by one commit, and lives.
    events = events.sort_by([(COMMIT_TIME, "ascending"), (DELETED, "descending"), (_FILE, "ascending")])
    numbered = pc.dictionary_encode(flat(identities(events, contract)))
    keys, count, rows = numbered.indices.to_numpy(), len(numbered.dictionary), np.arange(events.num_rows)
    is_stored = flat(events[_FILE]).to_numpy() != _NOT_STORED
    in_force = rows > last_rows(rows[~as_mask(events[DELETED])], keys, count)[keys]
    if not record_merger(contract).deletes_are_final:  # only an ordering value can keep a row out
        in_force &= is_stored | ~unordered_deletes(events, contract.compared)
    is_revived = is_stored & (last_rows(rows[in_force & is_stored], keys, count)[keys] < 0)

    # A tombstone never falls. As rows, so that a null is lowest.
    kept = events.filter(in_force).drop_columns(DELETED).append_column(DELETED, pa.repeat(False, int(in_force.sum())))
    highest = precedence_under(contract).winners(kept, keys[in_force], count)
    last = last_rows(np.arange(kept.num_rows), keys[in_force], count)
    highest, last, is_stored = highest[last >= 0], last[last >= 0], is_stored[in_force]
    changed = ~(is_stored[highest] & is_stored[last])
    new = kept.take(last[changed])
    for name in contract.compared:
        new = new.set_column(new.schema.get_field_index(name), name, kept[name].take(highest[changed]))
    return new, events.filter(is_revived)


def _hashes(rows: pa.Table) -> np.ndarray:
    return hash_text(rows[RECORD_KEY])


class _KeyFilter:
    """This keeps the rows of some keys, and now and then another. It holds eight bytes for each."""

    def __init__(self, hashes: Sequence[np.ndarray]) -> None:
        self._hashes = np.sort(np.concatenate([np.empty(0, np.uint64), *hashes]))

    def __bool__(self) -> bool:
        return bool(len(self._hashes))

    def keep(self, rows: pa.Table) -> pa.Table:
        hashes = _hashes(rows)
        return rows.filter(self._hashes.take(np.searchsorted(self._hashes, hashes), mode="clip") == hashes)
