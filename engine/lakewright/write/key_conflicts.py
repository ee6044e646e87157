"""This module finds out whether a commit that completed during a write touched its keys, in whichever file group.

Keys are compared by their hashes: a false match costs only a retry.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.commit.conflicts import compactions_after, conflict
from lakewright.execution.batches import resized
from lakewright.execution.hashing import hash_text
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.index.tombstones import Tombstones
from lakewright.read.slices import SliceReader
from lakewright.schema.keys import as_text
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, DELETED, KEY_HASH, RECORD_KEY
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.prepare import MergeHooks
from lakewright.write.stage import Chunk

_Hasher = Callable[[pa.Table], pa.Array]
_Hashes = Callable[[], Iterable[pa.Array]]


def _key_hashes(rows: pa.Table) -> pa.Array:
    return pa.array(hash_text(rows[RECORD_KEY]))


@dataclass(frozen=True)
class KeyConflicts:
    """`now` is the table at the moment of committing `chunks` as `instant`."""

    now: Snapshot
    chunks: Sequence[Chunk]
    instant: str
    memory_budget: int
    hooks: MergeHooks

    def check(self, theirs: Instant, needs_its_keys: bool) -> None:
        """With `needs_its_keys`, any key that both wrote is a conflict. Otherwise readers merge the two writes."""
        if self._overlap(self._our_keys, self._tombstones(theirs)):
            raise conflict(self.now.timeline, theirs, "deleted one of its keys")
        if self._overlap(self._our_keys, self._written(theirs)) if needs_its_keys else self._would_be_misread(theirs):
            raise conflict(self.now.timeline, theirs, "wrote one of its keys")

    def _would_be_misread(self, theirs: Instant) -> bool:
        """Under non-blocking concurrency readers merge both logs, which is right but for three cases."""

        def our_deletes() -> Iterator[pa.Array]:
            deleting = (chunk.load() for chunk in self.chunks if chunk.has_deletes)
            return (_key_hashes(rows.filter(rows[DELETED])) for rows in deleting)

        # Our delete was merged with a row that is no longer the key's.
        if any(chunk.has_deletes for chunk in self.chunks) and self._overlap(our_deletes, self._written(theirs)):
            return True
        # A tie goes to the commit requested later, but once that is in a base file, our log would come after it.
        # Nor may it go to rows that count as older than their commit.
        earlier, ties = map(self.hooks.arrived_earlier, self._written(theirs, COMMIT_SEQNO)), self._tie_hashes
        is_later, completed = theirs.requested > self.instant, theirs.completed or ""
        if is_later and (compactions_after(self.now.timeline, completed) or any(earlier)):
            return self._overlap(lambda: (ties(chunk.load()) for chunk in self.chunks), self._written(theirs), ties)
        return False

    def _overlap(self, ours: _Hashes, theirs: Iterable[pa.Table], hashed: _Hasher = _key_hashes) -> bool:
        hashes = (pa.table({KEY_HASH: hashed(rows)}) for rows in theirs if rows.num_rows)
        return any(
            pc.any(pc.is_in(block[KEY_HASH], value_set=some)).as_py()
            for block in resized(hashes, self.memory_budget // 4)
            for some in ours()
        )

    def _our_keys(self) -> Iterator[pa.Array]:
        return (chunk.hashes.load()[KEY_HASH] for chunk in self.chunks)

    def _tie_hashes(self, rows: pa.Table) -> pa.Array:
        # As numbers -0.0 ties with 0.0, so a float is left out.
        ordering = (rows[name] for name in self.now.contract.compared if not pa.types.is_floating(rows[name].type))
        texts = (as_text(column).fill_null("") for column in ordering)
        return pa.array(hash_text(pc.binary_join_element_wise(rows[RECORD_KEY], *texts, "\0")))

    def _tombstones(self, theirs: Instant) -> Iterator[pa.Table]:
        if not (extra := self.now.timeline.metadata(theirs).extra_metadata):
            # Another engine's are yet to be made. Where it rewrites files, the file groups show any conflict.
            if self.now.contract.concurrency == "non_blocking":
                yield from (rows.filter(rows[DELETED]) for rows in self._written(theirs))
        elif theirs.requested in extra.tombstone_files:
            for _, rows in Tombstones(self.now).read([theirs.requested]):
                yield rows.filter(pc.equal(rows[COMMIT_TIME], theirs.requested))

    def _written(self, theirs: Instant, *more: str) -> Iterator[pa.Table]:
        reader = SliceReader.of(self.now, [RECORD_KEY, *self.now.contract.compared, *more], self.memory_budget)
        partitions = {partition for chunk in self.chunks for partition, _ in chunk.by_partition}
        for written in self.now.timeline.metadata(theirs).files:
            name = DataFileName.parse(written.name)
            if name and self.chunks and (self.now.contract.key_scope == "table" or written.partition in partitions):
                file = DataFile(written.partition, written.name, written.end, name, written.end, written.notes)
                if file.is_log:
                    yield from reader.log_versions(FileSlice(*file.group, file.instant, None, (file,)))
                else:
                    yield from reader.file_reader.base(file)
