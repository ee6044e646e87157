"""Reads the archive, in either of its forms."""

import zlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.lazy import lazy
from lakewright.format import layout, parquet, records
from lakewright.format.archive import bare_records, history_files
from lakewright.format.archive.history_files import ACTION, COMPLETED, METADATA, PLAN, REQUESTED, HistoryFile
from lakewright.format.archive.log_files import ArchiveFile, Entry, decode_file
from lakewright.format.commits import CommitMetadata
from lakewright.format.instants import WRITE_ACTIONS, Instant
from lakewright.storage import Storage
from lakewright.storage.committed import error_context, open_range

_TIMES = pa.schema(list(history_files.SCHEMA)[:3])


class ArchivedInstant(NamedTuple):
    """Holds an instant as it was requested and as it completed, with the bytes of those two files."""

    requested: Instant
    plan: bytes
    completed: Instant
    content: bytes

    @property
    def files(self) -> list[tuple[Instant, bytes]]:
        return [(self.requested, self.plan), (self.requested.pending("inflight"), b""), (self.completed, self.content)]


class Archive(ABC):
    """Holds completed instants only. Nothing is read until it is asked for, and a year of times stays in Arrow."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @property
    @abstractmethod
    def size(self) -> int:
        """Return the bytes of all its files."""

    @abstractmethod
    def _file_of(self, instant: Instant) -> str: ...

    @abstractmethod
    def _stored(self, instant: Instant, column: str) -> bytes: ...

    @abstractmethod
    def _indexes(self, holding: str | None = None) -> Iterator[pa.Table]:
        """Yield each file's index, newest first: a row for each instant's times and action, in order of request."""

    def metadata(self, commit: Instant) -> CommitMetadata:
        with error_context(self._storage, self._file_of(commit)):
            return CommitMetadata.of(records.decode(self._stored(commit, METADATA)))

    def result(self, instant: Instant) -> records.Record:
        """Read what a cleaning, a rollback or a restore recorded."""
        with error_context(self._storage, self._file_of(instant)):
            return records.decode(self._stored(instant, METADATA))

    def contents(self, instant: Instant) -> tuple[bytes, bytes]:
        """Return the bytes of an instant's requested file, and of its completed one."""
        with error_context(self._storage, self._file_of(instant)):
            return self._stored(instant, PLAN), self._stored(instant, METADATA)

    def find(self, requested: str) -> Instant | None:
        row = self._row(requested)
        return _instant(row) if row else None

    def since(self, time: str, in_order: bool) -> list[Instant]:
        """Return the instants that completed after `time`, and the last commit before them.

        If instants were archived `in_order` of completion, the files before that commit's are not read.
        """
        return _since(self._indexes(), time, in_order)

    def last_commits(self, count: int) -> list[Instant]:
        """Return at least the last `count` commits, or all if there are fewer."""
        commits: dict[Instant, None] = {}
        for index in self._indexes():
            if len(commits := commits | dict.fromkeys(_last_commits(index, count))) >= count:
                break
        return list(commits)

    def commits_from_last(self) -> Iterator[Instant]:
        """Yield the commits, newest first within each file. A file is read only when its turn comes."""
        for index in self._indexes():
            yield from reversed(_last_commits(index, index.num_rows))

    def _row(self, requested: str) -> dict[str, Any] | None:
        for index in self._indexes(holding=requested):
            position = bisect_left(index[REQUESTED], requested, key=lambda time: time.as_py())
            for row in index.slice(position, 1).to_pylist():
                if row[REQUESTED] == requested:
                    return dict(row)
        return None


def _since(indexes: Iterator[pa.Table], time: str, in_order: bool) -> list[Instant]:
    is_later, later, before = pc.field(COMPLETED) > time, [], []
    for index in indexes:
        later += _instants(index.filter(is_later))
        before += _last_commits(index.filter(~is_later), 1)
        if before and in_order:
            break
    return [*sorted(before, key=lambda commit: commit.completion)[-1:], *later]


def _instant(row: dict[str, Any]) -> Instant:
    return Instant(row[REQUESTED], row[ACTION], "completed", row[COMPLETED])


def _instants(index: pa.Table) -> list[Instant]:
    return list(map(_instant, index.select(_TIMES.names).to_pylist()))


def _last_commits(index: pa.Table, count: int) -> list[Instant]:
    commits = index.filter(pc.field(ACTION).isin(sorted(WRITE_ACTIONS))).sort_by(COMPLETED)
    return _instants(commits.slice(max(0, commits.num_rows - count)))


class History(Archive):
    """The manifest with the highest number counts: Hudi's `_version_` follows it, and is rewritten with no guard."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._read: dict[int, pa.Table] = {}
        self._last_read: dict[str, tuple[tuple[int, int], pa.ChunkedArray]] = {}

    @lazy
    def manifests(self) -> list[int]:
        numbers = (history_files.manifest_number(entry.name) for entry in self._storage.list(layout.HISTORY))
        return sorted(number for number in numbers if number is not None)

    @lazy
    def files(self) -> list[HistoryFile]:
        if not self.manifests:
            return []
        with error_context(self._storage, path := history_files.manifest_path(self.manifests[-1])):
            return history_files.decode_manifest(self._storage.get(path))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def since(self, time: str, in_order: bool) -> list[Instant]:
        # A file of unknown span comes first, and says nothing of what the others hold.
        return _since(self._indexes(), time, in_order and all(file.span[0] for file in self.files))

    def _indexes(self, holding: str | None = None) -> Iterator[pa.Table]:
        for number, file in sorted(enumerate(self.files), key=lambda each: each[1].span[1], reverse=True):
            if holding is None or number in self._read or file.span[0] <= holding <= file.span[1]:
                if number not in self._read:
                    self._read[number] = self._read_index(number)
                yield self._read[number]

    def _read_index(self, number: int) -> pa.Table:
        parts, stored = [_with_positions(_TIMES.empty_table(), 0, 0)], self.files[number]
        with error_context(self._storage, stored.path):
            file = parquet.open_file(open_range(self._storage, stored.path, stored.size))
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group, _TIMES.names, use_threads=False).cast(_TIMES)
                rows = rows.set_column(1, COMPLETED, pc.coalesce(rows[COMPLETED], rows[REQUESTED]))
                parts.append(_with_positions(rows, number, group))
        return pa.concat_tables(parts).sort_by(REQUESTED).combine_chunks()

    def _position(self, instant: Instant) -> tuple[int, int, int]:
        row = self._row(instant.requested)
        assert row, "only instants that were found here are asked for"
        return row["file"], row["group"], row["row"]

    def _file_of(self, instant: Instant) -> str:
        return self.files[self._position(instant)[0]].path

    def _stored(self, instant: Instant, column: str) -> bytes:
        number, group, row = self._position(instant)
        # Callers go through instants in order, so the row group of the last one usually holds the next.
        last = self._last_read.get(column)
        if last is None or last[0] != (number, group):
            file = parquet.open_file(open_range(self._storage, self.files[number].path, self.files[number].size))
            last = (number, group), file.read_row_group(group, [column], use_threads=False)[0]
            self._last_read[column] = last
        content = last[1][row].as_py() or b""
        if bare_records.is_bare(content):
            return b"" if column == PLAN else bare_records.as_timeline_file(instant.action, content)
        return content


def _with_positions(rows: pa.Table, file: int, group: int) -> pa.Table:
    places = {"file": np.full(len(rows), file), "group": np.full(len(rows), group), "row": np.arange(len(rows))}
    return pa.table({**dict(zip(rows.column_names, rows.columns, strict=True)), **places})


class ArchiveLog(Archive):
    """Version 6's files have no index, so they are read whole, from the newest, and only as far as needed."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._listed: list[ArchiveFile] | None = None
        self._read: dict[ArchiveFile, pa.Table] = {}
        self._entries: dict[tuple[str, str], tuple[ArchiveFile, Entry]] = {}  # by time and state

    @property
    def files(self) -> list[ArchiveFile]:
        """Return the archive's files, oldest first."""
        if self._listed is None:
            found = (ArchiveFile.parse(entry.name, entry.size) for entry in self._storage.list(layout.ARCHIVE))
            self._listed = sorted(filter(None, found))
        return self._listed

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def files_holding(self, times: Set[str]) -> list[ArchiveFile]:
        if times:
            list(self._indexes(holding=min(times)))
        return [file for file, index in self._read.items() if not times.isdisjoint(index[REQUESTED].to_pylist())]

    def find(self, requested: str) -> Instant | None:
        known = self._entries.get((requested, "completed"))
        return known[1].instant if known else super().find(requested)

    def since(self, time: str, in_order: bool) -> list[Instant]:
        return _since(self._indexes(holding=time), time, in_order=False)

    def _file_of(self, instant: Instant) -> str:
        found = self.find(instant.requested)
        assert found, "only instants that were found here are asked for"
        return self._entries[instant.requested, "completed"][0].path

    def _stored(self, instant: Instant, column: str) -> bytes:
        known = self._entries.get((instant.requested, "requested" if column == PLAN else "completed"))
        with records.damage_as_value_error():
            return zlib.decompress(known[1].content) if known else b""

    def _indexes(self, holding: str | None = None) -> Iterator[pa.Table]:
        earlier_files = 0
        for index in self._newest_first():
            yield index
            if holding is None or not index.num_rows:
                continue
            if index[REQUESTED][-1].as_py() >= holding:
                earlier_files = 0
            # Commits leave in order, but for one that a savepoint held back. So one earlier file proves nothing.
            elif (earlier_files := earlier_files + bool(_last_commits(index, 1))) == 2:
                return

    def _newest_first(self) -> Iterator[pa.Table]:
        unread = list(self.files)
        while unread:
            if (file := unread.pop()) not in self._read:
                with error_context(self._storage, file.path):
                    try:
                        self._read[file] = self._read_index(file)
                    except FileNotFoundError:
                        self._listed = None
                        if file in (unread := list(self.files)):
                            raise
                        continue  # a later file has taken its entries
            yield self._read[file]

    def _read_index(self, file: ArchiveFile) -> pa.Table:
        actions = {}
        for entry in (entry for block in decode_file(self._storage.get(file.path)) for entry in block.decoded()):
            instant = entry.instant
            if instant.action != "savepoint":
                self._entries.setdefault((instant.requested, instant.state), (file, entry))
                if instant.state == "completed":
                    actions[instant.requested] = instant.action
        return pa.table([list(actions), list(actions), list(actions.values())], schema=_TIMES).sort_by(REQUESTED)
