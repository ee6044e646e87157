"""What other engines' commits mean for the tombstones: their deletes leave some, and the keys they revive lose theirs.

They record neither, so both are read from the file groups that they changed, for as long as those files are stored.
Events go by their commits' times, so following a commit twice changes nothing.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import CorruptTableError, WriteConflictError
from lakewright.execution.batches import as_mask, flat, resized
from lakewright.execution.hashing import KeyFinder, hash_text
from lakewright.execution.lazy import lazy
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spool import Piece, Spool, load_all
from lakewright.execution.threads import Executor
from lakewright.format.commits import ExtraMetadata
from lakewright.index.tombstones import Amendment, Tombstones
from lakewright.merge.precedence import last_rows, precedence_under, unordered_deletes
from lakewright.read.changes import groups_changed_by
from lakewright.read.logs import before_log_compaction, committed_blocks
from lakewright.read.slices import SliceReader
from lakewright.schema.keys import identities
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline

_log = logging.getLogger(__name__)

_Reading = Callable[[], Iterator[pa.Table]]
_FILE = "lakewright.file"  # of a stored tombstone: its file's place among them
_NOT_STORED = -1


def with_external_deletes(tombstones: Tombstones, executor: Executor, spool: Spool, memory_budget: int) -> Tombstones:
    """The tombstones as they are after every completed commit. They can be read until the spool closes."""
    snapshot = tombstones.snapshot
    if not snapshot.properties.is_ours or not (snapshot.contract.compared or snapshot.contract.merge == "first_wins"):
        return tombstones
    if any("." in name for name in snapshot.contract.compared):  # adopted for services alone
        return tombstones
    if not (unfollowed := _Unfollowed(snapshot)).groups:
        return tombstones
    evidence = _Evidence(tombstones, unfollowed, memory_budget)

    def events(readings: Iterable[_Reading]) -> Iterator[pa.Table]:
        return executor.interleave(map(_as_far_as_stored, readings))

    def put(tables: Iterable[pa.Table]) -> list[Piece]:
        return [piece for rows in resized(tables, memory_budget // 16) for piece in spool.put_all([rows])]

    found = put(events(evidence.of_logs_and_rewrites()))
    deleted = (rows.filter(rows[DELETED]) for rows in (piece.load() for piece in found))
    dead = _Sieve([*map(_hashes, deleted), *(_hashes(rows) for _, rows in tombstones.read())])
    if not dead:
        return tombstones
    found = put(map(dead.keep, (piece.load() for piece in found))) + put(map(dead.keep, events(evidence.of_bases())))
    if not (met := _Sieve([_hashes(piece.load()) for piece in found])):
        return tombstones
    for number, instant in enumerate(tombstones.files):
        found += put(_marked(met.keep(rows), True, number) for _, rows in tombstones.read([instant]))

    count = shards_for(sum(piece.nbytes for piece in found), memory_budget // 8)
    shards = gather(spread(rows, _hashes(rows), count, spool) for rows in (piece.load() for piece in found))
    buried: list[Piece] = []
    revived = []
    for pieces in shards.values():
        new, void = _outcome(load_all(pieces), snapshot)
        buried += put([new.select(tombstones.schema.names)])
        revived.append(void)
    void = pa.concat_tables(revived)
    first = list(tombstones.files)[pc.min(void[_FILE]).as_py()] if void.num_rows else None
    return replace(tombstones, amendment=Amendment(buried, flat(identities(void, snapshot.contract)), first))


@dataclass(frozen=True)
class ExternalDeletesUpdate:
    """A check and a contribution for the write `instant`, whose `tombstones` include other engines' deletes."""

    instant: str
    tombstones: Tombstones

    def check(self, now: Timeline) -> None:
        began = self.tombstones.snapshot.timeline
        if self.tombstones.amendment and now.extra_metadata.outside.followed != began.extra_metadata.outside.followed:
            raise WriteConflictError(
                f"During this write to {now.storage.location}, another stored the tombstones of another engine's "
                "deletes. None of this write is visible; run it again."
            )

    def contribute(self, extra: ExtraMetadata, now: Timeline) -> ExtraMetadata:
        """Record which commits the tombstones now cover, unless a later write has covered more."""
        if extra.outside.followed > self.instant:
            return extra
        pending = tuple(each.requested for each in self.tombstones.snapshot.timeline.unfinished_writes)
        return replace(extra, outside=replace(extra.outside, followed=self.instant, pending=pending))


@dataclass(frozen=True)
class _Unfollowed:
    """The commits that the stored tombstones know nothing of, and their files."""

    snapshot: Snapshot

    @lazy
    def after(self) -> str:
        return self.snapshot.timeline.extra_metadata.outside.followed

    @lazy
    def earlier(self) -> frozenset[str]:
        """Those that began before our last write, and may have completed later."""
        timeline = self.snapshot.timeline
        late = (time for time, commit in timeline.commits.items() if time < self.after < commit.last_time)
        return frozenset([*timeline.extra_metadata.outside.pending, *late])

    def has(self, time: str) -> bool:
        return time > self.after or time in self.earlier

    def is_theirs(self, file: DataFile) -> bool:
        if file.is_ours:
            return False
        # Once the commit of a log of version 6 is archived, only its blocks say when it was written.
        is_undated = self._reaches_the_archive and not self.snapshot.dialect.names_its_writer(file.parsed)
        return self.has(file.instant) or is_undated or (file.partition, file.name) in self._their_files

    @lazy
    def groups(self) -> list[list[FileSlice]]:
        """The stored slices of each file group that they may have changed. None at all if every commit is ours."""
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
            commits = (commit for time, commit in timeline.commits.items() if self.has(time))
            groups = sorted(set().union(*(groups_changed_by(timeline, commit) for commit in commits)))
        return [inventory.stored_slices(group, moment) for group in groups]

    @lazy
    def _reaches_the_archive(self) -> bool:
        return min([self.after, *self.earlier]) < self.snapshot.timeline.start

    @lazy
    def _their_files(self) -> set[tuple[str, str]]:
        timeline = self.snapshot.timeline
        commits = [commit for time, commit in timeline.commits.items() if self.has(time)]
        timeline.read_ahead(commits)
        theirs = (each for each in map(timeline.metadata, commits) if not each.extra_metadata)
        return {(file.partition, file.name) for each in theirs for file in each.files}


@dataclass(frozen=True)
class _Evidence:
    """Finds events: rows shaped as tombstones, of a key that was `DELETED` or else written."""

    tombstones: Tombstones
    unfollowed: _Unfollowed
    memory_budget: int

    def of_logs_and_rewrites(self) -> Iterator[_Reading]:
        """Every delete is among these."""
        for slices in self.unfollowed.groups:
            logged = (each for each in slices if any(map(self.unfollowed.is_theirs, each.logs)))
            yield from (partial(self._logged, each) for each in logged)
            rewritten = (pair for pair in pairwise(slices) if self._may_have_deleted(pair[1].base))
            yield from (partial(self._left_out, *pair) for pair in rewritten)

    def of_bases(self) -> Iterator[_Reading]:
        """A row keeps its commit's time through any service, so it tells of a revival whose own files are cleaned."""
        for base in (each.base for slices in self.unfollowed.groups for each in slices if each.base):
            if self.unfollowed.is_theirs(base) or self.unfollowed.has(base.notes.last_write):
                yield partial(self._written, base)

    @lazy
    def _reader(self) -> SliceReader:
        snapshot = self.tombstones.snapshot
        return SliceReader.of(snapshot, [RECORD_KEY, *snapshot.contract.compared], self.memory_budget)

    def _may_have_deleted(self, base: DataFile | None) -> bool:
        if not base or not self.unfollowed.is_theirs(base):
            return False
        timeline = self.tombstones.snapshot.timeline
        commit = timeline.commits.get(base.instant)
        return commit is None or timeline.metadata(commit).summary.rows_deleted > 0

    def _left_out(self, before: FileSlice, after: FileSlice) -> Iterator[pa.Table]:
        assert after.base
        keys = replace(self._reader.merging, shape=self._reader.shape.only([RECORD_KEY]))
        kept = pa.chunked_array([flat(rows[RECORD_KEY]) for rows in keys.base(after.base)], pa.string())
        finder = KeyFinder(pc.unique(kept))
        for rows in self._reader.rows(before):
            gone = np.ones(rows.num_rows, np.bool_)
            gone[finder.find(rows[RECORD_KEY])[0]] = False
            yield self._events(rows.filter(gone), before.partition, pa.repeat(after.instant, int(gone.sum())), True)

    def _logged(self, file_slice: FileSlice) -> Iterator[pa.Table]:
        """Only a version that was winning when it arrived is an event."""
        files, compared = self._reader.merging, self.tombstones.snapshot.contract.compared
        names = files.shape.schema.names

        def dated(rows: pa.Table, time: str | None) -> pa.Table:
            return rows.select(names).append_column(COMMIT_TIME, pa.repeat(pa.scalar(time, pa.string()), len(rows)))

        parts = [dated(files.shape.schema.empty_table(), None)]
        for block in before_log_compaction(committed_blocks(file_slice.logs, self._reader.moment)):
            is_new = self.unfollowed.has(block.instant) and not block.file.is_ours
            parts += (dated(rows, block.instant if is_new else None) for rows in files.block(block))
        versions = pa.concat_tables(parts)
        deletes = versions.filter(pc.and_(versions[DELETED], versions[COMMIT_TIME].is_valid()))
        if deletes.num_rows and file_slice.base:
            finder = KeyFinder(pc.unique(deletes[RECORD_KEY]))
            stored = (dated(rows.take(finder.find(rows[RECORD_KEY])[0]), None) for rows in files.base(file_slice.base))
            versions = pa.concat_tables([*stored, versions])
        if not versions.num_rows:
            return
        keys = pc.dictionary_encode(flat(versions[RECORD_KEY])).indices.to_numpy().astype(np.int64)
        leading = np.flatnonzero(files.shape.merger.rule.leaders(versions, keys))
        leading = leading[np.argsort(keys[leading], kind="stable")]
        # A delete with no ordering value takes that of the row which it removes.
        inherits = unordered_deletes(versions, compared)[leading] & (np.diff(keys[leading], prepend=-1) == 0)
        theirs = as_mask(versions[COMMIT_TIME].is_valid())[leading]
        own, valued = versions.take(leading[theirs]), np.where(inherits, np.roll(leading, 1), leading)[theirs]
        yield self._events(versions.take(valued), file_slice.partition, own[COMMIT_TIME], own[DELETED])

    def _written(self, base: DataFile) -> Iterator[pa.Table]:
        shape = self._reader.shape.only([RECORD_KEY, COMMIT_TIME])
        earlier = pa.array(sorted(self.unfollowed.earlier), pa.string())
        for rows in replace(self._reader.merging, shape=shape).base(base):
            times = rows[COMMIT_TIME]
            new = rows.filter(pc.or_(pc.greater(times, self.unfollowed.after), pc.is_in(times, earlier)))
            yield self._events(new, base.partition, new[COMMIT_TIME], False)

    def _events(self, rows: pa.Table, partition: str, times: pa.Array, deleted: pa.Array | bool) -> pa.Table:
        schema, count = self.tombstones.schema, rows.num_rows
        given = {PARTITION_PATH: pa.repeat(partition, count), COMMIT_TIME: times}
        given = {name: rows[name] for name in rows.column_names if name != COMMIT_SEQNO} | given
        columns = [given[field.name] if field.name in given else pa.nulls(count, field.type) for field in schema]
        return _marked(pa.table(columns, schema=schema), deleted, _NOT_STORED)


def _as_far_as_stored(reading: _Reading) -> Generator[pa.Table, None, None]:
    """Another engine's cleaner may take an old slice at any moment. A write meets damage to a current one itself."""
    try:
        yield from reading()
    except CorruptTableError as error:
        _log.warning("Some of another engine's deletes may leave no tombstone: %s", error)


def _marked(rows: pa.Table, deleted: pa.Array | bool, file: int) -> pa.Table:
    rows = rows.append_column(DELETED, pa.repeat(deleted, len(rows)) if isinstance(deleted, bool) else deleted)
    return rows.append_column(_FILE, pa.repeat(pa.scalar(file, pa.int32()), len(rows)))


def _outcome(events: pa.Table, snapshot: Snapshot) -> tuple[pa.Table, pa.Table]:
    """From all the events of some keys: the new tombstones, and the stored ones that no longer count."""
    contract = snapshot.contract
    # A key that moves is deleted and written by one commit, and lives.
    events = events.sort_by([(COMMIT_TIME, "ascending"), (DELETED, "descending"), (_FILE, "ascending")])
    numbered = pc.dictionary_encode(flat(identities(events, contract)))
    keys, count, rows = numbered.indices.to_numpy(), len(numbered.dictionary), np.arange(events.num_rows)
    is_stored = flat(events[_FILE]).to_numpy() != _NOT_STORED
    stands = rows > last_rows(rows[~as_mask(events[DELETED])], keys, count)[keys]
    if contract.merge != "first_wins":  # only an ordering value can keep a row out
        stands &= is_stored | ~unordered_deletes(events, contract.compared)
    void = is_stored & (last_rows(rows[stands & is_stored], keys, count)[keys] < 0)

    # A tombstone never falls. As rows, so that a null is lowest.
    standing = events.filter(stands).drop_columns(DELETED).append_column(DELETED, pa.repeat(False, int(stands.sum())))
    highest = precedence_under(contract).winners(standing, keys[stands], count)
    last = last_rows(np.arange(standing.num_rows), keys[stands], count)
    highest, last, is_stored = highest[last >= 0], last[last >= 0], is_stored[stands]
    changed = ~(is_stored[highest] & is_stored[last])
    new = standing.take(last[changed])
    for name in contract.compared:
        new = new.set_column(new.schema.get_field_index(name), name, standing[name].take(highest[changed]))
    return new, events.filter(void)


def _hashes(rows: pa.Table) -> np.ndarray:
    return hash_text(rows[RECORD_KEY])


class _Sieve:
    """Keeps the rows of some keys, and now and then another. It holds eight bytes for each."""

    def __init__(self, hashes: Sequence[np.ndarray]) -> None:
        self._hashes = np.sort(np.concatenate([np.empty(0, np.uint64), *hashes]))

    def __bool__(self) -> bool:
        return bool(len(self._hashes))

    def keep(self, rows: pa.Table) -> pa.Table:
        hashes = _hashes(rows)
        return rows.filter(self._hashes.take(np.searchsorted(self._hashes, hashes), mode="clip") == hashes)
