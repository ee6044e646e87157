"""This module declares how archived instants are looked up, in either form of the archive."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.format import records
from lakewright.format.commits import CommitMetadata
from lakewright.format.instants import WRITE_ACTIONS, Instant
from lakewright.storage import Storage
from lakewright.storage.committed import error_context

# The columns of the history, by which both forms of the archive are indexed and read.
REQUESTED, COMPLETED, ACTION, METADATA, PLAN = "instantTime", "completionTime", "action", "metadata", "plan"
INDEX = pa.schema(dict.fromkeys([REQUESTED, COMPLETED, ACTION], pa.string()))


class ArchivedInstant(NamedTuple):
    """This holds an instant as it was requested and as it completed, with the bytes of those two files."""

    requested: Instant
    plan: bytes
    completed: Instant
    content: bytes

    @property
    def files(self) -> list[tuple[Instant, bytes]]:
        return [(self.requested, self.plan), (self.requested.pending("inflight"), b""), (self.completed, self.content)]


class Archive(ABC):
    """This holds completed instants only. Nothing is read until it is asked for, and a year of times stays in Arrow."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @property
    @abstractmethod
    def files(self) -> Sequence[Any]: ...

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @abstractmethod
    def _file_of(self, instant: Instant) -> str: ...

    @abstractmethod
    def _stored(self, instant: Instant, column: str) -> bytes: ...

    @abstractmethod
    def _indexes(self, holding: str | None = None) -> Iterator[pa.Table]:
        """Yield each file's index, newest first: a row for each instant's times and action, in order of request."""

    def metadata(self, commit: Instant) -> CommitMetadata:
        with error_context(self._storage, self._file_of(commit)):
            return CommitMetadata.decode(self._stored(commit, METADATA))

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

    @abstractmethod
    def since(self, time: str, in_order: bool) -> list[Instant]:
        """Return the instants that completed after `time`, and the last commit before them.

        If instants were archived `in_order` of completion, the files before that commit's are not read.
        """

    @staticmethod
    def _since(indexes: Iterator[pa.Table], time: str, in_order: bool) -> list[Instant]:
        is_later, later, before = pc.field(COMPLETED) > time, [], []
        for index in indexes:
            later += _instants(index.filter(is_later))
            before += newest_commits(index.filter(~is_later), 1)
            if before and in_order:
                break
        return [*sorted(before, key=lambda commit: commit.completion)[-1:], *later]

    def last_commits(self, count: int) -> list[Instant]:
        """Return at least the last `count` commits, or all if there are fewer."""
        commits: dict[Instant, None] = {}
        for index in self._indexes():
            if len(commits := commits | dict.fromkeys(newest_commits(index, count))) >= count:
                break
        return list(commits)

    def commits_from_last(self) -> Iterator[Instant]:
        """Yield the commits, newest first within each file. A file is read only when its turn comes."""
        for index in self._indexes():
            yield from reversed(newest_commits(index, index.num_rows))

    def _row(self, requested: str) -> dict[str, Any] | None:
        for index in self._indexes(holding=requested):
            position = bisect_left(index[REQUESTED], requested, key=lambda time: time.as_py())
            for row in index.slice(position, 1).to_pylist():
                if row[REQUESTED] == requested:
                    return dict(row)
        return None


def _instant(row: dict[str, Any]) -> Instant:
    return Instant(row[REQUESTED], row[ACTION], "completed", row[COMPLETED])


def _instants(index: pa.Table) -> list[Instant]:
    return list(map(_instant, index.select(INDEX.names).to_pylist()))


def newest_commits(index: pa.Table, count: int) -> list[Instant]:
    commits = index.filter(pc.field(ACTION).isin(sorted(WRITE_ACTIONS))).sort_by(COMPLETED)
    return _instants(commits.slice(max(0, commits.num_rows - count)))
