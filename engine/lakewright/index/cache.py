"""The index cache keeps what has been read of logs and of small base files.

A stream adds such files with each commit, and opening one costs far more than its few rows do. Without this, each
commit would open all that have come since the last compaction.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import all_false
from lakewright.execution.hashing import Hashes, hash_text
from lakewright.format.commits import WriteStat
from lakewright.index.lru import SharedLru
from lakewright.read.projection import Projection
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import DELETED, RECORD_KEY
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.storage import Storage

_MOST_BYTES_OF_A_SLICE = 16 * 2**20


@dataclass(frozen=True, slots=True)
class Versions:
    """The rows are in order of arrival. The first `in_base` are a base file's."""

    rows: pa.Table
    in_base: int = 0
    hashes: Hashes | None = None


# An entry has its projection's signature first. That of a read then has the files that it covers.
_reads: SharedLru[tuple[object, list[object], Versions]] = SharedLru(most_bytes=96 * 2**20, most_entries=2**14)
_just_written: SharedLru[tuple[object, pa.Table]] = SharedLru(most_bytes=32 * 2**20, most_entries=2**14)


@dataclass(frozen=True)
class CachedSlice:
    """This has the cached versions of a slice, and its files that are still `unread`."""

    reader: SliceReader
    unread: FileSlice
    files: list[object] | None  # None if it cannot be cached
    cached: Sequence[Versions] = ()

    @classmethod
    def of(cls, reader: SliceReader, file_slice: FileSlice) -> Self:
        """Another engine's log may grow, or be rolled back by a later one, so its slice is read every time."""
        base, logs = file_slice.base, file_slice.logs_to_merge
        if not (base or logs) or not all(log.is_ours for log in logs):
            return cls(reader, file_slice, None)
        files: list[object] = [(file.name, file.size, file.notes.checksum) for file in (base, *logs) if file]
        read, cached = _reads.take(reader.storage, (file_slice.group, reader.projection.names)), []
        if read:
            signature, covered, versions = read
            later = logs[len(covered) - bool(base) :]
            is_current = signature == _signature(reader.projection) and covered == files[: len(covered)]
            if is_current and not any(log.notes.joins for log in later):
                base, logs, cached = None, later, [versions]
        if base and (rows := _as_written(reader, base)) is not None:
            base, cached = None, [Versions(rows, rows.num_rows)]
        if not base and len(logs) == 1 and (rows := _as_written(reader, logs[0])) is not None:
            logs, cached = (), [*cached, Versions(rows)]
        return cls(reader, replace(file_slice, base=base, logs=logs), files, cached)

    def versions(self) -> Iterator[Versions]:
        reader, held = self.reader, list(self.cached)
        size, unread = sum(map(_size, held)), _read(reader, self.unread)
        for versions in unread:
            held.append(versions)
            if not self.files or (size := size + _size(versions)) > _MOST_BYTES_OF_A_SLICE:
                yield from chain(held, unread)
                return
        if held and self.files:
            key, joined = (self.unread.group, reader.projection.names), _concatenate(held)
            _reads.put(reader.storage, key, (_signature(reader.projection), self.files, joined), size)
            yield joined


def cache_log(storage: Storage, projection: Projection, log: WriteStat, updates: pa.Table, deletes: pa.Table) -> None:
    """Spare the next write reading a log of this one. `projection` has the record key, and is one for merging."""
    # A delete block gives back exactly what it was given only for these.
    kinds = projection.schema.types[:-1]
    survives = (kind in (pa.string(), pa.int64()) or pa.types.is_timestamp(kind) for kind in kinds)
    if projection.merger.settings.by_binlog or not all(survives) or any(each.null_count for each in deletes.columns):
        return
    versions = updates.select(projection.schema.names)
    if versions.schema != projection.schema:
        return
    if deletes.num_rows:
        versions = pa.concat_tables([versions, projection.deletes(deletes)])
    # This is a copy, as the rows are parts of a whole batch.
    _put_written(storage, projection, log, versions.take(np.arange(versions.num_rows)))


def cache_base(storage: Storage, projection: Projection, base: WriteStat, rows: pa.Table) -> None:
    """Spare the next write reading a small base file of this one. `rows` has the projection's columns."""
    if (versions := rows.append_column(DELETED, all_false(rows.num_rows))).schema == projection.schema:
        _put_written(storage, projection, base, versions)


def _put_written(storage: Storage, projection: Projection, file: WriteStat, versions: pa.Table) -> None:
    key = file.path, file.size, file.notes.checksum
    _just_written.put(storage, key, (_signature(projection), versions), versions.get_total_buffer_size())


def _as_written(reader: SliceReader, file: DataFile) -> pa.Table | None:
    written = _just_written.take(reader.storage, (file.path, file.size, file.notes.checksum))
    return written[1] if written and written[0] == _signature(reader.projection) else None


def _signature(projection: Projection) -> object:
    """Return all that decides which versions a file gives."""
    return projection.for_merging.schema, projection.properties.merging


def _read(reader: SliceReader, file_slice: FileSlice) -> Iterator[Versions]:
    if file_slice.base:
        yield from (Versions(rows, rows.num_rows) for rows in reader.file_reader.base(file_slice.base))
    if file_slice.logs:
        yield from map(Versions, reader.log_versions(file_slice))


def _size(versions: Versions) -> int:
    return int(versions.rows.get_total_buffer_size() + 8 * versions.rows.num_rows)


def _concatenate(parts: list[Versions]) -> Versions:
    cached = parts[0].hashes
    if cached is not None and len(parts) == 1:
        return parts[0]
    rows = pa.concat_tables(part.rows for part in parts).combine_chunks()
    cached = np.empty(0, np.uint64) if cached is None else cached
    hashes = np.concatenate([cached, hash_text(rows[RECORD_KEY][len(cached) :])])
    return Versions(rows, sum(part.in_base for part in parts), hashes)
